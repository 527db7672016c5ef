//! The description of a sandbox's overlay mounts, which all of its trees share.

use crate::hard_links::HardLinkGroup;
use crate::landlock_fallback::LandlockSandbox;
use anyhow::Result;
use nix::sys::stat::{Mode, SFlag, mknod};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The plan from which every tree of a sandbox is made: which directories get an overlay, and what each starts with.
#[derive(Clone, Default)]
pub(crate) struct SandboxFileTreePlan {
    pub privileged: bool,
    pub mount_points: BTreeSet<PathBuf>,
    /// The real directories that get an overlay mount. Parents sort before their children.
    pub layers: BTreeSet<PathBuf>,
    /// The files and directories that are copied into the upper layers in advance, each with its mode there.
    pub precreated: BTreeMap<PathBuf, u32>,
    /// The real files with several names that are copied into the upper layers in advance, so that they stay linked.
    pub hard_links: Vec<HardLinkGroup>,
    /// The real paths that must seem not to exist.
    pub hidden: BTreeSet<PathBuf>,
    /// Whether mounts keep the machine's Unix sockets and named pipes out of reach. Otherwise a tracer has to.
    pub isolates_sockets: bool,
    /// The Landlock rules, if there are no namespaces. A tree then has no layers, and is just the real files.
    pub landlock: Option<Rc<LandlockSandbox>>,
}

/// Makes the special file by which an overlay knows that a name has been removed.
pub(crate) fn whiteout(path: &Path) -> Result<()> {
    Ok(mknod(path, SFlag::S_IFCHR, Mode::empty(), 0)?)
}
