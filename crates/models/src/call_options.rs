//! The options that choose which calls fail and for how long.

use crate::{CliOptionError, FaultPersistence, PathGlobs, ProgramCampaignSpec};

/// Compiles the patterns of `--path`.
pub(crate) fn path_globs(spec: &ProgramCampaignSpec) -> Result<PathGlobs, CliOptionError> {
    PathGlobs::compile("--path", &spec.calls.paths, spec.directory.path())
}

/// Returns the variants of each call fault to list: `false` for one that fails a single call, and `true` for a
/// permanent one.
pub(crate) fn persistence_modes(spec: &ProgramCampaignSpec) -> &'static [bool] {
    match spec.persistence {
        None if spec.bits.per_run == 1 => &[false, true],
        Some(FaultPersistence::Permanent) => &[true],
        _ => &[false],
    }
}
