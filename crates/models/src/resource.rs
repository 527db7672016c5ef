//! The `resource` model: limits one resource from the program's start, and searches for the threshold below which the
//! program fails.

use anyhow::Result;
use sandbox::cgroup::CgroupController;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The search ends when the lowest level that works is within this factor of the highest level that fails.
const SEARCH_PRECISION: f64 = 1.02;
/// The fractions of the threshold at which the program is also run, to show how it fails below the threshold.
const FRACTIONS_BELOW_THRESHOLD: [f64; 5] = [0.9, 0.75, 0.5, 0.25, 0.1];

/// A resource that the `resource` model can limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResourceLimitKind {
    /// Memory in use, in bytes. Above the limit, the kernel's out-of-memory killer ends a process.
    Memory,
    /// Allocated memory, in bytes. Above the limit, an allocation fails.
    Heap,
    /// CPU time, in thousandths of a core.
    Cpu,
    /// Free disk space, in bytes.
    Disk,
    /// A limit on how many file descriptors the program may have open.
    Descriptors,
}

/// A limit on one resource that holds for a whole run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProgramResourceLimitFault {
    pub resource: ResourceLimitKind,
    /// The limit: bytes for memory, heap and disk, thousandths of a core for CPU, or a number of file descriptors.
    pub level: u64,
}

impl ResourceLimitKind {
    pub const ALL: [Self; 5] = [Self::Memory, Self::Heap, Self::Cpu, Self::Disk, Self::Descriptors];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Heap => "heap",
            Self::Cpu => "cpu",
            Self::Disk => "disk",
            Self::Descriptors => "descriptors",
        }
    }

    /// The cgroup controller that enforces the limit, if the limit needs one.
    pub fn controller(self) -> Option<CgroupController> {
        match self {
            Self::Memory => Some(CgroupController::Memory),
            Self::Cpu => Some(CgroupController::Cpu),
            _ => None,
        }
    }

    /// The granularity of the resource's limits: every level is a multiple of it.
    pub fn unit(self) -> u64 {
        if matches!(self, Self::Cpu | Self::Descriptors) { 1 } else { linux::PAGE_SIZE }
    }
}

/// Bisects for the lowest level of a resource at which the program works. The search starts at `guess`, stays between
/// `min` and `max`, and assumes that more of a resource is never worse.
///
/// Returns the levels to report, in descending order: one on each side of the threshold, and a few further below. If
/// the threshold is outside the range, returns only the nearer end of the range.
pub fn search_threshold([min, guess, max]: [u64; 3], mut works: impl FnMut(u64) -> Result<bool>) -> Result<Vec<u64>> {
    let (mut low, mut high) = (min, guess.clamp(min, max));
    while !works(high)? {
        if high == max {
            return Ok(vec![max]);
        }
        (low, high) = (high, (2 * high + 1).min(max));
    }
    if low == min && (high == min || works(min)?) {
        return Ok(vec![min]);
    }
    while high - low > 1 && high as f64 > SEARCH_PRECISION * low as f64 {
        let middle = ((low.max(1) as f64 * high as f64).sqrt() as u64).clamp(low + 1, high - 1);
        if works(middle)? {
            high = middle;
        } else {
            low = middle;
        }
    }
    let below_threshold = FRACTIONS_BELOW_THRESHOLD.map(|fraction| ((fraction * low as f64) as u64).max(min));
    Ok(BTreeSet::from_iter([high, low].into_iter().chain(below_threshold)).into_iter().rev().collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_threshold_is_bracketed_closely_in_few_runs(power in 0f64..21.0, min in 0u64..5, guess in 0u64..99_999) {
            let (need, max, mut runs) = (power.exp2() as u64, 1 << 20, 0);
            let works = |level| {
                runs += 1;
                Ok(level >= need)
            };
            let levels = search_threshold([min, guess, max], works).unwrap();
            let is_right = match levels[..] {
                [only] if need > max => only == max,
                [only] => only == min && need <= min,
                _ => levels[1] < need && need <= levels[0] && levels[0] as f64 <= 1.0 + SEARCH_PRECISION * levels[1] as f64,
            };
            prop_assert!(is_right && runs < 32);
        }
    }
}
