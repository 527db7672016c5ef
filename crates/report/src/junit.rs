//! A report for CI: a suite for each run, and a case for each thing that decides the run's exit status.

use crate::digest::{ResultsReport, RunReport, RunReportDetail};
use crate::humanize::{sanitize_line, sanitize_text};
use crate::report_tables;
use maud::{Markup, PreEscaped, html};

#[derive(PartialEq)]
enum JunitCaseResult {
    Passed,
    Failed(String),
    /// It could not be judged, which must not pass.
    Error(String),
    Skipped(String),
}

/// The values of the summary's columns that a condition names.
fn referenced_values(run: &RunReport, condition: &str) -> String {
    let words = condition.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let named = words.filter_map(|word| Some(format!("{word} is {}", run.summary.0.get(&word.to_lowercase())?)));
    named.collect::<indexmap::IndexSet<_>>().into_iter().map(|value| format!("; {value}")).collect()
}

fn cases(run: &RunReport) -> Vec<(String, JunitCaseResult)> {
    let failure_reasons = run.failure_reasons().join("\n");
    let (end, faults) = match (run.is_finished(), failure_reasons.is_empty()) {
        (true, true) => (JunitCaseResult::Passed, JunitCaseResult::Passed),
        (true, false) => (JunitCaseResult::Passed, JunitCaseResult::Failed(failure_reasons)),
        (false, _) => {
            let why = sanitize_line(format!("The run is unfinished. {failure_reasons}").trim_end(), 2000);
            (JunitCaseResult::Error(why), JunitCaseResult::Skipped("An unfinished run is not judged.".into()))
        }
    };
    let mut cases = vec![("it runs to its end".into(), end), ("its faults are applied".into(), faults)];
    for (condition, held) in &run.expectations {
        let failure =
            || JunitCaseResult::Failed(format!("{condition} does not hold{}", referenced_values(run, condition)));
        cases.push((condition.clone(), if *held { JunitCaseResult::Passed } else { failure() }));
    }
    if run.fact("invocation").is_none() && run.expectations.is_empty() {
        cases
            .push(("its expectations hold".into(), JunitCaseResult::Skipped("This file does not record them.".into())));
    }
    cases
}

/// The finding, and how to see each fault behind it.
fn evidence(run: &RunReport) -> String {
    let mut text = run.headline() + "\n";
    if let Some(RunReportDetail::Campaign(campaign)) = &run.detail {
        for finding in campaign.findings.iter().take(20) {
            let ([outcome, place, _], replay) = (report_tables::describe_finding(finding), run.replay_command(finding));
            text += &format!(
                "\n{outcome}: {} in {place}\n  {}\n  {replay}\n",
                finding.text("fault"),
                finding.text("difference")
            );
        }
    }
    sanitize_text(&text, 50_000)
}

/// All the cases, the failures, the errors and those skipped.
fn counts<'a>(cases: impl Iterator<Item = &'a (String, JunitCaseResult)>) -> [usize; 4] {
    cases.fold([0; 4], |mut counts, (_, ending)| {
        counts[0] += 1;
        match ending {
            JunitCaseResult::Passed => {}
            JunitCaseResult::Failed(_) => counts[1] += 1,
            JunitCaseResult::Error(_) => counts[2] += 1,
            JunitCaseResult::Skipped(_) => counts[3] += 1,
        }
        counts
    })
}

fn suite(run: &RunReport, cases: &[(String, JunitCaseResult)]) -> Markup {
    let ([tests, failures, errors, skipped], evidence) = (counts(cases.iter()), evidence(run));
    let name = sanitize_line(&format!("{}: {}", run.target_name(), run.label), 300);
    let (time, started) = (format!("{:.3}", run.summary.number_or_zero("seconds")), run.fact("started"));
    html! {
        testsuite name=(name) tests=(tests) failures=(failures) errors=(errors) skipped=(skipped) time=(time)
            timestamp=[started.map(|time| sanitize_line(time.trim_end_matches('Z'), 30))] {
            "\n" properties {
                @for (name, value) in report_tables::reproduction_info(run) { property name=(name) value=(value) {} }
            } "\n"
            @for (case, ending) in cases {
                testcase name=(sanitize_line(case, 300)) classname=(name) time="0" {
                    @match ending {
                        JunitCaseResult::Passed => {},
                        JunitCaseResult::Failed(why) => failure message=(sanitize_line(why, 500)) { (sanitize_text(why, 10_000)) "\n\n" (evidence) },
                        JunitCaseResult::Error(why) => error message=(why) {},
                        JunitCaseResult::Skipped(why) => skipped message=(why) {},
                    }
                } "\n"
            }
            system-out { (evidence) } "\n"
        } "\n"
    }
}

impl ResultsReport {
    pub fn junit(&self) -> String {
        let cases: Vec<_> = self.runs.iter().map(cases).collect();
        let [tests, failures, errors, _] = counts(cases.iter().flatten());
        let document = html! {
            (PreEscaped("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"))
            testsuites name="faultload" tests=(tests) failures=(failures) errors=(errors) {
                "\n" @for (run, cases) in self.runs.iter().zip(&cases) { (suite(run, cases)) }
            } "\n"
        };
        document.into_string()
    }
}
