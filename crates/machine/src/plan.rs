//! Draws the faults of a machine's campaign from its seed. Each fault has a random stream of its own, so it depends
//! only on the seed, its model, its number within that model, and what the golden run offers.

use crate::fault::{FaultBreakpoint, GuestSymbolicAddress, MachineFault, MachineFaultAction};
use crate::profile::{MachineFaultTargets, MachineGoldenProfile};
use crate::spec::{MachineCampaignConfig, MachineFaultModel};
use anyhow::{Context, Result, ensure};
use rng::SeededRng;
use std::time::Duration;

/// The number of faults of each random model when the user gives no number.
const DEFAULT_FAULTS: u64 = 100;

/// The inputs from which a machine's faults are drawn.
struct MachineFaultPlanner<'a> {
    config: &'a MachineCampaignConfig,
    seed: u64,
    golden: &'a MachineGoldenProfile,
    targets: &'a MachineFaultTargets,
}

/// Plans all faults of a campaign, in the order of their ids.
pub fn draw_faults(
    config: &MachineCampaignConfig,
    seed: u64,
    golden: &MachineGoldenProfile,
    targets: &MachineFaultTargets,
) -> Result<Vec<MachineFault>> {
    let planner = MachineFaultPlanner { config, seed, golden, targets };
    let mut faults = Vec::new();
    for model in config.models() {
        faults.extend(match model {
            MachineFaultModel::Reg => planner.draw_random(model, MachineFaultPlanner::draw_register_flip)?,
            MachineFaultModel::Mem => planner.draw_random(model, MachineFaultPlanner::draw_memory_flip)?,
            MachineFaultModel::Disk => planner.draw_random(model, MachineFaultPlanner::draw_bad_block)?,
            MachineFaultModel::Mutate => planner.choose_mutants()?,
        });
    }
    Ok(faults)
}

fn pick_one<T: Clone>(choices: &[T], rng: &mut SeededRng) -> Option<T> {
    choices.get(rng.below(choices.len() as u64) as usize).cloned()
}

impl MachineFaultPlanner<'_> {
    /// Returns the random stream of a model's fault with the given index.
    fn rng(&self, model: MachineFaultModel, index: u64) -> SeededRng {
        SeededRng::new(self.seed, (model as u64) << 32 | index)
    }

    /// Builds a fault. The user's `at` takes precedence over `default_time`.
    fn fault(
        &self,
        action: MachineFaultAction,
        site: Option<GuestSymbolicAddress>,
        default_time: Duration,
    ) -> MachineFault {
        MachineFault {
            at: self.config.at.map_or(default_time, |time| time.0),
            breakpoint: site.map(|location| FaultBreakpoint { location, hit: self.config.hit.unwrap_or(1) }),
            action,
        }
    }

    fn draw_random(
        &self,
        model: MachineFaultModel,
        draw_action: impl Fn(&Self, &mut SeededRng) -> Result<MachineFaultAction>,
    ) -> Result<Vec<MachineFault>> {
        let mut faults = Vec::new();
        for index in 0..self.config.n.unwrap_or(DEFAULT_FAULTS) {
            let mut rng = self.rng(model, index);
            let action = draw_action(self, &mut rng)?;
            let share_of_run = rng.next_f64();
            faults.push(match pick_one(&self.targets.sites, &mut rng) {
                // A block is bad from the start of the run, whichever function comes to use it.
                _ if model == MachineFaultModel::Disk => self.fault(action, None, Duration::ZERO),
                Some(site) => self.fault(action, Some(site), Duration::ZERO),
                None => self.fault(action, None, self.golden.shortest_time.mul_f64(share_of_run)),
            });
        }
        Ok(faults)
    }

    /// Draws the bits that one fault flips in a value of `width` bits, in ascending order.
    fn draw_bits(&self, width: u32, rng: &mut SeededRng) -> Vec<u32> {
        let mut bits = rng.sample((0..width).collect(), self.config.bits.unwrap_or(1) as usize);
        bits.sort();
        bits
    }

    fn draw_register_flip(&self, rng: &mut SeededRng) -> Result<MachineFaultAction> {
        let chosen = rng.choose_weighted(&self.targets.registers, |register| register.bits.into());
        let (register, _) = chosen.context("there is no register")?;
        let bits = self.draw_bits(register.bits, rng);
        Ok(MachineFaultAction::Register { name: register.name.clone(), bits, core: rng.below(1 << 32) })
    }

    fn draw_memory_flip(&self, rng: &mut SeededRng) -> Result<MachineFaultAction> {
        let chosen = rng.choose_weighted(&self.targets.regions, |region| region.size);
        let (region, offset) = chosen.context("there is no memory")?;
        let location = GuestSymbolicAddress { offset: region.start.offset + offset, ..region.start.clone() };
        Ok(MachineFaultAction::Memory { location, bits: self.draw_bits(u8::BITS, rng) })
    }

    fn draw_bad_block(&self, rng: &mut SeededRng) -> Result<MachineFaultAction> {
        let block = pick_one(&self.golden.used_blocks, rng)
            .context("the golden run uses no block of the disk; is it all in the guest's cache?")?;
        Ok(MachineFaultAction::BadBlock(block))
    }

    /// Takes all mutants, or a random sample of them if the user gave a smaller number of faults.
    fn choose_mutants(&self) -> Result<Vec<MachineFault>> {
        let mutants = &self.targets.mutants;
        ensure!(!mutants.is_empty(), "none of mutate's mistakes fits what is executed of those functions");
        let count = self.config.n.unwrap_or(u64::MAX) as usize;
        let mut chosen = self.rng(MachineFaultModel::Mutate, 0).sample((0..mutants.len()).collect(), count);
        chosen.sort();
        let chosen = chosen.into_iter().map(|index| &mutants[index]);
        Ok(chosen.map(|mutant| self.fault(mutant.action.clone(), Some(mutant.site.clone()), Duration::ZERO)).collect())
    }
}
