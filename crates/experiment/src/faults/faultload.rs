//! DBench's way to build a faultload: each type of fault appears at least once, and otherwise by its weight.

use crate::file::Validator;
use crate::file::types::{ExperimentConfig, FaultloadSchedule};
use rng::SeededRng;
use spec::ValidationResult;
use spec::values::duration_or_millis;
use std::time::Duration;

const RNG_STREAM: u64 = 1 << 59;

/// How many of the slots each weight gets. Each of the spare ones goes to whichever is then furthest below its share.
fn allocate_slots(weights: &[u32], slots: usize) -> Vec<usize> {
    let (mut counts, total) = (vec![1; weights.len()], weights.iter().copied().map(f64::from).sum::<f64>());
    for _ in weights.len()..slots {
        let lack = |index: usize| slots as f64 * f64::from(weights[index]) / total - counts[index] as f64;
        let neediest = (0..weights.len()).max_by(|&one, &other| lack(one).total_cmp(&lack(other)));
        neediest.into_iter().for_each(|index| counts[index] += 1);
    }
    counts
}

/// Those that fit into the run.
fn slot_times(faultload: &FaultloadSchedule, experiment: &ExperimentConfig) -> Vec<Duration> {
    let (first, end) = (faultload.at.unwrap_or(faultload.every).0, duration_or_millis(experiment.duration, 0));
    let times = (0..).map(|slot| first + faultload.every.0 * slot).take_while(|&time| time < end);
    times.take(faultload.slots.unwrap_or(100_000)).collect()
}

/// When the fault with this index fires.
pub fn firing_times(index: usize, experiment: &ExperimentConfig, seed: u64) -> Vec<Duration> {
    let times = experiment.faultload.as_ref().map(|faultload| slot_times(faultload, experiment)).unwrap_or_default();
    let weighted = experiment.faults.iter().enumerate().filter_map(|(index, fault)| Some((index, fault.weight?)));
    let (indices, weights): (Vec<_>, Vec<_>) = weighted.unzip();
    let counts = indices.into_iter().zip(allocate_slots(&weights, times.len()));
    let list: Vec<_> = counts.flat_map(|(index, count)| std::iter::repeat_n(index, count)).collect();
    let order = SeededRng::new(seed, RNG_STREAM).sample(list, times.len());
    times.into_iter().zip(order).filter_map(|(time, chosen)| (chosen == index).then_some(time)).collect()
}

pub fn validate(validator: &Validator) -> ValidationResult {
    let faults = &validator.experiment.faults;
    let weighted: Vec<_> = (0..faults.len()).filter(|&index| faults[index].weight.is_some()).collect();
    for index in &weighted {
        let (table, key) = (format!("faults/{index}"), format!("faults/{index}/weight"));
        validator.require(
            validator.experiment.faultload.is_some(),
            &key,
            "weight needs a [faultload] with every, the time between slots",
        )?;
        let triggers = ["at", "every", "random", "after", "on_log", "on_mark", "on_fault", "when", "until", "times"];
        let is_alone = !triggers.iter().any(|trigger| validator.has_key(&table, trigger));
        validator.require(
            is_alone && faults[*index].weight != Some(0),
            &key,
            "weight is from 1, and takes the place of any other trigger",
        )?;
    }
    let Some(faultload) = &validator.experiment.faultload else { return Ok(()) };
    validator.validate_interval("faultload/every", Some(faultload.every))?;
    validator.require(!weighted.is_empty(), "faultload", "no fault has a weight")?;
    let weighted: Vec<_> = weighted.into_iter().filter(|&index| faults[index].is_in(validator.variant)).collect();
    let (wanted, slots) =
        (faultload.slots.unwrap_or(0).max(weighted.len()), slot_times(faultload, validator.experiment).len());
    validator.require(
        slots >= wanted,
        "faultload/slots",
        format!("it needs {wanted} slots, one at least for each fault, and has time for {slots}"),
    )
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
