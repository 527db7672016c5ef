//! The `corrupt-file` fault.

use crate::effect::FaultApplier;
use crate::families::files::{self, FileFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::FileFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{Fraction, StringList};

/// A fault that flips bits in some of a node's files, or truncates them.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CorruptFileFault {
    /// Globs for the affected files. A relative path starts in $NODE_DIR.
    path: StringList,
    /// How many random bits are flipped in each file; 1 by default.
    bits: Option<u32>,
    /// The fraction of each file that is kept. The files are then truncated, and no bits are flipped.
    truncate: Option<Fraction>,
}

impl ServiceFaultBehavior for CorruptFileFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        files::requirements()
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.require_key(!self.path.is_empty(), "path")
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let damage = match (self.truncate, self.bits) {
            (Some(kept), None) => FileFaultKind::Truncate(kept.0),
            (None, None) => FileFaultKind::FlipBits(1),
            (None, Some(bits @ 1..=1_000_000)) => FileFaultKind::FlipBits(bits),
            _ => return Err(FaultConfigError::new("bits", "give either bits, from 1 to a million, or truncate")),
        };
        Ok(Box::new(FileFaultApplier::new(damage, &self.path, hit)?))
    }
}
