//! `partition`: some hosts can no longer reach some others.

use super::{PlannedHit, links};
use crate::file::fault::{Fault, PartitionShape};
use anyhow::{Result, ensure};
use network::LinkConditions;
use rng::SeededRng;
use spec::layout::HostLayout;

/// Each host that is hit, with those that it is cut off from.
fn compute_cuts(
    shape: PartitionShape,
    targets: &[usize],
    others: Vec<usize>,
    rng: &mut SeededRng,
) -> Vec<(usize, Vec<usize>)> {
    let apart = |these: &[usize], those: &[usize]| these.iter().map(|&host| (host, those.to_vec())).collect::<Vec<_>>();
    if matches!(shape, PartitionShape::Isolate | PartitionShape::OneWay) {
        return apart(targets, &others);
    }
    let mut split = rng.sample(targets.to_vec(), targets.len() - usize::from(shape == PartitionShape::Bridge));
    let middle = split.len() / 2;
    let (smaller, larger) = split.split_at_mut(middle);
    smaller.sort();
    larger.sort();
    [apart(smaller, larger), apart(larger, smaller)].concat()
}

pub fn plan(fault: &Fault, targets: &[usize], layout: &HostLayout, rng: &mut SeededRng) -> Result<Vec<PlannedHit>> {
    let least = [1, 2, 3, 1][fault.shape as usize];
    ensure!(targets.len() >= least, "this shape needs at least {least} nodes");
    let others = layout.resolve_or_all_nodes(&fault.peers).into_iter().filter(|peer| !targets.contains(peer)).collect();
    let paths_of = |(host, others): (usize, Vec<usize>)| {
        let back = others.iter().filter(|_| fault.shape == PartitionShape::Isolate).map(|&other| (other, host));
        let how = if fault.shape == PartitionShape::OneWay { "not heard by" } else { "cut off from" };
        (
            host,
            others.iter().map(|&other| (host, other)).chain(back).collect(),
            format!("{how} {}", links::format_hosts(&others, layout)),
        )
    };
    links::plan_hits(
        compute_cuts(fault.shape, targets, others, rng).into_iter().map(paths_of),
        LinkConditions { loss: 1.0, ..LinkConditions::default() },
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
        fn halves_are_even_and_mutual_and_a_bridge_is_cut_off_from_nobody(count in 3usize..12, is_bridge: bool, seed: u64) {
            let (targets, shape) = ((0..count).collect::<Vec<_>>(), if is_bridge { PartitionShape::Bridge } else { PartitionShape::Halves });
            let cuts = compute_cuts(shape, &targets, Vec::new(), &mut SeededRng::new(seed, 0));
            let split = count - usize::from(is_bridge);
            prop_assert_eq!(cuts.len(), split);
            for (host, others) in &cuts {
                prop_assert!(others.len() == split / 2 || others.len() == split.div_ceil(2));
                prop_assert!(others.iter().all(|other| cuts.iter().any(|(it, back)| it == other && back.contains(host))));
            }
        }
    }
}
