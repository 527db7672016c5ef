//! Decides which real directories get a private overlay layer, and what each layer starts with.
//!
//! One overlay over `/` would do for root. For other users the kernel refuses a directory that has mounts below it, and
//! will not copy up anything that belongs to somebody else. So layers go as high as they can, and the directories down
//! to each writable path are made in advance.

use crate::doctor::MissingPrerequisiteError;
use crate::hard_links::{self, HardLinkGroup};
use crate::layout::{SandboxFileTreePlan, whiteout};
use crate::namespaces::SandboxHostContext;
use crate::tree::{OverlayTree, copy_recursively};
use crate::{content, mounts};
use anyhow::{Result, bail, ensure};
use linux::privileges::LinuxCapability;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// Makes private views of the real files for contained processes, and knows which paths they may change.
#[derive(Clone)]
pub struct SandboxFileViewFactory {
    host: Rc<SandboxHostContext>,
    layout: Rc<SandboxFileTreePlan>,
}

impl SandboxFileViewFactory {
    pub fn new(host: SandboxHostContext) -> Result<Self> {
        let mount_points = mounts::mount_table()?.into_iter().map(|mount| mount.point);
        let mount_points = mount_points.filter(|point| point.exists()).collect();
        let layout = SandboxFileTreePlan {
            privileged: host.privileged,
            mount_points,
            landlock: host.landlock.clone(),
            ..SandboxFileTreePlan::default()
        };
        Ok(Self { host: host.into(), layout: layout.into() })
    }

    /// Returns why there are no namespaces, with the fix, if Landlock is used in their place.
    pub fn landlock_reason(&self) -> Option<&MissingPrerequisiteError> {
        self.layout.landlock.as_ref().map(|landlock| &landlock.reason)
    }

    /// Makes a fresh view of the real files that can take `capacity` bytes of changes.
    pub fn new_tree(&self, capacity: u64) -> Result<OverlayTree> {
        OverlayTree::new(self.layout.clone(), capacity, |tree| self.layout.precreate(tree))
    }

    /// Returns the capabilities that a process in a tree keeps: moving to another tree, and root's powers over the
    /// sandbox's own files, processes and ports.
    pub fn capabilities(&self) -> &'static [LinuxCapability] {
        use LinuxCapability::*;
        match self.landlock_reason() {
            Some(_) => &[DacOverride],
            None if self.host.privileged => {
                &[Chroot, Chown, DacOverride, Fowner, Fsetid, Setuid, Setgid, Setpcap, Kill, NetBindService]
            }
            None => &[Chroot],
        }
    }

    /// Whether a process in a tree can become another user, if it is root.
    pub fn can_change_user(&self) -> bool {
        self.host.privileged
    }

    /// Whether the user could write to this file or directory outside the sandbox.
    pub fn is_writable_on_host(&self, path: &Path) -> bool {
        let mounts = self.host.real_mounts.iter().filter(|mount| path.starts_with(&mount.point));
        let mount = mounts.max_by_key(|mount| mount.point.as_os_str().len());
        let special =
            ["/proc", "/sys", "/dev"].iter().any(|top| path.starts_with(top)) && !path.starts_with("/dev/shm");
        !special && mount.is_some_and(|mount| !mount.read_only) && has_access(path, AccessFlags::W_OK)
    }

    /// Lets later trees change this real file or directory as far as the user could. Returns false if they already can.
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
        for &ancestor in ancestors {
            let metadata = fs::symlink_metadata(ancestor)?;
            if metadata.is_dir()
                || (metadata.is_file() && !layout.privileged && has_access(ancestor, AccessFlags::R_OK))
            {
                let mode = if layout.privileged {
                    metadata.mode()
                } else {
                    metadata.mode() & !0o700 | effective_owner_bits(ancestor)
                };
                layout.precreated.insert(ancestor.into(), mode & 0o7777);
            }
        }
        Ok(layout.precreated.len() > before)
    }

    /// Makes a change through one name of these real files show under all of its names in later trees. The other names
    /// are first looked for among `likely`. Returns false if later trees are the same as before.
    pub fn keep_hard_links<'a>(
        &mut self,
        files: &BTreeSet<PathBuf>,
        likely: impl Iterator<Item = &'a PathBuf>,
    ) -> bool {
        let known: BTreeSet<_> = self.layout.hard_links.iter().flat_map(|group| &group.names).collect();
        let new_files = files.iter().filter(|file| !known.contains(file)).cloned().collect();
        let boundaries = self.layout.mount_points.union(&self.layout.hidden).cloned().collect();
        let mut is_changed = false;
        for mut group in hard_links::find_groups(&new_files, likely, &boundaries) {
            // A name that can get no layer is left out, and the group then reports that it is incomplete.
            group.names.retain(|name| !boundaries.contains(name) && self.make_writable(name).is_ok());
            is_changed |= group.names.len() > 1;
            Rc::make_mut(&mut self.layout).hard_links.push(group);
        }
        is_changed
    }

    /// Lists the files that [`Self::keep_hard_links`] has found to have several names.
    pub fn hard_links(&self) -> &[HardLinkGroup] {
        &self.layout.hard_links
    }

    /// Keeps the machine's Unix sockets and named pipes, on every mount, out of reach of the processes in later trees.
    pub fn isolate_sockets(&mut self) {
        Rc::make_mut(&mut self.layout).isolates_sockets = true;
    }

    /// Makes it seem that there is nothing at `path`, whose directory exists.
    pub fn hide(&mut self, path: &Path) {
        // Where no layer can go, the file stays visible. At worst that makes runs differ, which is checked for.
        if self.landlock_reason().is_some() || path.parent().is_some_and(|parent| self.make_writable(parent).is_ok()) {
            Rc::make_mut(&mut self.layout).hidden.insert(path.into());
        }
    }

    /// Whether a real path is one that [`Self::hide`] has hidden, or lies below one.
    pub fn is_hidden(&self, path: &Path) -> bool {
        self.layout.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    /// Finds out whether an overlay can be mounted over a directory, by trying it.
    fn can_layer(&self, directory: &Path) -> bool {
        let layers = BTreeSet::from([directory.to_owned()]);
        let trial = SandboxFileTreePlan { privileged: self.host.privileged, layers, ..SandboxFileTreePlan::default() };
        OverlayTree::new(trial.into(), 1 << 20, |_| Ok(())).is_ok()
    }
}

/// Whether the user has these rights outside the sandbox. The kernel checks for a read-only mount after the
/// permissions, so `EROFS` means yes.
fn has_access(path: &Path, wanted: AccessFlags) -> bool {
    matches!(access(path, wanted), Ok(()) | Err(Errno::EROFS))
}

/// Returns the owner's permission bits for a precreated copy of `path`. The copy belongs to the user whoever owns the
/// original, so these bits must say what the user may really do.
fn effective_owner_bits(path: &Path) -> u32 {
    let rights = [(AccessFlags::R_OK, 0o400), (AccessFlags::W_OK, 0o200), (AccessFlags::X_OK, 0o100)];
    rights.into_iter().filter(|&(wanted, _)| has_access(path, wanted)).map(|(_, bit)| bit).sum()
}

impl SandboxFileTreePlan {
    /// Fills a new tree's upper layers with the precreated paths, the hard links, and whiteouts for the hidden paths.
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
        for group in self.hard_links.iter().filter(|group| group.names.len() > 1) {
            self.precreate_hard_links(group, tree)?;
        }
        for upper in self.hidden.iter().filter_map(|path| tree.upper_path(path)).filter(|upper| !upper.exists()) {
            whiteout(&upper)?;
        }
        Ok(())
    }

    fn precreate_hard_links(&self, group: &HardLinkGroup, tree: &OverlayTree) -> Result<()> {
        let mut names = group.names.iter().filter_map(|name| Some((name, tree.upper_path(name)?)));
        let Some((real, copy)) = names.next() else { return Ok(()) };
        // Without root, every file that the user can read has been precreated, and no other can be copied.
        if self.privileged {
            copy_recursively(real, &copy)?;
        }
        for (_, link) in names.filter(|_| copy.exists()) {
            if link.exists() {
                fs::remove_file(&link)?;
            }
            fs::hard_link(&copy, link)?;
        }
        Ok(())
    }
}
