//! What a fault model knows about its campaign.

use crate::ProgramCampaignSpec;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use tracer::objects::ElfCache;

/// The campaign's options and the shared caches from which every fault model is built.
#[derive(Clone)]
pub struct FaultModelContext {
    pub spec: Rc<ProgramCampaignSpec>,
    pub objects: ElfCache,
    /// Whether the campaign is in timed mode, where runs are native and may have several threads and processes.
    pub timed: bool,
    /// The base names of the files that the first golden run created or changed. Only timed mode fills it.
    pub created_names: Rc<BTreeSet<OsString>>,
}

/// The paths of the executable and the shared libraries that the golden run loaded.
pub type LoadedObjectPaths = BTreeSet<PathBuf>;
