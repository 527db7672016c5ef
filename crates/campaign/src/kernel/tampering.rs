//! A change to one system call. Afterwards the program finds its registers and its memory as it left them.

use anyhow::Result;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Delay {
    pub length: Duration,
    /// Otherwise only timers and the clocks that measure durations go on.
    pub moves_date: bool,
}

#[derive(Clone, Copy)]
pub struct Tampering {
    /// What the kernel gets.
    pub arguments: [u64; 6],
    /// The call is not made at all.
    pub skips: bool,
    /// In place of the real one.
    pub result: Option<i64>,
    pub delay: Option<Delay>,
    original: [u64; 6],
    /// A word of memory that was changed, with its old value.
    patched: Option<(u64, u64)>,
}

impl Tampering {
    /// With no change yet, for the call that the tracee is about to make.
    pub fn of(tracee: &Tracee) -> Self {
        let arguments = tracee.registers.call_arguments();
        Self { arguments, skips: false, result: None, delay: None, original: arguments, patched: None }
    }

    /// The call is not made, and gives this result.
    pub fn refused(self, result: i64) -> Self {
        Self { skips: true, result: Some(result), ..self }
    }

    pub fn patch(&mut self, tracee: &mut Tracee, address: u64, value: u64) -> Result<()> {
        self.patched = Some((address, tracee.read_words::<1>(address)?[0]));
        Ok(tracee.poke(address, &value.to_ne_bytes())?)
    }

    /// When the call has returned.
    pub fn finish(&self, tracee: &mut Tracee) -> Result<()> {
        tracee.registers.set_call_arguments(self.original);
        tracee.registers.rax = self.result.map_or(tracee.registers.rax, |result| result as u64);
        Ok(self.patched.map_or(Ok(()), |(address, old)| tracee.poke(address, &old.to_ne_bytes()))?)
    }
}
