//! The text of a baseline file, which lists the findings that a project knows of and accepts for now.
//!
//! Each line has a severity, a kind of failure and a site, separated by blanks. Blank lines and comments, which start
//! with `#`, are kept when the file is updated.

use anyhow::{Context, Result};
use results::FindingSeverity;
use std::collections::BTreeMap;

const HEADER: &str = "\
# The findings that faultload accepts, one on each line: the severity, the kind of failure and the site.
# `--baseline` fails on any other high or medium finding, and `--update-baseline` rewrites this list.";

/// The identities of findings, each with its severity. An identity is the kind of failure and the site.
pub type FindingsByIdentity = BTreeMap<String, FindingSeverity>;

/// Reduces each run of white space to one blank, so that a file may be aligned by hand or by an editor.
pub fn normalize_blanks(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// One line of a baseline file.
struct BaselineLine {
    /// The line as it was written.
    text: String,
    /// The finding that the line accepts, or `None` for a comment or a blank line.
    entry: Option<BaselineEntry>,
}

/// One accepted finding in a baseline file.
struct BaselineEntry {
    severity: FindingSeverity,
    /// The finding's identity, and any comment that follows it. A site quotes source code, so a `#` may belong to either.
    rest: String,
}

impl BaselineEntry {
    fn parse(line: &str) -> Option<Self> {
        let line = normalize_blanks(line);
        let (severity, rest) = line.split_once(' ').filter(|(_, rest)| rest.contains(' '))?;
        Some(Self { severity: severity.parse().ok()?, rest: rest.into() })
    }

    fn is_about(&self, identity: &str) -> bool {
        self.rest.strip_prefix(identity).is_some_and(|comment| comment.is_empty() || comment.starts_with(" #"))
    }
}

/// The lines of a baseline file.
pub struct BaselineFile {
    lines: Vec<BaselineLine>,
    line_ending: &'static str,
}

impl BaselineFile {
    pub fn parse(text: &str) -> Result<Self> {
        let parse_line = |(index, line): (usize, &str)| {
            let is_comment = line.trim().is_empty() || line.trim_start().starts_with('#');
            let malformed = || {
                format!(
                    "line {}: write the severity, the kind of failure and the site, or begin a comment with #",
                    index + 1
                )
            };
            let entry = if is_comment { None } else { Some(BaselineEntry::parse(line).with_context(malformed)?) };
            Ok(BaselineLine { text: line.into(), entry })
        };
        let lines = text.lines().enumerate().map(parse_line).collect::<Result<_>>()?;
        Ok(Self { lines, line_ending: if text.contains("\r\n") { "\r\n" } else { "\n" } })
    }

    fn entries(&self) -> impl Iterator<Item = &BaselineEntry> {
        self.lines.iter().filter_map(|line| line.entry.as_ref())
    }

    /// Whether the file lists a finding with this severity or a worse one.
    pub fn accepts(&self, identity: &str, severity: FindingSeverity) -> bool {
        self.entries().any(|entry| entry.is_about(identity) && entry.severity <= severity)
    }

    /// Counts the lines that are about none of these findings.
    pub fn count_obsolete(&self, findings: &FindingsByIdentity) -> usize {
        self.entries().filter(|entry| !findings.keys().any(|identity| entry.is_about(identity))).count()
    }

    /// Returns the text of a file that lists just these findings. Comments and the lines that still apply stay as they
    /// are, and new lines follow them.
    pub fn updated_text(&self, findings: &FindingsByIdentity) -> String {
        let mut lines: Vec<String> = HEADER.lines().filter(|_| self.lines.is_empty()).map(String::from).collect();
        for BaselineLine { text, entry } in &self.lines {
            let Some(entry) = entry else {
                lines.push(text.clone());
                continue;
            };
            let found = findings.iter().find(|(identity, _)| entry.is_about(identity));
            lines.extend(found.map(|(_, severity)| text.replacen(entry.severity.name(), severity.name(), 1)));
        }
        let added = findings.iter().filter(|(identity, _)| !self.entries().any(|entry| entry.is_about(identity)));
        lines.extend(added.map(|(identity, severity)| format!("{} {identity}", severity.name())));
        lines.iter().flat_map(|line| [line, self.line_ending]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use FindingSeverity::{High, Medium};
    use rng::SeededRng;

    #[test]
    fn a_line_accepts_its_finding_unless_that_has_become_worse() {
        let file = BaselineFile::parse("# ours\r\n\r\n  medium\tdata a.py: f: x = '#'   # best effort\r\n").unwrap();
        assert!(file.accepts("data a.py: f: x = '#'", Medium));
        assert!(!file.accepts("data a.py: f: x = '#'", High));
        assert!(!file.accepts("crash a.py: f: x = '#'", Medium) && !file.accepts("data a.py: f: x", Medium));
    }

    #[test]
    fn an_update_keeps_comments_and_line_endings() {
        let file = BaselineFile::parse("# ours\r\nhigh data mended\r\nmedium  data kept  # why\r\n").unwrap();
        let findings = FindingsByIdentity::from([("data kept".into(), High), ("hang added".into(), Medium)]);
        assert_eq!(file.count_obsolete(&findings), 1);
        assert_eq!(file.updated_text(&findings), "# ours\r\nhigh  data kept  # why\r\nmedium hang added\r\n");
    }

    #[test]
    fn any_text_is_refused_or_can_be_updated_to_accept_any_findings() {
        const PIECES: [&str; 10] = ["high ", "medium\t", "data ", "#", " # ", "é", "\n", "\r\n", "\r", "a b"];
        let mut rng = SeededRng::new(1, 0);
        let mut text = |most| (0..rng.below(most)).map(|_| PIECES[rng.below(10) as usize]).collect::<String>();
        for _ in 0..2000 {
            let identity = normalize_blanks(&format!("data x{}", text(6)));
            let Ok(file) = BaselineFile::parse(&text(12)) else { continue };
            let updated = file.updated_text(&FindingsByIdentity::from([(identity.clone(), High)]));
            assert!(BaselineFile::parse(&updated).unwrap().accepts(&identity, High), "{updated:?}");
        }
    }
}
