//! Signals. One that would end the process is never delivered, so that its state can still be looked at.

use super::{Ending, Hang, Run};
use crate::kernel::PID;
use anyhow::Result;
use clock::{Clock, Instruction};
use libc::*;
use linux::status::Status;

impl Run {
    /// Lets a pending signal arrive now. It would be lost to a fork, and where it came later would depend on the clock.
    pub(super) fn take_ready_signal(&mut self, clock: &mut Clock) -> Result<Option<Ending>> {
        let is_ready = |status: Status| {
            let pending = status.number("SigPnd", 16)? | status.number("ShdPnd", 16)?;
            Ok::<_, anyhow::Error>(pending & !status.number("SigBlk", 16)? != 0)
        };
        if !self.tracee.has_pending_signal()? || !is_ready(Status::of(self.tracee.pid())?)? {
            return Ok(None);
        }
        let stop = self.tracee.resume()?;
        self.serve(stop, clock)
    }

    pub(super) fn serve_signal(&mut self, signal: i32, clock: &mut Clock) -> Result<Option<Ending>> {
        let mut details = self.tracee.signal_details()?;
        if (signal, details.code()) == (SIGSEGV, SI_KERNEL)
            && let Some(query) = Instruction::next_of(&self.tracee)?.query()
        {
            return self.answer(query).map(|()| None);
        }
        if signal == SIGXFSZ && !self.kernel.limits_own_files(self.tracee.pid()) {
            return Ok(Some(Ending::Hang(Hang::Output)));
        }
        self.stops += 1;
        if let Some(fault) = self.fault.as_mut().filter(|_| signal == SIGTRAP)
            && fault.take_breakpoint(&mut self.tracee)?
        {
            return Ok(None);
        }
        let status = Status::of(self.tracee.pid())?;
        if status.has_signal("SigCgt", signal)? {
            if details.was_sent() {
                details.set_sender(PID);
                self.tracee.set_signal_details(&details)?;
            }
            self.signals += 1;
            return self.tracee.enter_handler(signal)?.map_or(Ok(None), |stop| self.serve(stop, clock));
        }
        if !status.has_signal("SigIgn", signal)? && !matches!(signal, SIGCHLD | SIGCONT | SIGURG | SIGWINCH) {
            return Ok(Some(Ending::by_default_action(signal, details.code())));
        }
        // The kernel would step back from wherever the clock sends the process next.
        let registers = &mut self.tracee.registers;
        if registers.is_in_interrupted_call() {
            (registers.rax, registers.rip) = (registers.orig_rax, registers.rip - 2);
        }
        self.tracee.skip_call();
        Ok(None)
    }
}
