//! From what a machine printed, and how its run ended, to the outcome.

use crate::spec::{MachineConfig, compile_pattern};
use anyhow::Result;
use regex::{Match, Regex};
use results::{InjectionOutcome, InjectionRecord};
use spec::values::StringList;

const DEFAULT_CRASH_PATTERNS: [&str; 4] = [
    "Kernel panic",
    r"\bOops\b|general protection fault|kernel BUG|BUG: (?:unable|kernel NULL)|invalid opcode:",
    "segfault|traps:",
    "Segmentation fault|Illegal instruction|Bus error",
];
const DEFAULT_ERROR_PATTERNS: [&str; 1] = ["I/O error|Input/output error"];
/// They are kept but not compared, as a program's stderr is. One may cut into another line.
const KERNEL_MESSAGE: &str = r"\[ *\d+\.\d{6}\].*\n?";

/// How a run ended.
#[derive(Clone, PartialEq)]
pub enum MachineRunTermination {
    /// It printed its `end`.
    Finished,
    /// It printed of a crash or an error, and then nothing.
    SilentAfterError,
    /// With how.
    Crashed(String),
    TimedOut(std::time::Duration),
}

pub struct ConsoleOutcomeJudge {
    end: Regex,
    crashes: Vec<Regex>,
    errors: Vec<Regex>,
    masks: Vec<Regex>,
    kernel_message: Regex,
}

/// The first of the patterns that matches: what it matches, and that whole line.
fn first_match<'a>(patterns: &[Regex], text: &'a str) -> Option<(&'a str, &'a str)> {
    let found = patterns.iter().find_map(|pattern| pattern.find(text))?;
    let start = text[..found.start()].rfind('\n').map_or(0, |at| at + 1);
    Some((found.as_str(), text[start..].lines().next().unwrap_or_default()))
}

impl ConsoleOutcomeJudge {
    pub fn new(config: &MachineConfig) -> Result<Self> {
        let all = |given: Option<&StringList>, default: &[&str]| -> Result<Vec<_>> {
            given
                .map_or(default.to_vec(), |it| it.iter().map(String::as_str).collect())
                .into_iter()
                .map(compile_pattern)
                .collect()
        };
        Ok(Self {
            end: compile_pattern(&config.end)?,
            crashes: all(config.crash.as_ref(), &DEFAULT_CRASH_PATTERNS)?,
            errors: all(config.detected.as_ref(), &DEFAULT_ERROR_PATTERNS)?,
            masks: all(Some(&config.mask), &[])?,
            kernel_message: compile_pattern(KERNEL_MESSAGE)?,
        })
    }

    /// How much of the console there is up to its end. That may be one of the kernel's own lines, or have been cut in
    /// two by one.
    pub fn find_end(&self, console: &str) -> Option<usize> {
        let Some(length) = self.end.find(&self.kernel_message.replace_all(console, "")).map(|end| end.end()) else {
            return self.end.find(console).map(|end| end.end());
        };
        let put_back = |length, message: Match| if message.start() < length { length + message.len() } else { length };
        Some(self.kernel_message.find_iter(console).fold(length, put_back))
    }

    /// Nothing after the end counts, since it is chance how much of that has been heard.
    fn truncate_at_end<'a>(&self, console: &'a str) -> &'a str {
        &console[..self.find_end(console).unwrap_or(console.len())]
    }

    pub fn shows_crash(&self, console: &str) -> bool {
        first_match(&self.crashes, console).is_some()
    }

    /// A line that tells of a crash or an error.
    pub fn crash_or_error_line<'a>(&self, console: &'a str) -> Option<&'a str> {
        let console = self.truncate_at_end(console);
        first_match(&self.crashes, console).or(first_match(&self.errors, console)).map(|(_, line)| line)
    }

    /// What is compared.
    pub fn comparable_output(&self, console: &str) -> String {
        let text = self.kernel_message.replace_all(self.truncate_at_end(console), "").into_owned();
        self.masks.iter().fold(text, |text, mask| mask.replace_all(&text, "").into())
    }

    /// Fills in the row's outcome, and what bears on it.
    pub fn judge(&self, console: &str, termination: &MachineRunTermination, golden: &str, row: &mut InjectionRecord) {
        let console = self.truncate_at_end(console);
        let (results, crash, error) =
            (self.comparable_output(console), first_match(&self.crashes, console), first_match(&self.errors, console));
        let told =
            |(what, line): (&str, &str)| format!("{what}, in: {:.200}", line.rsplit("] ").next().unwrap_or(line));
        let (outcome, how) = match (crash, termination, error) {
            (Some(crash), ..) => (InjectionOutcome::Crash, told(crash)),
            (_, MachineRunTermination::Crashed(how), _) => (InjectionOutcome::Crash, how.clone()),
            (_, MachineRunTermination::Finished, _) if results == golden => {
                (InjectionOutcome::Correct, "finished".into())
            }
            (_, MachineRunTermination::TimedOut(budget), _) => {
                (InjectionOutcome::Hang, format!("no end within {budget:.1?}"))
            }
            (.., Some(error)) => (InjectionOutcome::Detected, told(error)),
            _ => (InjectionOutcome::Silent, "finished".into()),
        };
        // A report of the trouble is no result, nor is what follows it. A line that is cut short cannot be masked.
        let is_report = |line: &&str| self.crash_or_error_line(line).is_some();
        let before: Vec<_> = results.split_inclusive('\n').take_while(|line| !is_report(line)).collect();
        let whole = before.concat();
        let whole = if self.masks.is_empty() { &whole } else { &whole[..whole.rfind('\n').map_or(0, |at| at + 1)] };
        row.leaked =
            !matches!(outcome, InjectionOutcome::Correct | InjectionOutcome::Silent) && !golden.starts_with(whole);
        row.difference =
            (outcome == InjectionOutcome::Silent || row.leaked).then(|| differences(golden, &results).next()).flatten();
        let messages: String = self.kernel_message.find_iter(console).take(40).map(|it| it.as_str()).collect();
        (row.outcome, row.ending, row.stderr) = (outcome, Some(how), Some(messages).filter(|it| !it.is_empty()));
    }
}

/// A sentence for each line that is not the golden run's.
pub fn differences<'a>(golden: &'a str, results: &'a str) -> impl Iterator<Item = String> + 'a {
    let lines = |text: &'a str| text.split('\n').map(Some).chain(std::iter::repeat(None));
    let pairs = lines(golden).zip(lines(results)).take_while(|pair| *pair != (None, None)).zip(1..);
    let shown =
        |line: Option<&str>| line.map_or("nothing".into(), |line| format!("{:?}", &line[..line.len().min(120)]));
    pairs.filter(|((right, own), _)| right != own).map(move |((right, own), number)| {
        format!("line {number} of the console has {} and not {}", shown(own), shown(right))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_console_gets_its_outcome_and_only_wrong_results_are_a_leak() {
        let judge =
            ConsoleOutcomeJudge::new(&serde_json::from_str(r#"{"end": "^done", "mask": "took \\d+"}"#).unwrap())
                .unwrap();
        let golden = judge.comparable_output("a\ntook 5\nb\ndone\nmore");
        let (finished, silent, late) = (
            MachineRunTermination::Finished,
            MachineRunTermination::SilentAfterError,
            MachineRunTermination::TimedOut(Default::default()),
        );
        for (console, termination, outcome, leaked) in [
            (
                "a\ntook 7\nb[    1.000000] eth0: up\n\ndo[    1.000001] x\nne",
                &finished,
                InjectionOutcome::Correct,
                false,
            ),
            ("a\ntook 7\n[    1.000000] I/O error\nb\ndone", &finished, InjectionOutcome::Correct, false),
            (
                "a\ntook 7\nb\ndone\n[    1.000000] Kernel panic - init has ended\n",
                &finished,
                InjectionOutcome::Correct,
                false,
            ),
            ("a\ntook 7\nc\ndone\nI/O error", &finished, InjectionOutcome::Silent, false),
            ("a\ntook 7\nc\ndone", &finished, InjectionOutcome::Silent, false),
            ("a\ncat: Input/output error\nc\ndone", &finished, InjectionOutcome::Detected, false),
            ("a\n[    1.000000] Oops: 2\n[    1.000000] Kernel panic - no\n", &silent, InjectionOutcome::Crash, false),
            ("x\nSegmentation fault\ndone", &finished, InjectionOutcome::Crash, true),
            ("a\ntook", &late, InjectionOutcome::Hang, false),
            ("x\n", &late, InjectionOutcome::Hang, true),
        ] {
            let mut row = InjectionRecord::default();
            judge.judge(console, termination, &golden, &mut row);
            assert_eq!((row.outcome, row.leaked), (outcome, leaked), "{console}");
        }
    }
}
