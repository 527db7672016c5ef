//! The `corrupt-file` fault.

use crate::effect::Effect;
use crate::families::files::{self, FileEffect};
use crate::hit::Hit;
use crate::kind::{KeyError, KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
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

impl ServiceFault for CorruptFileFault {
    fn profile(&self) -> FaultProfile<'_> {
        files::profile()
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        validator.require_key(!self.path.is_empty(), "path")
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        let damage = match (self.truncate, self.bits) {
            (Some(kept), None) => FileFaultKind::Truncate(kept.0),
            (None, None) => FileFaultKind::FlipBits(1),
            (None, Some(bits @ 1..=1_000_000)) => FileFaultKind::FlipBits(bits),
            _ => return Err(KeyError::new("bits", "give either bits, from 1 to a million, or truncate")),
        };
        Ok(Box::new(FileEffect::new(damage, &self.path, hit)?))
    }
}
