//! Classifies a machine's run from its console output and from how the run ended.
//!
//! The first rule that applies decides. A crash pattern on the console, or a machine that cannot go on, is a crash. A
//! run that ends with the golden output is correct. A run that exceeds its time is a hang. A run that printed an error
//! pattern has detected the fault. Any other run is silent data corruption.

use crate::crash::MachineCrash;
use crate::spec::{MachineCampaignConfig, compile_pattern};
use anyhow::Result;
use regex::Regex;
use results::{InjectionOutcome, InjectionRecord};
use std::time::Duration;

const DEFAULT_CRASH_PATTERNS: [&str; 4] = [
    "Kernel panic",
    r"\bOops\b|general protection fault|kernel BUG|BUG: (?:unable|kernel NULL)|invalid opcode:",
    "segfault|traps:",
    "Segmentation fault|Illegal instruction|Bus error",
];
const DEFAULT_ERROR_PATTERNS: [&str; 1] = ["I/O error|Input/output error"];
/// Matches a Linux kernel log message, which can start in the middle of another line. Like a program's stderr, these
/// messages are stored but not compared.
const KERNEL_MESSAGE: &str = r"\[ *\d+\.\d{6}\].*\n?";
/// The largest number of kernel messages that a row stores.
const MAX_KERNEL_MESSAGES: usize = 40;
/// The largest number of bytes that a difference quotes from a console line.
const MAX_QUOTED_LENGTH: usize = 120;

/// The way in which a run of a machine ended.
#[derive(Clone, PartialEq)]
pub enum MachineRunTermination {
    /// The machine printed the `end` pattern.
    Finished,
    /// The machine printed a crash or error pattern, and then nothing more.
    SilentAfterError,
    /// The machine could not go on, or reached a function that `crash_at` names.
    Crashed(MachineCrash),
    /// The machine did not finish within this time limit.
    TimedOut(Duration),
}

/// Decides the outcome of a machine's run by matching the user's patterns against its console output.
pub struct ConsoleOutcomeJudge {
    end: Regex,
    /// The patterns that show a crash, the most severe first.
    crashes: Vec<Regex>,
    /// The patterns that show that the machine detected an error.
    errors: Vec<Regex>,
    /// The patterns for text that is left out of the comparison with the golden run.
    masks: Vec<Regex>,
    kernel_message: Regex,
}

/// The text on a console that a crash or error pattern matched, with the whole line in which the match starts.
struct ConsoleMatch<'a> {
    text: &'a str,
    line: &'a str,
}

impl<'a> ConsoleMatch<'a> {
    /// Finds the match of the first pattern that has one.
    fn find(patterns: &[Regex], console: &'a str) -> Option<Self> {
        let found = patterns.iter().find_map(|pattern| pattern.find(console))?;
        let line_start = console[..found.start()].rfind('\n').map_or(0, |newline| newline + 1);
        Some(Self { text: found.as_str(), line: console[line_start..].lines().next().unwrap_or_default() })
    }

    /// Quotes the line without the kernel's timestamp.
    fn quote_line(&self) -> String {
        format!("in: {:.200}", self.line.rsplit("] ").next().unwrap_or(self.line))
    }
}

/// Compiles the user's patterns, or the default ones if the user did not give the key.
fn compile_patterns(given: Option<&[String]>, default: &[&str]) -> Result<Vec<Regex>> {
    match given {
        Some(patterns) => patterns.iter().map(|pattern| compile_pattern(pattern)).collect(),
        None => default.iter().copied().map(compile_pattern).collect(),
    }
}

impl ConsoleOutcomeJudge {
    pub fn new(config: &MachineCampaignConfig) -> Result<Self> {
        Ok(Self {
            end: compile_pattern(&config.end)?,
            crashes: compile_patterns(config.crash.as_deref(), &DEFAULT_CRASH_PATTERNS)?,
            errors: compile_patterns(config.detected.as_deref(), &DEFAULT_ERROR_PATTERNS)?,
            masks: compile_patterns(Some(&config.mask), &[])?,
            kernel_message: compile_pattern(KERNEL_MESSAGE)?,
        })
    }

    /// Returns the length of the console output up to and including the match of the `end` pattern. The match may have
    /// been split by a kernel message, or may be a kernel message itself.
    pub fn find_end(&self, console: &str) -> Option<usize> {
        let without_messages = self.kernel_message.replace_all(console, "");
        let Some(end) = self.end.find(&without_messages) else {
            return self.end.find(console).map(|end| end.end());
        };
        let mut length = end.end();
        for message in self.kernel_message.find_iter(console) {
            if message.start() < length {
                length += message.len();
            }
        }
        Some(length)
    }

    /// Cuts off the output after the `end` pattern, since it is a matter of chance how much of that was received.
    fn truncate_at_end<'a>(&self, console: &'a str) -> &'a str {
        &console[..self.find_end(console).unwrap_or(console.len())]
    }

    pub fn shows_crash(&self, console: &str) -> bool {
        ConsoleMatch::find(&self.crashes, console).is_some()
    }

    /// Returns a console line that matches a crash pattern, or else one that matches an error pattern.
    pub fn crash_or_error_line<'a>(&self, console: &'a str) -> Option<&'a str> {
        let console = self.truncate_at_end(console);
        let found = ConsoleMatch::find(&self.crashes, console).or_else(|| ConsoleMatch::find(&self.errors, console));
        found.map(|found| found.line)
    }

    /// Returns the part of the console output that is compared with the golden run's. It stops at the `end` pattern,
    /// and has no kernel messages or masked text.
    pub fn comparable_output(&self, console: &str) -> String {
        let text = self.kernel_message.replace_all(self.truncate_at_end(console), "").into_owned();
        self.masks.iter().fold(text, |text, mask| mask.replace_all(&text, "").into())
    }

    /// Returns whether the comparable output of a run that failed departs from the golden output before the failure was
    /// reported. The report and all that follows it are not results.
    fn has_leaked(&self, output: &str, golden: &str) -> bool {
        let lines = output.split_inclusive('\n');
        let mut results: String = lines.take_while(|line| self.crash_or_error_line(line).is_none()).collect();
        if !self.masks.is_empty() {
            // A mask may fail to match a line that was cut short, so only whole lines count.
            results.truncate(results.rfind('\n').map_or(0, |newline| newline + 1));
        }
        !golden.starts_with(&results)
    }

    /// Fills in a row's outcome, and the fields that explain it. `golden` is the golden run's comparable output.
    pub fn judge(&self, console: &str, termination: &MachineRunTermination, golden: &str, row: &mut InjectionRecord) {
        let console = self.truncate_at_end(console);
        let output = self.comparable_output(console);
        let crash = match (ConsoleMatch::find(&self.crashes, console), termination) {
            (Some(found), _) => Some(MachineCrash::with_detail(found.text, found.quote_line())),
            (None, MachineRunTermination::Crashed(crash)) => Some(crash.clone()),
            (None, _) => None,
        };
        let (outcome, ending) = if let Some(crash) = &crash {
            (InjectionOutcome::Crash, crash.to_string())
        } else if *termination == MachineRunTermination::Finished && output == golden {
            (InjectionOutcome::Correct, "finished".into())
        } else if let MachineRunTermination::TimedOut(limit) = termination {
            (InjectionOutcome::Hang, format!("no end within {limit:.1?}"))
        } else if let Some(error) = ConsoleMatch::find(&self.errors, console) {
            (InjectionOutcome::Detected, format!("{}, {}", error.text, error.quote_line()))
        } else {
            (InjectionOutcome::Silent, "finished".into())
        };
        row.outcome = outcome;
        row.ending = Some(ending);
        row.cause = crash.map(|crash| crash.cause);
        row.leaked = !matches!(outcome, InjectionOutcome::Correct | InjectionOutcome::Silent)
            && self.has_leaked(&output, golden);
        let has_wrong_output = outcome == InjectionOutcome::Silent || row.leaked;
        row.difference = if has_wrong_output { differences(golden, &output).next() } else { None };
        let messages = self.kernel_message.find_iter(console).take(MAX_KERNEL_MESSAGES);
        let messages: String = messages.map(|message| message.as_str()).collect();
        row.stderr = (!messages.is_empty()).then_some(messages);
    }
}

/// Describes, in one sentence each, the lines in which a run's comparable output differs from the golden run's.
pub fn differences<'a>(golden: &'a str, output: &'a str) -> impl Iterator<Item = String> + 'a {
    let padded_lines = |text: &'a str| text.split('\n').map(Some).chain(std::iter::repeat(None));
    let quote = |line: Option<&str>| match line {
        Some(line) => format!("{:?}", &line[..line.len().min(MAX_QUOTED_LENGTH)]),
        None => "nothing".into(),
    };
    let pairs = padded_lines(golden).zip(padded_lines(output)).take_while(|pair| *pair != (None, None));
    (1..).zip(pairs).filter(|(_, (expected, actual))| expected != actual).map(move |(number, (expected, actual))| {
        format!("line {number} of the console has {} and not {}", quote(actual), quote(expected))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use InjectionOutcome::{Correct, Crash, Detected, Hang, Silent};
    use MachineRunTermination::{Crashed, Finished, SilentAfterError, TimedOut};

    const GOLDEN_CONSOLE: &str = "a\ntook 5\nb\ndone\nmore";
    const TIMED_OUT: MachineRunTermination = TimedOut(Duration::from_secs(3));

    fn judge_with(extra_keys: &str, console: &str, termination: &MachineRunTermination) -> InjectionRecord {
        let config = format!(r#"{{"end": "^done", "mask": "took \\d+"{extra_keys}}}"#);
        let judge = ConsoleOutcomeJudge::new(&serde_json::from_str(&config).unwrap()).unwrap();
        let mut row = InjectionRecord::default();
        judge.judge(console, termination, &judge.comparable_output(GOLDEN_CONSOLE), &mut row);
        row
    }

    fn judge(console: &str, termination: &MachineRunTermination) -> InjectionRecord {
        judge_with("", console, termination)
    }

    #[test]
    fn each_console_gets_its_outcome_and_only_wrong_results_are_a_leak() {
        for (console, termination, outcome, leaked) in [
            ("a\ntook 7\nb[    1.000000] eth0: up\n\ndo[    1.000001] x\nne", Finished, Correct, false),
            ("a\ntook 7\n[    1.000000] I/O error\nb\ndone", Finished, Correct, false),
            ("a\ntook 7\nb\ndone\n[    1.000000] Kernel panic - init has ended\n", Finished, Correct, false),
            ("a\ntook 7\nc\ndone\nI/O error", Finished, Silent, false),
            ("a\ntook 7\nc\ndone", Finished, Silent, false),
            ("a\ncat: Input/output error\nc\ndone", Finished, Detected, false),
            ("x\ncat: Input/output error\n", SilentAfterError, Detected, true),
            ("a\n[    1.000000] Oops: 2\n[    1.000000] Kernel panic - no\n", SilentAfterError, Crash, false),
            ("x\nSegmentation fault\ndone", Finished, Crash, true),
            ("a\ntook", TIMED_OUT, Hang, false),
            ("a\nI/O error\n", TIMED_OUT, Hang, false),
            ("x\n", TIMED_OUT, Hang, true),
        ] {
            let row = judge(console, &termination);
            assert_eq!((row.outcome, row.leaked), (outcome, leaked), "{console}");
            assert_eq!(row.cause.is_some(), outcome == Crash, "{console}");
            assert_eq!(row.difference.is_some(), outcome == Silent || leaked, "{console}");
        }
    }

    #[test]
    fn a_kernel_crash_counts_even_if_the_results_are_right() {
        let row = judge("a\ntook 7\n[    1.000000] Oops: 2\nb\ndone", &Finished);
        assert_eq!((row.outcome, row.leaked), (Crash, false));
        assert_eq!(row.stderr.as_deref(), Some("[    1.000000] Oops: 2\n"));
    }

    #[test]
    fn the_most_severe_crash_pattern_is_the_cause() {
        let reset = Crashed(MachineCrash::new("the machine reset itself or powered off"));
        let row = judge("a\n[    1.000000] Oops: 2\n[    1.000001] Kernel panic - no, really\n", &reset);
        assert_eq!(row.cause.as_deref(), Some("Kernel panic"));
        assert_eq!(row.ending.as_deref(), Some("Kernel panic, in: Kernel panic - no, really"));
    }

    #[test]
    fn a_crash_that_the_console_does_not_show_keeps_its_detail_out_of_the_cause() {
        let row = judge("a\n", &Crashed(MachineCrash::with_detail("QEMU gave up", "saying no".into())));
        assert_eq!((row.outcome, row.cause.as_deref()), (Crash, Some("QEMU gave up")));
        assert_eq!(row.ending.as_deref(), Some("QEMU gave up, saying no"));
    }

    #[test]
    fn the_users_patterns_replace_the_default_ones() {
        let keys = r#", "crash": "FATAL", "detected": []"#;
        assert_eq!(judge_with(keys, "a\nFATAL\n", &SilentAfterError).outcome, Crash);
        assert_eq!(judge_with(keys, "Kernel panic\nI/O error\ndone", &Finished).outcome, Silent);
    }

    #[test]
    fn endings_and_differences_are_described() {
        assert_eq!(judge("a\n", &TIMED_OUT).ending.as_deref(), Some("no end within 3.0s"));
        let detected = judge("[    2.000000] vda: I/O error\n", &SilentAfterError);
        assert_eq!(detected.ending.as_deref(), Some("I/O error, in: vda: I/O error"));
        assert_eq!(
            differences("a\nb\nc", "a\nx").collect::<Vec<_>>(),
            [r#"line 2 of the console has "x" and not "b""#, r#"line 3 of the console has nothing and not "c""#]
        );
    }
}
