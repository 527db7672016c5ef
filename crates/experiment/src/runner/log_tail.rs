//! What is remembered of a node for messages: the end of its log, and when it has ended by itself.

use node::describe_status;
use std::collections::VecDeque;

/// How many lines of a node's log are kept with the results, and how many are shown with an error.
const MAX_LOG_LINES: u64 = 200_000;
const TAIL_LINES: usize = 15;

#[derive(Default)]
pub struct LogTail {
    line_count: u64,
    tail: VecDeque<String>,
    /// The time and the status of each.
    pub exits: Vec<(f64, i32)>,
}

impl LogTail {
    /// Says whether the results still have room for the line.
    pub fn push(&mut self, line: &str) -> bool {
        self.line_count += 1;
        self.tail.push_back(line.chars().take(300).collect());
        if self.tail.len() > TAIL_LINES {
            self.tail.pop_front();
        }
        self.line_count <= MAX_LOG_LINES
    }

    pub fn format_tail(&self) -> String {
        let tail: String = self.tail.iter().map(|line| format!("\n    {line}")).collect();
        if tail.is_empty() { "its log is empty".into() } else { format!("its log ends:{tail}") }
    }

    /// What a reader of the results should know of the node with this name.
    pub fn notes(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        let Self { line_count: lines, exits, .. } = self;
        let ended = exits.last().map(|(time, status)| {
            let times = if exits.len() > 1 { format!(" {} times, last", exits.len()) } else { String::new() };
            format!("{name} ended by itself{times} at {time:.1} s, with {}.", describe_status(*status))
        });
        let cut = format!("{name} logged {lines} lines, of which the first {MAX_LOG_LINES} are kept.");
        ended.into_iter().chain((*lines > MAX_LOG_LINES).then_some(cut))
    }
}
