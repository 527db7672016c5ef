//! Labels for the rows of bit faults.

use crate::{CampaignSpec, FaultAction, FaultLabel, FaultPersistence, PlannedFault};

/// With what all the campaign's bit faults have in common added to the description.
pub(super) fn planned_bit_fault(action: FaultAction, description: String, spec: &CampaignSpec) -> PlannedFault {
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
