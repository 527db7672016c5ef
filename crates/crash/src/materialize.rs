//! Writes the files of a crash state to real directories: those of a sandbox, or one for the user.

use crate::states::{RecordedRunStates, absolute_path, tree_path};
use anyhow::{Context, Result};
use disk::{DiskTree, FileKind, TreeEntry};
use rustc_hash::{FxHashMap, FxHashSet};
use sandbox::OverlayTree;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The directory of an exported state that has the files from outside the working directory.
const OUTSIDE_DIRECTORY: &str = "outside-working-directory";
/// The largest working directory whose untouched files are copied along with an exported state.
const MAX_COPIED_BYTES: u64 = 256 << 20;
const MAX_COPIED_FILES: usize = 20_000;
const PARTIAL_EXPORT_FILE: &str = "ONLY-TOUCHED-FILES.txt";
const PARTIAL_EXPORT_TEXT: &str =
    "The working directory could not be copied whole, so this has only the files that the program touches.\n";

fn remove_if_present(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// Lists what a directory holds, parents first and by relative paths. Returns `None` if that is too much to copy.
fn list_for_copy(directory: &Path, is_left_out: &dyn Fn(&Path) -> bool) -> Option<Vec<(PathBuf, fs::Metadata)>> {
    let (mut listed, mut waiting, mut bytes) = (Vec::new(), vec![PathBuf::new()], 0);
    while let Some(parent) = waiting.pop() {
        for entry in fs::read_dir(directory.join(&parent)).ok()? {
            let entry = entry.ok()?;
            let (path, metadata) = (parent.join(entry.file_name()), entry.metadata().ok()?);
            if is_left_out(&entry.path()) {
                continue;
            }
            bytes += metadata.len();
            if bytes > MAX_COPIED_BYTES || listed.len() == MAX_COPIED_FILES {
                return None;
            }
            waiting.extend(metadata.is_dir().then(|| path.clone()));
            listed.push((path, metadata));
        }
    }
    Some(listed)
}

impl RecordedRunStates<'_> {
    /// Makes a sandbox that has the files of `tree`, and as its stdout what the program had printed at `point`.
    pub fn sandbox_with(&self, launcher: &ProgramLauncher, tree: &DiskTree, point: usize) -> Result<SandboxedRunFiles> {
        let files = SandboxedRunFiles::new(launcher.new_tree()?)?;
        self.write_tree(tree, &|path| files.tree.outer_path(path), &|_| true)?;
        self.write_printed(point, &files.stdout)?;
        Ok(files)
    }

    /// Removes the files at these absolute paths from a sandbox, and writes the `entries` that a state has there.
    pub fn replace_files(&self, sandbox: &OverlayTree, paths: &[PathBuf], entries: &[&TreeEntry]) -> Result<()> {
        paths.iter().try_for_each(|path| remove_if_present(&sandbox.outer_path(path)))?;
        entries.iter().try_for_each(|entry| self.create(entry, &sandbox.outer_path(&absolute_path(entry)), None))
    }

    /// Fills the empty directory `target` with the working directory as it is in `tree`, apart from the `hidden` paths.
    pub fn export(&self, tree: &DiskTree, directory: &Path, hidden: &[PathBuf], target: &Path) -> Result<()> {
        let listing = list_for_copy(directory, &|path| path == target || hidden.iter().any(|hidden| hidden == path));
        for (path, metadata) in listing.iter().flatten() {
            let (from, to) = (directory.join(path), target.join(path));
            match metadata.file_type() {
                kind if kind.is_dir() => fs::create_dir(to),
                kind if kind.is_file() => fs::copy(&from, to).map(drop),
                kind if kind.is_symlink() => fs::read_link(&from).and_then(|link| symlink(link, to)),
                _ => Ok(()),
            }
            .with_context(|| format!("cannot copy {}", from.display()))?;
        }
        let locate = |path: &Path| match path.strip_prefix(directory) {
            Ok(inside) => target.join(inside),
            Err(_) => target.join(OUTSIDE_DIRECTORY).join(tree_path(path)),
        };
        let is_in_place = |entry: &TreeEntry| {
            let path = absolute_path(entry);
            let is_outside_directory = !path.starts_with(directory) && *self.kind(entry) == FileKind::Directory;
            is_outside_directory || locate(&path).symlink_metadata().is_ok()
        };
        if listing.is_none() {
            fs::write(target.join(PARTIAL_EXPORT_FILE), PARTIAL_EXPORT_TEXT)?;
        }
        self.write_tree(tree, &locate, &is_in_place)
    }

    /// Turns the files from before the run into those of `tree`. `locate` gives the real place of an absolute path, and
    /// `is_in_place` says whether an entry from before the run is there.
    fn write_tree(
        &self,
        tree: &DiskTree,
        locate: &dyn Fn(&Path) -> PathBuf,
        is_in_place: &dyn Fn(&TreeEntry) -> bool,
    ) -> Result<()> {
        let old_entry = |entry: &TreeEntry| self.before.get(&entry.path).filter(|old| old.file == entry.file);
        let is_unchanged = |entry: &TreeEntry| {
            let is_directory = *self.kind(entry) == FileKind::Directory;
            old_entry(entry).is_some_and(|old| is_directory || (old.digest, old.mode) == (entry.digest, entry.mode))
        };
        // A file is written anew under all of its names, so that they stay linked.
        let changed: FxHashSet<_> =
            tree.entries.iter().filter(|entry| !is_unchanged(entry)).map(|entry| entry.file).collect();
        let mut kept = FxHashSet::from_iter([Path::new("")]);
        let has_kept_parent =
            |kept: &FxHashSet<&Path>, path: &Path| path.parent().is_none_or(|parent| kept.contains(parent));
        for entry in &tree.entries {
            if !changed.contains(&entry.file) && has_kept_parent(&kept, &entry.path) && is_in_place(entry) {
                kept.insert(&entry.path);
            }
        }
        let failed =
            |entry: &TreeEntry| format!("cannot write {} as the crash leaves it", absolute_path(entry).display());
        for old in
            self.before.entries.iter().filter(|old| !kept.contains(&*old.path) && has_kept_parent(&kept, &old.path))
        {
            remove_if_present(&locate(&absolute_path(old))).with_context(|| failed(old))?;
        }
        let mut first_names = FxHashMap::<_, PathBuf>::default();
        for entry in tree.entries.iter().filter(|entry| !kept.contains(&*entry.path)) {
            let path = locate(&absolute_path(entry));
            self.create(entry, &path, first_names.get(&entry.file)).with_context(|| failed(entry))?;
            first_names.entry(entry.file).or_insert(path);
        }
        // Directories get their modes last, since those may forbid writing.
        for entry in tree.entries.iter().rev().filter(|entry| *self.kind(entry) == FileKind::Directory) {
            if !kept.contains(&*entry.path) || old_entry(entry).is_some_and(|old| old.mode != entry.mode) {
                let path = locate(&absolute_path(entry));
                fs::create_dir_all(&path)
                    .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(entry.mode)))
                    .with_context(|| failed(entry))?;
            }
        }
        Ok(())
    }

    fn create(&self, entry: &TreeEntry, path: &Path, first_name: Option<&PathBuf>) -> Result<()> {
        if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
            fs::create_dir_all(parent)?;
        }
        match (self.kind(entry), first_name) {
            (FileKind::Directory, _) => fs::create_dir_all(path)?,
            (FileKind::Symlink(target), _) => symlink(target, path)?,
            // Two names of a file can be in different layers of the sandbox.
            (FileKind::Regular, Some(first_name)) if fs::hard_link(first_name, path).is_ok() => {}
            (FileKind::Regular, _) => {
                let file = File::create_new(path)?;
                file.set_len(entry.content.size())?;
                self.for_each_chunk(entry, |offset, bytes| Ok(file.write_all_at(bytes, offset)?))?;
                file.set_permissions(Permissions::from_mode(entry.mode))?;
            }
        }
        Ok(())
    }
}
