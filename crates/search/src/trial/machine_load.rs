//! Measures how busy the machine's cores are, whatever keeps them so.

use anyhow::{Context, Result};

/// The columns of the first line of `/proc/stat` that count as time: `user` to `steal`.
const TIME_COLUMNS: usize = 8;
/// The columns `nice`, `idle` and `iowait`. Work at a low priority gives way to a run.
const AVAILABLE_COLUMNS: [usize; 3] = [1, 3, 4];

/// The time that all cores have spent since the machine booted, in clock ticks.
#[derive(Clone, Copy)]
pub struct CpuTicks {
    available: u64,
    total: u64,
}

impl CpuTicks {
    pub fn read() -> Result<Self> {
        let text = std::fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
        let ticks =
            text.split_whitespace().skip(1).take(TIME_COLUMNS).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        Ok(Self {
            available: AVAILABLE_COLUMNS.iter().flat_map(|&column| ticks.get(column)).sum(),
            total: ticks.iter().sum(),
        })
    }

    /// The share of the cores that has been busy since an earlier reading.
    pub fn busy_share_since(self, earlier: Self) -> f64 {
        let total = self.total.saturating_sub(earlier.total);
        total.saturating_sub(self.available.saturating_sub(earlier.available)) as f64 / total.max(1) as f64
    }
}
