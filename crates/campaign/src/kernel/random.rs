//! Random bytes that are the same in every run, and under every seed.

use super::{Answer, Call, Kernel, filter, paths};
use anyhow::Result;
use libc::{SYS_read, SYS_readv};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use std::path::Path;

/// More than this at once is a short read, which callers have to expect.
const MOST: u64 = 1 << 20;

#[derive(Clone)]
pub struct Random {
    generator: ChaCha8Rng,
    /// Reads stop for the tracer, since one of the random devices has been opened.
    tracing_reads: bool,
}

impl Default for Random {
    fn default() -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(0), tracing_reads: false }
    }
}

impl Random {
    /// A stream for a new process, so that neither gets other bytes for running sooner or later.
    pub fn for_child(&mut self) -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(self.generator.next_u64()), ..*self }
    }
}

impl Kernel {
    pub fn random_bytes(&mut self, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length.min(MOST) as usize];
        self.random.generator.fill_bytes(&mut bytes);
        bytes
    }
}

pub(super) fn is_device(name: &Path) -> bool {
    name == "/dev/urandom" || name == "/dev/random"
}

impl Call<'_> {
    fn fill(&mut self, address: u64, length: u64) -> Result<i64> {
        let bytes = self.kernel.random_bytes(length);
        self.put(address, &bytes).map(|()| bytes.len() as i64)
    }

    pub(super) fn get_random(&mut self) -> Result<i64> {
        self.fill(self.arguments[0], self.arguments[1])
    }

    pub(super) fn trace_reads(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.kernel.random.tracing_reads, true) {
            // Not `pread`, which is of no use on a device and is how databases read.
            self.tracee.add_filter(&filter::tracing(&[SYS_read, SYS_readv]))?;
        }
        Ok(())
    }

    pub(super) fn read_perhaps_random(&mut self) -> Result<Answer> {
        let [fd, buffer, length, ..] = self.arguments;
        if !paths::name_of(self.tracee.pid(), fd as i32).is_ok_and(|name| is_device(&name)) {
            return Ok(Answer::InPlace);
        }
        let [address, length] = if self.number == SYS_readv { self.words(buffer)? } else { [buffer, length] };
        self.fill(address, length).map(Answer::Returns)
    }
}
