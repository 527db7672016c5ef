//! Labels for the rows of bit faults.

use crate::{
    FaultDescriptionColumns, FaultHitLocation, FaultPersistence, PlannedProgramFault, ProgramCampaignSpec,
    ProgramFaultAction,
};

/// Completes a bit fault's description with what all of the campaign's bit faults have in common.
pub(super) fn full_description(description: &str, spec: &ProgramCampaignSpec) -> String {
    let stuck = spec.bits.stuck_at.map(|value| format!(", stuck at {}", u8::from(value))).unwrap_or_default();
    let persistence = match spec.persistence {
        Some(FaultPersistence::Intermittent) => ", intermittent",
        Some(FaultPersistence::Permanent) => ", permanent",
        _ => "",
    };
    format!("{description}{stuck}{persistence}")
}

/// Labels a bit fault with its full description and its details.
pub(super) fn planned_bit_fault(
    action: ProgramFaultAction,
    description: &str,
    details: FaultHitLocation,
    spec: &ProgramCampaignSpec,
) -> PlannedProgramFault {
    PlannedProgramFault {
        label: FaultDescriptionColumns {
            fault: full_description(description, spec),
            details,
            ..FaultDescriptionColumns::default()
        },
        action,
    }
}
