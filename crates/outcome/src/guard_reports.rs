//! Reads the errors that the guard library inside a program has reported, as lines on the program's stderr.

use anyhow::Result;
use linux::memory::proc_fd_path;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};

const REPORT_PREFIX: &str = "faultload-guard: detected ";
/// The longest line that is read at once. A faulted run can fill its stderr with a single line, or with reports.
const MAX_LINE_LENGTH: u64 = 64 << 10;
const MAX_REPORTS: usize = 100_000;

/// Lists the detection mechanism that each report on stderr names, in order.
pub fn read_mechanisms(stderr: &File) -> Result<Vec<String>> {
    let mut found = Vec::new();
    let mut line = Vec::new();
    if stderr.metadata()?.len() == 0 {
        return Ok(found);
    }
    // A faulted run may have removed the permission to open its stderr. Its reports then do not count.
    let Ok(mut reader) = File::open(proc_fd_path(stderr)).map(BufReader::new) else { return Ok(found) };
    while found.len() < MAX_REPORTS && reader.by_ref().take(MAX_LINE_LENGTH).read_until(b'\n', &mut line)? > 0 {
        found.extend(parse_mechanism(&String::from_utf8_lossy(&line)).map(String::from));
        line.clear();
    }
    Ok(found)
}

/// Extracts the mechanism from a line with a report. The report may follow an unfinished line of the program's own.
fn parse_mechanism(line: &str) -> Option<&str> {
    let (name, _) = line.split_once(REPORT_PREFIX)?.1.split_once(':')?;
    Some(name).filter(|name| (1..=64).contains(&name.len()) && !name.contains(char::is_control))
}

/// Returns the first report that the golden run does not account for. Each golden report excuses one with its name.
pub fn first_not_in_golden(reports: Vec<String>, golden_reports: &[String]) -> Option<String> {
    let mut excuses = rustc_hash::FxHashMap::<&str, usize>::default();
    for name in golden_reports {
        *excuses.entry(name).or_default() += 1;
    }
    for name in reports {
        match excuses.get_mut(name.as_str()) {
            Some(left @ 1..) => *left -= 1,
            _ => return Some(name),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_report_names_a_mechanism() {
        assert_eq!(parse_mechanism("50%faultload-guard: detected abft: row 3: column 1\n"), Some("abft"));
        assert_eq!(
            ["faultload-guard: mark a:", "faultload-guard: detected ab", "detected a: b"].map(parse_mechanism),
            [None; 3]
        );
    }

    #[test]
    fn what_the_golden_run_reports_too_gets_no_credit() {
        let names = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let first = |reports| first_not_in_golden(names(reports), &names("range range"));
        assert_eq!(
            [first("range range"), first("range vote"), first("range range range")],
            [None, Some("vote".into()), Some("range".into())]
        );
    }
}
