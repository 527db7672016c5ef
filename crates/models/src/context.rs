//! What a fault model knows about its campaign.

use crate::CampaignSpec;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use tracer::objects::ElfCache;

/// What models are built from.
#[derive(Clone)]
pub struct FaultModelContext {
    pub spec: Rc<CampaignSpec>,
    pub objects: ElfCache,
    pub timed: bool,
    /// In timed mode, the last parts of the names that the first golden run made or changed.
    pub created_names: Rc<BTreeSet<OsString>>,
}

/// The files that the golden run had code from.
pub type LoadedObjectPaths = BTreeSet<PathBuf>;
