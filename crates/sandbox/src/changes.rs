//! Finds how a tree differs from the real files.

use crate::content::FileContentComparison;
use crate::tree::OverlayTree;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The type of the file at a path, with what is needed to compare it with another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ComparableFileState {
    Absent,
    Directory {
        mode: u32,
    },
    /// A regular file. `content` is a path at which it can be read for as long as its tree lives.
    File {
        mode: u32,
        content: PathBuf,
    },
    Link {
        target: PathBuf,
    },
    Special,
}

/// What a path holds in the real files, and what it holds in a tree.
#[derive(Clone, Debug)]
pub struct SandboxFileChange {
    pub before: ComparableFileState,
    pub after: ComparableFileState,
}

/// All differences between a tree and the real files, by inner path. They depend only on the tree's final state.
pub type FileChanges = BTreeMap<PathBuf, SandboxFileChange>;

impl ComparableFileState {
    fn from_path(path: &Path) -> Self {
        let Ok(metadata) = fs::symlink_metadata(path) else { return Self::Absent };
        let mode = metadata.mode() & 0o7777;
        match metadata.file_type() {
            kind if kind.is_dir() => Self::Directory { mode },
            kind if kind.is_file() => Self::File { mode, content: path.into() },
            kind if kind.is_symlink() => Self::Link { target: fs::read_link(path).unwrap_or_default() },
            kind if kind.is_char_device() && metadata.rdev() == 0 => Self::Absent,
            _ => Self::Special,
        }
    }

    pub fn content(&self) -> Option<&Path> {
        if let Self::File { content, .. } = self { Some(content) } else { None }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { mode, content }, Self::File { mode: other_mode, content: other }) => {
                mode == other_mode
                    && FileContentComparison::compare(content, other).is_ok_and(|comparison| comparison.is_same())
            }
            _ => self == other,
        }
    }
}

impl OverlayTree {
    /// Compares the tree with the real files, apart from those that only a server has changed.
    pub fn changes(&self) -> FileChanges {
        let mut changes = FileChanges::new();
        for (index, layer) in self.layout.layers.iter().enumerate() {
            self.collect_changes(layer, &self.upper_dir(index), OverlayLowerDirVisibility::Visible, &mut changes);
        }
        changes
    }

    fn collect_changes(&self, path: &Path, upper: &Path, lower: OverlayLowerDirVisibility, changes: &mut FileChanges) {
        let exists = lower != OverlayLowerDirVisibility::Absent && !self.layout.hidden.contains(path);
        let mut before = if exists { ComparableFileState::from_path(path) } else { ComparableFileState::Absent };
        let after = ComparableFileState::from_path(upper);
        if let (
            ComparableFileState::Directory { mode } | ComparableFileState::File { mode, .. },
            Some(&precreated_mode),
        ) = (&mut before, self.layout.precreated.get(path))
        {
            *mode = precreated_mode;
        }
        let lower = match (before.is_directory(), after.is_directory()) {
            (false, _) => OverlayLowerDirVisibility::Absent,
            (true, true) if lower == OverlayLowerDirVisibility::Visible && !self.is_opaque(upper) => {
                OverlayLowerDirVisibility::Visible
            }
            _ => OverlayLowerDirVisibility::Hidden,
        };
        let list = |directory| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut names = Vec::new();
        if after.is_directory() {
            names.extend(list(upper));
        }
        if lower == OverlayLowerDirVisibility::Hidden {
            names.extend(list(path));
        }
        names.sort();
        names.dedup();
        for name in names {
            // The layer has nothing below a link or a file, and the empty path stands for that since it never exists.
            let upper = if after.is_directory() { upper.join(&name) } else { PathBuf::new() };
            self.collect_changes(&path.join(&name), &upper, lower, changes);
        }
        if !self.writers.borrow().belongs_to_server(path) && !before.is_same_as(&after) {
            changes.insert(path.into(), SandboxFileChange { before, after });
        }
    }

    fn is_opaque(&self, upper: &Path) -> bool {
        let mark = if self.layout.privileged { "trusted.overlay.opaque" } else { "user.overlay.opaque" };
        // Before Linux 6.6 a tmpfs has no user attributes, and the overlay does without.
        xattr::get(upper, mark).is_ok_and(|value| value.as_deref() == Some(b"y"))
    }
}

/// Whether the entries of a real directory show through the overlay's directory of the same path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OverlayLowerDirVisibility {
    Visible,
    /// The real entries are covered, so each counts as removed unless the tree has its own.
    Hidden,
    Absent,
}
