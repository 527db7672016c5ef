//! Which fault each id of a campaign stands for. Listed faults come first, and those drawn at random after them.

use models::{CampaignSpec, ListedFault, PlannedFault, SeededRng};
use serde::{Deserialize, Serialize};

/// For the models that do not sweep, between them.
const DEFAULT_FAULTS: u64 = 1000;

/// The faults that one model has to choose from.
pub enum FaultPopulation {
    /// Any of so many sites, as often as it is drawn.
    Sites(u64),
    List(Vec<ListedFault>),
}

impl FaultPopulation {
    fn size(&self) -> u64 {
        match self {
            Self::Sites(0) => 0,
            Self::Sites(_) => u64::MAX,
            Self::List(list) => list.len() as u64,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.size() == 0
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CampaignPlan {
    pub total: u64,
    seed: u64,
    per_run: u32,
    /// Each with the index of its model.
    listed: Vec<(usize, ListedFault)>,
    /// The index of each model that draws, its weight and its sites.
    drawn: Vec<(usize, u64, u64)>,
}

/// All that a worker is told of a fault.
#[derive(Clone, Serialize, Deserialize)]
pub struct InjectionRequest {
    pub id: u64,
    /// Which of the campaign's models.
    pub model: usize,
    /// How many of that model's sites the golden run passes first, unless the fault is listed and has its own.
    pub moment: u64,
    /// Those of the run's other faults.
    pub later_moments: Vec<u64>,
    pub fault: Option<PlannedFault>,
}

/// Shares out `total` by weight. What a list is too short to take goes to the others.
fn apportion(mut total: u64, claims: &[(u64, u64)]) -> Vec<u64> {
    let mut by_scarcity: Vec<_> = (0..claims.len()).collect();
    by_scarcity.sort_by_key(|&index| (u128::from(claims[index].1) << 32) / u128::from(claims[index].0));
    let (mut weights, mut shares) = (claims.iter().map(|(weight, _)| weight).sum::<u64>(), vec![0; claims.len()]);
    for index in by_scarcity {
        let (weight, capacity) = claims[index];
        shares[index] = ((total * weight + weights / 2) / weights).min(capacity);
        (total, weights) = (total - shares[index], weights - weight);
    }
    shares
}

impl CampaignPlan {
    /// `populations` are in the order of the campaign's models.
    pub fn new(spec: &CampaignSpec, populations: Vec<FaultPopulation>) -> Self {
        let is_weighted = spec.models.iter().any(|&(_, weight)| weight != spec.models[0].1);
        let takes_all = |index: usize| spec.models[index].0.is_exhaustive() && spec.faults.is_none() && !is_weighted;
        let capacity = |index: usize| populations[index].size();
        let sharing: Vec<_> = (0..populations.len()).filter(|&index| !takes_all(index)).collect();
        let claims: Vec<_> = sharing.iter().map(|&index| (u64::from(spec.models[index].1), capacity(index))).collect();
        let mut counts: Vec<_> = (0..populations.len()).map(capacity).collect();
        for (index, share) in sharing.into_iter().zip(apportion(spec.faults.unwrap_or(DEFAULT_FAULTS), &claims)) {
            counts[index] = share;
        }
        let mut plan =
            Self { total: counts.iter().sum(), seed: spec.seed, per_run: spec.bits.per_run, ..Self::default() };
        for (index, population) in populations.into_iter().enumerate() {
            match population {
                FaultPopulation::Sites(sites) => plan.drawn.push((index, spec.models[index].1.into(), sites)),
                FaultPopulation::List(list) => {
                    let mut chosen = SeededRng::for_location(spec.seed, 0)
                        .sample(list.into_iter().enumerate().collect(), counts[index] as usize);
                    chosen.sort_by_key(|(position, _)| *position);
                    plan.listed.extend(chosen.into_iter().map(|(_, fault)| (index, fault)));
                }
            }
        }
        plan
    }

    /// For an id from 1 to [`total`](Self::total).
    pub fn request_for(&self, id: u64) -> InjectionRequest {
        if let Some((model, ListedFault { moment, fault: planned })) = self.listed.get(id as usize - 1).cloned() {
            return InjectionRequest { id, model, moment, later_moments: Vec::new(), fault: Some(planned) };
        }
        let mut rng = SeededRng::new(self.seed, id);
        let (model, _, sites) =
            rng.choose_weighted(&self.drawn, |&(_, weight, _)| weight).map_or((0, 0, 0), |(drawn, _)| *drawn);
        let mut later: Vec<_> = (0..self.per_run).map(|_| rng.below(sites)).collect();
        later.sort();
        InjectionRequest { id, model, moment: later.remove(0), later_moments: later, fault: None }
    }

    /// Whether the ids of those that are drawn stand for the same faults in both.
    pub fn has_same_random_faults(&self, other: &Self) -> bool {
        self.drawn == other.drawn
    }

    /// About how much of the run comes after a fault.
    pub fn fraction_of_run_after(&self, request: &InjectionRequest, instructions: Option<u64>) -> f64 {
        let sites = self.drawn.iter().find(|drawn| drawn.0 == request.model).map(|drawn| drawn.2);
        // In timed mode every fault has a whole run.
        instructions.map_or(0.5, |instructions| 1.0 - request.moment as f64 / sites.unwrap_or(instructions) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn shares_follow_the_weights_as_far_as_the_lists_reach() {
        assert_eq!(apportion(100, &[(3, u64::MAX), (1, 1000)]), [75, 25]);
        assert_eq!(apportion(100, &[(1, 90), (1, 10), (2, 500)]), [30, 10, 60]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn all_is_shared_out_that_there_is_room_for(total in 0u64..300, claims in prop::collection::vec((1u64..9, 0u64..99), 1..5)) {
            let shares = apportion(total, &claims);
            prop_assert!(shares.iter().zip(&claims).all(|(share, (_, capacity))| share <= capacity));
            prop_assert_eq!(shares.iter().sum::<u64>(), total.min(claims.iter().map(|(_, capacity)| capacity).sum()));
        }
    }
}
