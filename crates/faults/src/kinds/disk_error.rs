//! The `disk-error` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{Fraction, StringList};

/// The values of the key `errors`.
const ERRORS: [(&str, i32); 9] = [
    ("EIO", libc::EIO),
    ("ENOSPC", libc::ENOSPC),
    ("EDQUOT", libc::EDQUOT),
    ("EROFS", libc::EROFS),
    ("EACCES", libc::EACCES),
    ("EPERM", libc::EPERM),
    ("EUCLEAN", libc::EUCLEAN),
    ("EBADMSG", libc::EBADMSG),
    ("ETIMEDOUT", libc::ETIMEDOUT),
];

/// A fault that makes accesses to a node's disk fail with one error.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DiskErrorFault {
    /// The name of the one error that the accesses fail with; EIO by default.
    #[serde(default)]
    errors: StringList,
    /// Globs for the affected files, within $NODE_DIR; all files by default.
    #[serde(default)]
    path: StringList,
    /// The affected accesses: any of `open`, `read`, `write` and `sync`; all by default.
    #[serde(default)]
    on: StringList,
    /// The fraction of the selected accesses that are affected; all by default.
    share: Option<Fraction>,
}

impl ServiceFaultBehavior for DiskErrorFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        require(self.errors.len() <= 1, "errors", "give one error, and another fault for the next")?;
        let errno = disks::lookup_by_name("errors", self.errors.first().map_or("EIO", String::as_str), &ERRORS)?;
        let filter = DiskAccessFilter { path: &self.path, on: &self.on, share: self.share };
        DiskFaultApplier::boxed(DiskFaultKind::Errors(errno), filter, hit)
    }
}
