//! The stream of random bytes that a process is given.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// The most random bytes that one call returns. A larger request is a short read, which callers must expect.
const MAX_RANDOM_BYTES: u64 = 1 << 20;

/// The random bytes that one process is given in place of the kernel's, which are the same in every run.
#[derive(Clone)]
pub struct TraceeRandomStream {
    generator: ChaCha8Rng,
    /// Whether the process's reads stop for the tracer, because it has opened a random device.
    pub(super) tracing_reads: bool,
}

impl Default for TraceeRandomStream {
    fn default() -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(0), tracing_reads: false }
    }
}

impl TraceeRandomStream {
    /// Returns the stream for a run's server, which must not draw the same nonces and names as its client.
    pub fn for_server() -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(1), ..Self::default() }
    }

    /// Derives the stream for a child process, so that neither process's bytes depend on which of them runs first.
    pub fn for_child(&mut self) -> Self {
        Self { generator: ChaCha8Rng::seed_from_u64(self.generator.next_u64()), ..*self }
    }

    /// Returns the next `length` bytes of the stream, or fewer if that is more than one read may return.
    pub fn next_bytes(&mut self, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length.min(MAX_RANDOM_BYTES) as usize];
        self.generator.fill_bytes(&mut bytes);
        bytes
    }
}
