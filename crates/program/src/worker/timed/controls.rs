//! Decides how many further fault-free runs must agree with the golden run before a wrong result in timed mode is put
//! down to its fault. A program whose results vary by themselves would otherwise show wrong results that no fault caused.

use std::time::Duration;

/// The control runs that a worker makes before its first wrong result. A variation in one run of twenty escapes this
/// many in about one campaign of a thousand.
const INITIAL_RUNS: u64 = 128;
/// The time after which a slow program has had enough of those.
const INITIAL_TIME: Duration = Duration::from_secs(10);
/// A longer campaign meets rarer variations, so a control run is due for each this many faulted runs.
const FAULTED_RUNS_PER_CONTROL: u64 = 2;

/// The numbers of faulted and of fault-free runs that one worker has made.
#[derive(Default)]
pub struct ControlRunTally {
    faulted_runs: u64,
    control_runs: u64,
    control_time: Duration,
}

impl ControlRunTally {
    pub fn add_faulted_run(&mut self) {
        self.faulted_runs += 1;
    }

    pub fn add_control_run(&mut self, duration: Duration) {
        self.control_runs += 1;
        self.control_time += duration;
    }

    /// Whether another control run is needed before a wrong result can be trusted.
    pub fn is_control_due(&self) -> bool {
        (self.control_runs < INITIAL_RUNS && self.control_time < INITIAL_TIME)
            || self.control_runs < self.faulted_runs / FAULTED_RUNS_PER_CONTROL
    }
}
