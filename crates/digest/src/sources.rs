//! Excerpts of the program's source code around the lines on which faults caused silent data corruption.

use super::name_map::OrderedNameMap;
use super::outcome_counts::OutcomeCounts;
use anyhow::{Context, Result};
use humanize::sanitize_line;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, io};

const MAX_FILES: usize = 4;
const MAX_SILENT_LINES: usize = 24;
const CONTEXT_LINES: usize = 2;
const MAX_SOURCE_BYTES: u64 = 32 << 20;
/// The extensions of the files whose text may be shown. The paths come from a results file, which may be a
/// stranger's, and reports get passed on, so no other file is read.
const EXTENSIONS: &str =
    "c h cc cpp cxx c++ hh hpp hxx tcc inc inl ipp rs go s asm zig d f f90 f95 adb ads nim swift m mm cu y l pas";

/// An excerpt of one source file, with the outcomes of the faults on each of its lines.
pub struct AnnotatedSourceFile {
    pub path: String,
    pub lines: Vec<AnnotatedSourceLine>,
    /// The reason why the text of the lines is not shown, if it is not.
    pub omitted_reason: Option<&'static str>,
}

/// One line of source code, with the outcomes of the faults that were injected while it ran.
pub struct AnnotatedSourceLine {
    pub number: usize,
    pub text: String,
    pub counts: OutcomeCounts,
}

/// The text of a source file, or the reason why the report leaves it out.
enum ReportSourceFileText {
    Shown(String),
    Omitted(&'static str),
}

/// Reads a source file for the report. An I/O failure is an error, so that the report is not mistaken for complete.
fn read_source(path: &str, started: Option<&str>) -> io::Result<ReportSourceFileText> {
    use io::ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    let extension = path.rsplit('.').next().unwrap_or_default().to_lowercase();
    if !EXTENSIONS.split(' ').any(|known| known == extension) {
        return Ok(ReportSourceFileText::Omitted("This is not the name of a source file, so its text is left out."));
    }
    read_if_unchanged(path, started).or_else(|error| match error.kind() {
        NotFound | NotADirectory | InvalidFilename | InvalidInput => {
            Ok(ReportSourceFileText::Omitted("The file is not on this machine."))
        }
        PermissionDenied => Ok(ReportSourceFileText::Omitted("The file could not be read, for lack of permission.")),
        _ => Err(error),
    })
}

fn read_if_unchanged(path: &str, started: Option<&str>) -> io::Result<ReportSourceFileText> {
    let metadata = fs::metadata(path)?;
    // The campaign's start is recorded in whole seconds.
    let changed = metadata.modified()? - Duration::from_secs(1);
    if !metadata.is_file() || metadata.len() > MAX_SOURCE_BYTES {
        return Ok(ReportSourceFileText::Omitted("This is no file of a usual size."));
    }
    if started.and_then(|time| humantime::parse_rfc3339(time).ok()).is_some_and(|started| changed > started) {
        return Ok(ReportSourceFileText::Omitted("The file has changed since the campaign, so its text is left out."));
    }
    Ok(ReportSourceFileText::Shown(String::from_utf8_lossy(&fs::read(path)?).trim_start_matches('\u{feff}').to_owned()))
}

/// Picks the lines with the most silent faults from one file, along with the lines around them.
fn annotate(
    path: String,
    counts_by_line: &BTreeMap<usize, OutcomeCounts>,
    text: &ReportSourceFileText,
) -> AnnotatedSourceFile {
    let (source_lines, omitted_reason) = match text {
        ReportSourceFileText::Shown(text) => (text.lines().collect(), None),
        ReportSourceFileText::Omitted(reason) => (Vec::new(), Some(*reason)),
    };
    let mut worst: Vec<_> = counts_by_line.iter().filter(|(_, counts)| counts.silent > 0.0).collect();
    worst.sort_by(|(_, one), (_, other)| other.silent.total_cmp(&one.silent));
    let mut numbers = BTreeSet::new();
    for (&number, _) in worst.into_iter().take(MAX_SILENT_LINES) {
        let context = number.saturating_sub(CONTEXT_LINES)..=number.saturating_add(CONTEXT_LINES);
        numbers.extend(context.filter(|near| (1..=source_lines.len()).contains(near)));
        numbers.insert(number);
    }
    let line = |number: usize| {
        let text = source_lines.get(number.wrapping_sub(1)).unwrap_or(&"").replace('\t', "    ");
        let counts = counts_by_line.get(&number).copied().unwrap_or_default();
        AnnotatedSourceLine { number, text: sanitize_line(&text, 200), counts }
    };
    AnnotatedSourceFile { path, lines: numbers.into_iter().map(line).collect(), omitted_reason }
}

/// Makes excerpts of the source files with the most silent faults. The text of a file that has changed since the
/// campaign `started`, a time in RFC 3339 form, is left out.
pub fn annotate_worst_files(
    mut files: OrderedNameMap<BTreeMap<usize, OutcomeCounts>>,
    started: Option<&str>,
    hides_text: bool,
) -> Result<Vec<AnnotatedSourceFile>> {
    let silent =
        |lines: &BTreeMap<usize, OutcomeCounts>| lines.values().map(|counts| counts.silent as u64).sum::<u64>();
    files.retain(|_, lines| silent(lines) > 0);
    files.sort_by_cached_key(|_, lines| std::cmp::Reverse(silent(lines)));
    let mut annotated = Vec::new();
    for (path, counts_by_line) in files.into_iter().take(MAX_FILES) {
        let text = if hides_text {
            ReportSourceFileText::Omitted("The text is left out on request.")
        } else {
            read_source(&path, started).with_context(|| format!("cannot read {path}; --no-source leaves it out"))?
        };
        annotated.push(annotate(path, &counts_by_line, &text));
    }
    Ok(annotated)
}
