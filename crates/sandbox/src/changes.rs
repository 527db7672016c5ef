//! How a tree differs from the real files.

use crate::Tree;
use crate::content::Likeness;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// What there is at a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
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
pub struct Change {
    pub before: Entry,
    pub after: Entry,
}

/// By inner path. The same final state gives the same changes, however it came about.
pub type Changes = BTreeMap<PathBuf, Change>;

impl Entry {
    fn at(path: &Path) -> Self {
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
                mode == other_mode && Likeness::of(content, other).is_ok_and(|likeness| likeness.is_same())
            }
            _ => self == other,
        }
    }
}

impl Tree {
    pub fn changes(&self) -> Changes {
        let mut changes = Changes::new();
        for (index, layer) in self.layout.layers.iter().enumerate() {
            self.collect(layer, &self.upper(index), Beneath::Shows, &mut changes);
        }
        changes
    }

    fn collect(&self, path: &Path, upper: &Path, beneath: Beneath, changes: &mut Changes) {
        let exists = beneath != Beneath::Nothing && !self.layout.hidden.contains(path);
        let (mut before, after) = (if exists { Entry::at(path) } else { Entry::Absent }, Entry::at(upper));
        if let (Entry::Directory { mode } | Entry::File { mode, .. }, Some(&seeded)) =
            (&mut before, self.layout.seeds.get(path))
        {
            *mode = seeded;
        }
        let beneath = match (before.is_directory(), after.is_directory()) {
            (false, _) => Beneath::Nothing,
            (true, true) if beneath == Beneath::Shows && !self.is_opaque(upper) => Beneath::Shows,
            _ => Beneath::Covered,
        };
        let mut names = Vec::new();
        for (directory, _) in
            [(upper, after.is_directory()), (path, beneath == Beneath::Covered)].iter().filter(|(_, listed)| *listed)
        {
            names.extend(fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name()));
        }
        names.sort();
        names.dedup();
        for name in names {
            // What is below a link or a file is not in the layer, and nothing has an empty path.
            let upper = if after.is_directory() { upper.join(&name) } else { PathBuf::new() };
            self.collect(&path.join(&name), &upper, beneath, changes);
        }
        if !before.is_same_as(&after) {
            changes.insert(path.into(), Change { before, after });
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
enum Beneath {
    Shows,
    Covered,
    Nothing,
}
