//! A machine's faults, described in terms that hold for any boot of the machine, and how each is applied.

use crate::gdb::ProcessorDescription;
use crate::symbols::MachineSymbolTable;
use crate::target::{BLOCK_SIZE, MachineSession};
use crate::thumb;
use anyhow::{Context, Result, ensure};
use results::{FaultedRunStrategy, InjectionRecord, MemoryRegionKind, RecordedFaultModelKind};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;
use translator::InstructionCoverage;

const UNWRITABLE_MEMORY: &str = "the memory there cannot be written";

/// An address that is given as an offset from a symbol, so that it stays valid when the machine boots again.
#[derive(Clone, Serialize, Deserialize)]
pub struct GuestSymbolicAddress {
    /// The symbol, or `None` if `offset` is a physical address.
    pub symbol: Option<String>,
    pub offset: u64,
}

/// The change that a fault makes to a machine's registers, memory, code or disk.
#[derive(Clone, Serialize, Deserialize)]
pub enum MachineFaultAction {
    /// Flips bits of a register.
    Register {
        name: String,
        bits: Vec<u32>,
        /// A random number that selects the core, unless the fault is injected at a breakpoint.
        core: u64,
    },
    /// Flips bits of one byte of memory.
    Memory {
        // Results files store it under this name.
        #[serde(rename = "place")]
        location: GuestSymbolicAddress,
        bits: Vec<u32>,
    },
    /// Replaces the instruction at the fault's breakpoint, to emulate a programming mistake.
    Mutant {
        /// The name of the mistake, such as "missing call".
        kind: String,
        /// The mistake's type in the Orthogonal Defect Classification.
        odc: String,
        /// A description of the change for users.
        change: String,
        /// The machine code of the original instruction.
        old: Vec<u8>,
        /// The machine code that replaces it.
        new: Vec<u8>,
    },
    /// Makes every transfer fail that includes the disk block with this number.
    BadBlock(u64),
}

/// The instruction at which a machine's fault is injected, and which execution of it triggers the fault.
#[derive(Clone, Serialize, Deserialize)]
pub struct FaultBreakpoint {
    // Format-1 manifests store these fields as an array, so their order must stay.
    pub location: GuestSymbolicAddress,
    /// The execution of the instruction that triggers the fault, counting from 1.
    pub hit: u32,
}

/// One planned fault of a machine: when it is injected, and what it changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct MachineFault {
    /// The time into the run at which the fault is injected, or at which its breakpoint is set if it has one.
    pub at: Duration,
    pub breakpoint: Option<FaultBreakpoint>,
    // Results files store it under this name.
    #[serde(rename = "blow")]
    pub action: MachineFaultAction,
}

/// Whether an attempt to apply a fault changed the machine.
pub enum MachineFaultApplyResult {
    Applied,
    /// The register was written but kept its value, as happens with reserved bits.
    NoEffect,
    /// The fault could not be applied, for the reason given.
    NotApplied(&'static str),
}

impl GuestSymbolicAddress {
    /// Returns the address that this stands for in the current boot.
    pub fn resolve(&self, symbols: &MachineSymbolTable) -> Result<u64> {
        let start = match &self.symbol {
            Some(name) => symbols.find(name)?.range.start,
            None => 0,
        };
        Ok(start + self.offset)
    }
}

impl fmt::Display for GuestSymbolicAddress {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match &self.symbol {
            Some(name) => write!(output, "{name}+{:#x}", self.offset),
            None => write!(output, "{:#x}", self.offset),
        }
    }
}

/// Flips bits of a little-endian value.
fn flip_bits(value: &[u8], bits: &[u32]) -> Vec<u8> {
    let mut flipped = value.to_vec();
    for &bit in bits {
        // A bit beyond the value stays unflipped. If no bit changes, the fault is recorded as having no effect.
        if let Some(byte) = flipped.get_mut(bit as usize / 8) {
            *byte ^= 1 << (bit % 8);
        }
    }
    flipped
}

fn describe_bits(bits: &[u32]) -> String {
    let numbers: Vec<_> = bits.iter().map(u32::to_string).collect();
    format!("bit{} {}", if bits.len() > 1 { "s" } else { "" }, numbers.join(", "))
}

/// Returns the mnemonic of the first instruction in `code`.
fn mnemonic(code: &[u8], processor: &ProcessorDescription) -> Option<String> {
    if processor.is_thumb() {
        return thumb::mnemonic(code);
    }
    Some(InstructionCoverage::from_code(code, 0).executed.get(&0)?.instruction.opcode())
}

impl MachineFault {
    /// Describes the fault for users, as in `bit 3 of r4, at sum+0x6 (hit 2)`.
    fn describe(&self) -> String {
        let mut text = match &self.action {
            MachineFaultAction::Register { name, bits, .. } => format!("{} of {name}", describe_bits(bits)),
            MachineFaultAction::Memory { location, bits } => format!("{} of {location}", describe_bits(bits)),
            MachineFaultAction::Mutant { kind, change, .. } => format!("{kind}: {change}"),
            MachineFaultAction::BadBlock(number) => format!("bad block at byte {}", number * BLOCK_SIZE),
        };
        if let Some(FaultBreakpoint { location, hit }) = &self.breakpoint {
            text += &format!(", at {location}");
            if *hit > 1 {
                text += &format!(" (hit {hit})");
            }
        }
        if !self.at.is_zero() {
            text += &format!(", after {:.3?}", self.at);
        }
        text
    }

    /// Creates the fault's results row, with the fields that are known before the run.
    pub fn new_row(
        &self,
        id: u64,
        symbols: &MachineSymbolTable,
        processor: &ProcessorDescription,
    ) -> Result<InjectionRecord> {
        let is_triggered_by_time = self.breakpoint.is_none() && !self.at.is_zero();
        let row = InjectionRecord {
            id,
            fault: self.describe(),
            route: FaultedRunStrategy::Timed,
            time_s: is_triggered_by_time.then_some(self.at.as_secs_f64()),
            ..InjectionRecord::default()
        };
        Ok(match &self.action {
            MachineFaultAction::Register { name, bits, .. } => InjectionRecord {
                model: RecordedFaultModelKind::Reg,
                register: Some(name.clone()),
                bit: bits.iter().copied().min(),
                ..row
            },
            MachineFaultAction::Memory { location, bits } => InjectionRecord {
                model: RecordedFaultModelKind::Mem,
                bit: bits.iter().copied().min(),
                memory_address: Some(location.resolve(symbols)?),
                region: location.symbol.is_none().then_some(MemoryRegionKind::Physical),
                variable: location.symbol.clone(),
                variable_offset: location.symbol.is_some().then_some(location.offset),
                ..row
            },
            MachineFaultAction::Mutant { kind, odc, old, .. } => InjectionRecord {
                model: RecordedFaultModelKind::Mutate,
                kind: Some(kind.clone()),
                odc: Some(odc.clone()),
                opcode: mnemonic(old, processor),
                ..row
            },
            MachineFaultAction::BadBlock(_) => InjectionRecord { model: RecordedFaultModelKind::Disk, ..row },
        })
    }

    /// Returns the random number that selects the fault's core, if the fault chooses its core itself.
    pub fn core_draw(&self) -> Option<u64> {
        match self.action {
            MachineFaultAction::Register { core, .. } if self.breakpoint.is_none() => Some(core),
            _ => None,
        }
    }

    /// Applies the fault to a machine that is halted where the fault is due, with the fault's core selected. A bad
    /// block is only marked here, and counts as injected once it has failed a transfer.
    pub fn apply(&self, session: &mut MachineSession, symbols: &MachineSymbolTable) -> Result<MachineFaultApplyResult> {
        match &self.action {
            MachineFaultAction::Register { name, bits, .. } => flip_register(session, name, bits),
            MachineFaultAction::Memory { location, bits } => {
                let address = location.resolve(symbols)?;
                let is_physical = location.symbol.is_none();
                let is_accepted = session.gdb.use_physical_addresses(is_physical)?;
                // A board's debug server does not know the request, and may refuse it in any way.
                if is_physical && session.is_guest() {
                    ensure!(is_accepted, "this QEMU cannot address physical memory; give region as symbols");
                }
                match session.gdb.read_memory(address, 1)? {
                    Some(old) => patch_memory(session, address, &old, &flip_bits(&old, bits)),
                    None => {
                        Ok(MachineFaultApplyResult::NotApplied("the memory there could not be read at that moment"))
                    }
                }
            }
            MachineFaultAction::Mutant { old, new, .. } => {
                let address = session.gdb.program_counter()?;
                if session.gdb.read_memory(address, old.len())?.as_ref() != Some(old) {
                    return Ok(MachineFaultApplyResult::NotApplied(
                        "the code there is not what it was in the golden run",
                    ));
                }
                patch_memory(session, address, old, new)
            }
            MachineFaultAction::BadBlock(number) => {
                session.disk.as_ref().context("it has no disk")?.state().bad_block = Some(*number);
                Ok(MachineFaultApplyResult::Applied)
            }
        }
    }
}

fn flip_register(session: &mut MachineSession, name: &str, bits: &[u32]) -> Result<MachineFaultApplyResult> {
    let gdb = &mut session.gdb;
    let register = gdb.processor.find_register(name)?.clone();
    let old = gdb.read_register(&register)?;
    if !gdb.write_register(&register, &flip_bits(&old, bits))? {
        return Ok(MachineFaultApplyResult::NotApplied("the register cannot be written"));
    }
    Ok(if gdb.read_register(&register)? == old {
        MachineFaultApplyResult::NoEffect
    } else {
        MachineFaultApplyResult::Applied
    })
}

fn patch_memory(session: &mut MachineSession, address: u64, old: &[u8], new: &[u8]) -> Result<MachineFaultApplyResult> {
    let is_written = session.patch_memory(address, old, new)?;
    Ok(if is_written {
        MachineFaultApplyResult::Applied
    } else {
        MachineFaultApplyResult::NotApplied(UNWRITABLE_MEMORY)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds the row of a fault that is given as a format-1 manifest stores it.
    fn row(stored: &str) -> InjectionRecord {
        let mut symbols = MachineSymbolTable::default();
        symbols.add_kallsyms("00002000 D table\n00002100 D next\n", "list");
        let processor = ProcessorDescription { architecture: "i386:x86-64".into(), registers: Vec::new() };
        serde_json::from_str::<MachineFault>(stored).unwrap().new_row(1, &symbols, &processor).unwrap()
    }

    #[test]
    fn a_register_fault_has_its_time_only_if_no_breakpoint_follows() {
        let start = r#"{"at": {"secs": 1, "nanos": 500000000}, "blow": {"Register": {"name": "r4", "bits": [3, 9], "core": 7}}"#;
        let timed = row(&format!("{start}}}"));
        assert_eq!(timed.fault, "bits 3, 9 of r4, after 1.500s");
        assert_eq!((timed.register.as_deref(), timed.bit, timed.time_s), (Some("r4"), Some(3), Some(1.5)));

        let at_breakpoint = row(&format!(r#"{start}, "breakpoint": [{{"symbol": "sum", "offset": 6}}, 2]}}"#));
        assert_eq!(at_breakpoint.fault, "bits 3, 9 of r4, at sum+0x6 (hit 2), after 1.500s");
        assert_eq!(at_breakpoint.time_s, None);
    }

    #[test]
    fn a_memory_fault_is_in_a_variable_or_in_physical_memory() {
        let memory_row = |symbol| {
            let action = format!(r#"{{"Memory": {{"place": {{"symbol": {symbol}, "offset": 12}}, "bits": [1]}}}}"#);
            row(&format!(r#"{{"at": {{"secs": 0, "nanos": 0}}, "blow": {action}}}"#))
        };
        let named = memory_row("\"table\"");
        assert_eq!((&*named.fault, named.memory_address, named.region), ("bit 1 of table+0xc", Some(0x200c), None));
        assert_eq!((named.variable.as_deref(), named.variable_offset), (Some("table"), Some(12)));

        let physical = memory_row("null");
        assert_eq!((&*physical.fault, physical.memory_address), ("bit 1 of 0xc", Some(12)));
        assert_eq!(
            (physical.region, physical.variable, physical.time_s),
            (Some(MemoryRegionKind::Physical), None, None)
        );
    }

    #[test]
    fn a_mutant_has_the_opcode_of_the_original_instruction() {
        let action = r#"{"Mutant": {"kind": "k", "odc": "o", "change": "c", "old": [117, 2], "new": [116, 2]}}"#;
        let mutant = row(&format!(r#"{{"at": {{"secs": 0, "nanos": 0}}, "blow": {action}}}"#));
        assert_eq!((mutant.model, mutant.opcode.as_deref()), (RecordedFaultModelKind::Mutate, Some("jne")));
    }
}
