//! Faults of the hardware: bits of registers, memory and code, and the pins of the bus.

mod bus;
mod code;
mod flip;
mod java;
mod list;
mod mem;
mod reg;
mod repetition;

pub use bus::{Bus, Glitch, Pin, PinFault};
pub use code::Code;
pub use flip::{Flip, Upset};
pub use list::{Entry, List, read_fault_list};
pub use mem::Mem;
pub use reg::Reg;
pub use repetition::{Series, recurring};

use super::{Blow, Label, Shot};
use crate::{Persistence, Spec};

/// `bit 3`, or `bits 3,17`.
fn name_bits(numbers: impl Iterator<Item = u64>) -> String {
    let numbers: std::collections::BTreeSet<_> = numbers.collect();
    let listed: Vec<_> = numbers.iter().map(u64::to_string).collect();
    format!("bit{} {}", if listed.len() > 1 { "s" } else { "" }, listed.join(","))
}

/// With what all the campaign's bit faults have in common added to the description.
fn shot(blow: Blow, description: String, spec: &Spec) -> Shot {
    let stuck = spec.bits.stuck_at.map(|value| format!(", stuck at {}", u8::from(value))).unwrap_or_default();
    let persistence = match spec.persistence {
        Some(Persistence::Intermittent) => ", intermittent",
        Some(Persistence::Permanent) => ", permanent",
        _ => "",
    };
    Shot { label: Label { fault: format!("{description}{stuck}{persistence}"), ..Label::default() }, blow }
}
