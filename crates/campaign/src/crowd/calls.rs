//! The traced system calls of a run in timed mode.

use super::{Crowd, Meddler};
use crate::kernel::{Answer, Call, Journal, Kernel, Tampering};
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::Tracee;
use sandbox::Tree;
use std::time::Instant;
use std::{fmt, mem};

/// The error that ends a run whose file has grown past the cap.
#[derive(Debug)]
pub(super) struct TooMuchOutput;

impl fmt::Display for TooMuchOutput {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("the run wrote too much")
    }
}

impl std::error::Error for TooMuchOutput {}

impl Crowd {
    /// The processes share one kernel, but each has random bytes of its own.
    pub(super) fn with_kernel<T>(
        &mut self,
        id: Pid,
        work: impl FnOnce(&mut Tracee, &mut Kernel, &Tree, Option<&mut Journal>) -> Result<T>,
    ) -> Result<T> {
        self.kernel.random = mem::take(&mut self.parts(id)?.2.random);
        let done = work(self.family.member(id)?, &mut self.kernel, &self.files.tree, self.journal.as_mut());
        self.parts(id)?.2.random = mem::take(&mut self.kernel.random);
        done
    }

    pub(super) fn serve_call(&mut self, id: Pid, foreign: bool, meddler: &mut dyn Meddler) -> Result<()> {
        let (tracee, thread, process) = self.parts(id)?;
        if foreign {
            tracee.skip_call();
            tracee.registers.rax = -libc::ENOSYS as u64;
        }
        if foreign || !process.program.is_absolute() {
            return self.release(id, 0);
        }
        thread.tampering = meddler.before_call(tracee, process)?;
        thread.held_until = thread.tampering.and_then(|tampering| Instant::now().checked_add(tampering.delay?.length));
        if thread.held_until.is_some() { Ok(()) } else { self.perform_call(id, meddler) }
    }

    pub(super) fn perform_call(&mut self, id: Pid, meddler: &mut dyn Meddler) -> Result<()> {
        let (tracee, thread, _) = self.parts(id)?;
        thread.held_until = None;
        let (process, number) = (thread.process, tracee.registers.call_number());
        let tampering = thread.tampering.unwrap_or(Tampering::of(tracee));
        if number == libc::SYS_exit_group {
            self.note_objects(process);
            self.measure_memory();
        }
        let answer = self.with_kernel(id, |tracee, kernel, tree, journal| match tampering {
            Tampering { skips: true, .. } => Ok(Answer::Returns(0)),
            Tampering { arguments, .. } => Call { kernel, tracee, tree, journal, number, arguments }.answer(),
        })?;
        let (tracee, thread, _) = self.parts(id)?;
        match answer {
            Answer::Returns(value) => {
                tracee.skip_call();
                tracee.registers.rax = value as u64;
                self.finish_call(id, meddler)?;
            }
            Answer::InPlaceWith(arguments) => {
                thread.tampering = Some(tampering);
                tracee.registers.set_call_arguments(arguments);
            }
            _ => tracee.registers.set_call_arguments(tampering.arguments),
        }
        self.release(id, 0)
    }

    pub(super) fn finish_call(&mut self, id: Pid, meddler: &mut dyn Meddler) -> Result<()> {
        let (tracee, thread, _) = self.parts(id)?;
        if let Some(tampering) = thread.tampering.take() {
            tampering.finish(tracee)?;
            meddler.after_call(id, tracee.registers.rax as i64);
        }
        Ok(())
    }
}
