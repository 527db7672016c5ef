//! One private, writable view of the real files.

use crate::layers::{OverlayLayout, whiteout};
use crate::namespaces::{EXPOSED_FILES_DIR, TREES_DIR};
use crate::{content, mounts};
use anyhow::Result;
use linux::memory::proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, OpenHow, ResolveFlag, fcntl, openat2};
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::{Mode, SFlag, mknod};
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct OverlayTree {
    pub(crate) layout: Rc<OverlayLayout>,
    /// A tmpfs with the view in `root`, and the changes to each layer beside it.
    base: PathBuf,
    capacity: u64,
}

/// What a process in a tree calls the file that has this path outside. Other paths stay as they are.
pub fn inner_path(outer: &Path) -> PathBuf {
    match outer.strip_prefix(TREES_DIR) {
        Ok(below) if below.iter().nth(1).is_some() => Path::new("/").iter().chain(below.iter().skip(2)).collect(),
        _ => outer.into(),
    }
}

impl OverlayTree {
    pub(crate) fn new(
        layout: Rc<OverlayLayout>,
        capacity: u64,
        fill: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        if layout.landlock.is_some() {
            return Ok(Self { layout, base: PathBuf::new(), capacity });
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
        let tree = Self { layout, base, capacity };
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
        let OverlayLayout { layers, mount_points, privileged, .. } = &*self.layout;
        if !layers.contains(Path::new("/")) {
            mounts::bind(Path::new("/"), &self.root())?;
        }
        for (index, layer) in layers.iter().enumerate() {
            // By descriptor, as the real path may hold the commas and colons that separate these options.
            let lower = File::options().read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY).open(layer)?;
            let (upper, work) = (self.upper_dir(index), self.base.join(format!("work{index}")));
            fs::create_dir(&work)?;
            let marks = if *privileged { "redirect_dir=off" } else { "userxattr" };
            let (lower_path, upper, work) = (proc_fd_path(&lower), upper.display(), work.display());
            let options = format!("lowerdir={},upperdir={upper},workdir={work}", lower_path.display());
            mounts::mount_new(
                "overlay",
                &self.outer_path(layer),
                &format!("{options},index=off,metacopy=off,{marks}"),
            )?;
            for point in top_mounts_below(layer, mount_points) {
                mounts::bind(point, &self.outer_path(point))?;
            }
        }
        mounts::make_read_only(&self.outer_path(Path::new("/proc")))
    }

    /// It is only the real files, which cannot be changed, and its processes have no namespaces.
    pub fn uses_landlock(&self) -> bool {
        self.layout.landlock.is_some()
    }

    /// Whether `inner` is there, though a process is to be told that it is not.
    pub fn is_hidden_but_present(&self, inner: &Path) -> bool {
        self.uses_landlock() && self.layout.hidden.iter().any(|hidden| inner.starts_with(hidden))
    }

    /// The `CLONE_NEW*` flags for the first of several processes in it.
    pub fn clone_flags(&self) -> i32 {
        if self.uses_landlock() { 0 } else { libc::CLONE_NEWNS | libc::CLONE_NEWPID }
    }

    pub fn root(&self) -> PathBuf {
        if self.uses_landlock() { "/".into() } else { self.base.join("root") }
    }

    /// How to reach, from outside, what a process in the tree calls `inner`, which holds no symbolic link.
    pub fn outer_path(&self, inner: &Path) -> PathBuf {
        self.root().join(inner.strip_prefix("/").unwrap_or(inner))
    }

    /// `inner` without symbolic links or `..`, as a process in the tree would find it.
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

    /// Whether a rename between these two would be possible outside the sandbox.
    pub fn is_on_one_mount(&self, first: &Path, second: &Path) -> bool {
        let mount = |path: &Path| self.layout.mount_points.iter().rfind(|point| path.starts_with(point));
        mount(first) == mount(second)
    }

    pub(crate) fn upper_dir(&self, layer: usize) -> PathBuf {
        self.base.join(layer.to_string())
    }

    /// Where the tree keeps its own version of `inner`, if it has or gets one.
    pub(crate) fn upper_path(&self, inner: &Path) -> Option<PathBuf> {
        let mut layers = self.layout.layers.iter().enumerate().rev();
        layers.find_map(|(index, layer)| Some(self.upper_dir(index).join(inner.strip_prefix(layer).ok()?)))
    }

    /// Whether `inner` is no longer simply the real file.
    pub fn is_in_upper_layer(&self, inner: &Path) -> bool {
        self.upper_path(inner).is_some_and(|upper| upper.symlink_metadata().is_ok())
    }

    /// The bytes that its changes take.
    pub fn used_bytes(&self) -> Result<u64> {
        if self.uses_landlock() {
            return Ok(0);
        }
        let usage = nix::sys::statvfs::statvfs(&self.base)?;
        Ok((usage.blocks() - usage.blocks_free()) * usage.block_size())
    }

    /// Leaves room for so many more bytes, in whole pages.
    pub fn set_free_space(&self, bytes: u64) -> Result<()> {
        if self.uses_landlock() {
            return Ok(());
        }
        // A size of 0 would mean no limit.
        fs::write(self.base.join("ballast"), [0])?;
        mounts::resize(&self.base, self.used_bytes()? + bytes)
    }

    /// Another tree, with the same files as this one has now.
    pub fn duplicate(&self) -> Result<Self> {
        Self::new(self.layout.clone(), self.capacity, |copy| {
            let mut linked = HashMap::new();
            (0..self.layout.layers.len())
                .try_for_each(|layer| copy_with_links(&self.upper_dir(layer), &copy.upper_dir(layer), &mut linked))
        })
    }

    /// Moves this process into the tree for good.
    pub fn enter(&self, directory: &Path, is_traced: bool) -> Result<()> {
        match &self.layout.landlock {
            Some(landlock) => landlock.restrict_self(is_traced)?,
            None => std::os::unix::fs::chroot(self.root())?,
        }
        Ok(std::env::set_current_dir(directory)?)
    }

    /// Renames what the kernel will not: a real directory, or a file from one layer to another.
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

    /// For a process with new [`namespaces`](Self::namespaces): gives the tree their `/proc`, and shows each file or
    /// directory in it, read-only. Returns the inner paths.
    pub fn expose_files(&self, files: &[(&str, PathBuf)]) -> Result<Vec<PathBuf>> {
        if self.uses_landlock() {
            let inherit = |outer: &PathBuf| {
                let file = linux::memory::sealed_file("exhibit", File::open(outer)?)?;
                fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
                Ok(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
            };
            return files.iter().map(|(_, it)| if it.is_dir() { Ok(it.clone()) } else { inherit(it) }).collect();
        }
        let (processes, exposed_dir) =
            (self.outer_path(Path::new("/proc")), self.outer_path(Path::new(EXPOSED_FILES_DIR)));
        mounts::mount_new("proc", &processes, "")?;
        mounts::make_read_only(&processes)?;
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
            // Whatever stays goes with the namespace.
            let _ = umount2(&self.base, MntFlags::MNT_DETACH);
            let _ = fs::remove_dir(&self.base);
        }
    }
}

/// The mount points below `directory` that are not below another of them.
fn top_mounts_below<'a>(directory: &Path, points: &'a BTreeSet<PathBuf>) -> Vec<&'a PathBuf> {
    let mut below: Vec<_> = points.iter().filter(|point| point.starts_with(directory) && *point != directory).collect();
    below.dedup_by(|later, kept| later.starts_with(kept));
    below
}

/// Copies a file or a directory, with owners, modes and links.
pub fn copy_recursively(from: &Path, to: &Path) -> Result<()> {
    copy_with_links(from, to, &mut HashMap::new())
}

/// Copies a layer's changes with all that the overlay or a program can tell them by.
fn copy_with_links(from: &Path, to: &Path, linked: &mut HashMap<(u64, u64), PathBuf>) -> Result<()> {
    let found = fs::symlink_metadata(from)?;
    let kind = found.file_type();
    if kind.is_char_device() {
        return whiteout(to);
    } else if kind.is_dir() {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_with_links(&from.join(&name), &to.join(&name), linked)?;
        }
    } else if found.nlink() > 1
        && let Some(first) = linked.insert((found.dev(), found.ino()), to.into())
    {
        return Ok(fs::hard_link(first, to)?);
    } else if kind.is_file() {
        content::copy_file(from, to)?;
    } else if kind.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else {
        mknod(to, if kind.is_fifo() { SFlag::S_IFIFO } else { SFlag::S_IFSOCK }, Mode::empty(), 0)?;
    }
    lchown(to, Some(found.uid()), Some(found.gid()))?;
    if !kind.is_symlink() {
        fs::set_permissions(to, found.permissions())?;
        // The overlay's other marks tie a file to the one mount.
        let carries_over = |name: &str| !name.contains(".overlay.") || name.ends_with(".opaque");
        // Some file systems have none.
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
