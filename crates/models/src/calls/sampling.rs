//! Groups the calls of a golden run by call site, and samples them if there are too many to fault them all.
//!
//! Each call gets a random rank, and the calls with the lowest ranks are chosen. The first and last few calls of a site
//! always rank first. Sampling by site keeps a call in a hot loop from crowding out one that is made only once.

use crate::{EnumeratedModelFaults, EnumeratedProgramFault, FaultModelContext, SeededRng, scope};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use tracer::backtrace::CodeLocation;

/// The largest number of calls in a run for which every call is faulted.
const MAX_UNSAMPLED_CALLS: usize = 1000;
/// The number of calls that are faulted at each call site when calls are sampled, unless `-n` needs more.
const SAMPLES_PER_SITE: usize = 16;
/// The number of a site's first calls, and of its last calls, that are always in the sample.
const KEPT_AT_EACH_END: usize = 3;
/// The number of stack frames outside the C library that identify a call site.
const CALL_SITE_DEPTH: usize = 8;

/// The calls from one call site that are candidates for the sample.
struct CallSiteSampleCandidates<T> {
    /// The calls that may yet be chosen, each with its rank. The lowest ranks are chosen first.
    kept: Vec<(u64, T)>,
    call_count: usize,
}

/// A seeded reservoir sampler that keeps a bounded number of calls for each call site.
pub struct PerSiteCallSampler<T> {
    context: FaultModelContext,
    /// The call sites, in the order of their first calls.
    sites: Vec<CallSiteSampleCandidates<T>>,
    /// The index in `sites` for each key that [`site_key`](Self::site_key) has given.
    by_key: FxHashMap<u64, usize>,
    /// A cache of the address ranges that `--in` names in each ELF object.
    scopes: FxHashMap<Arc<str>, Vec<Range<u64>>>,
    rng: SeededRng,
}

impl<T> PerSiteCallSampler<T> {
    pub fn new(context: &FaultModelContext) -> Self {
        Self {
            context: context.clone(),
            sites: Vec::new(),
            by_key: FxHashMap::default(),
            scopes: FxHashMap::default(),
            rng: SeededRng::new(context.spec.seed, 0),
        }
    }

    /// Hashes a backtrace and a `discriminator` into the key of a call site. Returns `None` if `--in` excludes the
    /// call.
    pub fn site_key(&mut self, frames: &[CodeLocation], discriminator: impl Hash) -> Option<u64> {
        let Self { context, scopes, .. } = self;
        let is_in_scope = |frame: &CodeLocation| {
            let Some((path, elf)) = frame.object.as_ref().zip(context.objects.for_location(frame)) else {
                return false;
            };
            let ranges = scopes
                .entry(path.clone())
                .or_insert_with(|| scope::object_scope_ranges(&context.spec.scope, Path::new(&**path), &elf));
            ranges.iter().any(|range| range.contains(&frame.address))
        };
        // Frames outside any object are left out, because JIT-compiled code has another address in every run.
        let program_frames =
            frames.iter().filter(|frame| !frame.is_in_runtime() && frame.object.is_some()).take(CALL_SITE_DEPTH);
        (context.spec.scope.is_empty() || frames.iter().any(is_in_scope))
            .then(|| FxBuildHasher.hash_one((program_frames.collect::<Vec<_>>(), discriminator)))
    }

    fn max_per_site(&self) -> usize {
        MAX_UNSAMPLED_CALLS.max(self.context.spec.faults.unwrap_or(0) as usize)
    }

    /// Offers a call to the sample of the call site that has the key `site`.
    pub fn add(&mut self, site: u64, call: T) {
        let max = self.max_per_site();
        let index = *self.by_key.entry(site).or_insert(self.sites.len());
        if index == self.sites.len() {
            self.sites.push(CallSiteSampleCandidates { kept: Vec::new(), call_count: 0 });
        }
        let site = &mut self.sites[index];
        let rank = if site.call_count < KEPT_AT_EACH_END { 0 } else { 1 + self.rng.below(u64::MAX) };
        site.kept.push((rank, call));
        site.call_count += 1;
        if site.kept.len() > 2 * max {
            let latest = site.kept.split_off(site.kept.len() - KEPT_AT_EACH_END);
            site.kept.sort_by_key(|(rank, _)| *rank);
            site.kept.truncate(max);
            site.kept.extend(latest);
        }
    }

    /// Lists the faults of the sampled calls. The sample grows until it has enough faults for `-n`, or has every kept
    /// call.
    pub fn list_faults(mut self, faults_of: impl Fn(&T) -> Vec<EnumeratedProgramFault>) -> EnumeratedModelFaults {
        for site in &mut self.sites {
            for (rank, _) in site.kept.iter_mut().rev().take(KEPT_AT_EACH_END) {
                *rank = 0;
            }
            site.kept.sort_by_key(|(rank, _)| *rank);
        }
        let seen: usize = self.sites.iter().map(|site| site.call_count).sum();
        let mut per_site = if seen <= MAX_UNSAMPLED_CALLS { MAX_UNSAMPLED_CALLS } else { SAMPLES_PER_SITE };
        loop {
            let chosen = self.sites.iter().flat_map(|site| site.kept.iter().take(per_site));
            let mut faults: Vec<_> = chosen.clone().flat_map(|(_, call)| faults_of(call)).collect();
            if faults.len() as u64 >= self.context.spec.faults.unwrap_or(0) || per_site >= self.max_per_site() {
                faults.sort_by_key(|fault| fault.moment);
                let note = (chosen.clone().count() < seen).then(|| {
                    let ends = format!("the first and last {KEPT_AT_EACH_END} among them");
                    format!("Of {seen} calls, up to {per_site} for each call site stand for the rest, {ends}; a larger -n takes more.")
                });
                return EnumeratedModelFaults { faults, calls: seen as u64, note };
            }
            per_site = (2 * per_site).min(self.max_per_site());
        }
    }
}
