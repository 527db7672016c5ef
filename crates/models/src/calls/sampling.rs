//! Groups the calls of a golden run by call site, and samples them if there are too many to fault them all.
//!
//! Each call gets a rank, and the calls with the lowest ranks are chosen: a site's first and last few calls, then its
//! first call on each file, then others at random. Sampling by site keeps a call in a hot loop from crowding out one
//! that is made only once.

use crate::sweep::{SweepPosition, SweepPriority, SweepTotals};
use crate::{EnumeratedModelFaults, EnumeratedProgramFault, FaultModelContext, SeededRng, scope};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use stacks::{CallSiteTable, RecordedCall, RecordedCallId, StackFrame, SymbolizedFrame, SymbolizedStack};
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

/// The largest number of calls in a run for which every call is faulted.
const MAX_UNSAMPLED_CALLS: usize = 1000;
/// The number of calls that are faulted at each call site when calls are sampled, unless `-n` needs more.
const SAMPLES_PER_SITE: usize = 16;
/// A site that uses more of the user's files than it has samples gets one call for each, up to this many times as many.
const FILES_PER_SAMPLE: usize = 8;
/// The number of a site's first calls, and of its last calls, that are always in the sample.
const KEPT_AT_EACH_END: usize = 3;
/// The number of the program's own frames that identify a call site.
const CALL_SITE_DEPTH: usize = 8;
/// The number of distinct stacks after which only the innermost frames of new ones are kept, to bound their memory.
const MAX_WHOLE_STACKS: usize = 10_000;

/// A stack of the golden run, with what the sampler has worked out about it.
#[derive(Clone)]
pub struct SampledStack {
    pub symbolized: Rc<SymbolizedStack>,
    /// Whether `--in` allows calls with this stack.
    pub is_in_scope: bool,
    /// A hash of the frames that identify the call site.
    frames_key: u64,
}

/// What the sampler needs to know about a call.
pub struct CallSampleKey {
    pub call: RecordedCall,
    pub priority: SweepPriority,
    /// A hash of the calling code and of the kind of call.
    site: u64,
}

impl CallSampleKey {
    /// Calls from one place are sampled separately if they differ in `discriminator`.
    pub fn new(stack: &SampledStack, call: RecordedCall, priority: SweepPriority, discriminator: impl Hash) -> Self {
        Self { site: FxBuildHasher.hash_one((stack.frames_key, &call.name, priority, discriminator)), call, priority }
    }
}

/// Why a call is a candidate for the sample. The variants are in the order in which calls are chosen.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SampleReason {
    FirstOrLastOfSite,
    FirstOnFile,
    Random,
}

/// A call that may yet be chosen.
struct SampleCandidate<T> {
    reason: SampleReason,
    /// A random number that orders the calls which have the same reason.
    draw: u64,
    recorded: RecordedCallId,
    /// The number of the call's file among those of its site.
    file: usize,
    call: T,
}

/// The calls from one place in the code that are candidates for the sample.
struct CallSiteSampleCandidates<T> {
    kept: Vec<SampleCandidate<T>>,
    call_count: usize,
    priority: SweepPriority,
    /// A number for each file that the calls use.
    files: FxHashMap<Option<Rc<str>>, usize>,
}

impl<T> CallSiteSampleCandidates<T> {
    fn sort(&mut self) {
        self.kept.sort_by_key(|candidate| (candidate.reason, candidate.draw));
    }

    /// The sample of about `size` calls. The candidates must be sorted.
    fn sample(&self, size: usize) -> &[SampleCandidate<T>] {
        let for_files = self.kept.partition_point(|candidate| candidate.reason != SampleReason::Random);
        let for_files =
            if self.priority == SweepPriority::Runtime { 0 } else { for_files.min(size * FILES_PER_SAMPLE) };
        &self.kept[..size.max(for_files).min(self.kept.len())]
    }
}

/// A seeded reservoir sampler that keeps a bounded number of calls for each call site.
pub struct PerSiteCallSampler<T> {
    context: FaultModelContext,
    table: CallSiteTable,
    /// The distinct stacks, each at the index of its id.
    stacks: Vec<SampledStack>,
    /// The call sites, in the order of their first calls.
    sites: Vec<CallSiteSampleCandidates<T>>,
    /// The index in `sites` for the hash of each site.
    by_key: FxHashMap<u64, usize>,
    /// A cache of the address ranges that `--in` names in each ELF object.
    scopes: FxHashMap<Arc<str>, Vec<Range<u64>>>,
    rng: SeededRng,
}

impl<T> PerSiteCallSampler<T> {
    pub fn new(context: &FaultModelContext) -> Self {
        Self {
            context: context.clone(),
            table: CallSiteTable::new(&context.objects),
            stacks: Vec::new(),
            sites: Vec::new(),
            by_key: FxHashMap::default(),
            scopes: FxHashMap::default(),
            rng: SeededRng::new(context.spec.seed, 0),
        }
    }

    /// Looks up a call's stack. The work is done once for each distinct stack.
    pub fn stack(&mut self, frames: &[StackFrame]) -> SampledStack {
        // Recursion would give a tree's every node a stack of its own.
        let mut seen = FxHashSet::default();
        let mut frames: Vec<_> = frames.iter().filter(|&frame| seen.insert(frame)).cloned().collect();
        if self.stacks.len() >= MAX_WHOLE_STACKS && self.context.spec.scope.is_empty() {
            let in_c_library = frames.iter().map_while(StackFrame::native).take_while(|code| code.is_in_runtime());
            frames.truncate(in_c_library.count() + CALL_SITE_DEPTH);
        }
        let symbolized = self.table.symbolize(&frames);
        let id = symbolized.id;
        if id == self.stacks.len() {
            let is_in_scope =
                self.context.spec.scope.is_empty() || symbolized.frames.iter().any(|frame| self.is_in_scope(frame));
            self.stacks.push(SampledStack { frames_key: hash_calling_frames(&symbolized), symbolized, is_in_scope });
        }
        self.stacks[id].clone()
    }

    fn is_in_scope(&mut self, frame: &SymbolizedFrame) -> bool {
        let Self { context, scopes, .. } = self;
        let Some(code) = &frame.code else { return scope::names_script_frame(&context.spec, frame) };
        let Some((path, elf)) = code.object.as_ref().zip(context.objects.for_location(code)) else { return false };
        let find_ranges = || scope::object_scope_ranges(&context.spec, Path::new(&**path), &elf);
        scopes.entry(path.clone()).or_insert_with(find_ranges).iter().any(|range| range.contains(&code.address))
    }

    fn max_per_site(&self) -> usize {
        MAX_UNSAMPLED_CALLS.max(self.context.spec.faults.unwrap_or(0) as usize)
    }

    /// Offers a call to the sample of its call site.
    pub fn add(&mut self, key: CallSampleKey, call: T) {
        let max = self.max_per_site();
        let index = *self.by_key.entry(key.site).or_insert(self.sites.len());
        if index == self.sites.len() {
            let (priority, files) = (key.priority, FxHashMap::default());
            self.sites.push(CallSiteSampleCandidates { kept: Vec::new(), call_count: 0, priority, files });
        }
        let site = &mut self.sites[index];
        let known_files = site.files.len();
        let file = *site.files.entry(key.call.file.clone()).or_insert(known_files);
        let (reason, draw) = match site.call_count {
            ..KEPT_AT_EACH_END => (SampleReason::FirstOrLastOfSite, 0),
            _ if file == known_files => (SampleReason::FirstOnFile, self.rng.below(u64::MAX)),
            _ => (SampleReason::Random, self.rng.below(u64::MAX)),
        };
        site.kept.push(SampleCandidate { reason, draw, recorded: self.table.record(key.call), file, call });
        site.call_count += 1;
        if site.kept.len() > 2 * max {
            let latest = site.kept.split_off(site.kept.len() - KEPT_AT_EACH_END);
            site.sort();
            site.kept.truncate(max);
            site.kept.extend(latest);
        }
    }

    /// Lists the faults of the sampled calls. The sample grows until it has enough faults for `-n`, or has every kept
    /// call.
    pub fn list_faults(mut self, faults_of: impl Fn(&T) -> Vec<EnumeratedProgramFault>) -> EnumeratedModelFaults {
        for site in &mut self.sites {
            for candidate in site.kept.iter_mut().rev().take(KEPT_AT_EACH_END) {
                (candidate.reason, candidate.draw) = (SampleReason::FirstOrLastOfSite, 0);
            }
            site.sort();
        }
        let seen: usize = self.sites.iter().map(|site| site.call_count).sum();
        // Calls that the options leave no way to fail are not part of the sweep.
        self.sites.retain(|site| site.kept.iter().any(|candidate| !faults_of(&candidate.call).is_empty()));
        let count: usize = self.sites.iter().map(|site| site.call_count).sum();
        let mut per_site = if count <= MAX_UNSAMPLED_CALLS { MAX_UNSAMPLED_CALLS } else { SAMPLES_PER_SITE };
        while per_site < self.max_per_site() && !self.has_enough_faults(per_site, &faults_of) {
            per_site = (2 * per_site).min(self.max_per_site());
        }
        let mut faults = self.label_faults(per_site, &faults_of);
        faults.sort_by_key(|fault| fault.moment);
        EnumeratedModelFaults { faults, calls: seen as u64 }
    }

    /// Whether a sample of this size gives `-n` its faults without passing over a call that comes first.
    fn has_enough_faults(&self, per_site: usize, faults_of: impl Fn(&T) -> Vec<EnumeratedProgramFault>) -> bool {
        let Some(wanted) = self.context.spec.faults else { return true };
        let mut total = 0;
        for priority in SweepPriority::ALL {
            let sites = self.sites.iter().filter(|site| site.priority == priority);
            let calls = sites.clone().flat_map(|site| site.sample(per_site));
            total += calls.map(|candidate| faults_of(&candidate.call).len() as u64).sum::<u64>();
            if total >= wanted || sites.clone().any(|site| site.sample(per_site).len() < site.kept.len()) {
                break;
            }
        }
        total >= wanted
    }

    /// Lists the faults of the sample, each labelled with its site and its position in the sweep.
    fn label_faults(
        &self,
        per_site: usize,
        faults_of: impl Fn(&T) -> Vec<EnumeratedProgramFault>,
    ) -> Vec<EnumeratedProgramFault> {
        let names = self.table.name_sites(self.context.spec.directory.path());
        let mut faults = Vec::new();
        let mut positions = Vec::new();
        let mut totals = SweepTotals::default();
        let mut first_site_number = 0;
        for site in &self.sites {
            let mut unfaultable_files = FxHashSet::default();
            let mut faulted_files = FxHashSet::default();
            totals.calls += site.call_count;
            for candidate in site.sample(per_site) {
                let listed = faults_of(&candidate.call);
                if listed.is_empty() {
                    totals.calls -= 1;
                    unfaultable_files.insert(candidate.file);
                } else {
                    faulted_files.insert(candidate.file);
                }
                let position = (site.priority, faults.len(), first_site_number + candidate.file);
                for mut fault in listed {
                    fault.fault.label.site = Some(names[candidate.recorded].clone());
                    faults.push(fault);
                    positions.push(position);
                }
            }
            first_site_number += site.files.len();
            totals.sites += site.files.len() - unfaultable_files.difference(&faulted_files).count();
        }
        totals.faults = faults.len();
        for (fault, (priority, call, site)) in faults.iter_mut().zip(positions) {
            fault.fault.label.sweep = Some(SweepPosition { priority, call, site, totals });
        }
        faults
    }
}

/// Hashes the frames that identify a call site: the program's own, or without any, those outside the C library.
fn hash_calling_frames(stack: &SymbolizedStack) -> u64 {
    let mut frames: Vec<_> = stack.own_frames().take(CALL_SITE_DEPTH).collect();
    if frames.is_empty() {
        // Frames outside any object are left out, because JIT-compiled code has another address in every run.
        let is_stable = |frame: &&SymbolizedFrame| {
            frame.code.as_ref().is_none_or(|code| code.object.is_some() && !code.is_in_runtime())
        };
        frames.extend(stack.frames.iter().filter(is_stable).take(CALL_SITE_DEPTH));
    }
    FxBuildHasher.hash_one(frames)
}
