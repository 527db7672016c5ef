//! Draws a campaign's faults from its seed.

use crate::fault::{Blow, Fault, Place};
use crate::spec::{Model, Table};
use crate::survey::{Golden, Targets};
use anyhow::{Context, Result, ensure};
use dice::Dice;
use std::time::Duration;

const USUAL_COUNT: u64 = 100;

fn one_of<T: Clone>(all: &[T], dice: &mut Dice) -> Option<T> {
    all.get(dice.below(all.len() as u64) as usize).cloned()
}

pub fn draw(table: &Table, seed: u64, golden: &Golden, targets: &Targets) -> Result<Vec<Fault>> {
    let (mut all, given, hit) = (Vec::new(), table.at.map(|time| time.0), table.hit.unwrap_or(1));
    let bits = |width: u32, dice: &mut Dice| {
        let mut bits = dice.pick((0..width).collect(), table.bits.unwrap_or(1) as usize);
        bits.sort();
        bits
    };
    let blow = |model, dice: &mut Dice| {
        Ok::<_, anyhow::Error>(match model {
            Model::Reg => {
                let (register, _) =
                    dice.among(&targets.registers, |it| it.bits.into()).context("there is no register")?;
                Blow::Register {
                    name: register.name.clone(),
                    bits: bits(register.bits, dice),
                    core: dice.below(1 << 32),
                }
            }
            Model::Mem => {
                let ((start, _), offset) = dice.among(&targets.regions, |it| it.1).context("there is no memory")?;
                Blow::Memory { place: Place { offset: start.offset + offset, ..start.clone() }, bits: bits(8, dice) }
            }
            _ => Blow::BadBlock(
                one_of(&golden.blocks, dice)
                    .context("the golden run uses no block of the disk; is it all in the guest's cache?")?,
            ),
        })
    };
    for model in table.models() {
        let stream = |index: u64| Dice::new(seed, (model as u64) << 32 | index);
        if model == Model::Mutate {
            ensure!(!targets.mutants.is_empty(), "none of mutate's mistakes fits what is executed of those functions");
            let mut chosen = stream(0).pick((0..targets.mutants.len()).collect(), table.n.unwrap_or(u64::MAX) as usize);
            chosen.sort();
            let fault = |(place, blow)| Fault { at: given.unwrap_or_default(), breakpoint: Some((place, hit)), blow };
            all.extend(chosen.into_iter().map(|index| fault(targets.mutants[index].clone())));
            continue;
        }
        for mut dice in (0..table.n.unwrap_or(USUAL_COUNT)).map(stream) {
            let (blow, share) = (blow(model, &mut dice)?, dice.fraction());
            let breakpoint = one_of(&targets.sites, &mut dice).filter(|_| model != Model::Disk).map(|site| (site, hit));
            let drawn = if breakpoint.is_some() || model == Model::Disk {
                Duration::ZERO
            } else {
                golden.times[0].mul_f64(share)
            };
            all.push(Fault { at: given.unwrap_or(drawn), breakpoint, blow });
        }
    }
    Ok(all)
}
