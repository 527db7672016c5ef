//! A dynamic binary translator that counts the instructions of a traced x86-64 process exactly, without hardware
//! performance counters.
//!
//! The process runs copies of its code from a code cache, and the copies count instructions as they go. Registers, the
//! stack and return addresses keep their native values. Whenever [`Translator::run`] returns, the process is at an
//! address in its own code, so it can be forked, corrupted or left to run natively at any instruction.
//!
//! The translator can also force stuck bits, record coverage, hash the control-flow path and track memory accesses.
//! This crate also decodes x86-64 for the fault models: register operands, memory transfers and code mutations.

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

/// The translator's state for one process, such as its instruction count. A forked process starts with a copy.
#[derive(Clone, Default)]
pub struct TranslatorState {
    pub count: InstructionCount,
    /// The number of instructions that were single-stepped because they lie in writable or shared memory, as a JIT
    /// compiler's code does.
    pub generated_instructions: u64,
    /// A hash of the branches that the process has executed, if [`Translator::enable_path_hash`] was called.
    pub path_hash: u64,
    regions: Rc<[CodeRegionId]>,
    stuck_bits: Option<StuckBits>,
}

impl TranslatorState {
    /// Returns whether the process has stuck bits, which stay stuck only while it runs under the translator.
    pub fn has_stuck_bits(&self) -> bool {
        self.stuck_bits.is_some()
    }
}

/// The limits at which [`Translator::run`] stops a process. It stops at whichever it reaches first.
#[derive(Clone, Copy)]
pub struct StopCondition {
    /// Stop when the process has executed this many instructions in all.
    pub instructions: u64,
    /// Stop just before the [fault site](crate::FaultSiteFilter) with this number, counted from 0.
    pub site: u64,
    /// Stop just before any system call.
    pub before_syscall: bool,
    /// Stop just before any [sync point](crate::SyncPoint), and report it as [`TranslatorEvent::BeforeSyscall`].
    pub before_sync_point: bool,
    /// Single-step every instruction, which is slow, so that it is fetched from the program's current memory and not
    /// from the code cache.
    pub single_step: bool,
}

impl StopCondition {
    /// The condition that never stops a process, so that it runs to its end.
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

/// The reason why [`Translator::run`](crate::Translator::run) returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TranslatorEvent {
    /// The process has reached the instruction count or the fault site at which it was to stop.
    Reached,
    /// The next instruction is a system call or a sync point.
    BeforeSyscall,
    /// The next instruction must be emulated. It has been counted, and the caller has to set its result and advance
    /// `rip`.
    Emulate(EmulatedInstruction),
    /// The process has executed `xgetbv`, so `rax` shows which register sets the real processor has.
    Xgetbv,
    /// The process stopped for a system call or a signal, or ended. The system call has been counted, but an
    /// instruction that faulted has not.
    Stopped(TraceeStop),
    /// The process has single-stepped through so much generated code that the caller should decide whether to go on.
    SteppingGeneratedCode,
}

/// A dynamic binary translator that runs traced processes for exact numbers of instructions. It serves any number of
/// processes, one at a time, and they share its translations.
pub struct Translator {
    cache: CodeCache,
    regions: CodeRegionTable,
    translating: bool,
    coverage: Option<InstructionCoverage>,
    shadow: Option<access_tracking::ShadowMemory>,
}

/// What the translator's main loop does next, after a process has left the code cache.
enum DispatchAction {
    Report(TranslatorEvent),
    /// Continue, and link this exit to the next trace so that taking it does not stop the process again.
    Link(TraceExitId),
    /// Single-step the next instruction in the program's own code.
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
        self.coverage = self.coverage.take().map(|_| InstructionCoverage::default());
        self.cache.map_into(tracee)?;
        self.shadow.iter().try_for_each(|shadow| shadow.map_into(tracee))?;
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

    /// Sets the branches at which [`StopCondition::before_sync_point`](crate::StopCondition::before_sync_point) stops a
    /// process.
    pub fn set_sync_points(&mut self, sync_points: Vec<SyncPoint>) {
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

    /// Runs a process until it reaches `until` or needs the caller's attention.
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

    /// Returns the trace that starts at the process's `rip`, or `None` if the instruction there must be single-stepped.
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

    /// Runs the process in the code cache from the start of `trace`, and afterwards moves it back to the matching
    /// address in its own code.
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

    /// Returns the count after only the first `done` instructions of `trace`, whose whole cost was added to the
    /// counter.
    fn count_at(&self, armed: ArmedCounter, trace: TraceId, done: u8) -> InstructionCount {
        armed.read(self.cache.slot(layout::COUNTER).wrapping_sub(self.cache[trace].weights.remaining_after(done)))
    }

    /// Restores the native registers and the count of a process that has trapped through a trace's exit.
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
                // A branch to a non-canonical address may fault on the branch itself, so undo it and let the processor
                // decide.
                registers.rsp = registers.rsp.wrapping_add_signed((-stack_change).into());
                (exit.pc, exit.executed - 1, DispatchAction::Step)
            }
            TraceExitKind::Indirect { .. } => (target, exit.executed, DispatchAction::Link(id)),
        };
        registers.rip = rip;
        state.count = self.count_at(armed, trace, done);
        next
    }

    /// Restores the native registers and the count of a process that a signal or a traced system call stopped in the
    /// middle of a trace.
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
            // The word with the stuck bits has been unmapped or made read-only, so there is nothing left to force.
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
