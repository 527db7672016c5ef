//! Decides how much of a node's log the results keep: its start, its end, and the guard library's reports in between.

use faults::GUARD_LINE_PREFIX;
use node::protocol::MAX_WHOLE_LOG_LINE_BYTES;
use std::collections::VecDeque;

/// The most bytes of one line that are kept.
const MAX_LINE_BYTES: usize = 64 << 10;
/// The most bytes that are kept of the start of one node's log, and of all nodes' logs together.
const MAX_NODE_BYTES: usize = 16 << 20;
const MAX_RUN_BYTES: usize = 64 << 20;
/// The bytes that are kept of the start of a node's log, however many nodes there are.
const MIN_NODE_BYTES: usize = 128 << 10;
/// What a row costs in the results file besides its text.
const ROW_OVERHEAD_BYTES: usize = 32;

/// One line of a node's log as the results keep it.
pub struct KeptLogLine {
    /// The seconds since the run's first step.
    pub time_s: f64,
    pub text: String,
}

impl KeptLogLine {
    fn cost(&self) -> usize {
        self.text.len() + ROW_OVERHEAD_BYTES
    }
}

/// What has been left out of a node's log so far.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct LogOmissions {
    /// Whether the `logs` view lacks a line or a part of one, or gets it only when the run ends.
    pub affects_logs: bool,
    /// Whether that holds for a report of the guard library, and so for the `events` view.
    pub affects_events: bool,
    /// Whether a line was so long that patterns were matched against its pieces.
    pub affects_patterns: bool,
}

/// The room that is left in the results for one node's log.
pub struct NodeLogCap {
    /// The bytes that are left for the start of the log, which is over once a line does not fit.
    head_room: usize,
    /// The bytes that are left for reports of the guard library after the start.
    guard_room: usize,
    /// The latest lines after the start, and the bytes that they may take and do take.
    tail: VecDeque<KeptLogLine>,
    max_tail_bytes: usize,
    tail_bytes: usize,
    line_count: u64,
    dropped_lines: u64,
    shortened_lines: u64,
    pub omissions: LogOmissions,
}

impl NodeLogCap {
    /// The cap for one of so many hosts.
    pub fn new(host_count: usize) -> Self {
        let head_room = (MAX_RUN_BYTES / host_count.max(1)).clamp(MIN_NODE_BYTES, MAX_NODE_BYTES);
        Self {
            head_room,
            guard_room: head_room / 2,
            tail: VecDeque::new(),
            max_tail_bytes: head_room / 16,
            tail_bytes: 0,
            line_count: 0,
            dropped_lines: 0,
            shortened_lines: 0,
            omissions: LogOmissions::default(),
        }
    }

    /// Takes the next line, and returns what is to be recorded of it now.
    pub fn admit(&mut self, time_s: f64, line: &str) -> Option<KeptLogLine> {
        self.line_count += 1;
        let is_guard_report = line.contains(GUARD_LINE_PREFIX);
        let mut kept = KeptLogLine { time_s, text: line[..line.floor_char_boundary(MAX_LINE_BYTES)].into() };
        if kept.text.len() < line.len() {
            kept.text.push('…');
            self.shortened_lines += 1;
            self.omissions.affects_logs = true;
            self.omissions.affects_events |= is_guard_report;
            self.omissions.affects_patterns |= line.len() > MAX_WHOLE_LOG_LINE_BYTES;
        }
        if kept.cost() <= self.head_room {
            self.head_room -= kept.cost();
            return Some(kept);
        }
        self.head_room = 0;
        if is_guard_report && kept.cost() <= self.guard_room {
            self.guard_room -= kept.cost();
            return Some(kept);
        }
        self.omissions.affects_logs = true;
        self.omissions.affects_events |= is_guard_report;
        self.tail_bytes += kept.cost();
        self.tail.push_back(kept);
        while self.tail_bytes > self.max_tail_bytes
            && let Some(oldest) = self.tail.pop_front()
        {
            self.tail_bytes -= oldest.cost();
            self.dropped_lines += 1;
        }
        None
    }

    /// Removes and returns the end of the log, which is recorded when the run ends.
    pub fn take_tail(&mut self) -> VecDeque<KeptLogLine> {
        self.tail_bytes = 0;
        std::mem::take(&mut self.tail)
    }

    /// Says what is missing from the log of the node with this name, if anything is.
    pub fn note(&self, name: &str) -> Option<String> {
        let Self { line_count, dropped_lines, shortened_lines, .. } = *self;
        let mut losses = Vec::new();
        if dropped_lines > 0 {
            losses.push(format!("left out in the middle: {dropped_lines}"));
        }
        if shortened_lines > 0 {
            losses.push(format!("cut at {} KiB: {shortened_lines}", MAX_LINE_BYTES >> 10));
        }
        (!losses.is_empty()).then(|| {
            format!("Not all of the log of {name} is kept. Lines in all: {line_count}; {}.", losses.join("; "))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_start_its_end_and_the_guards_reports_within_the_cap() {
        let mut cap = NodeLogCap::new(10_000);
        let report = format!("{GUARD_LINE_PREFIX}detected sum: no");
        let lines = (0..20_000).map(|number| if number == 9000 { report.clone() } else { format!("line {number}") });
        let mut kept: Vec<_> = lines.filter_map(|line| cap.admit(0.0, &line)).collect();
        assert_eq!((&*kept[0].text, &kept[kept.len() - 1].text), ("line 0", &report));
        kept.extend(cap.take_tail());
        assert_eq!(kept[kept.len() - 1].text, "line 19999");
        assert!(kept.iter().map(KeptLogLine::cost).sum::<usize>() < 2 * MIN_NODE_BYTES);
        assert_eq!(kept.len() as u64 + cap.dropped_lines, 20_000);
        assert!(cap.omissions == LogOmissions { affects_logs: true, ..Default::default() });
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let mut cap = NodeLogCap::new(1);
        let kept = cap.admit(0.0, &"€".repeat(MAX_LINE_BYTES)).unwrap();
        assert!(kept.text.ends_with("€…") && kept.text.len() <= MAX_LINE_BYTES + 3 && cap.omissions.affects_logs);
        assert_eq!(cap.note("a").unwrap(), "Not all of the log of a is kept. Lines in all: 1; cut at 64 KiB: 1.");
    }
}
