//! Checks a recording against the files that its run has really left.

use crate::recorder::{is_in_memory, is_scratch_mapping};
use crate::states::{RecordedRunStates, absolute_path, tree_path};
use crate::written_data::CHUNK_BYTES;
use anyhow::{Result, ensure};
use disk::{FileKind, TreeEntry};
use sandbox::{ComparableFileState, OverlayTree};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

impl RecordedRunStates<'_> {
    /// Fails unless the trace leads to the files that the run has really left in `real`. A change that the recorder
    /// had missed would make every verdict doubtful.
    pub fn ensure_trace_explains(&self, real: &OverlayTree) -> Result<()> {
        let changes = real.changes();
        let changed = changes.iter().filter(|(_, change)| {
            let is_special = |state: &ComparableFileState| *state == ComparableFileState::Special;
            !is_special(&change.before) && !is_special(&change.after)
        });
        let known = self.before.entries.iter().chain(&self.after.entries).map(absolute_path);
        let paths: BTreeSet<_> = known.chain(changed.map(|(path, _)| path.clone())).collect();
        for path in paths.iter().filter(|path| !is_in_memory(path) && !is_scratch_mapping(path)) {
            let entry = self.after.get(tree_path(path));
            let is_explained = match (entry, changes.get(path)) {
                (Some(entry), _) => self.is_same_as_real(entry, &real.outer_path(path))?,
                (None, Some(change)) => {
                    matches!(change.after, ComparableFileState::Absent | ComparableFileState::Special)
                }
                (None, None) => false,
            };
            ensure!(
                is_explained,
                "the recorded calls do not explain what the program leaves at {}, so its crash states are unknown; does a \
                 process that outlives the program still change it?",
                path.display()
            );
        }
        Ok(())
    }

    fn is_same_as_real(&self, entry: &TreeEntry, path: &Path) -> Result<bool> {
        let Ok(metadata) = path.symlink_metadata() else { return Ok(false) };
        Ok(match self.kind(entry) {
            FileKind::Directory => metadata.is_dir(),
            FileKind::Symlink(target) => fs::read_link(path).is_ok_and(|real| real == *target),
            FileKind::Regular if !metadata.is_file() || metadata.len() != entry.content.size() => false,
            FileKind::Regular => {
                let (file, mut real, mut recorded) = (File::open(path)?, Vec::new(), Vec::new());
                let extents = entry.content.extents().map(|extent| extent.offset..extent.offset + extent.length);
                let mut ranges: Vec<_> = extents.chain(linux::memory::data_ranges(&file)?).collect();
                ranges.sort_by_key(|range| range.start);
                let mut done = 0;
                for range in ranges {
                    done = range.start.max(done);
                    while done < range.end {
                        let length = (metadata.len() - done).min(CHUNK_BYTES);
                        real.resize(length as usize, 0);
                        recorded.resize(length as usize, 0);
                        FileExt::read_exact_at(&file, &mut real, done)?;
                        entry.content.read_at(self.data, &mut recorded, done)?;
                        if real != recorded {
                            return Ok(false);
                        }
                        done += length;
                    }
                }
                true
            }
        })
    }
}
