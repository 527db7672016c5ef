//! The marks `leaked` and `damaged`: the harm that a run did before it crashed, hung or reported an error.

use crate::OutputComparator;
use crate::file_roles::{has_log_name, has_pid_name, has_temporary_name};
use crate::outputs::ProgramOutputPaths;
use crate::stores::ContentJudgedStores;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use sandbox::content::FileContentComparison;
use sandbox::{ComparableFileState, SandboxFileChange};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The two kinds of harm that a run which crashed, hung or reported an error may have done first.
#[derive(Debug, Default, PartialEq)]
pub struct FailedRunHarmFlags {
    /// Whether the run put out wrong bytes.
    pub leaked: bool,
    /// Whether the run destroyed data that existed before it.
    pub damaged: bool,
}

/// When the golden run first and last modified each path, as positions in the sequence of all its modifications.
pub struct FileModificationOrder {
    spans: FxHashMap<PathBuf, RangeInclusive<usize>>,
    /// The modified files whose old content the run may have read, apart from locks and temporary files.
    opened: FxHashSet<PathBuf>,
}

impl FileModificationOrder {
    pub fn new(modified: &[PathBuf], opened: &BTreeSet<PathBuf>) -> Self {
        let mut spans = FxHashMap::<_, RangeInclusive<usize>>::default();
        for (index, path) in modified.iter().enumerate() {
            spans.entry(path.clone()).and_modify(|span| *span = *span.start()..=index).or_insert(index..=index);
        }
        let is_data = |path: &&PathBuf| spans.contains_key(*path) && !has_temporary_name(path) && !has_pid_name(path);
        Self { opened: opened.iter().filter(is_data).cloned().collect(), spans }
    }

    /// Returns when a path was modified. A path that no call named takes the span of its nearest modified ancestor.
    fn of(&self, path: &Path) -> Option<&RangeInclusive<usize>> {
        path.ancestors().find_map(|name| self.spans.get(name))
    }
}

/// Decides the marks of faulted runs by comparing what they left behind with what the golden run left.
pub struct OutcomeMarkAssessor<'a> {
    pub golden: &'a ProgramOutputPaths,
    pub comparator: &'a OutputComparator,
    pub modification_spans: &'a FileModificationOrder,
    pub stores: &'a ContentJudgedStores,
    /// Whether the data stores hold their new content, or `None` if the golden run changes no store.
    pub are_stores_complete: Option<bool>,
}

impl OutcomeMarkAssessor<'_> {
    /// Decides whether a run leaked and whether it damaged. `at_fault` holds what the run had written before its fault.
    pub fn marks(&self, actual: &ProgramOutputPaths, at_fault: &ProgramOutputPaths) -> Result<FailedRunHarmFlags> {
        Ok(FailedRunHarmFlags {
            leaked: self.has_leaked(actual, at_fault)?,
            damaged: self.first_lost_file(actual)?.is_some(),
        })
    }

    /// Whether stdout or a file holds a wrong byte. A byte is not wrong if it was in that place before the run or
    /// before the fault.
    fn has_leaked(&self, actual: &ProgramOutputPaths, at_fault: &ProgramOutputPaths) -> Result<bool> {
        let golden = self.golden;
        if !self.comparator.is_prefix_of(&actual.stdout, &golden.stdout)?
            && has_unexpected_byte(&actual.stdout, &[&golden.stdout, &at_fault.stdout], false)?
        {
            return Ok(true);
        }
        for (path, change) in &actual.changes {
            let right = golden.final_entry(path, &change.before).content();
            let old = change.before.content();
            // A file that exists neither before nor after the golden run is a harmless leftover.
            let Some(content) = change.after.content().filter(|_| right.or(old).is_some()) else { continue };
            let known: Vec<_> =
                [right, old, at_fault.final_entry(path, &change.before).content()].into_iter().flatten().collect();
            let is_right_so_far = match right {
                Some(right) => self.comparator.is_prefix_of(content, right)?,
                None => false,
            };
            if !is_right_so_far && has_unexpected_byte(content, &known, true)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the first of the lost files that existed before the run.
    pub fn first_lost_file<'a>(&self, actual: &'a ProgramOutputPaths) -> Result<Option<&'a Path>> {
        for (path, change) in &actual.changes {
            if self.is_lost(path, change, actual)? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Whether a file that existed before the run is lost because it is gone, or has been replaced by just the start of
    /// its new content. A run that ends normally has destroyed such a file, whereas other content is merely wrong.
    pub fn has_cut_short(&self, actual: &ProgramOutputPaths) -> Result<bool> {
        for (path, change) in actual.changes.iter().filter(|(_, change)| change.before.content().is_some()) {
            let is_cut_short = match (change.after.content(), self.golden.final_entry(path, &change.before).content()) {
                (Some(content), Some(golden)) => FileContentComparison::compare(content, golden)?.is_prefix(),
                (content, _) => content.is_none(),
            };
            if is_cut_short && self.is_lost(path, change, actual)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a file has lost the content that it had before the run, without having its new content or a complete
    /// replacement. An empty file has nothing to lose.
    fn is_lost(&self, path: &Path, change: &SandboxFileChange, actual: &ProgramOutputPaths) -> Result<bool> {
        let holds = |wanted| self.has_same_content(&change.after, wanted);
        let new = self.golden.final_entry(path, &change.before);
        // A file that the golden run reads and leaves empty has handed its data on, as a removed one has.
        let is_drained = self.modification_spans.opened.contains(path) && !has_data(new);
        let is_safe = !has_data(&change.before)
            || holds(&change.before)?
            || (!is_drained && holds(new)?)
            || has_only_gained_lines(change)?
            || (self.golden.changes.contains_key(path) && self.is_replaced(path, actual)?)
            || self.stores.can_restore(path, &change.before, self.are_stores_complete == Some(true));
        Ok(!is_safe)
    }

    /// Whether the data of a lost file survives elsewhere. Its replacement is every file that the golden run had begun
    /// to write by the time that it last modified the lost one. If there is none and it has read the lost one, that is
    /// the first file that it writes afterwards. If the golden run writes no files at all, the replacement is stdout.
    fn is_replaced(&self, lost: &Path, actual: &ProgramOutputPaths) -> Result<bool> {
        let spans = self.modification_spans;
        let mut deadline = spans.of(lost).map_or(usize::MAX, |span| *span.end());
        let is_written = |(path, change): &(&PathBuf, &SandboxFileChange)| {
            change.after.content().is_some() && (*path != lost || has_data(&change.after))
        };
        let mut written = self.golden.changes.iter().filter(is_written).peekable();
        if spans.opened.contains(lost) {
            let with_data = written.clone().filter(|(path, change)| has_data(&change.after) && !has_log_name(path));
            deadline =
                deadline.max(with_data.filter_map(|(path, _)| Some(*spans.of(path)?.start())).min().unwrap_or(0));
        }
        if self.are_stores_complete == Some(false) {
            return Ok(false);
        }
        if written.peek().is_none() && self.are_stores_complete.is_none() {
            return Ok(self.comparator.difference(&actual.stdout, &self.golden.stdout)?.is_none());
        }
        for (path, change) in written.filter(|(path, _)| spans.of(path).is_none_or(|span| *span.start() <= deadline)) {
            if !self.has_same_content(actual.final_entry(path, &change.before), &change.after)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether two paths hold regular files with the same content. Their permissions do not matter.
    fn has_same_content(&self, actual: &ComparableFileState, wanted: &ComparableFileState) -> Result<bool> {
        let Some((actual, wanted)) = actual.content().zip(wanted.content()) else { return Ok(false) };
        Ok(self.comparator.difference(actual, wanted)?.is_none())
    }
}

fn has_data(file: &ComparableFileState) -> bool {
    file.content().is_some_and(|content| content.metadata().is_ok_and(|metadata| metadata.len() > 0))
}

/// Whether a text file has all of its old content, followed by whole lines.
fn has_only_gained_lines(change: &SandboxFileChange) -> io::Result<bool> {
    let Some((before, after)) = change.before.content().zip(change.after.content()) else { return Ok(false) };
    let comparison = FileContentComparison::compare(before, after)?;
    let mut last_byte = [0];
    File::open(after)?.read_at(&mut last_byte, comparison.lengths[1].saturating_sub(1))?;
    Ok(comparison.is_prefix() && last_byte == *b"\n")
}

/// Whether `actual` has a byte that none of the `known` files has at that offset. `may_end_in_zeros` excuses a tail of
/// zeros, which a file has if it was given its size in advance.
fn has_unexpected_byte(actual: &Path, known: &[&Path], may_end_in_zeros: bool) -> io::Result<bool> {
    const CHUNK: u64 = 64 << 10;
    let next = |file: &File| {
        let mut chunk = Vec::with_capacity(CHUNK as usize);
        file.take(CHUNK).read_to_end(&mut chunk).map(|_| chunk)
    };
    let actual = File::open(actual)?;
    let known = known.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
    let mut only_zeros_left = false;
    loop {
        let chunk = next(&actual)?;
        let others = known.iter().map(next).collect::<io::Result<Vec<_>>>()?;
        if chunk.is_empty() {
            return Ok(false);
        }
        if !only_zeros_left && others.contains(&chunk) {
            continue;
        }
        for (index, &byte) in chunk.iter().enumerate() {
            only_zeros_left |= !others.iter().any(|other| other.get(index) == Some(&byte));
            if only_zeros_left && (byte != 0 || !may_end_in_zeros) {
                return Ok(true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use models::OutputComparisonOptions;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::fs;

    /// What a run left: its stdout, and for each file that it changed the name and the contents before and after.
    type Left<'a> = (&'a str, &'a [(&'a str, Option<&'a str>, Option<&'a str>)]);

    const NOTHING: Left = ("", &[]);
    const HARMLESS: FailedRunHarmFlags = FailedRunHarmFlags { leaked: false, damaged: false };
    const LEAKED: FailedRunHarmFlags = FailedRunHarmFlags { leaked: true, damaged: false };
    const DAMAGED: FailedRunHarmFlags = FailedRunHarmFlags { leaked: false, damaged: true };

    fn store(directory: &Path, (stdout, files): Left) -> ProgramOutputPaths {
        let file_with = |text: &str| {
            let path = directory.join(blake3::hash(text.as_bytes()).to_string());
            fs::write(&path, text).unwrap();
            path
        };
        let state = |text: Option<&str>| {
            text.map_or(ComparableFileState::Absent, |text| ComparableFileState::File {
                mode: 0o644,
                content: file_with(text),
            })
        };
        let changes = files.iter().map(|&(name, before, after)| {
            (name.into(), SandboxFileChange { before: state(before), after: state(after) })
        });
        ProgramOutputPaths { stdout: file_with(stdout), changes: changes.collect() }
    }

    /// The golden run is taken to have modified its files in the order in which they are listed.
    fn marks_with_fault_at(golden: Left, at_fault: Left, actual: Left) -> FailedRunHarmFlags {
        let directory = tempfile::tempdir().unwrap();
        let modified: Vec<_> = golden.1.iter().map(|(name, ..)| PathBuf::from(name)).collect();
        let [golden, at_fault, actual] = [golden, at_fault, actual].map(|left| store(directory.path(), left));
        let comparator = &OutputComparator::new(&OutputComparisonOptions::default(), Path::new("/")).unwrap();
        let assessor = OutcomeMarkAssessor {
            golden: &golden,
            comparator,
            modification_spans: &FileModificationOrder::new(&modified, &BTreeSet::new()),
            stores: &ContentJudgedStores::default(),
            are_stores_complete: None,
        };
        assessor.marks(&actual, &at_fault).unwrap()
    }

    fn marks(golden: Left, actual: Left) -> FailedRunHarmFlags {
        marks_with_fault_at(golden, NOTHING, actual)
    }

    #[test]
    fn a_new_file_leaks_only_with_a_wrong_byte() {
        let written = |text| marks(("", &[("out", None, Some("abcd"))]), ("", &[("out", None, Some(text))]));
        for text in ["", "ab", "abcd", "ab\0\0"] {
            assert_eq!(written(text), HARMLESS, "{text:?}");
        }
        for text in ["aX", "abcde", "a\0cd"] {
            assert_eq!(written(text), LEAKED, "{text:?}");
        }
    }

    #[test]
    fn zeros_on_stdout_are_a_leak() {
        assert_eq!(marks(("abcd", &[]), ("ab\0\0", &[])), LEAKED);
    }

    #[test]
    fn a_leftover_temporary_file_is_harmless() {
        assert_eq!(marks(NOTHING, ("", &[("temporary", None, Some("junk"))])), HARMLESS);
    }

    #[test]
    fn bytes_written_before_the_fault_are_no_leak() {
        let golden: Left = ("", &[("out", None, Some("size=9 body"))]);
        let placeholder: Left = ("", &[("out", None, Some("size=? bo"))]);
        assert_eq!(marks_with_fault_at(golden, placeholder, placeholder), HARMLESS);
        assert_eq!(marks(golden, placeholder), LEAKED);
    }

    #[test]
    fn a_file_that_is_edited_in_place_must_be_old_or_new() {
        let golden: Left = ("", &[("file", Some("old text"), Some("new text"))]);
        let left = |text| marks(golden, ("", &[("file", Some("old text"), text)]));
        assert_eq!(marks(golden, NOTHING), HARMLESS);
        assert_eq!(left(Some("new text")), HARMLESS);
        for text in [None, Some(""), Some("new"), Some("ned text")] {
            assert_eq!(left(text), DAMAGED, "{text:?}");
        }
        assert_eq!(left(Some("garbage!")), FailedRunHarmFlags { leaked: true, damaged: true });
    }

    #[test]
    fn whole_lines_that_were_appended_destroy_nothing_but_half_a_record_does() {
        let golden: Left = ("", &[("log", Some("a\n"), Some("a\nbb\ncc\n"))]);
        let is_damaged = |text| marks(golden, ("", &[("log", Some("a\n"), Some(text))])).damaged;
        assert_eq!(["a\nbb\n", "a\nfailed\n", "a\nb", "bb\n"].map(is_damaged), [false, false, true, true]);
    }

    #[test]
    fn an_input_may_go_only_once_its_replacement_is_complete() {
        let removed = ("input", Some("data"), None);
        let golden: Left = ("", &[("packed", None, Some("DATA")), removed, ("log", None, Some("done"))]);
        assert_eq!(marks(golden, ("", &[("packed", None, Some("DATA")), removed])), HARMLESS);
        assert_eq!(marks(golden, ("", &[("packed", None, Some("DA"))])), HARMLESS);
        assert_eq!(marks(golden, ("", &[("packed", None, Some("DA")), removed])), DAMAGED);
        assert_eq!(marks(golden, ("", &[removed])), DAMAGED);
    }

    #[test]
    fn stdout_replaces_an_input_if_no_file_does() {
        let removed = [("input", Some("data"), None)];
        assert_eq!(marks(("DATA", &removed), ("DATA", &removed)), HARMLESS);
        assert_eq!(marks(("DATA", &removed), ("DA", &removed)), DAMAGED);
    }

    #[test]
    fn losing_a_file_that_the_golden_run_leaves_alone_is_damage() {
        assert_eq!(marks(("ok", &[]), ("ok", &[("bystander", Some("data"), None)])), DAMAGED);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default() })]

        #[test]
        fn stdout_may_stop_anywhere_but_no_byte_of_it_may_be_wrong(length in 1usize..150_000, share in 0.0..1.0) {
            let golden = "abcdefg".repeat(length / 7 + 1);
            let start = &golden[..(share * golden.len() as f64) as usize];
            prop_assert_eq!(marks((&golden, &[]), (start, &[])), HARMLESS);
            prop_assert_eq!(marks((&golden, &[]), (&format!("{start}X"), &[])), LEAKED);
        }
    }
}
