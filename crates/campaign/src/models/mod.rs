//! Fault models. A fault is drawn in two steps: its moment beforehand, and its place when a run has come that far.

mod dice;
mod flip;
mod mem;
mod reg;
mod scope;

pub use dice::Dice;
pub use flip::Flip;
pub use scope::check_scope;

use crate::Spec;
use crate::objects::Objects;
use crate::run::Run;
use anyhow::Result;
use clock::Sites;
use linux::maps::Mapping;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelName {
    Reg,
    Mem,
}

pub trait Model {
    /// Whether faults come only at instructions that use a register.
    fn needs_operands(&self) -> bool;

    /// Finds what is wrong with the model's options, for a program made of these files.
    fn check(&self, _files: &BTreeSet<PathBuf>) -> Result<()> {
        Ok(())
    }

    /// Chooses what to flip in a run that stands at the fault's moment. `None` if there is nothing to hit.
    fn aim(&self, run: &Run, mappings: &[Mapping], dice: &mut Dice) -> Result<Option<Flip>>;
}

impl ModelName {
    pub const ALL: [Self; 2] = [Self::Reg, Self::Mem];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reg => "reg",
            Self::Mem => "mem",
        }
    }

    pub(crate) fn build(self, spec: &Spec, objects: &Objects) -> (Box<dyn Model>, Sites) {
        let model: Box<dyn Model> = match self {
            Self::Reg => Box::new(reg::Reg { program_counter: spec.program_counter }),
            Self::Mem => Box::new(mem::Mem::new(&spec.regions, objects.clone())),
        };
        let sites = Sites { with_operands: model.needs_operands(), scope: scope::of(&spec.scope, objects.clone()) };
        (model, sites)
    }
}

/// When a fault comes. Faults sort in the order in which a pilot meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    /// Which of the campaign's models.
    pub model: usize,
    /// How many of that model's sites the golden run passes first.
    pub site: u64,
}

/// The moment of a fault, and the dice for the rest of it. `sites` has each model's count in the golden run.
pub fn draw(seed: u64, id: u64, sites: &[u64]) -> (Moment, Dice) {
    let mut dice = Dice::new(seed, id);
    let model = dice.below(sites.len() as u64) as usize;
    (Moment { model, site: dice.below(sites[model]) }, dice)
}
