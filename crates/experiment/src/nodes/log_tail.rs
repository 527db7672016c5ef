//! What is remembered of a node for messages: the end of its log, and the times that it has ended by itself.

use node::describe_status;
use std::collections::VecDeque;

/// How many lines of a node's log are shown with an error, and how much of each.
const TAIL_LINES: usize = 15;
const TAIL_LINE_CHARS: usize = 300;

/// The last lines of a node's log, and the exits that no fault caused.
#[derive(Default)]
pub struct NodeLogTailAndExits {
    tail: VecDeque<String>,
    exits: Vec<SpontaneousNodeExit>,
}

/// An exit of a node that no fault asked for.
struct SpontaneousNodeExit {
    time_s: f64,
    status: i32,
}

impl NodeLogTailAndExits {
    /// Adds a line of the log.
    pub fn push(&mut self, line: &str) {
        self.tail.push_back(line.chars().take(TAIL_LINE_CHARS).collect());
        if self.tail.len() > TAIL_LINES {
            self.tail.pop_front();
        }
    }

    /// Remembers that the node has ended by itself, at this point of the measured time.
    pub fn add_exit(&mut self, time_s: f64, status: i32) {
        self.exits.push(SpontaneousNodeExit { time_s, status });
    }

    /// The end of the log, as a clause for an error message.
    pub fn format_tail(&self) -> String {
        let tail: String = self.tail.iter().map(|line| format!("\n    {line}")).collect();
        if tail.is_empty() { "its log is empty".into() } else { format!("its log ends:{tail}") }
    }

    /// What a reader of the results should know about the node with this name.
    pub fn notes(&self, name: &str) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(SpontaneousNodeExit { time_s, status }) = self.exits.last() {
            let count = self.exits.len();
            let times = if count > 1 { format!(" {count} times, last") } else { String::new() };
            notes.push(format!("{name} ended by itself{times} at {time_s:.1} s, with {}.", describe_status(*status)));
        }
        notes
    }
}
