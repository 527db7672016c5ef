//! Tells how often a processor limit on faultload's own cgroup has been reached, as that of a container can be.

use super::{CPU_PERIOD, CPU_QUOTA, CPU_STAT, CgroupController, CgroupDir, lookup};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The processor limit of a cgroup that this process is in, directly or through a child group.
pub struct OwnCpuLimit {
    stat_path: PathBuf,
    period: Duration,
}

impl OwnCpuLimit {
    /// Lists the limits that can be read. Each can be the one that is reached, since a parent is shared with others.
    pub fn all() -> Vec<Self> {
        lookup::for_self(CgroupController::Cpu).map_or_else(|_| Vec::new(), |own| Self::at_and_above(&own))
    }

    fn at_and_above(own: &CgroupDir) -> Vec<Self> {
        let limit_of = |group: &Path| {
            let [quota, period] = [CPU_QUOTA, CPU_PERIOD].map(|file| fs::read_to_string(group.join(file.name_in(own))));
            // Version 2 has the quota and the period in one file. Without a limit, the quota is `max` or -1.
            quota.ok()?.split_whitespace().next()?.parse::<u64>().ok()?;
            let period = Duration::from_micros(period.ok()?.split_whitespace().last()?.parse().ok()?);
            Some(Self { stat_path: group.join(CPU_STAT.name_in(own)), period })
        };
        own.path.ancestors().filter_map(limit_of).collect()
    }

    /// The total length of the periods in which the cgroup has used up its quota, if that can be read.
    pub fn exhausted_time(&self) -> Option<Duration> {
        let stat = fs::read_to_string(&self.stat_path).ok()?;
        let periods: f64 = stat.lines().find_map(|line| line.strip_prefix("nr_throttled "))?.parse().ok()?;
        Some(self.period.mul_f64(periods))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_of_a_parent_is_found_in_either_version() {
        let version_1 = [("cpu.cfs_quota_us", "50000\n", "-1\n"), ("cpu.cfs_period_us", "250000\n", "100000\n")];
        let version_2 = [("cpu.max", "50000 250000\n", "max 100000\n")];
        for (is_unified, files) in [(false, &version_1[..]), (true, &version_2[..])] {
            let parent = tempfile::tempdir().unwrap();
            let path = parent.path().join("child");
            fs::create_dir(&path).unwrap();
            let stat = ("cpu.stat", "nr_periods 40\nnr_throttled 12\n", "nr_periods 0\nnr_throttled 0\n");
            for (name, of_parent, of_child) in files.iter().chain([&stat]) {
                fs::write(parent.path().join(name), of_parent).unwrap();
                fs::write(path.join(name), of_child).unwrap();
            }
            let limits = OwnCpuLimit::at_and_above(&CgroupDir { controller: CgroupController::Cpu, is_unified, path });
            assert_eq!(Vec::from_iter(limits.iter().map(OwnCpuLimit::exhausted_time)), [Some(Duration::from_secs(3))]);
        }
    }
}
