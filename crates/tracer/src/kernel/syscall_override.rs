//! A change to one system call. Afterwards the program finds its registers and its memory as it left them.

use anyhow::Result;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SyscallDelay {
    pub length: Duration,
    /// Otherwise only timers and the clocks that measure durations go on.
    pub moves_date: bool,
}

#[derive(Clone, Copy)]
pub struct SyscallOverride {
    /// What the kernel gets.
    pub arguments: [u64; 6],
    /// The call is not made at all.
    pub skip: bool,
    /// In place of the real one.
    pub result: Option<i64>,
    pub delay: Option<SyscallDelay>,
    original_arguments: [u64; 6],
    /// A word of memory that was changed, with its old value.
    patched: Option<(u64, u64)>,
}

impl SyscallOverride {
    /// With no change yet, for the call that the tracee is about to make.
    pub fn new(tracee: &Tracee) -> Self {
        let arguments = tracee.registers.syscall_arguments();
        Self { arguments, skip: false, result: None, delay: None, original_arguments: arguments, patched: None }
    }

    /// The call is not made, and gives this result.
    pub fn skip_with_result(self, result: i64) -> Self {
        Self { skip: true, result: Some(result), ..self }
    }

    pub fn patch(&mut self, tracee: &mut Tracee, address: u64, value: u64) -> Result<()> {
        self.patched = Some((address, tracee.read_words::<1>(address)?[0]));
        Ok(tracee.poke(address, &value.to_ne_bytes())?)
    }

    /// When the call has returned.
    pub fn finish(&self, tracee: &mut Tracee) -> Result<()> {
        tracee.registers.set_syscall_arguments(self.original_arguments);
        if let Some(result) = self.result {
            tracee.registers.set_syscall_result(result);
        }
        if let Some((address, old)) = self.patched {
            tracee.poke(address, &old.to_ne_bytes())?;
        }
        Ok(())
    }
}
