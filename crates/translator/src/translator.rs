//! The translator, its state for each process, and the switches for its optional instrumentation.

use crate::access_tracking::{AccessTrackingMemory, AccessedWordSet, SHADOW_BITS};
use crate::cache::CodeCache;
use crate::counter::InstructionAndSiteCounts;
use crate::coverage::{CoveredMapping, InstructionCoverage};
use crate::layout;
use crate::regions::{CodeRegionId, FaultSiteFilter, MappedCode, TranslatorRegionTable};
use crate::skipped_loop::SkippedLoop;
use crate::stuck_bits::StuckBits;
use crate::trace::GoldenComparisonPoint;
use anyhow::{Result, bail};
use indexmap::IndexSet;
use linux::tracee::Tracee;
use std::collections::BTreeMap;
use std::ops::Range;

/// The translator's state for one run, such as its instruction count. A forked run starts with a copy.
#[derive(Clone)]
pub struct TranslatorState {
    pub count: InstructionAndSiteCounts,
    /// A hash of the branches that the run has executed, if [`Translator::enable_path_hash`] was called.
    pub path_hash: u64,
    /// The number of `pause` instructions that may still be executed before the translator reports
    /// [`Spinning`](crate::TranslatorStopReason::Spinning).
    pub pauses_left: u64,
    /// The number of [switch points](crate::SwitchPoint) that the run passes before it stops at one.
    pub switch_points_to_pass: u64,
    /// The code of the process that is running. A run of several processes exchanges it when another takes over.
    pub code: MappedCode,
    /// The loop that [`Translator::skip_endless_loop`] has found.
    pub skipped_loop: Option<SkippedLoop>,
}

impl Default for TranslatorState {
    fn default() -> Self {
        Self {
            count: Default::default(),
            path_hash: 0,
            pauses_left: u64::MAX,
            switch_points_to_pass: u64::MAX,
            code: MappedCode::default(),
            skipped_loop: None,
        }
    }
}

/// A dynamic binary translator that runs traced processes for exact numbers of instructions. It serves any number of
/// processes, one at a time, and they share its translations.
pub struct Translator {
    pub(crate) cache: CodeCache,
    pub(crate) regions: TranslatorRegionTable,
    /// Whether code is translated. If not, every instruction is single-stepped.
    pub(crate) translating: bool,
    pub(crate) coverage: Option<BTreeMap<CodeRegionId, InstructionCoverage>>,
    /// The shadow memory, which exists only while memory accesses are tracked.
    pub(crate) shadow: Option<AccessTrackingMemory>,
    /// The instruction count at which a process last switched threads by itself.
    pub(crate) turn_start: u64,
    /// Whether the access log is empty although it has no room.
    pub(crate) is_access_log_closed: bool,
}

impl Translator {
    pub fn new(sites: FaultSiteFilter) -> Result<Self> {
        Ok(Self {
            cache: CodeCache::new()?,
            regions: TranslatorRegionTable::new(sites),
            translating: true,
            coverage: None,
            shadow: None,
            turn_start: 0,
            is_access_log_closed: false,
        })
    }

    /// Creates a translator that single-steps every instruction in place. It is thousands of times slower, and serves
    /// as the reference against which translation is tested.
    pub fn single_stepping(sites: FaultSiteFilter) -> Result<Self> {
        Ok(Self { translating: false, ..Self::new(sites)? })
    }

    /// Maps the code cache into a program that has just been loaded, and whose system call gadget is installed.
    ///
    /// The program's seccomp filter must trace `rt_sigreturn`, and every call from the tool's area that changes
    /// mappings.
    pub fn attach(&mut self, tracee: &mut Tracee, state: &mut TranslatorState) -> Result<()> {
        self.map_into(tracee, state)?;
        self.remap(tracee, state, 0..u64::MAX, true)
    }

    /// Gives a program the mappings that [`attach`](Self::attach) would, without reading its code. That is enough for
    /// a program that only runs natively.
    pub fn map_into(&mut self, tracee: &mut Tracee, state: &mut TranslatorState) -> Result<()> {
        let stuck_bits = state.code.stuck_bits;
        state.code = MappedCode::default();
        state.code.stuck_bits = stuck_bits;
        state.code.lookup_table = self.cache.map_into(tracee)?;
        self.shadow.iter().try_for_each(|shadow| shadow.map_into(tracee))
    }

    /// Updates the process's code regions after the mappings in `changed` were added, removed or given other
    /// permissions. `executable` says whether any of them may be executable afterwards.
    pub fn remap(
        &mut self,
        tracee: &Tracee,
        state: &mut TranslatorState,
        changed: Range<u64>,
        executable: bool,
    ) -> Result<()> {
        if executable || self.regions.has_code_in(&state.code, &changed) {
            self.regions.scan(tracee, &mut state.code, &changed)?;
            self.set_stuck_bits(state, state.code.stuck_bits);
        }
        Ok(())
    }

    /// Makes these bits stuck whenever the process reads them, or with `None` releases them.
    pub fn set_stuck_bits(&mut self, state: &mut TranslatorState, stuck_bits: Option<StuckBits>) {
        state.code.stuck_bits = stuck_bits;
        state.code.regions = self.regions.with_stuck_bits(&state.code.regions, stuck_bits.map(StuckBits::kind));
    }

    /// Starts to hash the branches that processes execute, so that different paths can be told apart. This costs some
    /// speed.
    pub fn enable_path_hash(&mut self) {
        self.cache.flush();
        self.cache.instrumentation.hash_path = true;
    }

    /// Sets the branches at which
    /// [`TranslatorStopCondition::before_sync_point`](crate::TranslatorStopCondition::before_sync_point) stops a
    /// process.
    pub fn set_sync_points(&mut self, sync_points: Vec<GoldenComparisonPoint>) {
        self.cache.flush();
        self.cache.instrumentation.sync_points = sync_points;
    }

    /// Starts to record which instructions are executed. This costs some speed.
    pub fn record_coverage(&mut self) {
        self.cache.flush();
        self.coverage = Some(BTreeMap::new());
    }

    /// Forgets the coverage that has been recorded so far.
    pub fn clear_coverage(&mut self) {
        self.coverage.iter_mut().for_each(BTreeMap::clear);
    }

    /// Stops recording coverage, and returns what was recorded in each mapping. Generated code is left out.
    pub fn take_coverage(&mut self) -> Vec<CoveredMapping> {
        self.cache.flush();
        let describe = |(id, coverage)| {
            let region = &self.regions[id];
            Some(CoveredMapping {
                mapping: region.mapping.clone()?,
                is_executable_file: region.is_executable_file,
                coverage,
            })
        };
        self.coverage.take().into_iter().flatten().filter_map(describe).collect()
    }

    /// Starts to track the memory accesses of programs that are attached afterwards, which makes them several times
    /// slower. Returns false if the processor lacks BMI2, or the translator only single-steps.
    pub fn start_tracking_accesses(&mut self) -> Result<bool> {
        if !is_x86_feature_detected!("bmi2") || !self.translating {
            return Ok(false);
        }
        self.shadow = Some(AccessTrackingMemory::new()?);
        self.cache.flush();
        self.cache.set_slot(layout::SHADOW_BITS, SHADOW_BITS);
        self.cache.instrumentation.counted_branches = Some(IndexSet::new());
        Ok(true)
    }

    /// Returns the words that instructions have accessed since the last call, and the address and execution count of
    /// each branch that ran. The caller has to add the memory that system calls and signals accessed.
    pub fn take_accesses(&mut self) -> Result<(AccessedWordSet, Vec<(u64, u64)>)> {
        let instrumentation = &mut self.cache.instrumentation;
        let (Some(shadow), Some(branches)) = (&mut self.shadow, &instrumentation.counted_branches) else {
            bail!("memory accesses are not being tracked");
        };
        let (accessed, counts) = shadow.take(branches)?;
        Ok((accessed, instrumentation.branch_profile.learn(counts)))
    }

    /// Unmaps the shadow memory from a process whose accesses were tracked, which makes it like any other process.
    pub fn remove_shadow(tracee: &mut Tracee) -> Result<()> {
        tracee.checked_syscall(libc::SYS_munmap, &[layout::SHADOW, layout::SHADOW_SIZE]).map(drop)
    }

    pub fn stop_tracking_accesses(&mut self) {
        self.cache.flush();
        self.shadow = None;
        self.cache.instrumentation.counted_branches = None;
    }
}
