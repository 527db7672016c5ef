//! The translator's main loop, which sends a process into the code cache and restores its native state when it stops.

use crate::cache::{TranslatedTraceExitId, TranslatedTraceId};
use crate::counter::{InstructionAndSiteCounts, InstructionCounterBaseline, TraceInstructionCounts};
use crate::instruction::DecodedX86Instruction;
use crate::stop::{TranslatorStopCondition, TranslatorStopReason};
use crate::stuck_bits::StuckBits;
use crate::switch_points::SwitchPoint;
use crate::trace::{TranslatedRegisterFixup, TranslatedTraceExitKind};
use crate::translator::{Translator, TranslatorState};
use crate::{inline_calls, inline_switches, layout, string_log};
use anyhow::{Context, Result};
use linux::tracee::{GeneralPurposeRegisters, TRAP_SYSCALL, Tracee, TraceeStop};

/// The number of bits in a canonical user-space address.
const USER_ADDRESS_BITS: u32 = 47;

/// What the translator's main loop does next, after a process has left the code cache.
enum TranslatorDispatchAction {
    Report(TranslatorStopReason),
    /// Continue, and link this exit to the next trace so that taking it does not stop the process again.
    Link(TranslatedTraceExitId),
    /// Single-step the next instruction in the program's own code.
    Step,
    Continue,
}

impl Translator {
    /// Runs a process until it reaches `until` or needs the caller's attention.
    pub fn run(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        until: TranslatorStopCondition,
    ) -> Result<TranslatorStopReason> {
        // A process that was given up while it ran may have written to these slots since they were revoked.
        inline_switches::revoke(&mut self.cache);
        self.cache.set_slot(layout::MAY_ANSWER_CALLS, 0);
        self.run_as_granted(tracee, state, until)
    }

    /// Runs a process with whatever inline calls and switches it has been granted.
    pub(crate) fn run_as_granted(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        until: TranslatorStopCondition,
    ) -> Result<TranslatorStopReason> {
        if self.is_in_skipped_loop(tracee, state) {
            state.count.instructions = state.count.instructions.max(until.instructions);
        }
        let mut next = TranslatorDispatchAction::Continue;
        loop {
            let has_switched = inline_switches::switches_made(&self.cache) > 0;
            if state.count.instructions >= until.instructions && !has_switched {
                return Ok(TranslatorStopReason::Reached);
            }
            if self.cache.is_full() {
                self.cache.flush();
                if matches!(next, TranslatorDispatchAction::Link(_)) {
                    next = TranslatorDispatchAction::Continue;
                }
            }
            self.cache.activate(&state.code);
            let trace = match next {
                TranslatorDispatchAction::Step => None,
                _ if until.single_step => None,
                _ => self.trace_at(tracee, state)?,
            };
            if let (TranslatorDispatchAction::Link(exit), Some(trace)) = (next, trace) {
                self.cache.link(exit, trace);
            }
            next = match trace {
                _ if has_switched => return Ok(TranslatorStopReason::Switched),
                Some(trace) => self.run_trace(tracee, state, trace, until)?,
                None => {
                    // The instruction may change something that an inline switch would not exchange, or a descriptor.
                    inline_calls::forbid_writes(&mut self.cache);
                    inline_switches::revoke(&mut self.cache);
                    self.step(tracee, state, until)?
                        .map_or(TranslatorDispatchAction::Continue, TranslatorDispatchAction::Report)
                }
            };
            if let TranslatorDispatchAction::Report(event) = next {
                return Ok(event);
            }
        }
    }

    /// Returns the trace that starts at the process's `rip`, or `None` if the instruction there must be single-stepped.
    fn trace_at(&mut self, tracee: &Tracee, state: &TranslatorState) -> Result<Option<TranslatedTraceId>> {
        let GeneralPurposeRegisters { rip, flags, .. } = tracee.registers;
        let Some((region, bounds)) = self.regions.find(&state.code, rip) else { return Ok(None) };
        let region = &self.regions[region];
        let max_length = match self.coverage.as_mut().filter(|_| !region.is_generated()) {
            Some(coverage) => coverage.entry(region.id).or_default().enter_block(tracee, state.count.instructions)?,
            None => TraceInstructionCounts::MAX_LENGTH,
        };
        if !self.translating || flags & GeneralPurposeRegisters::TRAP_FLAG != 0 || !tracee.registers.is_64_bit() {
            return Ok(None);
        }
        self.cache.get_or_translate(tracee, region, &bounds, max_length)
    }

    /// Runs the process in the code cache from the start of `trace`, and afterwards moves it back to the matching
    /// address in its own code.
    fn run_trace(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        mut trace: TranslatedTraceId,
        until: TranslatorStopCondition,
    ) -> Result<TranslatorDispatchAction> {
        let allowed = self.cache[trace].cost.allowed_length(state.count, until);
        if allowed == 0 {
            return Ok(TranslatorDispatchAction::Report(TranslatorStopReason::Reached));
        }
        let partial = allowed < self.cache[trace].cost.length;
        if partial {
            let (region, bounds) =
                self.regions.find(&state.code, tracee.registers.rip).context("a trace has no code")?;
            trace = self.cache.push_partial(tracee, &self.regions[region], &bounds, allowed)?;
        }
        if let Some(shadow) = &mut self.shadow {
            string_log::clear(&mut self.cache);
            self.cache.set_slot(layout::FS_BASE, tracee.registers.fs_base);
            if self.cache[trace].needs_tracer {
                shadow.record(&DecodedX86Instruction::decode_next(tracee)?, tracee.registers);
            }
        }
        let baseline = InstructionCounterBaseline::new(state.count, until);
        self.cache.set_slot(layout::COUNTER, baseline.charged(self.cache[trace].cost.total()));
        self.cache.set_slot(layout::STOP_AT_SYSCALLS, until.before_syscall.into());
        self.cache.set_slot(layout::STOP_AT_SYNC_POINTS, until.before_sync_point.into());
        self.cache.set_slot(layout::PATH_HASH, state.path_hash);
        self.cache.set_slot(layout::PAUSES_LEFT, state.pauses_left);
        self.cache.set_slot(layout::SWITCH_POINTS_TO_PASS, state.switch_points_to_pass);
        for (slot, value) in state.code.stuck_bits.into_iter().flat_map(StuckBits::slots) {
            self.cache.set_slot(slot, value);
        }
        tracee.registers.rip = self.cache[trace].body;
        let stop = tracee.resume()?;
        if let Some(shadow) = &mut self.shadow {
            string_log::accessed_ranges(&self.cache).for_each(|bytes| shadow.record_range(bytes));
        }
        let baseline = inline_switches::count_turns(baseline, &self.cache);
        self.turn_start = baseline.start().instructions;
        let next = match stop {
            stop @ (TraceeStop::Blocked | TraceeStop::LimitExceeded | TraceeStop::Killed(_)) => {
                state.count = baseline.read(self.cache.slot(layout::COUNTER));
                TranslatorDispatchAction::Report(TranslatorStopReason::Stopped(stop))
            }
            TraceeStop::SyscallEntry { .. } if tracee.registers.rip == self.cache.trap_address() => {
                self.handle_exit(tracee, state, baseline)
            }
            stop => self.handle_interruption(tracee, state, baseline, stop)?,
        };
        state.path_hash = self.cache.slot(layout::PATH_HASH);
        state.pauses_left = self.cache.slot(layout::PAUSES_LEFT);
        state.switch_points_to_pass = self.cache.slot(layout::SWITCH_POINTS_TO_PASS);
        if partial {
            self.cache.pop_partial();
        }
        Ok(if partial && matches!(next, TranslatorDispatchAction::Link(_)) {
            TranslatorDispatchAction::Continue
        } else {
            next
        })
    }

    /// Returns the count after only the first `done` instructions of `trace`, whose whole cost was added to the
    /// counter.
    fn count_at(
        &self,
        baseline: InstructionCounterBaseline,
        trace: TranslatedTraceId,
        done: u8,
    ) -> InstructionAndSiteCounts {
        baseline.read(self.cache.slot(layout::COUNTER).wrapping_sub(self.cache[trace].cost.remaining_after(done)))
    }

    /// Restores the native registers and the count of a process that has trapped through a trace's exit.
    fn handle_exit(
        &self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        baseline: InstructionCounterBaseline,
    ) -> TranslatorDispatchAction {
        debug_assert_eq!(tracee.registers.orig_rax, TRAP_SYSCALL);
        tracee.skip_syscall();
        let registers = &mut tracee.registers;
        [registers.rax, registers.rcx, registers.r11] = layout::TRAP_SPILLS.map(|slot| self.cache.slot(slot));
        let id = TranslatedTraceExitId(self.cache.slot(layout::EXIT_ID) as u32);
        let target = self.cache.slot(layout::BRANCH_TARGET);
        if id.0 == inline_switches::SWITCH_EXIT {
            registers.rip = target;
            state.count = baseline.start();
            return TranslatorDispatchAction::Link(id);
        }
        let (trace, exit) = self.cache.exit(id);
        let (rip, done, next) = match exit.kind {
            TranslatedTraceExitKind::Direct { .. } => (exit.pc, exit.executed, TranslatorDispatchAction::Link(id)),
            TranslatedTraceExitKind::Expired | TranslatedTraceExitKind::Outdated | TranslatedTraceExitKind::LogFull => {
                (exit.pc, exit.executed, TranslatorDispatchAction::Continue)
            }
            TranslatedTraceExitKind::Spinning => {
                (exit.pc, exit.executed, TranslatorDispatchAction::Report(TranslatorStopReason::Spinning))
            }
            TranslatedTraceExitKind::BeforeSyscall => {
                (exit.pc, exit.executed, TranslatorDispatchAction::Report(TranslatorStopReason::BeforeSyscall))
            }
            TranslatedTraceExitKind::SwitchAtAccess(site) => {
                let address = self.cache.slot(layout::ACCESS_ADDRESS);
                let point = site.map_or(SwitchPoint::LogFull, |site| SwitchPoint::Access { site, address });
                (exit.pc, exit.executed, TranslatorDispatchAction::Report(TranslatorStopReason::SwitchPoint(point)))
            }
            TranslatedTraceExitKind::SwitchAtSyscall => {
                let reason = TranslatorStopReason::SwitchPoint(SwitchPoint::Syscall);
                (exit.pc, exit.executed, TranslatorDispatchAction::Report(reason))
            }
            TranslatedTraceExitKind::Indirect { stack_change } if target >> USER_ADDRESS_BITS != 0 => {
                // A branch to a non-canonical address may fault on the branch itself, so undo it and let the processor
                // decide.
                registers.rsp = registers.rsp.wrapping_add_signed((-stack_change).into());
                (exit.pc, exit.executed - 1, TranslatorDispatchAction::Step)
            }
            TranslatedTraceExitKind::Indirect { .. } => (target, exit.executed, TranslatorDispatchAction::Link(id)),
        };
        registers.rip = rip;
        state.count = self.count_at(baseline, trace, done);
        next
    }

    fn restore_rax_and_rcx(&self, registers: &mut GeneralPurposeRegisters) {
        [registers.rax, registers.rcx] = [layout::SPILLED_RAX, layout::SPILL].map(|slot| self.cache.slot(slot));
    }

    /// Restores the native registers and the count of a process that a signal or a traced system call stopped in the
    /// middle of a trace.
    fn handle_interruption(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        baseline: InstructionCounterBaseline,
        stop: TraceeStop,
    ) -> Result<TranslatorDispatchAction> {
        let cache_address = tracee.registers.rip;
        let (trace, stop_point) = self
            .cache
            .stop_point(cache_address)
            .with_context(|| format!("the translator lost its place at {cache_address:#x}: {stop:?}"))?;
        let native = self.cache[trace].start.wrapping_add_signed(stop_point.native_offset);
        tracee.registers.rip = native;
        state.count = self.count_at(baseline, trace, stop_point.executed);
        match stop_point.fixup {
            TranslatedRegisterFixup::Nothing => {}
            TranslatedRegisterFixup::Restore(register) => {
                *tracee.registers.general_mut(register.into()) = self.cache.slot(layout::SPILL)
            }
            TranslatedRegisterFixup::ReturnAddress => tracee.registers.rcx = native,
            // The word with the stuck bits has been unmapped or made read-only, so there is nothing left to force.
            TranslatedRegisterFixup::StuckMemory => {
                self.restore_rax_and_rcx(&mut tracee.registers);
                self.set_stuck_bits(state, None);
                return Ok(TranslatorDispatchAction::Continue);
            }
            // Whether the program itself faults here is for the processor to say.
            TranslatedRegisterFixup::UnreadableSource => {
                self.restore_rax_and_rcx(&mut tracee.registers);
                return Ok(TranslatorDispatchAction::Step);
            }
        }
        if let TraceeStop::Signal(_) = stop {
            let mut details = tracee.signal_info()?;
            if !details.is_user_sent() && details.address() == cache_address {
                details.set_address(native);
                tracee.set_signal_info(&details)?;
            }
        }
        Ok(TranslatorDispatchAction::Report(TranslatorStopReason::Stopped(stop)))
    }
}
