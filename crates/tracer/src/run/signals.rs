//! Signals in exact mode. A signal that would kill the process is never delivered, so that the process's state can
//! still be inspected.

use super::{ExactModeRun, HangReason, ProgramTermination};
use crate::kernel::VIRTUAL_PID;
use crate::x86_64;
use anyhow::Result;
use libc::*;
use linux::status::ProcStatus;
use translator::Translator;

impl ExactModeRun {
    /// Delivers a pending signal now. A fork would lose it, and the point of a later delivery would depend on whether
    /// the run is translated.
    pub(super) fn deliver_pending_signal(&mut self, translator: &mut Translator) -> Result<Option<ProgramTermination>> {
        let is_ready = |status: ProcStatus| {
            let pending = status.number("SigPnd", 16)? | status.number("ShdPnd", 16)?;
            Ok::<_, anyhow::Error>(pending & !status.number("SigBlk", 16)? != 0)
        };
        if !self.tracee.has_pending_signal()? || !is_ready(ProcStatus::for_pid(self.tracee.pid())?)? {
            return Ok(None);
        }
        let stop = self.tracee.resume()?;
        self.handle_stop(stop, translator)
    }

    /// Handles a signal stop: emulates a trapped instruction, enters the program's handler, ignores the signal, or ends
    /// the run.
    pub(super) fn handle_signal(
        &mut self,
        signal: i32,
        translator: &mut Translator,
    ) -> Result<Option<ProgramTermination>> {
        let mut details = self.tracee.signal_info()?;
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
        if status.has_signal("SigCgt", signal)? {
            if details.is_user_sent() {
                details.set_sender(VIRTUAL_PID);
                self.tracee.set_signal_info(&details)?;
            }
            self.signals_handled += 1;
            self.memory_faults.record_delivery(signal, details.code());
            return match self.tracee.enter_handler(signal)? {
                Some(stop) => self.handle_stop(stop, translator),
                None => Ok(None),
            };
        }
        if !status.has_signal("SigIgn", signal)? && !matches!(signal, SIGCHLD | SIGCONT | SIGURG | SIGWINCH) {
            return Ok(Some(ProgramTermination::from_unhandled_signal(signal, details.code())));
        }
        // The kernel would restart the call by stepping back from wherever the translator sends the process next.
        x86_64::restart_interrupted_syscall(&mut self.tracee.registers);
        self.tracee.skip_syscall();
        Ok(None)
    }
}
