//! Works out the conditions between every two hosts when no fault is active.

use crate::config::{EmulatedNetworkConfig, TransitStubTopology};
use crate::link::LinkConditions;
use rng::SeededRng;
use spec::layout::ExperimentHostList;
use spec::values::duration_or_millis;
use std::time::Duration;

/// The stream of random numbers for generated topologies, which no link or fault uses.
const RNG_STREAM: u64 = 1 << 61;

/// Lists every ordered pair of indices below `count`.
fn all_pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(move |from| (0..count).map(move |to| (from, to)))
}

/// Returns the names of the sites of a generated topology.
pub fn stub_names(shape: &TransitStubTopology) -> Vec<String> {
    (1..=shape.transits * shape.stubs).map(|number| format!("stub-{number}")).collect()
}

/// Generates the delay between every two sites. The transit routers form a ring with a random chord at every second
/// one, and each link's delay is between 0.5 and 1.5 times the mean for its kind.
fn transit_stub_delays(shape: &TransitStubTopology, seed: u64) -> Vec<Vec<Duration>> {
    let count = shape.transits;
    let mut rng = SeededRng::new(seed, RNG_STREAM);
    let chords: Vec<_> = (0..count).step_by(2).map(|router| (router, rng.below(count as u64) as usize)).collect();
    let mut around = |mean: Duration| mean.mul_f64(0.5 + rng.next_f64());
    let mut between = vec![vec![Duration::MAX; count]; count];
    for (one, other) in (0..count).map(|router| (router, (router + 1) % count)).chain(chords) {
        between[one][other] = around(duration_or_millis(shape.transit_delay, 20));
        between[other][one] = between[one][other];
    }
    for (router, row) in between.iter_mut().enumerate() {
        row[router] = Duration::ZERO;
    }
    // The Floyd-Warshall algorithm finds the shortest paths between the routers.
    for via in 0..count {
        for (from, to) in all_pairs(count) {
            between[from][to] = between[from][to].min(between[from][via].saturating_add(between[via][to]));
        }
    }
    let uplinks: Vec<_> = (0..count * shape.stubs).map(|_| around(duration_or_millis(shape.stub_delay, 5))).collect();
    let delay = |from: usize, to: usize| match from == to {
        true => duration_or_millis(shape.local_delay, 1),
        false => uplinks[from] + between[from / shape.stubs][to / shape.stubs] + uplinks[to],
    };
    (0..uplinks.len()).map(|from| (0..uplinks.len()).map(|to| delay(from, to)).collect()).collect()
}

/// Returns the conditions that the experiment file asks for between all hosts, by sender and then by receiver.
pub fn base_conditions(
    network: Option<&EmulatedNetworkConfig>,
    layout: &ExperimentHostList,
    seed: u64,
) -> Vec<Vec<LinkConditions>> {
    let count = layout.hosts.len();
    let Some(network) = network else { return vec![vec![LinkConditions::default(); count]; count] };
    let mut all = vec![vec![network.over(LinkConditions::default()); count]; count];
    let (names, generated) = network
        .transit_stub
        .as_ref()
        .map(|shape| (stub_names(shape), transit_stub_delays(shape, seed)))
        .unwrap_or_default();
    let stubs: Vec<_> =
        layout.hosts.iter().map(|host| names.iter().position(|name| Some(name) == host.site.as_ref())).collect();
    let listed = |from: usize, to: usize| {
        Some(network.latency.get(layout.hosts[from].site.as_ref()?)?.get(layout.hosts[to].site.as_ref()?)?.0)
    };
    for (from, to) in all_pairs(count) {
        let by_stub = || Some(generated[stubs[from]?][stubs[to]?]);
        all[from][to].delay = listed(from, to).or(listed(to, from)).or_else(by_stub).unwrap_or(all[from][to].delay);
    }
    for link in &network.links {
        let receivers = layout.resolve(&link.to);
        for from in layout.resolve(&link.from) {
            for &to in &receivers {
                all[from][to] = link.over(all[from][to]);
                if !link.one_way {
                    all[to][from] = link.over(all[to][from]);
                }
            }
        }
    }
    all
}

/// Returns the conditions that this machine's switch must emulate: those asked for, less the real delay to other
/// machines.
pub fn emulated_conditions(
    network: Option<&EmulatedNetworkConfig>,
    layout: &ExperimentHostList,
    seed: u64,
) -> Vec<Vec<LinkConditions>> {
    let mut all = base_conditions(network, layout, seed);
    for (path, to) in all.iter_mut().flat_map(|row| row.iter_mut().zip(&layout.hosts)) {
        path.delay = path.delay.saturating_sub(to.remote_delay.unwrap_or_default());
    }
    all
}

/// Returns a warning if the `real` delay between two machines is well above the delay that the experiment asks for
/// between their hosts.
pub fn excess_delay_warning(
    network: Option<&EmulatedNetworkConfig>,
    layout: &ExperimentHostList,
    seed: u64,
    real: &[Vec<Duration>],
) -> Option<String> {
    let wanted = base_conditions(network, layout, seed);
    let hosts = &layout.hosts;
    let paths = all_pairs(hosts.len());
    let delays =
        paths.map(|(from, to)| (from, to, real[hosts[from].machine][hosts[to].machine], wanted[from][to].delay));
    let (from, to, real, wanted) = delays
        .filter(|&(.., real, wanted)| real > wanted.mul_f64(1.1) + Duration::from_micros(500))
        .max_by_key(|&(.., real, wanted)| real - wanted)?;
    let (from, to) = (&hosts[from].name, &hosts[to].name);
    Some(format!(
        "Some hosts are further apart than the file asks: from {from} to {to} it takes {real:.1?}, not {wanted:?}."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn generated_delays_are_the_same_both_ways_and_no_detour_is_shorter(
            transits in 1usize..7,
            stubs in 1usize..4,
            seed: u64,
        ) {
            let shape =
                TransitStubTopology { transits, stubs, transit_delay: None, stub_delay: None, local_delay: None };
            let delays = transit_stub_delays(&shape, seed);
            for (one, other) in (0..transits * stubs).flat_map(|one| (0..one).map(move |other| (one, other))) {
                let least = if one / stubs == other / stubs { 5 } else { 15 };
                prop_assert!(delays[one][other] == delays[other][one]);
                prop_assert!((least..200).contains(&delays[one][other].as_millis()));
                prop_assert!(delays.iter().all(|via| via[one] + via[other] >= delays[one][other]));
            }
        }
    }
}
