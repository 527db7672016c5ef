//! A run's results, and how they differ from the golden run's.

use crate::OutputComparator;
use crate::numbers::NumericErrorSize;
use anyhow::Result;
use linux::memory::proc_fd_path;
use sandbox::content::FileContentComparison;
use sandbox::{ComparableFileState, FileChanges};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use tracer::run::SandboxedRunFiles;

/// How many bytes a message quotes around the first difference, and how many of them come before it.
const EXCERPT_BYTES: usize = 24;
const EXCERPT_BYTES_BEFORE: u64 = 8;
/// How many bytes on each side of an excerpt are searched, to recognise a secret of which it has only an end.
const EXCERPT_MARGIN: usize = 128;

/// The results of a run: its stdout and the files that it created, changed or removed.
pub struct RunStdoutAndFileChanges {
    /// The run's streams and file tree, which keep the paths in `state` readable.
    pub files: SandboxedRunFiles,
    pub state: ProgramOutputPaths,
}

/// The stdout of a run and the final state of the files that it changed, as paths from which they can be read.
pub struct ProgramOutputPaths {
    pub stdout: PathBuf,
    /// The changes to files, apart from those that `--ignore` matches.
    pub changes: FileChanges,
}

impl RunStdoutAndFileChanges {
    pub fn collect(files: &SandboxedRunFiles, comparator: &OutputComparator) -> Self {
        let mut changes = files.tree.changes();
        changes.retain(|path, _| !comparator.ignored.matches(path));
        Self { files: files.clone(), state: ProgramOutputPaths { stdout: proc_fd_path(&*files.stdout), changes } }
    }

    /// Whether the run printed nothing and changed no file.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.state.changes.is_empty() && self.files.stdout.metadata()?.len() == 0)
    }

    /// A hash that is equal for runs whose results are the same byte for byte.
    pub fn digest(&self) -> Result<String> {
        let content =
            |path: &Path| Ok::<_, anyhow::Error>(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize());
        let mut hasher = blake3::Hasher::new();
        hasher.update(content(&self.state.stdout)?.as_bytes());
        for (path, change) in &self.state.changes {
            let state = match &change.after {
                ComparableFileState::File { mode, content: path } => format!("{mode} {}", content(path)?),
                other => format!("{other:?}"),
            };
            hasher.update(path.as_os_str().as_bytes()).update(b"\0").update(state.as_bytes());
        }
        Ok(hasher.finalize().to_string())
    }
}

impl ProgramOutputPaths {
    /// Returns what the run left at `path`, given what was there before the run.
    pub fn final_entry<'a>(&'a self, path: &Path, before: &'a ComparableFileState) -> &'a ComparableFileState {
        self.changes.get(path).map_or(before, |change| &change.after)
    }

    /// Lists each path that this run or the other has changed, with what was there before the runs.
    pub fn paths_changed_by_either<'a>(&'a self, other: &'a Self) -> BTreeMap<&'a Path, &'a ComparableFileState> {
        self.changes.iter().chain(&other.changes).map(|(path, change)| (path.as_path(), &change.before)).collect()
    }

    /// Lists stdout and each regular file that the run left, as its path in the sandbox and that of its content.
    pub fn contents(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let files = self.changes.iter().filter_map(|(path, change)| Some((path.as_path(), change.after.content()?)));
        [(Path::new("/dev/stdout"), self.stdout.as_path())].into_iter().chain(files)
    }

    /// Measures the errors of the numbers in the golden run's outputs. Returns `None` unless some numbers differ, and
    /// nothing else in those outputs does.
    pub fn numeric_error(&self, golden: &Self, comparator: &OutputComparator) -> Result<Option<NumericErrorSize>> {
        let files = golden.changes.iter().filter_map(|(path, change)| {
            Some((self.final_entry(path, &change.before).content(), change.after.content()?))
        });
        let mut total = NumericErrorSize::default();
        for (actual, golden) in [(Some(self.stdout.as_path()), golden.stdout.as_path())].into_iter().chain(files) {
            match actual.map(|actual| comparator.numeric_error(actual, golden)).transpose()?.flatten() {
                Some(size) => total.merge(size),
                None => return Ok(None),
            }
        }
        Ok(Some(total).filter(|total| total.count > 0))
    }

    /// Returns these results without the files for which `is_left_out` is true.
    pub fn without(&self, is_left_out: impl Fn(&Path) -> bool) -> Self {
        let kept = self.changes.iter().filter(|(path, _)| !is_left_out(path));
        Self {
            stdout: self.stdout.clone(),
            changes: kept.map(|(path, change)| (path.clone(), change.clone())).collect(),
        }
    }
}

/// Describes how a file's permissions differ from the golden file's.
pub fn describe_mode(actual: u32, golden: u32) -> String {
    format!("has mode {actual:o}, not {golden:o}")
}

/// Describes how what is at a path differs from what the golden run left there, if it does.
pub fn entry_difference(
    actual: &ComparableFileState,
    golden: &ComparableFileState,
    comparator: &OutputComparator,
) -> Result<Option<String>> {
    let modes = |actual: &u32, golden: &u32| (actual != golden).then(|| describe_mode(*actual, *golden));
    Ok(match (actual, golden) {
        (
            ComparableFileState::File { mode, content },
            ComparableFileState::File { mode: golden_mode, content: golden },
        ) => content_difference(content, golden, comparator)?.or_else(|| modes(mode, golden_mode)),
        (ComparableFileState::Directory { mode }, ComparableFileState::Directory { mode: golden }) => {
            modes(mode, golden)
        }
        _ if actual == golden => None,
        (ComparableFileState::Absent, _) => Some("is missing".into()),
        (_, ComparableFileState::Absent) => Some("should not be there".into()),
        (ComparableFileState::Link { target }, ComparableFileState::Link { .. }) => {
            Some(format!("links to {}", target.display()))
        }
        _ => Some("is another kind of file".into()),
    })
}

/// Quotes two files from `offset` on. Where either has a secret, both show asterisks, since the other's bytes may be
/// that secret with one bit flipped.
fn excerpts(files: [&Path; 2], offset: u64, comparator: &OutputComparator) -> Result<[String; 2]> {
    let start = offset.saturating_sub(EXCERPT_MARGIN as u64);
    let mut is_secret = [false; EXCERPT_BYTES + 2 * EXCERPT_MARGIN];
    let mut contents = files.map(|_| vec![0; is_secret.len()]);
    for (file, content) in files.iter().zip(&mut contents) {
        let length = File::open(file)?.read_at(content, start)?;
        content.truncate(length);
        let mut masked = content.clone();
        comparator.redactor.mask_bytes(&mut masked);
        (0..length).for_each(|index| is_secret[index] |= masked[index] != content[index]);
    }
    Ok(contents.map(|content| {
        let shown = content.into_iter().zip(is_secret).map(|(byte, is_secret)| if is_secret { b'*' } else { byte });
        let bytes: Vec<_> = shown.skip((offset - start) as usize).take(EXCERPT_BYTES).collect();
        format!("\"{}\"", bytes.escape_ascii())
    }))
}

/// Describes how a file's content differs from the golden file's, unless the two count as the same.
pub fn content_difference(actual: &Path, golden: &Path, comparator: &OutputComparator) -> Result<Option<String>> {
    let Some(FileContentComparison { common_prefix: common, lengths: [length, golden_length] }) =
        comparator.difference(actual, golden)?
    else {
        return Ok(None);
    };
    let sizes =
        if length == golden_length { String::new() } else { format!(", and has {length} bytes, not {golden_length}") };
    Ok(Some(if common == length {
        format!("ends after {length} of {golden_length} bytes")
    } else {
        let [actual, golden] = excerpts([actual, golden], common.saturating_sub(EXCERPT_BYTES_BEFORE), comparator)?;
        format!("differs at byte {common} ({actual}, not {golden}){sizes}")
    }))
}
