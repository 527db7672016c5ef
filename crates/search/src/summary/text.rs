//! The words of a search's summary, and their layout for a terminal.

use super::{FailureSummary, SearchStatus, SearchSummary, SearchVerdict};
use crate::planning::{ShrinkStage, Symptom};
use humanize::{escape_control, format_count, format_percent, pluralize, sanitize_text};
use std::path::Path;
use std::time::Duration;

const MAX_REASON_CHARS: usize = 1500;

fn format_time(seconds: f64) -> String {
    humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
}

fn counted(count: impl TryInto<u32>, noun: &str) -> String {
    pluralize(f64::from(count.try_into().unwrap_or(u32::MAX)), noun)
}

impl FailureSummary {
    /// Says what went wrong, as in `The service lost writes`.
    pub fn claim(&self) -> String {
        match self.symptom {
            Symptom::CannotRestart => "A node could not start again".into(),
            Symptom::Violation(measure) => format!("The service {}", report::plain_clause(measure, false)),
        }
    }

    /// Says in a sentence how often the failure comes again.
    pub fn reproduction(&self) -> String {
        let rate = format!("{} of {}", self.failed_runs, counted(self.runs, "run"));
        match self.stage {
            ShrinkStage::Done => format!("It failed again in {rate}."),
            _ if self.runs == 0 => "It has not been shrunk, nor run again.".into(),
            ShrinkStage::Measuring => format!("It has failed again in {rate} so far."),
            _ => format!("It is not fully shrunk, and has failed again in {rate} so far."),
        }
    }

    /// Says in a sentence how the failure was found.
    pub fn discovery(&self) -> String {
        let (time, faults) = (format_time(self.found_after_s), counted(self.original_faults, "fault"));
        format!("It was found after {time} with {faults}, and {} ended so.", counted(self.sightings, "schedule"))
    }

    /// The comment at the top of the failure's experiment file.
    pub(crate) fn heading(&self, has_final_rate: bool) -> String {
        let rate = if has_final_rate { self.reproduction() } else { "It is still being shrunk.".into() };
        format!("{} under this schedule, which faultload search has found.\n{rate}", self.claim())
    }

    /// Each fault in words, or a remark that there is none.
    pub fn fault_lines(&self) -> Vec<String> {
        if self.faults.is_empty() {
            return vec!["with no fault at all".into()];
        }
        self.faults.iter().map(|fault| escape_control(fault)).collect()
    }
}

impl SearchSummary {
    /// Says in one sentence what the search has found.
    pub fn headline(&self) -> String {
        match &self.failures[..] {
            [only] => format!("{}.", only.claim()),
            [] if self.passed > self.inconclusive => {
                format!("No failure was found in {}.", counted(self.passed, "schedule"))
            }
            [] if self.inconclusive > 0 => {
                let all = counted(self.passed + self.inconclusive, "schedule");
                format!(
                    "No failure was found, but {} of {all} could not be judged.",
                    format_count(self.inconclusive as f64)
                )
            }
            [] if self.doubts.is_empty() => "No schedule has been run to its end.".into(),
            [] => "The service does not pass even without faults, so no fault could be judged.".into(),
            failures => format!("The service failed in {} distinct ways.", failures.len()),
        }
    }

    /// A short line on how far the search has come.
    pub fn progress_line(&self) -> String {
        let mut line = match self.status {
            SearchStatus::Running { under_way, now_s } => {
                format!(
                    "{} of {}, {}, {under_way} under way",
                    format_time(now_s),
                    format_time(self.time_s),
                    counted(self.runs, "run")
                )
            }
            _ => format!("{} in {}", counted(self.runs, "run"), format_time(self.elapsed_s)),
        };
        line += &format!(", {}", counted(self.failures.len(), "failure"));
        let being_shrunk = self.failures.iter().filter(|failure| !failure.is_shrunk()).count();
        line.extend((being_shrunk > 0).then(|| format!(" ({being_shrunk} not yet shrunk)")));
        line
    }

    /// Says what the search has covered, as pairs of a label and a sentence.
    pub fn coverage(&self) -> Vec<(&'static str, String)> {
        let count = |number: u64| format_count(number as f64);
        let names = |test: fn(u64, u64) -> bool| {
            let kinds = self.kinds.iter().filter(|(_, kind)| test(kind.tried, kind.applied));
            Vec::from_iter(kinds.map(|(name, _)| name.as_str())).join(", ")
        };
        let applied = self.kinds.values().filter(|kind| kind.applied > 0).count();
        let (passed, failed, inconclusive) = (count(self.passed), count(self.failed), count(self.inconclusive));
        let mut lines = vec![
            ("Runs", format!("{} in {}", count(self.runs), format_time(self.elapsed_s))),
            ("Schedules", format!("{passed} passed, {failed} failed, {inconclusive} inconclusive")),
            ("Kinds", format!("{applied} of {} were applied", self.kinds.len())),
            ("No effect", names(|tried, applied| tried > 0 && applied == 0)),
            ("Not tried", names(|tried, _| tried == 0)),
            ("Left out", Vec::from_iter(self.inapplicable_kinds.keys().map(String::as_str)).join(", ")),
            ("Pairs", format!("{} of {} pairs of kinds met in a run", self.pairs, self.possible_pairs)),
            (
                "Moments",
                format!(
                    "{} seen, and {} with a fault aimed at a moment",
                    counted(self.behaviours, "behaviour"),
                    counted(self.aimed_runs, "run")
                ),
            ),
        ];
        if let Some(rate) = self.max_failure_rate {
            lines.push((
                "Ruled out",
                format!("that more than {} of such schedules fail, at 95% confidence", format_percent(rate)),
            ));
        }
        for (&measure, &runs) in &self.allowed_violations {
            lines.push((
                "Allowed",
                format!(
                    "{} {}, which the file's allow accepts",
                    counted(runs, "run"),
                    report::plain_clause(measure, runs > 1)
                ),
            ));
        }
        for doubt in &self.doubts {
            lines.push((
                "Inconclusive",
                format!("{}: {}", counted(doubt.runs, "run"), sanitize_text(&doubt.reason, MAX_REASON_CHARS)),
            ));
        }
        lines.retain(|(_, text)| !text.is_empty());
        lines
    }

    /// Lays the summary out for a terminal. `directory` is the search's.
    pub fn text(&self, directory: &Path) -> String {
        let path = |name: &str| escape_control(&directory.join(name).to_string_lossy());
        let mut text = format!("Search of {}\n", escape_control(&self.name));
        for (label, sentence) in self.coverage() {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            text.extend(labels.zip(sentence.lines()).map(|(label, line)| format!("  {label:12}  {line}\n")));
        }
        for failure in &self.failures {
            text += &format!("\nFailure {}: {}\n", failure.number, failure.claim());
            text.extend(failure.fault_lines().iter().map(|line| format!("    {line}\n")));
            text += &format!(
                "  {} {}\n  Experiment  {}\n",
                failure.reproduction(),
                failure.discovery(),
                path(&failure.file_name("toml"))
            );
            text.extend(failure.has_report.then(|| format!("  Report      {}\n", path(&failure.file_name("html")))));
        }
        let verdict = match self.verdict {
            SearchVerdict::Fail => "fail",
            SearchVerdict::Pass => "pass",
            SearchVerdict::Inconclusive => "inconclusive",
        };
        text += &format!("\nSummary  {}\n\nVerdict: {verdict}\n  {}\n", path("report.html"), self.headline());
        let resume = format!("--out {}", escape_control(&directory.to_string_lossy()));
        if self.status == SearchStatus::Interrupted {
            text += &format!("  The search was interrupted. The same command with {resume} resumes it.\n");
        } else if !self.failures.iter().all(FailureSummary::is_shrunk) {
            text += &format!("  To finish shrinking, run the same command with {resume} and a longer --time.\n");
        }
        text
    }
}
