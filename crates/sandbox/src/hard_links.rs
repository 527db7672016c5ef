//! Finds the other names of real files that have several.
//!
//! An overlay copies a file when it is first changed, under the one name that was used, and so breaks its hard links.
//! A tree therefore starts with linked copies of such files. The kernel cannot list a file's names, so they are
//! searched for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The most directory entries that one search looks at, which takes about a second.
const MAX_SEARCHED_ENTRIES: usize = 200_000;

/// The known names of one real file that has several.
#[derive(Clone)]
pub struct HardLinkGroup {
    pub names: BTreeSet<PathBuf>,
    pub inode: u64,
    link_count: u64,
}

impl HardLinkGroup {
    /// Whether all names of the file are known.
    pub fn is_complete(&self) -> bool {
        self.names.len() as u64 >= self.link_count
    }
}

/// The state of a search for the names of some files.
struct HardLinkSearch<'a> {
    /// The files whose names are wanted, by inode number and device.
    groups: BTreeMap<(u64, u64), HardLinkGroup>,
    /// The directories that the search does not descend into.
    boundaries: &'a BTreeSet<PathBuf>,
    searched: BTreeSet<PathBuf>,
    entries_left: usize,
}

impl HardLinkSearch<'_> {
    fn add_if_wanted(&mut self, path: &Path) {
        let group = path.symlink_metadata().ok().and_then(|file| self.groups.get_mut(&(file.ino(), file.dev())));
        if let Some(group) = group {
            group.names.insert(path.into());
        }
    }

    fn is_over(&self) -> bool {
        self.entries_left == 0 || self.groups.values().all(HardLinkGroup::is_complete)
    }

    fn search_below(&mut self, top: &Path) {
        let mut waiting = vec![top.to_owned()];
        while let Some(directory) = waiting.pop().filter(|_| !self.is_over()) {
            if !self.searched.insert(directory.clone()) {
                continue;
            }
            // A directory that the user cannot list is left out, and the group then stays incomplete.
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                self.entries_left = self.entries_left.saturating_sub(1);
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    waiting.extend(Some(entry.path()).filter(|path| !self.boundaries.contains(path)));
                } else if self.groups.range((entry.ino(), 0)..=(entry.ino(), u64::MAX)).next().is_some() {
                    self.add_if_wanted(&entry.path());
                }
            }
        }
    }
}

/// Returns a group for each of `files` that has several names. Those are looked for among the `likely` paths, and then
/// in ever wider circles around each file, but not beyond `boundaries`.
pub(crate) fn find_groups<'a>(
    files: &BTreeSet<PathBuf>,
    likely: impl Iterator<Item = &'a PathBuf>,
    boundaries: &BTreeSet<PathBuf>,
) -> Vec<HardLinkGroup> {
    let mut search = HardLinkSearch {
        groups: BTreeMap::new(),
        boundaries,
        searched: BTreeSet::new(),
        entries_left: MAX_SEARCHED_ENTRIES,
    };
    let mut circles = BTreeSet::new();
    for path in files {
        let Some(file) = path.symlink_metadata().ok().filter(|file| file.is_file() && file.nlink() > 1) else {
            continue;
        };
        let group = HardLinkGroup { names: BTreeSet::new(), inode: file.ino(), link_count: file.nlink() };
        search.groups.entry((file.ino(), file.dev())).or_insert(group).names.insert(path.clone());
        circles.insert(path.as_path());
    }
    if circles.is_empty() {
        return Vec::new();
    }
    likely.for_each(|path| search.add_if_wanted(path));
    while !circles.is_empty() {
        circles = circles.into_iter().filter(|path| !boundaries.contains(*path)).filter_map(Path::parent).collect();
        circles.iter().for_each(|directory| search.search_below(directory));
    }
    search.groups.into_values().collect()
}
