//! The time, memory and threads that a run in timed mode has used, and may use.

use std::time::Duration;
use tracer::run::MAX_THREADS;

/// The time, threads, memory and file space that a run in timed mode has used.
#[derive(Clone, Copy, Default)]
pub struct TimedRunResourceUsage {
    /// The wall-clock time until the main process ended.
    pub wall_time: Duration,
    /// The most threads that existed at once, in all processes.
    pub peak_threads: usize,
    /// The most resident bytes of all processes together.
    pub peak_resident: u64,
    /// The largest address space of any one process, in bytes.
    pub peak_address_space: u64,
    /// The most bytes that the run's file tree was seen to hold.
    pub peak_file_bytes: u64,
    /// The time that the run spent computing, or idle with no thread able to run. Waiting for a core or for the tracer
    /// does not count.
    pub(crate) charged_time: Duration,
}

/// The limits on time, threads and memory beyond which a run in timed mode counts as a hang.
#[derive(Clone, Copy)]
pub struct TimedModeHangLimits {
    /// The limit on time spent computing or idle. Waiting for a core or for the tracer does not count.
    pub charged_time: Duration,
    pub wall_time: Duration,
    pub threads: usize,
    /// The limit on the resident bytes of all processes together.
    pub resident: u64,
}

impl TimedModeHangLimits {
    /// Returns the generous limits for a run that has no fault, and may take `time`.
    pub fn without_golden(time: Duration) -> anyhow::Result<Self> {
        let resident = linux::process::total_memory()? / 2;
        Ok(Self { charged_time: time, wall_time: time.saturating_mul(3), threads: MAX_THREADS, resident })
    }

    /// Derives a faulted run's budget from the golden run's usage. `delay` is the time for which the fault may rightly
    /// hold up the run.
    pub fn from_golden(golden: &TimedRunResourceUsage, delay: Duration) -> Self {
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
