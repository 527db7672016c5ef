//! Delivers signals in exact mode. A signal that would kill or stop a process never reaches it, so that the tracer
//! decides what follows, and can still inspect the process.

use super::{ExactModeRun, HangReason, ProgramTermination};
use crate::kernel::is_ignored_by_default;
use crate::x86_64;
use anyhow::Result;
use libc::*;
use linux::status::ProcStatus;
use scheduler::signal_bit;
use translator::Translator;

impl ExactModeRun {
    /// Whether a signal may be waiting for the current thread, which must not have exited.
    pub(super) fn has_signal_to_deliver(&self) -> bool {
        let tasks = &self.kernel.tasks;
        self.kernel.may_have_real_signal
            || !tasks.current_thread().pending.is_empty()
            || !tasks.current_process().pending.is_empty()
    }

    /// Hands the current thread's pending signals to the real kernel, and delivers one that is not blocked now. The
    /// point of a later delivery would depend on whether the run is translated.
    pub(super) fn deliver_signals(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        if !self.has_signal_to_deliver() {
            return Ok(None);
        }
        if let Some(info) = self.kernel.tasks.take_signal(signal_bit(SIGKILL) | signal_bit(SIGSTOP)) {
            return self.take_default_action(info.signal(), info.code());
        }
        self.kernel.queue_pending_signals(&mut self.tracee)?;
        self.kernel.may_have_real_signal = false;
        let is_ready = |status: ProcStatus| {
            let pending = status.number("SigPnd", 16)? | status.number("ShdPnd", 16)?;
            Ok::<_, anyhow::Error>(pending & !status.number("SigBlk", 16)? != 0)
        };
        if !self.tracee.has_pending_signal()? || !is_ready(ProcStatus::for_pid(self.tracee.pid())?)? {
            return self.restore_signal_mask().map(|()| None);
        }
        let stop = self.tracee.resume()?;
        self.handle_stop(stop, translator)
    }

    /// Ends the temporary mask of a call that a signal has interrupted, if no handler has run.
    fn restore_signal_mask(&mut self) -> Result<()> {
        self.kernel.mask_after_signal.take().map_or(Ok(()), |mask| self.tracee.set_signal_mask(mask))
    }

    /// Handles a signal stop: emulates a trapped instruction, enters the program's handler, ignores the signal, or stops
    /// or ends the process.
    pub(super) fn handle_signal(
        &mut self,
        signal: i32,
        translator: &mut Translator,
    ) -> Result<Option<ProgramTermination>> {
        let details = self.tracee.signal_info()?;
        if let Some(emulated) = x86_64::trapped_instruction(&self.tracee, signal, details.code())? {
            return self.emulate_instruction(emulated).map(|()| None);
        }
        if signal == SIGXFSZ && !self.kernel.has_own_file_size_limit(self.tracee.pid()) {
            return Ok(Some(ProgramTermination::Hang(HangReason::Output)));
        }
        self.stops += 1;
        if let Some(fault) = self.fault.as_mut().filter(|_| signal == SIGTRAP)
            && fault.handle_breakpoint(&mut self.tracee)?
        {
            return Ok(None);
        }
        let status = ProcStatus::for_pid(self.tracee.pid())?;
        let is_breakpoint = signal == SIGTRAP && self.debugged_process.is_some();
        if status.has_signal("SigCgt", signal)? && !is_breakpoint {
            self.tracee.set_signal_info(&self.kernel.with_virtual_sender(details))?;
            self.signals_handled += 1;
            self.memory_faults.record_delivery(signal, details.code());
            if let Some(stop) = self.tracee.enter_handler(signal)? {
                return self.handle_stop(stop, translator);
            }
            if let Some(mask) = self.kernel.mask_after_signal.take() {
                self.tracee.write_words(x86_64::saved_signal_mask_address(&self.tracee.registers), &[mask])?;
            }
            self.kernel.may_have_real_signal = true;
            return Ok(None);
        }
        // The kernel would restart the call by stepping back from wherever the translator sends the process next.
        x86_64::restart_interrupted_syscall(&mut self.tracee.registers);
        self.tracee.skip_syscall();
        if status.has_signal("SigIgn", signal)? || is_ignored_by_default(signal) {
            self.kernel.may_have_real_signal = true;
            return Ok(None);
        }
        self.take_default_action(signal, details.code())
    }

    fn take_default_action(&mut self, signal: i32, code: i32) -> Result<Option<ProgramTermination>> {
        if !matches!(signal, SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU) {
            return self.end_process(ProgramTermination::Signal { number: signal, code });
        }
        self.restore_signal_mask()?;
        self.kernel.tasks.stop_current_process(signal);
        Ok(None)
    }
}
