//! One fault, in terms that hold for any boot of the machine, and how it is applied.

use crate::spec::Model;
use crate::symbols::Symbols;
use crate::target::{BLOCK, Session};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// So far into a symbol, or with none a physical address.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub symbol: Option<String>,
    pub offset: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Blow {
    /// The number picks one of the cores, unless a breakpoint has.
    Register {
        name: String,
        bits: Vec<u32>,
        core: u64,
    },
    Memory {
        place: Place,
        bits: Vec<u32>,
    },
    Mutant {
        kind: String,
        odc: String,
        change: String,
        old: Vec<u8>,
        new: Vec<u8>,
    },
    BadBlock(u64),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fault {
    /// Into the run.
    pub at: Duration,
    /// From then on, at this execution of this instruction.
    pub breakpoint: Option<(Place, u32)>,
    pub blow: Blow,
}

pub enum Effect {
    Applied,
    /// A register that keeps its value, such as a reserved bit's.
    None,
    /// Why it could not be applied.
    Missed(&'static str),
}

impl Place {
    pub fn address(&self, symbols: &Symbols) -> Result<u64> {
        let start = self.symbol.as_ref().map_or(Ok(0), |name| symbols.named(name).map(|it| it.range.start))?;
        Ok(start + self.offset)
    }

    fn describe(&self) -> String {
        self.symbol.as_ref().map_or(format!("{:#x}", self.offset), |name| format!("{name}+{:#x}", self.offset))
    }
}

fn flipped(mut value: Vec<u8>, bits: &[u32]) -> Vec<u8> {
    bits.iter().for_each(|&bit| value.get_mut(bit as usize / 8).into_iter().for_each(|byte| *byte ^= 1 << (bit % 8)));
    value
}

impl Fault {
    pub fn model(&self) -> Model {
        match self.blow {
            Blow::Register { .. } => Model::Reg,
            Blow::Memory { .. } => Model::Mem,
            Blow::Mutant { .. } => Model::Mutate,
            Blow::BadBlock(_) => Model::Disk,
        }
    }

    pub fn describe(&self) -> String {
        let named = |bits: &[u32]| {
            let listed: Vec<_> = bits.iter().map(u32::to_string).collect();
            format!("bit{} {}", if bits.len() > 1 { "s" } else { "" }, listed.join(", "))
        };
        let mut text = match &self.blow {
            Blow::Register { name, bits, .. } => format!("{} of {name}", named(bits)),
            Blow::Memory { place, bits } => format!("{} of {}", named(bits), place.describe()),
            Blow::Mutant { kind, change, .. } => format!("{kind}: {change}"),
            Blow::BadBlock(number) => format!("bad block at byte {}", number * BLOCK),
        };
        if let Some((place, hit)) = &self.breakpoint {
            text +=
                &format!(", at {}{}", place.describe(), if *hit > 1 { format!(" (hit {hit})") } else { String::new() });
        }
        if self.at.is_zero() { text } else { format!("{text}, after {:.3?}", self.at) }
    }

    /// To a machine that has halted where the fault is due. A bad block only counts once it has failed a transfer.
    pub fn apply(&self, session: &mut Session, symbols: &Symbols) -> Result<Effect> {
        const UNWRITABLE: &str = "the memory there cannot be written";
        Ok(match &self.blow {
            Blow::Register { name, bits, core } => {
                let remote = &mut session.remote;
                self.breakpoint.is_none().then(|| remote.choose_core(*core)).transpose()?;
                let register = remote.processor.named(name)?.clone();
                let old = remote.read_register(&register)?;
                match remote.write_register(&register, &flipped(old.clone(), bits))? {
                    false => Effect::Missed("the register cannot be written"),
                    true if remote.read_register(&register)? == old => Effect::None,
                    true => Effect::Applied,
                }
            }
            Blow::Memory { place, bits } => {
                let address = place.address(symbols)?;
                session.remote.use_physical_addresses(place.symbol.is_none())?;
                match session.remote.read(address, 1)? {
                    Some(old) if session.change(address, &old, &flipped(old.clone(), bits))? => Effect::Applied,
                    Some(_) => Effect::Missed(UNWRITABLE),
                    None => Effect::Missed("the memory there could not be read at that moment"),
                }
            }
            Blow::Mutant { old, new, .. } => {
                let address = session.remote.program_counter()?;
                match session.remote.read(address, old.len())?.as_ref() == Some(old) {
                    true if session.change(address, old, new)? => Effect::Applied,
                    true => Effect::Missed(UNWRITABLE),
                    false => Effect::Missed("the code there is not what it was in the golden run"),
                }
            }
            Blow::BadBlock(number) => {
                session.disk.as_ref().context("it has no disk")?.state().bad = Some(*number);
                Effect::Applied
            }
        })
    }
}
