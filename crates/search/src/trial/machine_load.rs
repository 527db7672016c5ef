//! Measures how busy the processors that a search may use are, whatever keeps them so.

use anyhow::{Context, Result};
use sandbox::cgroup::OwnCpuLimit;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// The columns of a core's line in `/proc/stat` that count as time: `user` to `steal`.
const TIME_COLUMNS: usize = 8;
/// The columns `nice`, `idle` and `iowait`. Work at a low priority gives way to a run.
const AVAILABLE_COLUMNS: [usize; 3] = [1, 3, 4];

/// The source of readings of the load.
pub struct LoadMeter {
    /// The cores on which this process may run. A batch scheduler or a container may give it only some.
    cores: Vec<RangeInclusive<u32>>,
    limits: Vec<OwnCpuLimit>,
}

/// The counters of the load at one time.
pub struct LoadReading {
    pub time: Instant,
    ticks: CpuTicks,
    /// For each cgroup with a CPU quota, the total length of the scheduling periods in which it was throttled.
    exhausted_times: Vec<Duration>,
}

/// The time that some cores have spent since the machine booted, in clock ticks.
#[derive(Clone, Copy, Default)]
struct CpuTicks {
    available: u64,
    total: u64,
}

/// Parses the cores on which a process may run from the text of its `/proc/PID/status`.
fn allowed_cores(status: &str) -> Option<Vec<RangeInclusive<u32>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.trim().split(',').map(range).collect()
}

impl CpuTicks {
    /// Adds up the lines of some cores in the text of `/proc/stat`. If it has none of them, as in a container whose
    /// cores are numbered anew, the line of all cores is used.
    fn parse(stat: &str, cores: &[RangeInclusive<u32>]) -> Result<Self> {
        let is_allowed = |line: &&str| {
            let number = line.strip_prefix("cpu").and_then(|rest| rest.split(' ').next()?.parse().ok());
            number.is_some_and(|number| cores.iter().any(|range| range.contains(&number)))
        };
        let allowed: Vec<_> = stat.lines().filter(is_allowed).collect();
        let mut sum = Self::default();
        for line in if allowed.is_empty() { stat.lines().take(1).collect() } else { allowed } {
            let ticks: Vec<u64> =
                line.split_whitespace().skip(1).take(TIME_COLUMNS).map(str::parse).collect::<Result<_, _>>()?;
            sum.available += AVAILABLE_COLUMNS.iter().flat_map(|&column| ticks.get(column)).sum::<u64>();
            sum.total += ticks.iter().sum::<u64>();
        }
        Ok(sum)
    }
}

impl LoadMeter {
    pub fn new() -> Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
        Ok(Self { cores: allowed_cores(&status).unwrap_or_default(), limits: OwnCpuLimit::all() })
    }

    pub fn read(&self) -> Result<LoadReading> {
        let stat = std::fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
        Ok(LoadReading {
            time: Instant::now(),
            ticks: CpuTicks::parse(&stat, &self.cores)?,
            exhausted_times: self.limits.iter().map(|limit| limit.exhausted_time().unwrap_or_default()).collect(),
        })
    }
}

impl LoadReading {
    /// The share of the cores that has been busy since an earlier reading, or the share of that time for which a
    /// cgroup's limit was reached if that is more.
    pub fn busy_share_since(&self, earlier: &Self) -> f64 {
        let total = self.ticks.total.saturating_sub(earlier.ticks.total);
        let busy = total.saturating_sub(self.ticks.available.saturating_sub(earlier.ticks.available));
        let times = self.exhausted_times.iter().zip(&earlier.exhausted_times);
        let exhausted = times.map(|(now, before)| now.saturating_sub(*before)).max().unwrap_or_default();
        let elapsed = (self.time - earlier.time).max(Duration::from_millis(1));
        (busy as f64 / total.max(1) as f64).max(exhausted.div_duration_f64(elapsed).min(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_can_be_short_of_processor_time_on_a_machine_that_is_mostly_idle() {
        let stat = "cpu  100 0 0 300 0 0 0 0\ncpu0 0 0 0 100 0 0 0 0\ncpu1 100 0 0 0 0 0 0 0
cpu2 0 0 0 100 0 0 0 0\ncpu3 0 0 0 100 0 0 0 0\nintr 7";
        let start =
            LoadReading { time: Instant::now(), ticks: CpuTicks::default(), exhausted_times: vec![Duration::ZERO] };
        let busy_share = |cores: &str, exhausted_ms| {
            let cores = allowed_cores(&format!("Name:\tfaultload\nCpus_allowed_list:\t{cores}\n")).unwrap();
            let reading = LoadReading {
                time: start.time + Duration::from_secs(1),
                ticks: CpuTicks::parse(stat, &cores).unwrap(),
                exhausted_times: vec![Duration::from_millis(exhausted_ms)],
            };
            reading.busy_share_since(&start)
        };
        assert_eq!(["0-3", "1", "1,3", "8-9"].map(|cores| busy_share(cores, 0)), [0.25, 1.0, 0.5, 0.25]);
        assert_eq!([100, 750, 1100].map(|exhausted_ms| busy_share("0-3", exhausted_ms)), [0.25, 0.75, 1.0]);
    }
}
