//! The source lines on which faults were silent, with the lines around them.

use super::outcome_counts::{OrderedNameMap, OutcomeCounts};
use anyhow::{Context, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, io};

const MAX_FILES: usize = 4;
const MAX_SILENT_LINES: usize = 24;
const CONTEXT_LINES: usize = 2;
const MAX_SOURCE_BYTES: u64 = 32 << 20;
/// The paths come from a results file, which may be a stranger's, and a report is made to be passed on.
const EXTENSIONS: &str =
    "c h cc cpp cxx c++ hh hpp hxx tcc inc inl ipp rs go s asm zig d f f90 f95 adb ads nim swift m mm cu y l pas";

pub struct AnnotatedSourceFile {
    pub path: String,
    pub lines: Vec<AnnotatedSourceLine>,
    /// Why the lines have no text.
    pub omitted_reason: Option<&'static str>,
}

pub struct AnnotatedSourceLine {
    pub number: usize,
    pub text: String,
    pub counts: OutcomeCounts,
}

/// The text, or why it is not shown. A failing disk is an error, lest the report be taken for whole.
fn read_source(path: &str, started: Option<&str>) -> io::Result<Result<String, &'static str>> {
    let extension = path.rsplit('.').next().unwrap_or_default().to_lowercase();
    if !EXTENSIONS.split(' ').any(|known| known == extension) {
        return Ok(Err("This is not the name of a source file, so its text is left out."));
    }
    let read = || {
        let (found, started) = (fs::metadata(path)?, started.and_then(|time| humantime::parse_rfc3339(time).ok()));
        // The start is noted in whole seconds.
        let changed = found.modified()? - Duration::from_secs(1);
        Ok(match () {
            () if !found.is_file() || found.len() > MAX_SOURCE_BYTES => Err("This is no file of a usual size."),
            () if started.is_some_and(|started| changed > started) => {
                Err("The file has changed since the campaign, so its text is left out.")
            }
            () => Ok(String::from_utf8_lossy(&fs::read(path)?).trim_start_matches('\u{feff}').to_owned()),
        })
    };
    read().or_else(|error: io::Error| {
        use io::ErrorKind::*;
        match error.kind() {
            NotFound | NotADirectory | InvalidFilename | InvalidInput => Ok(Err("The file is not on this machine.")),
            PermissionDenied => Ok(Err("The file could not be read, for lack of permission.")),
            _ => Err(error),
        }
    })
}

/// `started` is when the campaign did.
pub fn annotate_worst_files(
    mut files: OrderedNameMap<BTreeMap<usize, OutcomeCounts>>,
    started: Option<&str>,
    hides_text: bool,
) -> Result<Vec<AnnotatedSourceFile>> {
    let silent = |lines: &BTreeMap<usize, OutcomeCounts>| {
        lines.values().map(|outcome_counts| outcome_counts.silent() as u64).sum::<u64>()
    };
    files.retain(|_, lines| silent(lines) > 0);
    files.sort_by_cached_key(|_, lines| std::cmp::Reverse(silent(lines)));
    let source = |(path, counts_by_key): (String, BTreeMap<usize, OutcomeCounts>)| {
        let text = if hides_text { Ok(Err("The text is left out on request.")) } else { read_source(&path, started) };
        let text = text.with_context(|| format!("cannot read {path}; --no-source leaves it out"))?;
        let all: Vec<_> = text.iter().flat_map(|text| text.lines()).collect();
        let mut worst: Vec<_> =
            counts_by_key.iter().filter(|(_, outcome_counts)| outcome_counts.silent() > 0.0).collect();
        worst.sort_by(|one, other| other.1.silent().total_cmp(&one.1.silent()));
        let around = |(&number, _): (&usize, _)| {
            (number.saturating_sub(CONTEXT_LINES)..=number.saturating_add(CONTEXT_LINES))
                .filter(|near| (1..=all.len()).contains(near))
                .chain([number])
        };
        let numbers: BTreeSet<_> = worst.into_iter().take(MAX_SILENT_LINES).flat_map(around).collect();
        let line = |number: usize| AnnotatedSourceLine {
            number,
            text: crate::humanize::sanitize_line(
                &all.get(number.wrapping_sub(1)).unwrap_or(&"").replace('\t', "    "),
                200,
            ),
            counts: counts_by_key.get(&number).copied().unwrap_or_default(),
        };
        Ok(AnnotatedSourceFile {
            lines: numbers.into_iter().map(line).collect(),
            omitted_reason: text.as_ref().err().copied(),
            path,
        })
    };
    files.into_iter().take(MAX_FILES).map(source).collect()
}
