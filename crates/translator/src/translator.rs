//! The translator, its state for each process, and the switches for its optional instrumentation.

use crate::access_tracking::{AccessTrackingMemory, AccessedWordSet, SHADOW_BITS};
use crate::cache::CodeCache;
use crate::counter::InstructionAndSiteCounts;
use crate::coverage::InstructionCoverage;
use crate::layout;
use crate::regions::{CodeRegionId, FaultSiteFilter, TranslatorRegionTable};
use crate::stuck_bits::StuckBits;
use crate::trace::GoldenComparisonPoint;
use anyhow::{Result, bail};
use indexmap::IndexSet;
use linux::tracee::Tracee;
use std::ops::Range;
use std::rc::Rc;

/// The translator's state for one process, such as its instruction count. A forked process starts with a copy.
#[derive(Clone, Default)]
pub struct TranslatorState {
    pub count: InstructionAndSiteCounts,
    /// The number of instructions that were single-stepped because they lie in writable or shared memory, as a JIT
    /// compiler's code does.
    pub generated_instructions: u64,
    /// A hash of the branches that the process has executed, if [`Translator::enable_path_hash`] was called.
    pub path_hash: u64,
    pub(crate) regions: Rc<[CodeRegionId]>,
    pub(crate) stuck_bits: Option<StuckBits>,
}

impl TranslatorState {
    /// Returns whether the process has stuck bits, which stay stuck only while it runs under the translator.
    pub fn has_stuck_bits(&self) -> bool {
        self.stuck_bits.is_some()
    }
}

/// A dynamic binary translator that runs traced processes for exact numbers of instructions. It serves any number of
/// processes, one at a time, and they share its translations.
pub struct Translator {
    pub(crate) cache: CodeCache,
    pub(crate) regions: TranslatorRegionTable,
    /// Whether code is translated. If not, every instruction is single-stepped.
    pub(crate) translating: bool,
    pub(crate) coverage: Option<InstructionCoverage>,
    /// The shadow memory, which exists only while memory accesses are tracked.
    pub(crate) shadow: Option<AccessTrackingMemory>,
}

impl Translator {
    pub fn new(sites: FaultSiteFilter) -> Result<Self> {
        Ok(Self {
            cache: CodeCache::new()?,
            regions: TranslatorRegionTable::new(sites),
            translating: true,
            coverage: None,
            shadow: None,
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
        // After an `execve`, the coverage of the process's previous program is meaningless.
        if let Some(coverage) = &mut self.coverage {
            *coverage = InstructionCoverage::default();
        }
        self.cache.map_into(tracee)?;
        if let Some(shadow) = &self.shadow {
            shadow.map_into(tracee)?;
        }
        self.remap(tracee, state, 0..u64::MAX, true)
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
        if executable || self.regions.overlaps(&state.regions, &changed) {
            state.regions = self.regions.scan(tracee, &state.regions, &changed)?;
            self.set_stuck_bits(state, state.stuck_bits);
        }
        Ok(())
    }

    /// Makes these bits stuck whenever the process reads them, or with `None` releases them.
    pub fn set_stuck_bits(&mut self, state: &mut TranslatorState, stuck_bits: Option<StuckBits>) {
        state.stuck_bits = stuck_bits;
        state.regions = self.regions.with_stuck_bits(&state.regions, stuck_bits.map(StuckBits::kind));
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
        self.coverage = Some(InstructionCoverage::default());
    }

    /// Stops recording coverage, and returns what was recorded.
    pub fn take_coverage(&mut self) -> InstructionCoverage {
        self.cache.flush();
        self.coverage.take().unwrap_or_default()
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
        match (&mut self.shadow, &self.cache.instrumentation.counted_branches) {
            (Some(shadow), Some(branches)) => shadow.take(branches),
            _ => bail!("memory accesses are not being tracked"),
        }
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
