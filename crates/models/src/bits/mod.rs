//! Faults of the hardware: bits of registers, memory and code, and the pins of the bus.

mod bus;
mod code;
mod flip;
mod java;
mod list;
mod mem;
mod reg;
mod repetition;

pub use bus::{ActiveBusFault, BusFaultModel, BusPin, BusPinFault};
pub use code::CodeFaultModel;
pub use flip::{ActiveBitFlip, WordBitFlip};
pub use list::{FaultListEntry, FaultListModel, read_fault_list};
pub use mem::MemoryFaultModel;
pub use reg::RegisterFaultModel;
pub use repetition::{FaultSequence, with_persistence};

use super::{FaultAction, FaultLabel, PlannedFault};
use crate::{CampaignSpec, FaultPersistence};

/// `bit 3`, or `bits 3,17`.
fn format_bits(numbers: impl Iterator<Item = u64>) -> String {
    let numbers: std::collections::BTreeSet<_> = numbers.collect();
    let listed: Vec<_> = numbers.iter().map(u64::to_string).collect();
    format!("bit{} {}", if listed.len() > 1 { "s" } else { "" }, listed.join(","))
}

/// With what all the campaign's bit faults have in common added to the description.
fn planned_bit_fault(action: FaultAction, description: String, spec: &CampaignSpec) -> PlannedFault {
    let stuck = spec.bits.stuck_at.map(|value| format!(", stuck at {}", u8::from(value))).unwrap_or_default();
    let persistence = match spec.persistence {
        Some(FaultPersistence::Intermittent) => ", intermittent",
        Some(FaultPersistence::Permanent) => ", permanent",
        _ => "",
    };
    PlannedFault {
        label: FaultLabel { fault: format!("{description}{stuck}{persistence}"), ..FaultLabel::default() },
        action,
    }
}
