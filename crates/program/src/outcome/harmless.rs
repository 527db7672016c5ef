//! Decides which differences from the golden results leave the data right, so that they are a low finding at most.

use super::comparison::OutputComparator;
use super::compressed::SandboxedDecompressor;
use super::file_roles::{self, ProgramFileRoles};
use super::messages::HarmlessTextDifferences;
use super::outputs::ProgramOutputPaths;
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
}

impl<'a> FailedCallTraits<'a> {
    /// Describes the fault of a row, if that fault is a failed call.
    pub fn of(row: &'a InjectionRecord) -> Option<Self> {
        matches!(row.model, RecordedFaultModelKind::Syscall | RecordedFaultModelKind::Call).then(|| Self {
            path: row.path.as_deref().map(Path::new),
            is_delay: row.kind.as_deref() == Some(DELAY_KIND),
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

/// The rules by which a difference between a faulted run's results and the golden ones is harmless.
pub struct HarmlessDifferenceRules<'a> {
    pub golden: &'a ProgramOutputPaths,
    pub roles: &'a ProgramFileRoles,
    pub comparator: &'a OutputComparator,
    pub decompressor: SandboxedDecompressor<'a>,
    pub failed_call: Option<FailedCallTraits<'a>>,
    /// Whether stdout only tells what the program has done to its data, as the summary of `git commit` does.
    pub is_stdout_commentary: bool,
}

impl HarmlessDifferenceRules<'_> {
    /// Whether a run's stdout, which differs from the golden one, has the same data.
    pub fn allow_stdout(&self, actual: &Path) -> Result<bool> {
        Ok((self.is_stdout_commentary && self.failed_call.is_some())
            || self.allow_content(actual, &self.golden.stdout, true)?)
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
            return Ok(false);
        }
        Ok(match (actual, golden) {
            (_, Absent) => file_roles::has_temporary_name(path) || self.has_successor(path),
            (Absent, File { content, .. }) => file_roles::has_lock_name(path) && content.metadata()?.len() == 0,
            (Directory { mode }, Directory { mode: golden }) => !is_wrong_mode(*mode, *golden),
            (File { mode, content }, File { mode: golden_mode, content: golden }) => {
                !is_wrong_mode(*mode, *golden_mode)
                    && (self.comparator.difference(content, golden)?.is_none()
                        || self.allow_content(content, golden, file_roles::has_log_name(path))?)
            }
            _ => false,
        })
    }

    /// Whether the golden run writes a file that takes the place of the one at `path`, as `f.gz` does of `f`. If the old
    /// one stays too, it is only a second copy.
    fn has_successor(&self, path: &Path) -> bool {
        let (name, stem) = (path.file_name(), path.file_stem());
        let mut written = self.golden.changes.iter().filter(|(_, change)| change.after != Absent);
        written.any(|(other, _)| other.file_stem() == name || [name, stem].contains(&other.file_name()))
    }

    fn allow_content(&self, actual: &Path, golden: &Path, error_messages: bool) -> Result<bool> {
        let Some(failed_call) = self.failed_call else { return Ok(false) };
        let comparison = FileContentComparison::compare(actual, golden)?;
        // Output that is missing has no excuse.
        if comparison.is_prefix() {
            return Ok(false);
        }
        if failed_call.path.is_some_and(|path| self.roles.is_system_lookup(path))
            || self.decompressor.hold_same_data(actual, golden, self.comparator)?
        {
            return Ok(true);
        }
        if comparison.lengths.iter().any(|&length| length > MAX_TEXT_BYTES) {
            return Ok(false);
        }
        let (actual, golden) = (fs::read(actual)?, fs::read(golden)?);
        let allowed = HarmlessTextDifferences { error_messages, whole_durations: failed_call.is_delay };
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
