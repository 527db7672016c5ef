//! Draws a campaign's faults from its seed.

use crate::fault::{MachineFault, MachineFaultAction, SymbolicAddress};
use crate::profile::{MachineFaultTargets, MachineGoldenProfile};
use crate::spec::{MachineConfig, MachineFaultModel};
use anyhow::{Context, Result, ensure};
use rng::SeededRng;
use std::time::Duration;

const DEFAULT_FAULTS: u64 = 100;

fn pick_one<T: Clone>(all: &[T], rng: &mut SeededRng) -> Option<T> {
    all.get(rng.below(all.len() as u64) as usize).cloned()
}

pub fn draw_faults(
    config: &MachineConfig,
    seed: u64,
    golden: &MachineGoldenProfile,
    targets: &MachineFaultTargets,
) -> Result<Vec<MachineFault>> {
    let (mut all, given, hit) = (Vec::new(), config.at.map(|time| time.0), config.hit.unwrap_or(1));
    let bits = |width: u32, rng: &mut SeededRng| {
        let mut bits = rng.sample((0..width).collect(), config.bits.unwrap_or(1) as usize);
        bits.sort();
        bits
    };
    let action = |model, rng: &mut SeededRng| {
        Ok::<_, anyhow::Error>(match model {
            MachineFaultModel::Reg => {
                let (register, _) =
                    rng.choose_weighted(&targets.registers, |it| it.bits.into()).context("there is no register")?;
                MachineFaultAction::Register {
                    name: register.name.clone(),
                    bits: bits(register.bits, rng),
                    core: rng.below(1 << 32),
                }
            }
            MachineFaultModel::Mem => {
                let ((start, _), offset) =
                    rng.choose_weighted(&targets.regions, |it| it.1).context("there is no memory")?;
                MachineFaultAction::Memory {
                    place: SymbolicAddress { offset: start.offset + offset, ..start.clone() },
                    bits: bits(8, rng),
                }
            }
            _ => MachineFaultAction::BadBlock(
                pick_one(&golden.used_blocks, rng)
                    .context("the golden run uses no block of the disk; is it all in the guest's cache?")?,
            ),
        })
    };
    for model in config.models() {
        let stream = |index: u64| SeededRng::new(seed, (model as u64) << 32 | index);
        if model == MachineFaultModel::Mutate {
            ensure!(!targets.mutants.is_empty(), "none of mutate's mistakes fits what is executed of those functions");
            let mut chosen =
                stream(0).sample((0..targets.mutants.len()).collect(), config.n.unwrap_or(u64::MAX) as usize);
            chosen.sort();
            let fault = |(location, action)| MachineFault {
                at: given.unwrap_or_default(),
                breakpoint: Some((location, hit)),
                action,
            };
            all.extend(chosen.into_iter().map(|index| fault(targets.mutants[index].clone())));
            continue;
        }
        for mut rng in (0..config.n.unwrap_or(DEFAULT_FAULTS)).map(stream) {
            let (action, share) = (action(model, &mut rng)?, rng.next_f64());
            let breakpoint =
                pick_one(&targets.sites, &mut rng).filter(|_| model != MachineFaultModel::Disk).map(|site| (site, hit));
            let drawn = if breakpoint.is_some() || model == MachineFaultModel::Disk {
                Duration::ZERO
            } else {
                golden.times[0].mul_f64(share)
            };
            all.push(MachineFault { at: given.unwrap_or(drawn), breakpoint, action });
        }
    }
    Ok(all)
}
