//! The stream of random bytes that a process is given.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// More than this at once is a short read, which callers have to expect.
const MAX_RANDOM_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct DeterministicRandom {
    generator: ChaCha8Rng,
    /// Reads stop for the tracer, since one of the random devices has been opened.
    pub(super) tracing_reads: bool,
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

    /// Returns the next `length` bytes of the stream, or fewer if that is more than one read may return.
    pub fn next_bytes(&mut self, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length.min(MAX_RANDOM_BYTES) as usize];
        self.generator.fill_bytes(&mut bytes);
        bytes
    }
}
