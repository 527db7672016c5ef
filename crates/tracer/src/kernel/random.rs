//! Random bytes that are the same in every run, and under every seed.

use super::{SyscallDisposition, TracedSyscall, VirtualKernel, filter, paths};
use anyhow::Result;
use libc::{SYS_read, SYS_readv};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use std::path::Path;

/// More than this at once is a short read, which callers have to expect.
const MAX_RANDOM_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct DeterministicRandom {
    generator: ChaCha8Rng,
    /// Reads stop for the tracer, since one of the random devices has been opened.
    tracing_reads: bool,
}

impl Default for DeterministicRandom {
    fn default() -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(0), tracing_reads: false }
    }
}

impl DeterministicRandom {
    /// A stream for a new process, so that neither gets other bytes for running sooner or later.
    pub fn for_child(&mut self) -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(self.generator.next_u64()), ..*self }
    }
}

impl VirtualKernel {
    pub fn random_bytes(&mut self, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length.min(MAX_RANDOM_BYTES) as usize];
        self.random.generator.fill_bytes(&mut bytes);
        bytes
    }
}

pub(super) fn is_random_device(name: &Path) -> bool {
    name == "/dev/urandom" || name == "/dev/random"
}

impl TracedSyscall<'_> {
    fn fill_random(&mut self, address: u64, length: u64) -> Result<i64> {
        let bytes = self.kernel.random_bytes(length);
        self.write_bytes(address, &bytes).map(|()| bytes.len() as i64)
    }

    pub(super) fn handle_getrandom(&mut self) -> Result<i64> {
        self.fill_random(self.arguments[0], self.arguments[1])
    }

    pub(super) fn trace_reads(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.kernel.random.tracing_reads, true) {
            // Not `pread`, which is of no use on a device and is how databases read.
            self.tracee.add_filter(&filter::tracing(&[SYS_read, SYS_readv]))?;
        }
        Ok(())
    }

    pub(super) fn handle_read(&mut self) -> Result<SyscallDisposition> {
        let [fd, buffer, length, ..] = self.arguments;
        if !paths::fd_path(self.tracee.pid(), fd as i32).is_ok_and(|name| is_random_device(&name)) {
            return Ok(SyscallDisposition::PassThrough);
        }
        let [address, length] = if self.number == SYS_readv { self.read_words(buffer)? } else { [buffer, length] };
        self.fill_random(address, length).map(SyscallDisposition::Returns)
    }
}
