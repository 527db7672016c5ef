//! Decides which differences from the golden results leave the data right, so that they are a low finding at most.

use crate::comparison::OutputComparator;
use crate::compressed::SandboxedDecompressor;
use crate::file_roles::{self, ProgramFileRoles};
use crate::messages::{self, HarmlessTextDifferences};
use crate::outputs::ProgramOutputPaths;
use anyhow::Result;
use results::{InjectionRecord, RecordedFaultModelKind};
use sandbox::ComparableFileState::{self, Absent, Directory, File};
use sandbox::content::FileContentComparison;
use std::fs;
use std::path::Path;

/// The largest output in which a difference may be put down to a time stamp or a message.
const MAX_TEXT_BYTES: u64 = 16 << 20;
const OWNER_EXECUTE: u32 = 0o100;
const STICKY: u32 = 0o1000;
/// The value of the `kind` column for a call that returns late.
const DELAY_KIND: &str = "delay";

/// What the judge needs to know of a call that was made to fail. The program was told of such a fault, so it may
/// rightly do other things than in the golden run. A program whose bits or parameters were corrupted has no such excuse.
#[derive(Clone, Copy)]
pub struct FailedCallTraits<'a> {
    /// The file on which the call operated.
    pub path: Option<&'a Path>,
    pub is_delay: bool,
    pub timing: FaultedRunTiming,
}

/// What is known of how time passed in a faulted run.
#[derive(Clone, Copy, Default)]
pub struct FaultedRunTiming {
    /// Whether the run has had several threads or processes, whose order a failed call can change.
    pub is_concurrent: bool,
    /// Whether the run is known to have seen as much time pass as the golden run. A time that differs in its output
    /// does not then come from a clock, and is wrong data.
    pub has_golden_clock: bool,
}

impl<'a> FailedCallTraits<'a> {
    /// Describes the fault of a row, if that fault is a failed call.
    pub fn of(row: &'a InjectionRecord) -> Option<Self> {
        use RecordedFaultModelKind::{Call, Schedule, Syscall};
        (matches!(row.model, Syscall | Call) || (row.model == Schedule && row.call.is_some())).then(|| Self {
            path: row.path.as_deref().map(Path::new),
            is_delay: row.kind.as_deref() == Some(DELAY_KIND),
            timing: FaultedRunTiming::default(),
        })
    }

    /// Whether the fault hit stderr, so that a warning may have been lost.
    pub fn hits_stderr(self) -> bool {
        self.path == Some(Path::new("/dev/stderr"))
    }
}

/// Whether a mode gives anybody a right that the golden mode does not, or keeps the owner from executing the file.
pub fn is_wrong_mode(actual: u32, golden: u32) -> bool {
    let (gained, lost) = (actual & !golden, golden & !actual);
    // The sticky bit takes a right away.
    gained & !STICKY != 0 || lost & (OWNER_EXECUTE | STICKY) != 0
}

fn sorted_lines(text: &[u8]) -> Vec<&[u8]> {
    let mut lines: Vec<_> = text.split_inclusive(|&byte| byte == b'\n').collect();
    lines.sort_unstable();
    lines
}

fn is_empty_lock(path: &Path, content: &Path) -> bool {
    file_roles::has_lock_name(path) && content.metadata().is_ok_and(|metadata| metadata.len() == 0)
}

/// The rules by which a difference between a faulted run's results and the golden ones is harmless.
pub struct HarmlessDifferenceRules<'a> {
    pub golden: &'a ProgramOutputPaths,
    pub roles: &'a ProgramFileRoles,
    pub comparator: &'a OutputComparator,
    pub decompressor: SandboxedDecompressor<'a>,
    pub failed_call: Option<FailedCallTraits<'a>>,
    /// Whether the run's threads were put in another order on purpose.
    pub is_reordered: bool,
    /// Whether stdout only tells what the program has done to its data, as the summary of `git commit` does.
    pub is_stdout_commentary: bool,
}

impl HarmlessDifferenceRules<'_> {
    /// Whether a run's stdout, which differs from the golden one, has the same data.
    pub fn allow_stdout(&self, actual: &Path) -> Result<bool> {
        Ok((self.failed_call.is_some() && (self.is_stdout_commentary || self.is_remark_on_failed_file(actual)?))
            || self.allow_content(actual, &self.golden.stdout, None)?)
    }

    /// Whether a program that only writes files, and otherwise prints nothing, has printed a remark that names the file
    /// of the failed call.
    fn is_remark_on_failed_file(&self, stdout: &Path) -> Result<bool> {
        let Some(name) = self.failed_call.and_then(|call| call.path?.file_name()) else { return Ok(false) };
        let only_writes_files = self.golden.stdout.metadata()?.len() == 0 && self.writes_files();
        Ok(only_writes_files
            && stdout.metadata()?.len() <= MAX_TEXT_BYTES
            && messages::is_remark_on(&fs::read(stdout)?, name.as_encoded_bytes()))
    }

    fn writes_files(&self) -> bool {
        self.golden.changes.values().any(|change| change.after.content().is_some())
    }

    /// Whether the data is right although the run left `actual` at a path, and the golden run left something else.
    pub fn allow_file(&self, path: &Path, before: &ComparableFileState, actual: &ComparableFileState) -> Result<bool> {
        if self.roles.is_cache(path) {
            return Ok(true);
        }
        let golden = self.golden.final_entry(path, before);
        if (before, golden) == (&Absent, &Absent) {
            return Ok(self.failed_call.is_some() || self.roles.is_temporary(path));
        }
        if self.failed_call.is_none() {
            return match (actual, golden) {
                (File { mode, content }, File { mode: golden_mode, content: golden }) if mode == golden_mode => {
                    self.is_only_reordered(content, golden)
                }
                _ => Ok(false),
            };
        }
        Ok(match (actual, golden) {
            (_, Absent) => file_roles::has_temporary_name(path) || self.has_successor(path),
            (Absent, File { content, .. }) => is_empty_lock(path, content),
            (Absent, Directory { .. }) => *before == Absent && self.is_made_for_locks(path),
            (Directory { mode }, Directory { mode: golden }) => !is_wrong_mode(*mode, *golden),
            (File { mode, content }, File { mode: golden_mode, content: golden }) => {
                !is_wrong_mode(*mode, *golden_mode)
                    && (self.comparator.difference(content, golden)?.is_none()
                        || (!self.is_unchanged(content, before)? && self.allow_content(content, golden, Some(path))?))
            }
            _ => false,
        })
    }

    /// Whether the golden run writes a file that takes the place of the one at `path`, as `f.gz` does of `f`, or `a.flac`
    /// of `a.wav`. If the old one stays too, it is only a second copy.
    fn has_successor(&self, path: &Path) -> bool {
        let (name, stem) = (path.file_name(), path.file_stem());
        let mut written = self.golden.changes.iter().filter(|(_, change)| change.after != Absent);
        written.any(|(other, change)| {
            let is_converted = change.before == Absent && other.with_extension("") == path.with_extension("");
            is_converted || other.file_stem() == name || [name, stem].contains(&other.file_name())
        })
    }

    /// Whether the golden run puts an empty lock file below a directory, and no other file but caches.
    fn is_made_for_locks(&self, directory: &Path) -> bool {
        let below = self.golden.changes.iter().filter(|(path, _)| path.starts_with(directory));
        let mut files =
            below.filter(|(path, change)| !change.after.is_directory() && !self.roles.is_cache(path)).peekable();
        files.peek().is_some()
            && files.all(|(path, change)| change.after.content().is_some_and(|content| is_empty_lock(path, content)))
    }

    /// Whether a file still has the content from before the run. An update that was never made has no excuse.
    fn is_unchanged(&self, content: &Path, before: &ComparableFileState) -> Result<bool> {
        let Some(old) = before.content() else { return Ok(false) };
        Ok(FileContentComparison::compare(content, old)?.is_same())
    }

    /// Whether another order of the threads has changed only the order of a text's lines, or the times in them.
    fn is_only_reordered(&self, actual: &Path, golden: &Path) -> Result<bool> {
        if !self.is_reordered
            || FileContentComparison::compare(actual, golden)?.lengths.iter().any(|&length| length > MAX_TEXT_BYTES)
        {
            return Ok(false);
        }
        let texts = [fs::read(actual)?, fs::read(golden)?];
        let comparable =
            texts.each_ref().map(|text| messages::without_times(&self.comparator.masked(text)).into_owned());
        Ok(!texts[0].contains(&0) && sorted_lines(&comparable[0]) == sorted_lines(&comparable[1]))
    }

    /// Whether two different contents have the same data. `name` is their file's path, or `None` for stdout.
    fn allow_content(&self, actual: &Path, golden: &Path, name: Option<&Path>) -> Result<bool> {
        if self.is_only_reordered(actual, golden)? {
            return Ok(true);
        }
        let Some(failed_call) = self.failed_call else { return Ok(false) };
        let comparison = FileContentComparison::compare(actual, golden)?;
        // Output that is missing has no excuse.
        if comparison.is_prefix() {
            return Ok(false);
        }
        if failed_call.path.is_some_and(|path| self.roles.is_system_lookup(path))
            || self.decompressor.hold_same_data(actual, golden, name, self.comparator)?
        {
            return Ok(true);
        }
        if comparison.lengths.iter().any(|&length| length > MAX_TEXT_BYTES) {
            return Ok(false);
        }
        let (actual, golden) = (fs::read(actual)?, fs::read(golden)?);
        let is_stdout_or_log = name.is_none_or(file_roles::has_log_name);
        if is_stdout_or_log && failed_call.timing.is_concurrent && sorted_lines(&actual) == sorted_lines(&golden) {
            return Ok(true);
        }
        let allowed = HarmlessTextDifferences {
            error_messages: is_stdout_or_log,
            times: !failed_call.timing.has_golden_clock,
            whole_durations: failed_call.is_delay,
        };
        let is_same_line = |one: &[u8], other: &[u8]| self.comparator.fuzzy_matches(one, other, false);
        Ok(!actual.contains(&0) && allowed.explain(&actual, &golden, is_same_line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_may_be_narrower_but_neither_wider_nor_unexecutable() {
        for (actual, golden) in [(0o644, 0o600), (0o644, 0o755), (0o4755, 0o755), (0o777, 0o1777), (0o604, 0o640)] {
            assert!(is_wrong_mode(actual, golden), "{actual:o}");
        }
        for (actual, golden) in [(0o600, 0o644), (0o700, 0o755), (0o755, 0o2755)] {
            assert!(!is_wrong_mode(actual, golden), "{actual:o}");
        }
    }
}
