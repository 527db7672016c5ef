//! Finds the lines that a faulted run printed and the golden run did not, and tells warnings from time stamps.

use anyhow::Result;
use regex::bytes::Regex;
use rustc_hash::{FxHashMap, FxHashSet};
use sandbox::content::FileContentComparison;
use std::borrow::Cow;
use std::cell::LazyCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;

/// The most of a stream that is searched after its first difference, and again before its end.
const MAX_SEARCHED_BYTES: u64 = 512 << 10;
/// How far before the first difference the start of its line is looked for.
const MAX_LINE_BYTES: u64 = 4096;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Matches a time of day, or a duration or a rate with a fraction. A duration is known by its unit, or by its key as in
/// `time="0.25"`. Dates are left out, since a wrong date is wrong data.
const PRECISE_TIME: &str = concat!(
    r"\d\d?:\d\d:\d\d([.,]\d+)?|\d+\.\d+ ?(([num]?s|secs?|seconds?)\b|[kKMGT]?i?B/s)",
    r#"|\b(?i:time|duration|elapsed)(_[num]?s|_seconds)?"?(=|: ?)"?\d+\.\d+"#
);
/// Matches a duration or a rate that is a whole number. Such text is as likely to be a setting as a measurement.
const WHOLE_TIME: &str = r"\d+ ?(([num]?s|secs?|seconds?)\b|[kKMGT]?i?B/s)";

static PRECISE_TIMES: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?-u){PRECISE_TIME}")));
static ALL_TIMES: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?-u){PRECISE_TIME}|{WHOLE_TIME}")));
/// Matches what varies in a diagnostic that says the same thing: times, addresses and a sanitizer's process id.
static VOLATILE_DETAILS: LazyLock<Regex> =
    LazyLock::new(|| pattern(&format!(r"(?-u){PRECISE_TIME}|{WHOLE_TIME}|0x[0-9a-f]{{6,}}|==\d+==")));
/// Matches the words with which programs and the C library tell of an error.
static ERROR_WORDS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        "(?i-u)(errors?|exception|errno|\\b(fail(s|ed|ure)?|warning|cannot|can't|could not|couldn't|unable to|\
        retry(ing)?|skipping|no space left|permission denied|too many open files|quota exceeded|read-only file system|\
        not permitted|interrupted system call|connection (refused|reset)|timed out|broken pipe|out of memory))\\b",
    )
});
/// Matches the line with which a runtime or the C library reports an error that has ended one thread or child process.
static UNCAUGHT_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?m-u)^(Exception in thread |Traceback \(most recent call last\)|panic: |fatal error: |thread '.*panicked at )|: Assertion .* failed",
    )
});

/// Removes the times of day, and the durations and rates with a fraction, from a text.
pub fn without_times(text: &[u8]) -> Cow<'_, [u8]> {
    PRECISE_TIMES.replace_all(text, b"")
}

/// Whether a run's new lines on stderr show that a thread or a child process has died of an error.
pub fn has_uncaught_error(new_lines: &[u8]) -> bool {
    !new_lines.is_empty() && UNCAUGHT_ERROR.is_match(new_lines)
}

/// Reads a stream from the start of the line that holds `offset`. The middle of a very long stream is left out.
fn read_from_line_at(path: &Path, offset: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let read = |start: u64, end: u64| {
        let mut bytes = vec![0; (end - start) as usize];
        file.read_exact_at(&mut bytes, start).map(|()| bytes)
    };
    let mut text = read(offset.saturating_sub(MAX_LINE_BYTES), offset)?;
    text.drain(..text.iter().rposition(|&byte| is_line_break(byte)).map_or(0, |last| last + 1));
    let head_end = length.min(offset + MAX_SEARCHED_BYTES);
    text.extend(read(offset, head_end)?);
    text.extend(read(head_end.max(length.saturating_sub(MAX_SEARCHED_BYTES)), length)?);
    Ok(text)
}

/// A program that shows its progress ends each line with a carriage return.
fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| is_line_break(byte)).map(<[u8]>::trim_ascii_end).filter(|line| !line.is_empty())
}

/// Lists the lines of `actual` that `golden` lacks, or has less often. A line that differs only in a time or an
/// address is not new, and neither is the start of a golden line, which is what a failed write leaves of it.
fn new_lines<'a>(actual: &'a [u8], golden: &[u8]) -> Vec<&'a [u8]> {
    let mut unmatched = FxHashMap::<&[u8], usize>::default();
    for line in lines(golden) {
        *unmatched.entry(line).or_default() += 1;
    }
    let mut found: Vec<_> = lines(actual).collect();
    found.retain(|line| unmatched.get_mut(line).filter(|left| **left > 0).map(|left| *left -= 1).is_none());
    if found.is_empty() {
        return found;
    }
    let stable = |line: &[u8]| VOLATILE_DETAILS.replace_all(line, b"").into_owned();
    let mut others: Vec<_> = unmatched.iter().filter(|(_, left)| **left > 0).map(|(line, _)| stable(line)).collect();
    others.sort();
    found.retain(|line| {
        let line = stable(line);
        !others.get(others.partition_point(|other| *other < line)).is_some_and(|other| other.starts_with(&line))
    });
    found
}

/// Returns the lines of a faulted run's stream that the same stream of the golden run lacks, joined by line feeds.
pub fn read_new_lines(actual: &Path, golden: &Path) -> Result<Vec<u8>> {
    // A faulted run may have removed the permission to open its stream, which then says nothing.
    let Ok(comparison) = FileContentComparison::compare(actual, golden) else { return Ok(Vec::new()) };
    if comparison.is_prefix() {
        return Ok(Vec::new());
    }
    let [actual, golden] = [actual, golden].map(|path| read_from_line_at(path, comparison.common_prefix));
    Ok(new_lines(&actual?, &golden?).join(&b'\n'))
}

/// Whether a file can be read, and begins as text does.
pub fn is_text(path: &Path) -> bool {
    let mut start = [0; 512];
    File::open(path).and_then(|file| file.read_at(&mut start, 0)).is_ok_and(|length| !start[..length].contains(&0))
}

fn error_words(text: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    ERROR_WORDS.find_iter(text).map(|word| word.as_bytes().to_ascii_lowercase())
}

/// Whether a stream that also carries data, such as stdout, has a new line that tells of an error. A word that the
/// golden run prints too is taken for data.
pub fn has_error_message(actual: &Path, golden: &Path) -> Result<bool> {
    let words: FxHashSet<_> = error_words(&read_new_lines(actual, golden)?).collect();
    if words.is_empty() {
        return Ok(false);
    }
    let usual: FxHashSet<_> = error_words(&read_from_line_at(golden, 0)?).collect();
    Ok(!words.is_subset(&usual))
}

/// Whether each line of a text has other words beside the name of a file. A bare name is more likely to be data.
pub fn is_remark_on(text: &[u8], file_name: &[u8]) -> bool {
    lines(text).all(|line| {
        let mut words = line.split(|byte| b" \t/:;,'\"`()".contains(byte));
        line.contains(&b' ') && words.any(|word| word == file_name)
    })
}

/// The differences between two texts that leave their data the same.
#[derive(Clone, Copy)]
pub struct HarmlessTextDifferences {
    /// Whether the text may have further lines that tell of an error.
    pub error_messages: bool,
    /// Whether times of day and durations may differ.
    pub times: bool,
    /// Whether durations may differ even if they are whole numbers, as they must after a delay.
    pub whole_durations: bool,
}

impl HarmlessTextDifferences {
    /// Whether `actual` has every line of `golden`, apart from times, and no others but the allowed messages.
    /// `is_same_line` compares two lines under the user's options.
    pub fn explain(self, actual: &[u8], golden: &[u8], is_same_line: impl Fn(&[u8], &[u8]) -> bool) -> bool {
        let without_times = |line| -> Cow<[u8]> {
            if !self.times {
                return Cow::Borrowed(line);
            }
            if self.whole_durations { &ALL_TIMES } else { &PRECISE_TIMES }.replace_all(line, b"TIME")
        };
        let usual_words = LazyCell::new(|| error_words(golden).collect::<FxHashSet<_>>());
        let mut wanted = golden.split_inclusive(|&byte| byte == b'\n').peekable();
        for line in actual.split_inclusive(|&byte| byte == b'\n') {
            let is_next = |&next: &_| line == next || is_same_line(&without_times(line), &without_times(next));
            let is_message = || self.error_messages && error_words(line).any(|word| !usual_words.contains(&word));
            if wanted.next_if(is_next).is_none() && !is_message() {
                return false;
            }
        }
        wanted.next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn on_files<T>(actual: &[u8], golden: &[u8], judge: impl Fn(&Path, &Path) -> Result<T>) -> T {
        let directory = tempfile::tempdir().unwrap();
        let paths = [("actual", actual), ("golden", golden)].map(|(name, text)| {
            std::fs::write(directory.path().join(name), text).unwrap();
            directory.path().join(name)
        });
        judge(&paths[0], &paths[1]).unwrap()
    }

    fn warning(actual: &str, golden: &str) -> String {
        String::from_utf8(on_files(actual.as_bytes(), golden.as_bytes(), read_new_lines)).unwrap()
    }

    #[test]
    fn a_warning_is_a_line_that_the_golden_run_lacks() {
        assert_eq!(warning("start\ncannot save\ndone\n", "start\ndone\n"), "cannot save");
        assert_eq!(warning("skipped\nskipped\n", "skipped\n"), "skipped");
        assert_eq!(warning("1 errors\n", "0 errors\n"), "1 errors");
        for same in ["", "sta", "done in 12 ms\nstart\n", "start\ndone in 0.5s\n", "sta\ndone in 3 ms\n"] {
            assert_eq!(warning(same, "start\ndone in 3 ms\n"), "", "{same:?}");
        }
    }

    #[test]
    fn a_message_on_stdout_needs_a_word_that_the_data_lacks() {
        let tells = |actual: &str, golden: &str| on_files(actual.as_bytes(), golden.as_bytes(), has_error_message);
        assert!(tells("a\nb: No space left on device\n", "a\nsaved\n"));
        assert!(tells("OSError(28)\n", ""));
        assert!(!tells("error 1error 3\n", "error 1\nerror 2\nerror 3\n"));
        assert!(!tells("total 5\n", "total 7\n"));
    }

    #[test]
    fn only_times_and_messages_are_harmless() {
        let golden = "2027-01-02 10:00:00 took 0.25 s\ntimeout 30s\n";
        let is_harmless = |actual: &str, error_messages, whole_durations| {
            let allowed = HarmlessTextDifferences { error_messages, times: true, whole_durations };
            allowed.explain(actual.as_bytes(), golden.as_bytes(), |one, other| one == other)
        };
        assert!(is_harmless("2027-01-02 10:00:07 took 7.31 s\ntimeout 30s\n", false, false));
        assert!(!is_harmless("1970-01-01 00:00:00 took 0.25 s\ntimeout 30s\n", true, true));
        let other_duration = golden.replace("30s", "10s");
        assert!(!is_harmless(&other_duration, true, false) && is_harmless(&other_duration, false, true));
        let with_message = format!("write failed, retrying\n{golden}");
        assert!(is_harmless(&with_message, true, false) && !is_harmless(&with_message, false, false));
        assert!(!is_harmless("2027-01-02 10:00:00 took 0.25 s\nread failed\n", true, true));
    }

    #[test]
    fn a_duration_without_a_unit_is_known_by_its_key() {
        let allowed = HarmlessTextDifferences { error_messages: false, times: true, whole_durations: false };
        for (golden, is_harmless) in [
            (r#"<testcase name="a" time="0.125" />"#, true),
            (r#"{"Elapsed":0.125, "duration_ms": 3.5}"#, true),
            ("time=0.125 total=3.5", false),
            ("overtime=0.125", false),
        ] {
            let actual = golden.replace('5', "7");
            assert_eq!(allowed.explain(actual.as_bytes(), golden.as_bytes(), <[u8]>::eq), is_harmless, "{golden}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn a_cut_is_no_warning_and_an_added_line_is_one(golden in "[a-c0-9:. \r\n]{0,200}", share in 0.0..1.0) {
            let start = &golden[..(share * golden.len() as f64) as usize];
            prop_assert_eq!(warning(start, &golden), "");
            prop_assert_eq!(warning(&format!("oops\n{golden}"), &golden), "oops");
        }
    }
}
