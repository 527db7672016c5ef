//! Reads the text form of a Jepsen history, with the columns process, type, function and value. Jepsen writes it to
//! `history.txt`, and with a prefix on each line to its log.

use super::edn::EdnParser;
use anyhow::{Context, Result, bail};
use serde_json::{Map, Value as Json};
use std::iter::Zip;
use std::ops::RangeFrom;
use std::str::Lines;

const ENTRY_TYPES: [&str; 4] = [":invoke", ":ok", ":fail", ":info"];

/// The columns of one line.
struct JepsenColumns<'a> {
    /// Whether a logger has put something before the process.
    has_prefix: bool,
    process: &'a str,
    entry_type: &'a str,
    function: &'a str,
    /// The value, and any error after it.
    rest: &'a str,
}

fn next_word<'a>(text: &mut &'a str) -> Option<&'a str> {
    let trimmed = text.trim_start();
    let word;
    (word, *text) = trimmed.split_at(trimmed.find(char::is_whitespace).unwrap_or(trimmed.len()));
    Some(word).filter(|word| !word.is_empty())
}

impl<'a> JepsenColumns<'a> {
    fn find(line: &'a str) -> Option<Self> {
        let mut rest = line;
        let (mut process, mut has_prefix) = (next_word(&mut rest)?, false);
        loop {
            let word = next_word(&mut rest)?;
            if ENTRY_TYPES.contains(&word) && (process == ":nemesis" || process.parse::<i64>().is_ok()) {
                let function = next_word(&mut rest).filter(|word| word.starts_with(':') || *word == "nil")?;
                return Some(Self { has_prefix, process, entry_type: word, function, rest });
            }
            (process, has_prefix) = (word, true);
        }
    }

    fn to_entry(&self) -> Result<Map<String, Json>> {
        let parse = |text| EdnParser { rest: text }.parse_form(0);
        let mut entry = Map::new();
        for (name, text) in [(":process", self.process), (":type", self.entry_type), (":f", self.function)] {
            entry.insert(name.into(), parse(text)?);
        }
        // The other entries may have any text in place of a value.
        if self.process != ":nemesis" && matches!(self.entry_type, ":invoke" | ":ok") {
            let value = parse(self.rest)
                .context("the value cannot be read; mend the line, or remove it if it was cut short")?;
            entry.insert(":value".into(), value);
        }
        Ok(entry)
    }
}

/// Reads the entries of a history in columns one at a time.
pub struct JepsenColumnReader<'a> {
    lines: Zip<Lines<'a>, RangeFrom<usize>>,
    /// Whether the text is a log, whose other lines are skipped.
    is_log: bool,
    /// The line that was read last.
    pub line: usize,
}

impl<'a> JepsenColumnReader<'a> {
    /// Returns `None` if the text starts like EDN or JSON, or if no line has the columns.
    pub fn recognize(text: &'a str) -> Option<Self> {
        let first = text.lines().map(str::trim_start).find(|line| !line.is_empty() && !line.starts_with(';'))?;
        let starts_list = first.strip_prefix(['[', '(']).is_some_and(|inside| {
            inside.trim_start().chars().next().is_none_or(|letter| matches!(letter, '{' | '#' | ';'))
        });
        if starts_list || first.starts_with(['{', '#']) {
            return None;
        }
        let is_log = text.lines().find_map(JepsenColumns::find)?.has_prefix;
        Some(Self { lines: text.lines().zip(1..), is_log, line: 1 })
    }

    pub fn next(&mut self) -> Result<Option<Map<String, Json>>> {
        for (text, line) in &mut self.lines {
            self.line = line;
            match JepsenColumns::find(text) {
                Some(columns) => return columns.to_entry().map(Some),
                None if self.is_log || text.trim().is_empty() || text.trim_start().starts_with(';') => {}
                None => {
                    bail!("this line lacks the columns of the others, as in `0 :invoke :write 1`; mend or remove it")
                }
            }
        }
        Ok(None)
    }
}
