//! Changes to a single system call. Afterwards the program finds its registers and memory as it left them.

use anyhow::{Context, Result};
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The extra time that a delay fault makes a system call take.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SyscallDelay {
    pub length: Duration,
    /// Whether the date advances too. Otherwise only timers and the clocks that measure durations do.
    pub moves_date: bool,
}

/// A change to one system call: other arguments, another result, a delay, or not making it at all.
#[derive(Clone, Copy)]
pub struct SyscallOverride {
    /// The arguments that the kernel is given.
    pub arguments: [u64; 6],
    /// Whether the call is not made at all.
    pub skip: bool,
    /// The result that the program gets in place of the real one.
    pub result: Option<i64>,
    pub delay: Option<SyscallDelay>,
    /// The signal that the calling thread gets as the call returns.
    pub signal: Option<i32>,
    original_arguments: [u64; 6],
    /// The address and the old value of each word of memory that was changed for the call.
    patched: [Option<(u64, u64)>; 2],
}

impl SyscallOverride {
    /// Creates an override that changes nothing yet, for the call that the tracee is about to make.
    pub fn new(tracee: &Tracee) -> Self {
        let arguments = tracee.registers.syscall_arguments();
        Self {
            arguments,
            skip: false,
            result: None,
            delay: None,
            signal: None,
            original_arguments: arguments,
            patched: [None; 2],
        }
    }

    /// Makes the override skip the call and return `result`.
    pub fn skip_with_result(self, result: i64) -> Self {
        Self { skip: true, result: Some(result), ..self }
    }

    /// Changes one word of the tracee's memory for the duration of the call.
    pub fn patch(&mut self, tracee: &mut Tracee, address: u64, value: u64) -> Result<()> {
        let slot = self.patched.iter_mut().find(|slot| slot.is_none()).context("a call has too many changed words")?;
        *slot = Some((address, tracee.read_words::<1>(address)?[0]));
        Ok(tracee.poke(address, &value.to_ne_bytes())?)
    }

    /// Restores the arguments and the memory once the call has returned, and substitutes the result.
    pub fn finish(&self, tracee: &mut Tracee) -> Result<()> {
        tracee.registers.set_syscall_arguments(self.original_arguments);
        if let Some(result) = self.result {
            tracee.registers.set_syscall_result(result);
        }
        for (address, old) in self.patched.into_iter().flatten() {
            tracee.poke(address, &old.to_ne_bytes())?;
        }
        if let Some(signal) = self.signal {
            tracee.raise(signal)?;
        }
        Ok(())
    }
}
