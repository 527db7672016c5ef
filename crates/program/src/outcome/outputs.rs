//! A run's results, and how they differ from another run's.

use super::OutputComparator;
use anyhow::Result;
use linux::memory::proc_fd_path;
use sandbox::content::FileComparison;
use sandbox::{FileChanges, PathState};
use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use tracer::run::RunFiles;

/// Stdout, and the final state of the files that the run made, changed or removed.
pub struct RunOutputs {
    pub files: RunFiles,
    pub changes: FileChanges,
}

impl RunOutputs {
    pub fn collect(files: &RunFiles, comparator: &OutputComparator) -> Self {
        let mut changes = files.tree.changes();
        changes.retain(|path, _| !comparator.ignored.matches(path));
        Self { files: files.clone(), changes }
    }

    pub fn stdout(&self) -> PathBuf {
        proc_fd_path(&*self.files.stdout)
    }

    /// What is at `path` in the end, given what was there before.
    pub fn final_entry<'a>(&'a self, path: &Path, before: &'a PathState) -> &'a PathState {
        self.changes.get(path).map_or(before, |change| &change.after)
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.changes.is_empty() && self.files.stdout.metadata()?.len() == 0)
    }

    /// A line for each thing that is not as in `golden`.
    pub fn differences(&self, golden: &Self, comparator: &OutputComparator) -> Result<Vec<String>> {
        let stdout = content_difference(&self.stdout(), &golden.stdout(), comparator)?;
        let mut lines: Vec<_> = stdout.map(|how| format!("stdout {how}")).into_iter().collect();
        for path in self.changes.keys().chain(golden.changes.keys()).collect::<BTreeSet<_>>() {
            let before = &self.changes.get(path).unwrap_or_else(|| &golden.changes[path]).before;
            let how = entry_difference(self.final_entry(path, before), golden.final_entry(path, before), comparator)?;
            lines.extend(how.map(|how| format!("{} {how}", comparator.ignored.relative(path).display())));
        }
        Ok(lines)
    }

    /// Equal for runs whose results are the same to the byte.
    pub fn digest(&self) -> Result<String> {
        let content =
            |path: &Path| Ok::<_, anyhow::Error>(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize());
        let mut hasher = blake3::Hasher::new();
        hasher.update(content(&self.stdout())?.as_bytes());
        for (path, change) in &self.changes {
            let state = match &change.after {
                PathState::File { mode, content: path } => format!("{mode} {}", content(path)?),
                other => format!("{other:?}"),
            };
            hasher.update(path.as_os_str().as_bytes()).update(b"\0").update(state.as_bytes());
        }
        Ok(hasher.finalize().to_string())
    }
}

fn entry_difference(actual: &PathState, golden: &PathState, comparator: &OutputComparator) -> Result<Option<String>> {
    let modes = |actual: &u32, golden: &u32| (actual != golden).then(|| format!("has mode {actual:o}, not {golden:o}"));
    Ok(match (actual, golden) {
        (PathState::File { mode, content }, PathState::File { mode: golden_mode, content: golden }) => {
            content_difference(content, golden, comparator)?.or_else(|| modes(mode, golden_mode))
        }
        (PathState::Directory { mode }, PathState::Directory { mode: golden }) => modes(mode, golden),
        _ if actual == golden => None,
        (PathState::Absent, _) => Some("is missing".into()),
        (_, PathState::Absent) => Some("should not be there".into()),
        (PathState::Link { target }, PathState::Link { .. }) => Some(format!("links to {}", target.display())),
        _ => Some("is another kind of file".into()),
    })
}

fn content_difference(actual: &Path, golden: &Path, comparator: &OutputComparator) -> Result<Option<String>> {
    let Some(FileComparison { common_prefix: common, lengths: [length, golden_length] }) =
        comparator.difference(actual, golden)?
    else {
        return Ok(None);
    };
    let excerpt = |path: &Path| -> Result<String> {
        let mut bytes = [0; 24];
        let length = File::open(path)?.read_at(&mut bytes, common.saturating_sub(8))?;
        Ok(format!("\"{}\"", bytes[..length].escape_ascii()))
    };
    let sizes =
        if length == golden_length { String::new() } else { format!(", and has {length} bytes, not {golden_length}") };
    Ok(Some(if common == length {
        format!("ends after {length} of {golden_length} bytes")
    } else {
        format!("differs at byte {common} ({}, not {}){sizes}", excerpt(actual)?, excerpt(golden)?)
    }))
}
