//! Decides which fault each id of a campaign stands for. The faults that models list come first, and the faults that
//! are drawn at random follow them. A random fault depends only on the seed and its id, so it need not be stored.

use crash::CrashPlan;
use models::{EnumeratedProgramFault, PlannedProgramFault, ProgramCampaignSpec, SeededRng};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The number of faults that the non-exhaustive models share when the user gives no number.
const DEFAULT_FAULTS: u64 = 1000;

/// The faults that one model has to choose from.
pub enum FaultPopulation {
    /// The model draws its faults at random, with replacement, from this number of injection sites.
    Sites(u64),
    /// The model lists all its faults, and each is injected at most once.
    List(Vec<EnumeratedProgramFault>),
}

impl FaultPopulation {
    /// Returns the largest number of faults that the population can supply.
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

/// The mapping from a campaign's fault ids to the faults that they stand for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CampaignPlan {
    /// The number of faults in the campaign.
    pub total: u64,
    seed: u64,
    /// The number of random faults that are injected into each run.
    per_run: u32,
    /// The faults that were chosen from the models' lists, each with the index of its model.
    listed: Vec<(usize, EnumeratedProgramFault)>,
    drawn: Vec<SampledFaultModel>,
    /// The recorded run and its states, which take the place of faults for the models `kill` and `power-loss`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crash: Option<Arc<CrashPlan>>,
}

/// A fault model that takes part in a campaign's random draws.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct SampledFaultModel {
    // Format-1 manifests store these fields as an array, so their order must stay.
    /// The model's index in the campaign's list of models.
    index: usize,
    weight: u64,
    /// The number of injection sites that the golden run offers the model.
    sites: u64,
}

/// One model's claim on the faults that a campaign divides among its models.
#[derive(Clone, Copy, Debug)]
struct ModelFaultQuota {
    weight: u64,
    /// The largest number of faults that the model can supply.
    capacity: u64,
}

/// The description of one planned fault that the coordinator sends to a worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct InjectionRequest {
    pub id: u64,
    /// The index of the fault's model in the campaign's list of models.
    pub model: usize,
    /// The injection point. For a random fault, it is the number of the model's sites that the run passes first. A
    /// listed fault has the value that its model gave it.
    pub moment: u64,
    /// The injection points of the further faults in the same run, in ascending order.
    pub later_moments: Vec<u64>,
    /// The fault if its model listed it, or `None` if the worker draws it from the seed and the id.
    pub fault: Option<PlannedProgramFault>,
}

/// Divides `total` faults among the claims by weight. What one claim has no capacity for goes to the others.
fn apportion(mut total: u64, claims: &[ModelFaultQuota]) -> Vec<u64> {
    // The claims with the least capacity for their weight are served first. The shift keeps the ratio's fraction.
    let mut by_scarcity: Vec<_> = (0..claims.len()).collect();
    by_scarcity.sort_by_key(|&index| (u128::from(claims[index].capacity) << 32) / u128::from(claims[index].weight));
    let mut total_weight: u64 = claims.iter().map(|claim| claim.weight).sum();
    let mut shares = vec![0; claims.len()];
    for index in by_scarcity {
        let ModelFaultQuota { weight, capacity } = claims[index];
        shares[index] = ((total * weight + total_weight / 2) / total_weight).min(capacity);
        total -= shares[index];
        total_weight -= weight;
    }
    shares
}

/// Returns the number of faults that each model gets. An exhaustive model gets all its faults, unless the user gave a
/// number of faults or unequal weights.
fn fault_counts(spec: &ProgramCampaignSpec, populations: &[FaultPopulation]) -> Vec<u64> {
    let is_weighted = spec.models.iter().any(|&(_, weight)| weight != spec.models[0].1);
    let mut counts: Vec<_> = populations.iter().map(FaultPopulation::size).collect();
    let mut sharing_models = Vec::new();
    let mut claims = Vec::new();
    for (index, (&(model, weight), &capacity)) in spec.models.iter().zip(&counts).enumerate() {
        if !model.is_exhaustive() || spec.faults.is_some() || is_weighted {
            sharing_models.push(index);
            claims.push(ModelFaultQuota { weight: weight.into(), capacity });
        }
    }
    for (index, share) in sharing_models.into_iter().zip(apportion(spec.faults.unwrap_or(DEFAULT_FAULTS), &claims)) {
        counts[index] = share;
    }
    counts
}

impl CampaignPlan {
    /// Plans a campaign from the fault population of each of its models, given in the order of the models.
    pub fn new(spec: &ProgramCampaignSpec, populations: Vec<FaultPopulation>) -> Self {
        let counts = fault_counts(spec, &populations);
        let mut plan =
            Self { total: counts.iter().sum(), seed: spec.seed, per_run: spec.bits.per_run, ..Self::default() };
        for (index, population) in populations.into_iter().enumerate() {
            match population {
                FaultPopulation::Sites(sites) => {
                    let (_, weight) = spec.models[index];
                    plan.drawn.push(SampledFaultModel { index, weight: weight.into(), sites });
                }
                FaultPopulation::List(list) => {
                    let (count, mut rng) = (counts[index] as usize, SeededRng::for_location(spec.seed, 0));
                    let chosen = models::draw_listed_faults(list, count, spec.faults.is_some(), &mut rng);
                    plan.listed.extend(chosen.into_iter().map(|fault| (index, fault)));
                }
            }
        }
        plan
    }

    pub fn of_crash_states(plan: CrashPlan) -> Self {
        Self { total: plan.state_count(), crash: Some(plan.into()), ..Self::default() }
    }

    /// What the plans of two shards must agree on.
    pub fn identity(&self) -> serde_json::Value {
        self.crash.as_ref().map_or_else(|| serde_json::json!(self), |plan| serde_json::json!(plan.identity()))
    }

    /// Says for each model that sweeps calls what share of them the plan covers, unless it covers all.
    pub fn sampling_notes(&self, spec: &ProgramCampaignSpec) -> Vec<String> {
        let note = |(index, &(model, _))| {
            let faults = self.listed.iter().filter(|(listed_by, _)| *listed_by == index);
            models::describe_sample(model, &faults.map(|(_, fault)| fault).collect::<Vec<_>>())
        };
        spec.models.iter().enumerate().filter_map(note).collect()
    }

    /// Returns the request for fault `id`, which must be between 1 and [`total`](Self::total).
    pub fn request_for(&self, id: u64) -> InjectionRequest {
        if let Some((model, EnumeratedProgramFault { moment, fault })) = self.listed.get(id as usize - 1).cloned() {
            return InjectionRequest { id, model, moment, later_moments: Vec::new(), fault: Some(fault) };
        }
        if self.crash.is_some() {
            return InjectionRequest { id, model: 0, moment: id, later_moments: Vec::new(), fault: None };
        }
        let mut rng = SeededRng::new(self.seed, id);
        let chosen = rng.choose_weighted(&self.drawn, |model| model.weight);
        let model = chosen.map(|(model, _)| *model).unwrap_or_default();
        let mut moments: Vec<_> = (0..self.per_run).map(|_| rng.below(model.sites)).collect();
        moments.sort();
        InjectionRequest { id, model: model.index, moment: moments.remove(0), later_moments: moments, fault: None }
    }

    /// Returns whether two plans draw from the same injection sites, so that their random faults are the same.
    pub fn has_same_random_faults(&self, other: &Self) -> bool {
        self.drawn == other.drawn
    }

    /// Estimates the share of the run that comes after a fault, in a golden run of so many `instructions`.
    pub fn fraction_of_run_after(&self, request: &InjectionRequest, instructions: u64) -> f64 {
        let sites = self.drawn.iter().find(|model| model.index == request.model).map(|model| model.sites);
        1.0 - request.moment as f64 / sites.unwrap_or(instructions) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn claims(pairs: &[(u64, u64)]) -> Vec<ModelFaultQuota> {
        pairs.iter().map(|&(weight, capacity)| ModelFaultQuota { weight, capacity }).collect()
    }

    #[test]
    fn shares_follow_the_weights_as_far_as_the_lists_reach() {
        assert_eq!(apportion(100, &claims(&[(3, u64::MAX), (1, 1000)])), [75, 25]);
        assert_eq!(apportion(100, &claims(&[(1, 90), (1, 10), (2, 500)])), [30, 10, 60]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn all_is_shared_out_that_there_is_room_for(total in 0u64..300, pairs in prop::collection::vec((1u64..9, 0u64..99), 1..5)) {
            let shares = apportion(total, &claims(&pairs));
            prop_assert!(shares.iter().zip(&pairs).all(|(share, (_, capacity))| share <= capacity));
            prop_assert_eq!(shares.iter().sum::<u64>(), total.min(pairs.iter().map(|(_, capacity)| capacity).sum()));
        }
    }
}
