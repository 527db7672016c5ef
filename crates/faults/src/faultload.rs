//! Faultloads as DBench builds them: evenly spaced slots, in which each weighted fault appears at least once.

use crate::fault::ServiceFaultSpec;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::values::ConfigDuration;
use std::time::Duration;

/// Keeps the draws for the order of the slots apart from all others.
const RNG_STREAM: u64 = 1 << 59;
/// The most slots of a faultload that does not give their number.
const MAX_DEFAULT_SLOTS: usize = 100_000;

/// Evenly spaced time slots, each of which fires one of the faults that have a `weight`. Each such fault gets one
/// slot, the rest are divided by weight, and the seed gives the order.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WeightedFaultSchedule {
    /// The interval between slots.
    pub every: ConfigDuration,
    /// The time of the first slot; after one interval by default.
    pub at: Option<ConfigDuration>,
    /// The number of slots; as many as fit by default.
    pub slots: Option<usize>,
}

impl WeightedFaultSchedule {
    /// The times of the faultload's slots that fit into a run of this duration, up to the limit that `slots` sets.
    pub fn slot_times(&self, duration: Duration) -> Vec<Duration> {
        let first = self.at.unwrap_or(self.every).0;
        let times = (0..).map(|slot| first + self.every.0 * slot).take_while(|&time| time < duration);
        times.take(self.slots.unwrap_or(MAX_DEFAULT_SLOTS)).collect()
    }

    /// The times of the slots that go to `faults[index]`.
    pub fn firing_times(
        &self,
        faults: &[ServiceFaultSpec],
        index: usize,
        duration: Duration,
        seed: u64,
    ) -> Vec<Duration> {
        let times = self.slot_times(duration);
        let weighted = (0..).zip(faults).filter_map(|(index, fault)| Some((index, fault.schedule.trigger.weight()?)));
        let (indices, weights): (Vec<usize>, Vec<_>) = weighted.unzip();
        let counts = indices.into_iter().zip(allocate_slots(&weights, times.len()));
        let owners: Vec<_> = counts.flat_map(|(index, count)| std::iter::repeat_n(index, count)).collect();
        let shuffled = SeededRng::new(seed, RNG_STREAM).sample(owners, times.len());
        times.into_iter().zip(shuffled).filter_map(|(time, owner)| (owner == index).then_some(time)).collect()
    }
}

/// Counts the slots for each weight. Each gets one, and each further slot goes to the one furthest below its share.
fn allocate_slots(weights: &[u32], slots: usize) -> Vec<usize> {
    let total_weight: f64 = weights.iter().copied().map(f64::from).sum();
    let mut counts = vec![1; weights.len()];
    for _ in weights.len()..slots {
        let deficit = |index: usize| slots as f64 * f64::from(weights[index]) / total_weight - counts[index] as f64;
        if let Some(neediest) = (0..weights.len()).max_by(|&one, &other| deficit(one).total_cmp(&deficit(other))) {
            counts[neediest] += 1;
        }
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_type_appears_and_counts_are_exact_where_they_can_be(weights in prop::collection::vec(1u32..20, 1..6), spare in 0usize..30) {
            let counts = allocate_slots(&weights, weights.len() + spare);
            prop_assert!(counts.iter().all(|&count| count >= 1) && counts.iter().sum::<usize>() == weights.len() + spare);
            let exact: Vec<_> = weights.iter().map(|&weight| weight as usize * (spare + 1)).collect();
            prop_assert_eq!(allocate_slots(&weights, exact.iter().sum()), exact);
        }
    }
}
