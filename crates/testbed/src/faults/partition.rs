//! `partition`: some hosts can no longer reach some others.

use super::{Hit, links};
use crate::file::fault::{Fault, Shape};
use crate::layout::Layout;
use crate::network::Conditions;
use anyhow::{Result, ensure};
use dice::Dice;

/// Each host that is hit, with those that it is cut off from.
fn cuts(shape: Shape, targets: &[usize], others: Vec<usize>, dice: &mut Dice) -> Vec<(usize, Vec<usize>)> {
    let apart = |these: &[usize], those: &[usize]| these.iter().map(|&host| (host, those.to_vec())).collect::<Vec<_>>();
    if matches!(shape, Shape::Isolate | Shape::OneWay) {
        return apart(targets, &others);
    }
    let mut split = dice.pick(targets.to_vec(), targets.len() - usize::from(shape == Shape::Bridge));
    let middle = split.len() / 2;
    let (smaller, larger) = split.split_at_mut(middle);
    smaller.sort();
    larger.sort();
    [apart(smaller, larger), apart(larger, smaller)].concat()
}

pub fn plan(fault: &Fault, targets: &[usize], layout: &Layout, dice: &mut Dice) -> Result<Vec<Hit>> {
    let least = [1, 2, 3, 1][fault.shape as usize];
    ensure!(targets.len() >= least, "this shape needs at least {least} nodes");
    let others = layout.named_or_nodes(&fault.peers).into_iter().filter(|peer| !targets.contains(peer)).collect();
    let paths_of = |(host, others): (usize, Vec<usize>)| {
        let back = others.iter().filter(|_| fault.shape == Shape::Isolate).map(|&other| (other, host));
        let how = if fault.shape == Shape::OneWay { "not heard by" } else { "cut off from" };
        (
            host,
            others.iter().map(|&other| (host, other)).chain(back).collect(),
            format!("{how} {}", links::listed(&others, layout)),
        )
    };
    links::hits(
        cuts(fault.shape, targets, others, dice).into_iter().map(paths_of),
        Conditions { loss: 1.0, ..Conditions::default() },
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
            let (targets, shape) = ((0..count).collect::<Vec<_>>(), if is_bridge { Shape::Bridge } else { Shape::Halves });
            let cuts = cuts(shape, &targets, Vec::new(), &mut Dice::new(seed, 0));
            let split = count - usize::from(is_bridge);
            prop_assert_eq!(cuts.len(), split);
            for (host, others) in &cuts {
                prop_assert!(others.len() == split / 2 || others.len() == split.div_ceil(2));
                prop_assert!(others.iter().all(|other| cuts.iter().any(|(it, back)| it == other && back.contains(host))));
            }
        }
    }
}
