//! How a tree differs from the real files.

use crate::OverlayTree;
use crate::content::FileComparison;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// What there is at a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathState {
    Absent,
    Directory {
        mode: u32,
    },
    /// `content` can be read for as long as the tree lives.
    File {
        mode: u32,
        content: PathBuf,
    },
    Link {
        target: PathBuf,
    },
    Special,
}

#[derive(Clone, Debug)]
pub struct FileChange {
    pub before: PathState,
    pub after: PathState,
}

/// By inner path. The same final state gives the same changes, however it came about.
pub type FileChanges = BTreeMap<PathBuf, FileChange>;

impl PathState {
    fn from_path(path: &Path) -> Self {
        let Ok(found) = fs::symlink_metadata(path) else { return Self::Absent };
        let mode = found.mode() & 0o7777;
        match found.file_type() {
            kind if kind.is_dir() => Self::Directory { mode },
            kind if kind.is_file() => Self::File { mode, content: path.into() },
            kind if kind.is_symlink() => Self::Link { target: fs::read_link(path).unwrap_or_default() },
            kind if kind.is_char_device() && found.rdev() == 0 => Self::Absent,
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
                    && FileComparison::compare(content, other).is_ok_and(|comparison| comparison.is_same())
            }
            _ => self == other,
        }
    }
}

impl OverlayTree {
    pub fn changes(&self) -> FileChanges {
        let mut changes = FileChanges::new();
        for (index, layer) in self.layout.layers.iter().enumerate() {
            self.collect_changes(layer, &self.upper_dir(index), LowerVisibility::Visible, &mut changes);
        }
        changes
    }

    fn collect_changes(&self, path: &Path, upper: &Path, lower: LowerVisibility, changes: &mut FileChanges) {
        let exists = lower != LowerVisibility::Absent && !self.layout.hidden.contains(path);
        let (mut before, after) =
            (if exists { PathState::from_path(path) } else { PathState::Absent }, PathState::from_path(upper));
        if let (PathState::Directory { mode } | PathState::File { mode, .. }, Some(&seeded)) =
            (&mut before, self.layout.precreated.get(path))
        {
            *mode = seeded;
        }
        let lower = match (before.is_directory(), after.is_directory()) {
            (false, _) => LowerVisibility::Absent,
            (true, true) if lower == LowerVisibility::Visible && !self.is_opaque(upper) => LowerVisibility::Visible,
            _ => LowerVisibility::Hidden,
        };
        let mut names = Vec::new();
        for (directory, _) in [(upper, after.is_directory()), (path, lower == LowerVisibility::Hidden)]
            .iter()
            .filter(|(_, listed)| *listed)
        {
            names.extend(fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name()));
        }
        names.sort();
        names.dedup();
        for name in names {
            // What is below a link or a file is not in the layer, and nothing has an empty path.
            let upper = if after.is_directory() { upper.join(&name) } else { PathBuf::new() };
            self.collect_changes(&path.join(&name), &upper, lower, changes);
        }
        if !before.is_same_as(&after) {
            changes.insert(path.into(), FileChange { before, after });
        }
    }

    fn is_opaque(&self, upper: &Path) -> bool {
        let mark = if self.layout.privileged { "trusted.overlay.opaque" } else { "user.overlay.opaque" };
        // Before Linux 6.6 a tmpfs has no user attributes, and the overlay does without.
        xattr::get(upper, mark).is_ok_and(|value| value.as_deref() == Some(b"y"))
    }
}

/// What a directory of a layer does with the real one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LowerVisibility {
    Visible,
    Hidden,
    Absent,
}
