//! An exact instruction clock for a traced x86-64 process, with no hardware counters.
//!
//! The process runs copies of its code from a [cache](cache) that counts as it goes. Its registers, stack and
//! return addresses stay as they are natively, and whenever [`Clock::run`] returns it stands at a native address,
//! so it can be forked, corrupted or let go at any instruction.

#![forbid(unsafe_code)]

mod access_tracking;
mod cache;
mod counter;
mod coverage;
mod emit;
mod instruction;
mod layout;
mod mutations;
mod operands;
mod regions;
mod step;
mod stuck_bits;
mod transfers;
mod translate;
mod word;

pub use access_tracking::AccessedWordSet;
pub use counter::InstructionCount;
pub use coverage::{CoveredInstruction, InstructionCoverage};
pub use instruction::{DecodedInstruction, EmulatedInstruction};
pub use mutations::CodeMutation;
pub use operands::{OperandAccess, RegisterId, RegisterOperand};
pub use regions::{FaultSiteFilter, ScopeResolver};
pub use stuck_bits::StuckBits;
pub use transfers::MemoryTransfer;
pub use translate::SyncPoint;
pub use word::StateWord;

use anyhow::{Context, Result};
use cache::{CodeCache, TraceExitId, TraceId};
use counter::{ArmedCounter, TraceCost};
use linux::tracee::{Registers, TRAP_SYSCALL, Tracee, TraceeStop};
use regions::{CodeRegionId, CodeRegionTable};
use std::ops::Range;
use std::rc::Rc;
use translate::{RegisterFixup, TraceExitKind};

/// What the clock knows of one process. A fork takes a copy.
#[derive(Clone, Default)]
pub struct TranslatorState {
    pub count: InstructionCount,
    /// Instructions executed from memory that can change at any time, one costly step each.
    pub generated_instructions: u64,
    /// After [`Clock::sign_paths`], a hash of the branches that were passed.
    pub path_hash: u64,
    regions: Rc<[CodeRegionId]>,
    stuck_bits: Option<StuckBits>,
}

impl TranslatorState {
    /// Whether the process has stuck bits, which only the clock keeps so.
    pub fn has_stuck_bits(&self) -> bool {
        self.stuck_bits.is_some()
    }
}

/// Where to stop, whichever comes first.
#[derive(Clone, Copy)]
pub struct StopCondition {
    /// When this many instructions have been executed.
    pub instructions: u64,
    /// Just before the [site](Sites) with this number, from 0.
    pub site: u64,
    /// Just before any system call.
    pub before_syscall: bool,
    /// Just before any landmark too, which is then reported as a system call would be.
    pub before_sync_point: bool,
    /// Instructions are fetched from the program's memory as it is now, a costly step each.
    pub single_step: bool,
}

impl StopCondition {
    pub const END: Self = Self {
        instructions: u64::MAX,
        site: u64::MAX,
        before_syscall: false,
        before_sync_point: false,
        single_step: false,
    };

    pub fn instructions(instructions: u64) -> Self {
        Self { instructions, ..Self::END }
    }

    pub fn site(site: u64) -> Self {
        Self { site, ..Self::END }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TranslatorEvent {
    Reached,
    /// The next instruction is a system call or a landmark.
    BeforeSyscall,
    /// The instruction has been counted. The caller gives the answer and moves past it.
    Emulate(EmulatedInstruction),
    /// `xgetbv` has been executed, and `rax` tells which sets of registers the real processor has.
    Xgetbv,
    /// A call that stopped the process has been counted; an instruction that faulted has not.
    Stopped(TraceeStop),
    /// Generated code has run for long enough that the caller should decide whether to go on.
    SteppingGeneratedCode,
}

/// One clock serves any number of processes, one at a time, and they share its translations.
pub struct Translator {
    cache: CodeCache,
    regions: CodeRegionTable,
    translating: bool,
    coverage: Option<InstructionCoverage>,
    shadow: Option<access_tracking::ShadowMemory>,
}

/// What to do after a stay in the cache.
enum DispatchAction {
    Report(TranslatorEvent),
    /// Go on, and let this exit lead straight there in future.
    Link(TraceExitId),
    Step,
    Continue,
}

impl Translator {
    pub fn new(sites: FaultSiteFilter) -> Result<Self> {
        Ok(Self {
            cache: CodeCache::new()?,
            regions: CodeRegionTable::new(sites),
            translating: true,
            coverage: None,
            shadow: None,
        })
    }

    /// The reference for the real clock: it single-steps every instruction where it is, thousands of times slower.
    pub fn single_stepping(sites: FaultSiteFilter) -> Result<Self> {
        Ok(Self { translating: false, ..Self::new(sites)? })
    }

    /// Prepares a program that has just been loaded and has its gadget. Its filter must trace every call from the
    /// tool's area that changes mappings, and `rt_sigreturn`.
    pub fn attach(&mut self, tracee: &mut Tracee, state: &mut TranslatorState) -> Result<()> {
        // What an earlier program of the same process executed is gone with it.
        self.coverage = self.coverage.take().map(|_| InstructionCoverage::default());
        self.cache.map_into(tracee)?;
        self.shadow.iter().try_for_each(|shadow| shadow.map_into(tracee))?;
        self.remap(tracee, state, 0..u64::MAX, true)
    }

    /// Takes note that the mappings in `changed` are new, gone or protected differently.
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

    /// From now on the process finds these bits stuck whenever it looks at them.
    pub fn set_stuck_bits(&mut self, state: &mut TranslatorState, stuck_bits: Option<StuckBits>) {
        state.stuck_bits = stuck_bits;
        state.regions = self.regions.with_stuck_bits(&state.regions, stuck_bits.map(StuckBits::kind));
    }

    /// From now on two processes that take different paths can be told apart, at some cost in speed.
    pub fn enable_path_hash(&mut self) {
        self.cache.flush();
        self.cache.instrumentation.hash_path = true;
    }

    /// Makes these branches [landmarks](Until::next_landmark).
    pub fn set_sync_points(&mut self, sync_points: Vec<SyncPoint>) {
        self.cache.flush();
        self.cache.instrumentation.sync_points = sync_points;
    }

    /// Notes from now on which instructions are executed, at some cost in speed.
    pub fn record_coverage(&mut self) {
        self.cache.flush();
        self.coverage = Some(InstructionCoverage::default());
    }

    pub fn take_coverage(&mut self) -> InstructionCoverage {
        self.cache.flush();
        self.coverage.take().unwrap_or_default()
    }

    pub fn run(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        until: StopCondition,
    ) -> Result<TranslatorEvent> {
        let mut next = DispatchAction::Continue;
        loop {
            if state.count.instructions >= until.instructions {
                return Ok(TranslatorEvent::Reached);
            }
            if self.cache.is_full() {
                self.cache.flush();
                next = if matches!(next, DispatchAction::Link(_)) { DispatchAction::Continue } else { next };
            }
            self.cache.activate(&state.regions);
            let trace = match next {
                DispatchAction::Step => None,
                _ if until.single_step => None,
                _ => self.trace_at(tracee, state)?,
            };
            next = match trace {
                Some(trace) => {
                    if let DispatchAction::Link(exit) = next {
                        self.cache.link(exit, trace);
                    }
                    self.run_trace(tracee, state, trace, until)?
                }
                None => self.step(tracee, state, until)?.map_or(DispatchAction::Continue, DispatchAction::Report),
            };
            if let DispatchAction::Report(event) = next {
                return Ok(event);
            }
        }
    }

    /// The translation of the code where the process stands, unless it has to be stepped.
    fn trace_at(&mut self, tracee: &Tracee, state: &TranslatorState) -> Result<Option<TraceId>> {
        let Registers { rip, flags, .. } = tracee.registers;
        let block = self.coverage.as_mut().map(|coverage| coverage.enter_block(tracee, state.count.instructions));
        let max_length = block.unwrap_or(Ok(TraceCost::MAX_LENGTH))?;
        if !self.translating || flags & Registers::TRAP_FLAG != 0 || !tracee.registers.is_64_bit() {
            return Ok(None);
        }
        match self.regions.find(&state.regions, rip) {
            Some(region) => self.cache.get_or_translate(tracee, &self.regions[region], max_length),
            None => Ok(None),
        }
    }

    /// Runs in the cache from the start of `trace`, and brings the process back to a native address.
    fn run_trace(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        mut trace: TraceId,
        until: StopCondition,
    ) -> Result<DispatchAction> {
        let allowed = self.cache[trace].weights.allowed_length(state.count, until);
        if allowed == 0 {
            return Ok(DispatchAction::Report(TranslatorEvent::Reached));
        }
        let partial = allowed < self.cache[trace].weights.length;
        if partial {
            let region = &self.regions[self.cache[trace].region];
            trace = self.cache.push_partial(tracee, region, allowed)?;
        }
        if let Some(shadow) = &mut self.shadow {
            self.cache.set_slot(layout::FS_BASE, tracee.registers.fs_base);
            if self.cache[trace].needs_tracer {
                shadow.record(&DecodedInstruction::decode_next(tracee)?, tracee.registers);
            }
        }
        let armed = ArmedCounter::new(state.count, until);
        self.cache.set_slot(layout::COUNTER, armed.charged(self.cache[trace].weights.total()));
        self.cache.set_slot(layout::STOP_AT_SYSCALLS, until.before_syscall.into());
        self.cache.set_slot(layout::STOP_AT_SYNC_POINTS, until.before_sync_point.into());
        self.cache.set_slot(layout::PATH_HASH, state.path_hash);
        for (slot, value) in state.stuck_bits.into_iter().flat_map(StuckBits::slots) {
            self.cache.set_slot(slot, value);
        }
        tracee.registers.rip = self.cache[trace].body;
        let next = match tracee.resume()? {
            stop @ (TraceeStop::Blocked | TraceeStop::LimitExceeded | TraceeStop::Killed(_)) => {
                state.count = armed.read(self.cache.slot(layout::COUNTER));
                DispatchAction::Report(TranslatorEvent::Stopped(stop))
            }
            TraceeStop::SyscallEntry { .. } if tracee.registers.rip == self.cache.trap_address() => {
                self.handle_exit(tracee, state, armed)
            }
            stop => self.handle_interruption(tracee, state, armed, stop)?,
        };
        state.path_hash = self.cache.slot(layout::PATH_HASH);
        if partial {
            self.cache.pop_partial();
        }
        Ok(if partial && matches!(next, DispatchAction::Link(_)) { DispatchAction::Continue } else { next })
    }

    /// The count when only the first `done` instructions of `trace`, which was charged in full, have been executed.
    fn count_at(&self, armed: ArmedCounter, trace: TraceId, done: u8) -> InstructionCount {
        armed.read(self.cache.slot(layout::COUNTER).wrapping_sub(self.cache[trace].weights.remaining_after(done)))
    }

    fn handle_exit(&self, tracee: &mut Tracee, state: &mut TranslatorState, armed: ArmedCounter) -> DispatchAction {
        debug_assert_eq!(tracee.registers.orig_rax, TRAP_SYSCALL);
        tracee.skip_syscall();
        let registers = &mut tracee.registers;
        [registers.rax, registers.rcx, registers.r11] = layout::TRAP_SPILLS.map(|slot| self.cache.slot(slot));
        let id = TraceExitId(self.cache.slot(layout::EXIT_ID) as u32);
        let (trace, exit) = self.cache.exit(id);
        let target = self.cache.slot(layout::BRANCH_TARGET);
        let (rip, done, next) = match exit.kind {
            TraceExitKind::Direct { .. } => (exit.pc, exit.executed, DispatchAction::Link(id)),
            TraceExitKind::Expired => (exit.pc, exit.executed, DispatchAction::Continue),
            TraceExitKind::BeforeSyscall => {
                (exit.pc, exit.executed, DispatchAction::Report(TranslatorEvent::BeforeSyscall))
            }
            TraceExitKind::Indirect { stack_change } if target >> 47 != 0 => {
                // A branch to an address that is not canonical may itself be what faults: let the processor say.
                registers.rsp = registers.rsp.wrapping_add_signed((-stack_change).into());
                (exit.pc, exit.executed - 1, DispatchAction::Step)
            }
            TraceExitKind::Indirect { .. } => (target, exit.executed, DispatchAction::Link(id)),
        };
        registers.rip = rip;
        state.count = self.count_at(armed, trace, done);
        next
    }

    /// A signal or a traced call came in the middle of a trace.
    fn handle_interruption(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        armed: ArmedCounter,
        stop: TraceeStop,
    ) -> Result<DispatchAction> {
        let cache_address = tracee.registers.rip;
        let (trace, position) = self
            .cache
            .position(cache_address)
            .with_context(|| format!("the clock lost its place at {cache_address:#x}: {stop:?}"))?;
        let native = self.regions[self.cache[trace].region].range.start + u64::from(position.native_offset);
        tracee.registers.rip = native;
        state.count = self.count_at(armed, trace, position.executed);
        match position.fixup {
            RegisterFixup::Nothing => {}
            RegisterFixup::Restore(register) => {
                *tracee.registers.general_mut(register.into()) = self.cache.slot(layout::SPILL)
            }
            RegisterFixup::ReturnAddress => tracee.registers.rcx = native,
            // The memory is gone, or can no longer change.
            RegisterFixup::StuckMemory => {
                let registers = &mut tracee.registers;
                [registers.rax, registers.rcx] = [layout::SPILLED_RAX, layout::SPILL].map(|slot| self.cache.slot(slot));
                self.set_stuck_bits(state, None);
                return Ok(DispatchAction::Continue);
            }
        }
        if let TraceeStop::Signal(_) = stop {
            let mut details = tracee.signal_info()?;
            if !details.is_user_sent() && details.address() == cache_address {
                details.set_address(native);
                tracee.set_signal_info(&details)?;
            }
        }
        Ok(DispatchAction::Report(TranslatorEvent::Stopped(stop)))
    }
}
