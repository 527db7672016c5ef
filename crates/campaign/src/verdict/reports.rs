//! The errors that a program's guard has reported, as lines on its stderr.

use anyhow::Result;
use linux::memory::path_of;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};

const START: &str = "faultload-guard: detected ";
/// A faulted run can fill its stderr, with a single line or with reports.
const LONGEST_LINE: u64 = 64 << 10;
const MOST_REPORTS: usize = 100_000;

/// The mechanism of each, in order.
pub fn mechanisms(stderr: &File) -> Result<Vec<String>> {
    let (mut found, mut line) = (Vec::new(), Vec::new());
    if stderr.metadata()?.len() == 0 {
        return Ok(found);
    }
    // A faulted run may have taken away the right to open it, and then has no credit.
    let Ok(mut reader) = File::open(path_of(stderr)).map(BufReader::new) else { return Ok(found) };
    while found.len() < MOST_REPORTS && reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        found.extend(mechanism(&String::from_utf8_lossy(&line)).map(String::from));
        line.clear();
    }
    Ok(found)
}

/// A report may follow the program's own unfinished line.
fn mechanism(line: &str) -> Option<&str> {
    let (name, _) = line.split_once(START)?.1.split_once(':')?;
    Some(name).filter(|name| (1..=64).contains(&name.len()) && !name.contains(char::is_control))
}

/// The first that is not among the golden run's, each of which excuses one.
pub fn first_unusual(reports: Vec<String>, usual: &[String]) -> Option<String> {
    let mut excuses = rustc_hash::FxHashMap::<&str, usize>::default();
    usual.iter().for_each(|name| *excuses.entry(name).or_default() += 1);
    reports.into_iter().find(|name| excuses.get_mut(&**name).filter(|left| **left > 0).map(|left| *left -= 1).is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_report_names_a_mechanism() {
        assert_eq!(mechanism("50%faultload-guard: detected abft: row 3: column 1\n"), Some("abft"));
        assert_eq!(
            ["faultload-guard: mark a:", "faultload-guard: detected ab", "detected a: b"].map(mechanism),
            [None; 3]
        );
    }

    #[test]
    fn what_the_golden_run_reports_too_gets_no_credit() {
        let names = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let first = |reports| first_unusual(names(reports), &names("range range"));
        assert_eq!(
            [first("range range"), first("range vote"), first("range range range")],
            [None, Some("vote".into()), Some("range".into())]
        );
    }
}
