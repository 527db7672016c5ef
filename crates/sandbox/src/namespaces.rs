//! Sets up a sandbox's namespaces so that nothing real can be changed from inside them.

use crate::devices::replace_devices;
use crate::landlock_fallback::LandlockSandbox;
use crate::mounts::{self, MountEntry};
use anyhow::{Context, Result};
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use linux::netlink::{LOOPBACK_INDEX, NetlinkSocket};
use linux::privileges;
use nix::mount::MsFlags;
use std::fs;
use std::path::Path;
use std::rc::Rc;

/// The directory under which trees are mounted. Every Linux has it, and no program keeps files in it.
pub(crate) const TREES_DIR: &str = "/proc/fs";

/// What the first process of a sandbox knows about the real machine and about how it is contained.
pub struct SandboxHostContext {
    /// Whether the sandbox was made without a user namespace, so that files keep all their owners.
    pub(crate) privileged: bool,
    /// The machine's mounts as they were before the sandbox made them read-only.
    pub(crate) real_mounts: Vec<MountEntry>,
    /// The Landlock rules that contain processes if there are no namespaces.
    pub(crate) landlock: Option<Rc<LandlockSandbox>>,
}

impl SandboxHostContext {
    /// Whether files keep all their owners, and a process can become another user.
    pub fn is_privileged(&self) -> bool {
        self.privileged
    }

    /// Makes every real file read-only, and leaves only harmless devices and these `others`.
    pub fn make_read_only(&self, others: &[String]) -> Result<()> {
        let (root, scratch) = (Path::new("/"), Path::new(TREES_DIR));
        privileges::set_mount_attributes(root, MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID, 0)
            .context("cannot make the real files read-only (this needs Linux 5.12)")?;
        mounts::mount_new("proc", Path::new("/proc"), "")?;
        mounts::mount_new("tmpfs", scratch, "mode=755")?;
        replace_devices(&scratch.join("dev"), others)?;
        mounts::set_propagation(scratch, MsFlags::MS_UNBINDABLE)?;
        set_up_network()
    }
}

/// Brings up the loopback of the calling process's new network namespace.
pub(crate) fn set_up_network() -> Result<()> {
    NetlinkSocket::open()?.set_link_up(LOOPBACK_INDEX)?;
    // A port that one run has used must be free at once for the next.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0").context("cannot set up the sandbox's network")
}
