//! Decides which real directories get a private layer, and what each layer starts with.
//!
//! One overlay over `/` would do for root. For others the kernel refuses a directory that has mounts below it, and
//! will not copy up anything that belongs to somebody else. So layers go as high as they can, and the way down to
//! each writable place is made in advance.

use crate::landlock_fallback::LandlockSandbox;
use crate::namespaces::HostEnvironment;
use crate::tree::OverlayTree;
use crate::{content, mounts};
use anyhow::{Result, bail, ensure};
use linux::privileges::LinuxCapability;
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, mknod};
use nix::unistd::{AccessFlags, access};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// What every tree of a sandbox is made from.
#[derive(Clone, Default)]
pub(crate) struct OverlayLayout {
    pub privileged: bool,
    pub mount_points: BTreeSet<PathBuf>,
    /// The real directories that have a layer. Parents sort before their children.
    pub layers: BTreeSet<PathBuf>,
    /// What is put in the layers beforehand, with its mode there.
    pub precreated: BTreeMap<PathBuf, u32>,
    pub hidden: BTreeSet<PathBuf>,
    /// With one there are no layers, and a tree is the real files.
    pub landlock: Option<Rc<LandlockSandbox>>,
}

#[derive(Clone)]
pub struct Sandbox {
    host: Rc<HostEnvironment>,
    layout: Rc<OverlayLayout>,
}

impl Sandbox {
    pub fn new(host: HostEnvironment) -> Result<Self> {
        let mount_points = mounts::mount_table()?.into_iter().map(|mount| mount.point);
        let mount_points = mount_points.filter(|point| point.exists()).collect();
        let layout = OverlayLayout {
            privileged: host.privileged,
            mount_points,
            landlock: host.landlock.clone(),
            ..OverlayLayout::default()
        };
        Ok(Self { host: host.into(), layout: layout.into() })
    }

    /// If there is a fence in place of namespaces, the reason and its fix.
    pub fn landlock_reason(&self) -> Option<&str> {
        self.layout.landlock.as_ref().map(|landlock| &*landlock.reason)
    }

    /// A fresh view of the real files that can take `capacity` bytes of changes.
    pub fn new_tree(&self, capacity: u64) -> Result<OverlayTree> {
        OverlayTree::new(self.layout.clone(), capacity, |tree| self.layout.precreate(tree))
    }

    /// What a process in a tree keeps: the right to move to another tree, and root's powers over files.
    pub fn capabilities(&self) -> &'static [LinuxCapability] {
        use LinuxCapability::*;
        match self.landlock_reason() {
            Some(_) => &[DacOverride],
            None if self.host.privileged => &[Chroot, Chown, DacOverride, Fowner, Fsetid],
            None => &[Chroot],
        }
    }

    /// Whether the user could write to this file or directory outside the sandbox.
    pub fn is_writable_on_host(&self, path: &Path) -> bool {
        let mounts = self.host.real_mounts.iter().filter(|mount| path.starts_with(&mount.point));
        let mount = mounts.max_by_key(|mount| mount.point.as_os_str().len());
        let special =
            ["/proc", "/sys", "/dev"].iter().any(|top| path.starts_with(top)) && !path.starts_with("/dev/shm");
        !special && mount.is_some_and(|mount| !mount.read_only) && has_access(path, AccessFlags::W_OK)
    }

    /// Lets later trees change this real file or directory as the user could. False if they already can.
    pub fn make_writable(&mut self, path: &Path) -> Result<bool> {
        if let Some(reason) = self.landlock_reason() {
            bail!("that needs a private layer, but {reason}");
        }
        let ancestors: Vec<_> = path.ancestors().collect();
        let mount = ancestors.iter().position(|above| self.layout.mount_points.contains(*above));
        let ancestors = &ancestors[..mount.map_or(ancestors.len(), |index| index + 1)];
        let known = ancestors.iter().position(|above| self.layout.layers.contains(*above));
        let top = known.or_else(|| ancestors.iter().rposition(|above| self.can_layer(above)));
        ensure!(
            top.is_some(),
            "cannot put a private layer over {}, which has other mounts below it or is on an unsuitable file system; \
             use another directory, or run as root",
            path.display()
        );
        let layout = Rc::make_mut(&mut self.layout);
        let ancestors = &ancestors[..=top.unwrap_or(0)];
        let before = layout.precreated.len();
        layout.layers.extend(ancestors.last().map(PathBuf::from));
        for &step in ancestors {
            let found = fs::symlink_metadata(step)?;
            if found.is_dir() || (found.is_file() && !layout.privileged && has_access(step, AccessFlags::R_OK)) {
                let mode =
                    if layout.privileged { found.mode() } else { found.mode() & !0o700 | effective_owner_bits(step) };
                layout.precreated.insert(step.into(), mode & 0o7777);
            }
        }
        Ok(layout.precreated.len() > before)
    }

    /// Makes it seem that there is nothing at `path`, whose directory exists.
    pub fn hide(&mut self, path: &Path) {
        // Where no layer can go the file stays in view. That costs repeatability at worst, which runs check for.
        if self.landlock_reason().is_some() || path.parent().is_some_and(|parent| self.make_writable(parent).is_ok()) {
            Rc::make_mut(&mut self.layout).hidden.insert(path.into());
        }
    }

    fn can_layer(&self, directory: &Path) -> bool {
        let layers = BTreeSet::from([directory.to_owned()]);
        let trial = OverlayLayout { privileged: self.host.privileged, layers, ..OverlayLayout::default() };
        OverlayTree::new(trial.into(), 1 << 20, |_| Ok(())).is_ok()
    }
}

/// Everything is mounted read-only here, which the kernel checks after the permissions.
fn has_access(path: &Path, how: AccessFlags) -> bool {
    matches!(access(path, how), Ok(()) | Err(Errno::EROFS))
}

/// A seed belongs to the user whoever owns the real one, so its owner's bits say what the user may really do.
fn effective_owner_bits(path: &Path) -> u32 {
    let rights = [(AccessFlags::R_OK, 0o400), (AccessFlags::W_OK, 0o200), (AccessFlags::X_OK, 0o100)];
    rights.into_iter().filter(|&(how, _)| has_access(path, how)).map(|(_, bit)| bit).sum()
}

impl OverlayLayout {
    fn precreate(&self, tree: &OverlayTree) -> Result<()> {
        for (path, &mode) in &self.precreated {
            let (Some(upper), real) = (tree.upper_path(path), fs::symlink_metadata(path)?) else { continue };
            if real.is_dir() {
                fs::create_dir_all(&upper)?;
            } else {
                content::copy_file(path, &upper)?;
            }
            if self.privileged {
                lchown(&upper, Some(real.uid()), Some(real.gid()))?;
            }
            fs::set_permissions(&upper, Permissions::from_mode(mode))?;
        }
        for upper in self.hidden.iter().filter_map(|path| tree.upper_path(path)).filter(|upper| !upper.exists()) {
            whiteout(&upper)?;
        }
        Ok(())
    }
}

/// The mark by which an overlay knows that a name has been removed.
pub(crate) fn whiteout(path: &Path) -> Result<()> {
    Ok(mknod(path, SFlag::S_IFCHR, Mode::empty(), 0)?)
}
