//! One private, writable view of the real files.

use crate::devices::EXPOSED_FILES_DIR;
use crate::layout::{SandboxFileTreePlan, whiteout};
use crate::namespaces::TREES_DIR;
use crate::writers::{FileWriterLog, SandboxFileWriter};
use crate::{content, mounts};
use anyhow::Result;
use linux::memory::proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, OpenHow, ResolveFlag, fcntl, openat2};
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::{Mode, SFlag, mknod};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A private, writable view of the real files, made of overlay mounts whose changes stay in memory.
///
/// An *inner* path is one that a process in the tree uses, and an *outer* path reaches the same file from outside.
pub struct OverlayTree {
    pub(crate) layout: Rc<SandboxFileTreePlan>,
    /// The mount point of a tmpfs that has the view in `root`, and each layer's upper directory beside it.
    base: PathBuf,
    capacity: u64,
    pub(crate) writers: RefCell<FileWriterLog>,
}

/// Converts the outer path of a file in any tree to its inner path. Other paths are returned as they are.
pub fn inner_path(outer: &Path) -> PathBuf {
    match outer.strip_prefix(TREES_DIR) {
        Ok(below) if below.iter().nth(1).is_some() => Path::new("/").iter().chain(below.iter().skip(2)).collect(),
        _ => outer.into(),
    }
}

impl OverlayTree {
    pub(crate) fn new(
        layout: Rc<SandboxFileTreePlan>,
        capacity: u64,
        fill: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        if layout.landlock.is_some() {
            return Ok(Self { layout, base: PathBuf::new(), capacity, writers: RefCell::default() });
        }
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let base = loop {
            let base = Path::new(TREES_DIR).join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
            // The hosts of an experiment are forks of one process, and all count from the same number.
            match fs::create_dir(&base) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => break made.map(|()| base)?,
            }
        };
        let tree = Self { layout, base, capacity, writers: RefCell::default() };
        mounts::mount_new("tmpfs", &tree.base, &format!("size={capacity},nr_inodes={},mode=755", capacity / 1024))?;
        fs::create_dir(tree.root())?;
        for index in 0..tree.layout.layers.len() {
            fs::create_dir(tree.upper_dir(index))?;
        }
        fill(&tree)?;
        tree.mount()?;
        Ok(tree)
    }

    fn mount(&self) -> Result<()> {
        let SandboxFileTreePlan { layers, mount_points, privileged, .. } = &*self.layout;
        if !layers.contains(Path::new("/")) {
            self.bind_isolated(Path::new("/"))?;
        }
        for (index, layer) in layers.iter().enumerate() {
            // The directory is named by a descriptor, since its path may hold the commas and colons that separate
            // options.
            let lower = File::options().read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY).open(layer)?;
            let (upper, work) = (self.upper_dir(index), self.base.join(format!("work{index}")));
            fs::create_dir(&work)?;
            let xattr_option = if *privileged { "redirect_dir=off" } else { "userxattr" };
            let (lower_path, upper, work) = (proc_fd_path(&lower), upper.display(), work.display());
            let options = format!("lowerdir={},upperdir={upper},workdir={work}", lower_path.display());
            mounts::mount_new(
                "overlay",
                &self.outer_path(layer),
                &format!("{options},index=off,metacopy=off,{xattr_option}"),
            )?;
            for point in top_mounts_below(layer, mount_points) {
                self.bind_isolated(point)?;
            }
        }
        mounts::make_read_only(&self.outer_path(Path::new("/proc")))
    }

    /// Whether the tree is merely the real files, kept read-only by Landlock, and its processes have no namespaces.
    pub fn uses_landlock(&self) -> bool {
        self.layout.landlock.is_some()
    }

    /// Whether `inner` must seem absent although no layer hides it, so that the tracer has to.
    pub fn is_hidden_but_present(&self, inner: &Path) -> bool {
        self.uses_landlock() && self.layout.hidden.iter().any(|hidden| inner.starts_with(hidden))
    }

    /// Returns the `CLONE_NEW*` flags for the first process of a run that has several processes in this tree.
    pub fn clone_flags(&self) -> i32 {
        if self.uses_landlock() { 0 } else { libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC }
    }

    /// Returns the outer path of the tree's root directory.
    pub fn root(&self) -> PathBuf {
        if self.uses_landlock() { "/".into() } else { self.base.join("root") }
    }

    /// Converts an inner path, which must hold no symbolic link, to the outer path of the same file.
    pub fn outer_path(&self, inner: &Path) -> PathBuf {
        self.root().join(inner.strip_prefix("/").unwrap_or(inner))
    }

    /// Resolves the symbolic links and `..` in an inner path, as a process in the tree would.
    pub fn resolve(&self, inner: &Path) -> io::Result<PathBuf> {
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let root = File::open(self.root())?;
        let found = loop {
            // A mount or a rename anywhere on the machine can make the kernel give up on `..`.
            match openat2(&root, inner, how) {
                Err(Errno::EAGAIN) => {}
                found => break found?,
            }
        };
        Ok(inner_path(&fs::read_link(proc_fd_path(&found))?))
    }

    /// Whether two paths are on the same real mount, so that a rename between them would work outside the sandbox.
    pub fn is_on_one_mount(&self, first: &Path, second: &Path) -> bool {
        let mount = |path: &Path| self.layout.mount_points.iter().rfind(|point| path.starts_with(point));
        mount(first) == mount(second)
    }

    /// Returns the outer path for a file of the tree's own, which no process in the tree sees under that name.
    pub(crate) fn scratch_path(&self, name: &str) -> PathBuf {
        self.base.join(name)
    }

    pub(crate) fn upper_dir(&self, layer: usize) -> PathBuf {
        self.base.join(layer.to_string())
    }

    /// Returns where the tree keeps its own version of `inner`, whether or not it has one. It is `None` outside all
    /// layers.
    pub(crate) fn upper_path(&self, inner: &Path) -> Option<PathBuf> {
        let mut layers = self.layout.layers.iter().enumerate().rev();
        layers.find_map(|(index, layer)| Some(self.upper_dir(index).join(inner.strip_prefix(layer).ok()?)))
    }

    /// Whether the tree has its own version of `inner`, in place of the real file.
    pub fn is_in_upper_layer(&self, inner: &Path) -> bool {
        self.upper_path(inner).is_some_and(|upper| upper.symlink_metadata().is_ok())
    }

    /// Records who has changed a path. What only the server has changed is left out of [`Self::changes`].
    pub fn record_writer(&self, inner: &Path, writer: SandboxFileWriter) {
        self.writers.borrow_mut().record(inner, writer);
    }

    /// Returns the number of bytes that the tree's changes take.
    pub fn used_bytes(&self) -> Result<u64> {
        if self.uses_landlock() {
            return Ok(0);
        }
        let usage = nix::sys::statvfs::statvfs(&self.base)?;
        Ok((usage.blocks() - usage.blocks_free()) * usage.block_size())
    }

    /// Resizes the tree so that `bytes` more bytes fit, rounded up to whole pages.
    pub fn set_free_space(&self, bytes: u64) -> Result<()> {
        if self.uses_landlock() {
            return Ok(());
        }
        // A size of 0 would mean no limit, so at least one page is kept in use.
        fs::write(self.base.join("ballast"), [0])?;
        mounts::resize(&self.base, self.used_bytes()? + bytes)
    }

    /// Makes another tree with the same files as this one has at present.
    pub fn duplicate(&self) -> Result<Self> {
        Self::new(self.layout.clone(), self.capacity, |copy| {
            copy.writers.replace(self.writers.borrow().clone());
            let mut linked = HashMap::new();
            (0..self.layout.layers.len())
                .try_for_each(|layer| copy_with_links(&self.upper_dir(layer), &copy.upper_dir(layer), &mut linked))
        })
    }

    /// Moves the calling process into the tree for good, with `directory` as its working directory.
    pub fn enter(&self, directory: &Path, is_traced: bool) -> Result<()> {
        match &self.layout.landlock {
            Some(landlock) => landlock.restrict_self(is_traced)?,
            None => std::os::unix::fs::chroot(self.root())?,
        }
        Ok(std::env::set_current_dir(directory)?)
    }

    /// Renames a path, by copying where an overlay refuses: for a real directory, or from one layer to another.
    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (source, target) = (self.outer_path(from), self.outer_path(to));
        match fs::rename(&source, &target) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            done => return done,
        }
        let kind = source.symlink_metadata()?.file_type();
        if target.symlink_metadata().is_ok() {
            if kind.is_dir() { fs::remove_dir(&target) } else { fs::remove_file(&target) }?;
        }
        if !kind.is_dir() {
            copy_with_links(&source, &target, &mut HashMap::new()).map_err(|_| Errno::EXDEV)?;
            return fs::remove_file(source);
        }
        fs::create_dir(&target)?;
        for entry in fs::read_dir(&source)?.collect::<io::Result<Vec<_>>>()? {
            self.rename(&from.join(entry.file_name()), &to.join(entry.file_name()))?;
        }
        fs::set_permissions(&target, source.metadata()?.permissions())?;
        fs::remove_dir(source)
    }

    /// Mounts the caller's `/proc` in the tree, and makes each named file or directory readable in it. Returns their
    /// inner paths. The mounts are made in the caller's mount namespace, and replace those of an earlier call.
    pub fn expose_files(&self, files: &[(&str, PathBuf)]) -> Result<Vec<PathBuf>> {
        if self.uses_landlock() {
            let inherit = |outer: &PathBuf| {
                let file = linux::memory::sealed_file("exhibit", File::open(outer)?)?;
                fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
                Ok(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
            };
            return files
                .iter()
                .map(|(_, outer)| if outer.is_dir() { Ok(outer.clone()) } else { inherit(outer) })
                .collect();
        }
        let proc_dir = self.outer_path(Path::new("/proc"));
        let exposed_dir = self.outer_path(Path::new(EXPOSED_FILES_DIR));
        mounts::mount_new("proc", &proc_dir, "")?;
        mounts::make_read_only(&proc_dir)?;
        mounts::mount_new("tmpfs", &exposed_dir, "mode=755")?;
        for (name, outer) in files {
            if outer.is_dir() {
                fs::create_dir(exposed_dir.join(name))?;
                mounts::bind(outer, &exposed_dir.join(name))?;
            } else {
                content::copy_file(outer, &exposed_dir.join(name))?;
            }
        }
        mounts::make_read_only(&exposed_dir)?;
        Ok(files.iter().map(|(name, _)| Path::new(EXPOSED_FILES_DIR).join(name)).collect())
    }
}

impl Drop for OverlayTree {
    fn drop(&mut self) {
        if !self.uses_landlock() {
            // A mount that cannot be removed here disappears with the namespace.
            let _ = umount2(&self.base, MntFlags::MNT_DETACH);
            let _ = fs::remove_dir(&self.base);
        }
    }
}

/// Lists the mount points below `directory` that are not below another of them.
pub(crate) fn top_mounts_below<'a>(directory: &Path, points: &'a BTreeSet<PathBuf>) -> Vec<&'a PathBuf> {
    let mut below: Vec<_> = points.iter().filter(|point| point.starts_with(directory) && *point != directory).collect();
    below.dedup_by(|later, kept| later.starts_with(kept));
    below
}

/// Copies a file or a directory, with owners, modes and links.
pub fn copy_recursively(from: &Path, to: &Path) -> Result<()> {
    copy_with_links(from, to, &mut HashMap::new())
}

/// Copies a file or a directory with all that an overlay or a program can observe: owners, modes, hard links, whiteouts
/// and extended attributes. `linked` maps the device and inode of each copied hard link to its copy.
fn copy_with_links(from: &Path, to: &Path, linked: &mut HashMap<(u64, u64), PathBuf>) -> Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    let kind = metadata.file_type();
    if kind.is_char_device() {
        return whiteout(to);
    } else if kind.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_with_links(&from.join(&name), &to.join(&name), linked)?;
        }
    } else if metadata.nlink() > 1
        && let Some(first) = linked.insert((metadata.dev(), metadata.ino()), to.into())
    {
        return Ok(fs::hard_link(first, to)?);
    } else if kind.is_file() {
        content::copy_file(from, to)?;
    } else if kind.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else {
        mknod(to, if kind.is_fifo() { SFlag::S_IFIFO } else { SFlag::S_IFSOCK }, Mode::empty(), 0)?;
    }
    lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    if !kind.is_symlink() {
        fs::set_permissions(to, metadata.permissions())?;
        // The overlay's other attributes tie a file to one particular mount.
        let carries_over = |name: &str| !name.contains(".overlay.") || name.ends_with(".opaque");
        // Some file systems have no extended attributes, and fail to list them.
        for name in xattr::list(from).into_iter().flatten().filter(|name| carries_over(&name.to_string_lossy())) {
            xattr::set(to, &name, &xattr::get(from, &name)?.unwrap_or_default())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_into_a_tree_are_shortened() {
        for (outer, inner) in [("/proc/fs/7/root/a/b", "/a/b"), ("/proc/fs/7/root", "/"), ("pipe:[1]", "pipe:[1]")] {
            assert_eq!(inner_path(Path::new(outer)), Path::new(inner));
        }
    }

    #[test]
    fn a_mount_brings_those_below_it_along() {
        let points = ["/", "/a", "/a/b", "/a/b/c", "/a-b", "/a/d"].map(PathBuf::from).into();
        assert_eq!(top_mounts_below(Path::new("/a"), &points), [Path::new("/a/b"), Path::new("/a/d")]);
        assert_eq!(top_mounts_below(Path::new("/"), &points), [Path::new("/a"), Path::new("/a-b")]);
    }
}
