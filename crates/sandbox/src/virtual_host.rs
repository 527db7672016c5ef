//! Turns a tree into the root file system of a node's host, for a process that is the first in new namespaces.

use crate::tree::OverlayTree;
use crate::{mounts, namespaces};
use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{pivot_root, sethostname};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Gives the calling process a private, writable `/proc`, so that it can write to the memory of other processes on its
/// host. They see no change.
pub fn make_proc_writable() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mounts::set_propagation(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    mounts::mount_new("proc", Path::new("/proc"), "")
}

/// Makes every `open` of a device fail with "no such device", by mounting over it. Unmounting brings the device back.
pub fn unplug_device(device: &Path) -> Result<()> {
    // Opening a Unix socket gives exactly that error.
    let placeholder = Path::new("/run/no-device");
    if !placeholder.exists() {
        std::os::unix::net::UnixListener::bind(placeholder)?;
        fs::set_permissions(placeholder, Permissions::from_mode(0o666))?;
    }
    mounts::bind(placeholder, device)
}

impl OverlayTree {
    /// Makes the tree the calling process's root for good. It gets its own host name, `/proc`, `/run` and `/dev/shm`,
    /// and `hosts` as its `/etc/hosts`.
    pub fn pivot_into(self, name: &str, hosts: &str) -> Result<()> {
        sethostname(name)?;
        namespaces::set_up_network()?;
        let inner = |path: &str| self.outer_path(Path::new(path));
        // The real `/run` and `/dev/shm` hold the sockets and the locks of the machine's services.
        let subdirectories: Vec<_> = fs::read_dir("/run")?.flatten().filter(|entry| entry.path().is_dir()).collect();
        for fresh in ["/run", "/dev/shm"].map(inner).into_iter().filter(|path| path.is_dir()) {
            mounts::mount_new("tmpfs", &fresh, "mode=1777")?;
        }
        for directory in subdirectories.iter().map(|entry| self.outer_path(&entry.path())) {
            fs::create_dir(&directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o1777))?;
        }
        let own_hosts = inner("/run/hosts");
        fs::write(&own_hosts, hosts)?;
        fs::set_permissions(&own_hosts, Permissions::from_mode(0o644))?;
        mounts::bind(
            &own_hosts,
            &self.outer_path(&self.resolve(Path::new("/etc/hosts")).context("there is no /etc/hosts")?),
        )?;
        mounts::mount_new("proc", &inner("/proc"), "")?;
        // Only the real root could change the real machine through `/proc`.
        if self.layout.privileged {
            mounts::make_read_only(&inner("/proc"))?;
        }
        std::env::set_current_dir(self.root())?;
        pivot_root(".", ".").context("cannot move into the node's files")?;
        umount2(".", MntFlags::MNT_DETACH)?;
        std::mem::forget(self);
        Ok(std::env::set_current_dir("/")?)
    }
}
