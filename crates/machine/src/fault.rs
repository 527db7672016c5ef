//! One fault, in terms that hold for any boot of the machine, and how it is applied.

use crate::spec::MachineFaultModel;
use crate::symbols::MachineSymbolTable;
use crate::target::{BLOCK_SIZE, MachineSession};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// So far into a symbol, or with none a physical address.
#[derive(Clone, Serialize, Deserialize)]
pub struct SymbolicAddress {
    pub symbol: Option<String>,
    pub offset: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum MachineFaultAction {
    /// The number picks one of the cores, unless a breakpoint has.
    Register {
        name: String,
        bits: Vec<u32>,
        core: u64,
    },
    Memory {
        place: SymbolicAddress,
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
pub struct MachineFault {
    /// Into the run.
    pub at: Duration,
    /// From then on, at this execution of this instruction.
    pub breakpoint: Option<(SymbolicAddress, u32)>,
    #[serde(rename = "blow")]
    pub action: MachineFaultAction,
}

pub enum FaultApplyResult {
    Applied,
    /// A register that keeps its value, such as a reserved bit's.
    NoEffect,
    /// Why it could not be applied.
    NotApplied(&'static str),
}

impl SymbolicAddress {
    pub fn resolve(&self, symbols: &MachineSymbolTable) -> Result<u64> {
        let start = self.symbol.as_ref().map_or(Ok(0), |name| symbols.find(name).map(|it| it.range.start))?;
        Ok(start + self.offset)
    }

    fn describe(&self) -> String {
        self.symbol.as_ref().map_or(format!("{:#x}", self.offset), |name| format!("{name}+{:#x}", self.offset))
    }
}

fn flip_bits(mut value: Vec<u8>, bits: &[u32]) -> Vec<u8> {
    bits.iter().for_each(|&bit| value.get_mut(bit as usize / 8).into_iter().for_each(|byte| *byte ^= 1 << (bit % 8)));
    value
}

impl MachineFault {
    pub fn model(&self) -> MachineFaultModel {
        match self.action {
            MachineFaultAction::Register { .. } => MachineFaultModel::Reg,
            MachineFaultAction::Memory { .. } => MachineFaultModel::Mem,
            MachineFaultAction::Mutant { .. } => MachineFaultModel::Mutate,
            MachineFaultAction::BadBlock(_) => MachineFaultModel::Disk,
        }
    }

    pub fn describe(&self) -> String {
        let named = |bits: &[u32]| {
            let listed: Vec<_> = bits.iter().map(u32::to_string).collect();
            format!("bit{} {}", if bits.len() > 1 { "s" } else { "" }, listed.join(", "))
        };
        let mut text = match &self.action {
            MachineFaultAction::Register { name, bits, .. } => format!("{} of {name}", named(bits)),
            MachineFaultAction::Memory { place: location, bits } => {
                format!("{} of {}", named(bits), location.describe())
            }
            MachineFaultAction::Mutant { kind, change, .. } => format!("{kind}: {change}"),
            MachineFaultAction::BadBlock(number) => format!("bad block at byte {}", number * BLOCK_SIZE),
        };
        if let Some((location, hit)) = &self.breakpoint {
            text += &format!(
                ", at {}{}",
                location.describe(),
                if *hit > 1 { format!(" (hit {hit})") } else { String::new() }
            );
        }
        if self.at.is_zero() { text } else { format!("{text}, after {:.3?}", self.at) }
    }

    /// To a machine that has halted where the fault is due. A bad block only counts once it has failed a transfer.
    pub fn apply(&self, session: &mut MachineSession, symbols: &MachineSymbolTable) -> Result<FaultApplyResult> {
        const UNWRITABLE: &str = "the memory there cannot be written";
        Ok(match &self.action {
            MachineFaultAction::Register { name, bits, core } => {
                let gdb = &mut session.gdb;
                self.breakpoint.is_none().then(|| gdb.select_core(*core)).transpose()?;
                let register = gdb.processor.find_register(name)?.clone();
                let old = gdb.read_register(&register)?;
                match gdb.write_register(&register, &flip_bits(old.clone(), bits))? {
                    false => FaultApplyResult::NotApplied("the register cannot be written"),
                    true if gdb.read_register(&register)? == old => FaultApplyResult::NoEffect,
                    true => FaultApplyResult::Applied,
                }
            }
            MachineFaultAction::Memory { place: location, bits } => {
                let address = location.resolve(symbols)?;
                session.gdb.use_physical_addresses(location.symbol.is_none())?;
                match session.gdb.read_memory(address, 1)? {
                    Some(old) if session.patch_memory(address, &old, &flip_bits(old.clone(), bits))? => {
                        FaultApplyResult::Applied
                    }
                    Some(_) => FaultApplyResult::NotApplied(UNWRITABLE),
                    None => FaultApplyResult::NotApplied("the memory there could not be read at that moment"),
                }
            }
            MachineFaultAction::Mutant { old, new, .. } => {
                let address = session.gdb.program_counter()?;
                match session.gdb.read_memory(address, old.len())?.as_ref() == Some(old) {
                    true if session.patch_memory(address, old, new)? => FaultApplyResult::Applied,
                    true => FaultApplyResult::NotApplied(UNWRITABLE),
                    false => FaultApplyResult::NotApplied("the code there is not what it was in the golden run"),
                }
            }
            MachineFaultAction::BadBlock(number) => {
                session.disk.as_ref().context("it has no disk")?.state().bad_block = Some(*number);
                FaultApplyResult::Applied
            }
        })
    }
}
