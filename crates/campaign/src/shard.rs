//! Shards split a campaign into parts that run independently. Fault ids are assigned round-robin, so each shard is a
//! sample of the whole campaign, and all shards take about equally long.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// The largest number of shards that a campaign can be split into.
pub const MAX_SHARDS: u64 = 100_000;

/// One of the parts that a campaign is split into, which users write as `I/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CampaignShard {
    /// The shard's number, counting from 1.
    pub number: u64,
    /// The total number of shards in the campaign.
    #[serde(rename = "of")]
    pub count: u64,
}

impl CampaignShard {
    /// The single shard of a campaign that is not split.
    pub const WHOLE: Self = Self { number: 1, count: 1 };

    /// Returns the shard that fault `id` belongs to, when the campaign has `count` shards.
    pub fn for_id(id: u64, count: u64) -> Self {
        Self { number: (id - 1) % count + 1, count }
    }

    /// Counts the shard's fault ids that are lower than `id`.
    fn count_below(self, id: u64) -> u64 {
        id.saturating_sub(self.number).div_ceil(self.count)
    }

    /// Counts the fault ids in the given ranges that belong to this shard.
    pub fn count_in(self, ids: &[Range<u64>]) -> u64 {
        ids.iter().map(|ids| self.count_below(ids.end) - self.count_below(ids.start)).sum()
    }

    /// Returns the number of faults that the shard gets from a campaign of `total` faults.
    pub fn fault_count(self, total: u64) -> u64 {
        self.count_below(total + 1)
    }

    /// Lists the fault ids in the given ranges that belong to this shard.
    pub fn ids_in(self, ids: &[Range<u64>]) -> impl Iterator<Item = u64> + Send {
        let positions = ids.iter().flat_map(move |ids| self.count_below(ids.start)..self.count_below(ids.end));
        positions.map(move |position| self.number + position * self.count)
    }
}

impl FromStr for CampaignShard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers =
            text.split_once('/').and_then(|(number, count)| number.trim().parse().ok().zip(count.trim().parse().ok()));
        match numbers {
            Some((number, count)) if (1..=count).contains(&number) && count <= MAX_SHARDS => Ok(Self { number, count }),
            _ => Err(format!("write it as I/N, such as 2/4, with I from 1 to N and N at most {MAX_SHARDS}")),
        }
    }
}

impl fmt::Display for CampaignShard {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}/{}", self.number, self.count)
    }
}

/// Formats ascending numbers as ranges, such as `1,3-5`, which both people and Slurm can read.
pub fn format_ranges(numbers: &[u64]) -> String {
    let span = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|one, next| one + 1 == *next).map(span).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn neighbours_are_joined() {
        assert_eq!(format_ranges(&[1, 3, 4, 5, 8, 9]), "1,3-5,8-9");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_id_is_in_just_one_shard(count in 1u64..12, start in 1u64..40, length in 0u64..40) {
            let (ids, mut all) = ([start..start + length, 100..103], Vec::new());
            for shard in (1..=count).map(|number| CampaignShard { number, count }) {
                let own: Vec<_> = shard.ids_in(&ids).collect();
                prop_assert_eq!(own.len() as u64, shard.count_in(&ids));
                prop_assert!(own.iter().all(|&id| CampaignShard::for_id(id, count) == shard));
                all.extend(own);
            }
            all.sort();
            prop_assert_eq!(all, ids.into_iter().flatten().collect::<Vec<_>>());
        }
    }
}
