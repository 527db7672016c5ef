//! The time, memory and threads that a run in timed mode has used, and may use.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct ResourceUsage {
    /// Until the program itself ended.
    pub wall_time: Duration,
    /// The most at once.
    pub peak_threads: usize,
    /// The most resident bytes of all processes together, and the largest address space of one.
    pub peak_resident: u64,
    pub peak_address_space: u64,
    /// The most bytes that it was seen to have in files.
    pub peak_file_bytes: u64,
    /// Time spent computing, or with no thread able to. Time spent waiting for a core or for the tracer is not its own.
    pub(super) charged_time: Duration,
}

pub struct ResourceBudget {
    pub charged_time: Duration,
    pub wall_time: Duration,
    pub threads: usize,
    pub resident: u64,
}

impl ResourceBudget {
    /// For a faulted run, which may also wait for `delay`.
    pub fn from_golden(golden: &ResourceUsage, delay: Duration) -> Self {
        let charged_time = 4 * golden.wall_time + Duration::from_secs(1) + delay;
        Self {
            charged_time,
            // This catches short-lived processes, whose CPU time is missed between two measurements.
            wall_time: 10 * charged_time,
            threads: 4 * golden.peak_threads + 256,
            resident: 4 * golden.peak_resident + (1 << 30),
        }
    }
}
