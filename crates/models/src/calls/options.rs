//! The options that choose which calls fail and for how long.

use crate::{CampaignSpec, FaultPersistence, OptionError, PathGlobs};

/// Compiles the patterns of `--path`.
pub(super) fn path_globs(spec: &CampaignSpec) -> Result<PathGlobs, OptionError> {
    PathGlobs::compile("--path", &spec.calls.paths, spec.directory.path())
}

/// Whether a call fails just once (false), from then on (true), or both.
pub(super) fn persistence_modes(spec: &CampaignSpec) -> &'static [bool] {
    match spec.persistence {
        None => &[false, true],
        Some(FaultPersistence::Permanent) => &[true],
        Some(_) => &[false],
    }
}
