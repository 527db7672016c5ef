//! Decides when another run may start without disturbing those that are under way.
//!
//! A run spends most of its time waiting, so a fixed number of them would either leave the machine idle or overload
//! it. Runs are started at the pace at which their measured processor time adds up to a share of the cores.

use std::time::Duration;

/// The share of the cores that the runs use on average. The rest absorbs their peaks, such as a start-up.
const MAX_CPU_SHARE: f64 = 0.65;
const MIN_CPU_SHARE: f64 = 0.15;
/// The share of the memory that the runs may use at their peaks.
const MEMORY_SHARE: f64 = 0.5;
const MAX_RUNS_PER_CORE: usize = 24;
const MIN_START_INTERVAL: Duration = Duration::from_millis(50);
/// The weight of the latest run in the moving averages.
const SMOOTHING: f64 = 0.15;

/// What one run has taken of the machine.
#[derive(Clone, Copy, Default)]
pub struct RunCost {
    pub cpu_seconds: f64,
    pub peak_memory: f64,
}

/// The limits on how many runs go side by side.
pub struct RunPacer {
    cores: usize,
    memory: f64,
    /// The number of runs at once, if the user or the service fixes it.
    fixed_count: Option<usize>,
    cpu_share: f64,
    /// The moving average of the runs' costs, once one has ended.
    typical: Option<RunCost>,
}

impl RunPacer {
    pub fn new(cores: usize, memory: u64, fixed_count: Option<usize>) -> Self {
        Self { cores, memory: memory as f64, fixed_count, cpu_share: MAX_CPU_SHARE, typical: None }
    }

    /// Whether a run may start now, when `running` are under way and the latest started `since_last_start` ago.
    pub fn may_start(&self, running: usize, since_last_start: Duration) -> bool {
        let Some(typical) = self.typical else { return running == 0 };
        let interval = typical.cpu_seconds / (self.cpu_share * self.cores as f64);
        match self.fixed_count {
            _ if running == 0 => true,
            Some(count) => running < count && since_last_start >= MIN_START_INTERVAL,
            None => {
                running < MAX_RUNS_PER_CORE * self.cores
                    && (running + 1) as f64 * typical.peak_memory <= MEMORY_SHARE * self.memory
                    && since_last_start >= Duration::from_secs_f64(interval).max(MIN_START_INTERVAL)
            }
        }
    }

    /// Takes in a run that has ended. If its load generator did not keep up, the machine is too busy.
    pub fn record(&mut self, cost: RunCost, kept_up: bool) {
        let typical = self.typical.get_or_insert(cost);
        typical.cpu_seconds += SMOOTHING * (cost.cpu_seconds - typical.cpu_seconds);
        typical.peak_memory += SMOOTHING * (cost.peak_memory - typical.peak_memory);
        self.cpu_share =
            (if kept_up { self.cpu_share + 0.02 } else { self.cpu_share * 0.85 }).clamp(MIN_CPU_SHARE, MAX_CPU_SHARE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_follows_the_cost_of_runs_the_memory_and_signs_of_overload() {
        let (cost, second) = (RunCost { cpu_seconds: 1.0, peak_memory: 100.0 }, Duration::from_secs(1));
        let mut pacer = RunPacer::new(2, 1000, None);
        assert!(pacer.may_start(0, Duration::ZERO) && !pacer.may_start(1, 60 * second));
        pacer.record(cost, true);
        assert!(pacer.may_start(4, second) && !pacer.may_start(4, second / 2) && !pacer.may_start(5, 60 * second));
        (0..3).for_each(|_| pacer.record(cost, false));
        assert!(!pacer.may_start(1, second));

        let mut exclusive = RunPacer::new(64, 1 << 40, Some(1));
        exclusive.record(cost, true);
        assert!(!exclusive.may_start(1, 60 * second));
    }
}
