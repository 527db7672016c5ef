//! The JUnit XML report for CI. Each run is a test suite, and each thing that decides its verdict is a test case.

use crate::headline::run_headline;
use crate::report_tables::anomalies::anomaly_paragraphs;
use crate::report_tables::campaign::{CampaignFindingDescription, describe_finding};
use crate::report_tables::run::reproduction_info;
use crate::results_report::ResultsReport;
use crate::verdict_text::{VerdictReason, VerdictReasonKind, verdict_reasons};
use digest::run::RunReport;
use humanize::{sanitize_line, sanitize_text};
use maud::{Markup, PreEscaped, html};
use results::service::SafetyMeasure;
use results::{CheckedExpectation, InconclusiveReason, ServiceVerdict};

const MAX_FINDINGS: usize = 20;

/// One test case of a JUnit report.
struct JunitCase {
    name: String,
    result: JunitCaseResult,
}

/// The result of a test case in a JUnit report, with the reason for any result but a pass.
enum JunitCaseResult {
    Passed,
    Failed(String),
    /// The run could not be judged, which must not count as a pass.
    Error(String),
    Skipped(String),
}

/// The totals of test cases that a JUnit suite has as attributes.
#[derive(Default)]
struct JunitTotals {
    tests: usize,
    failures: usize,
    errors: usize,
    skipped: usize,
}

impl JunitTotals {
    fn of<'a>(cases: impl IntoIterator<Item = &'a JunitCase>) -> Self {
        let mut totals = Self::default();
        for case in cases {
            totals.tests += 1;
            match case.result {
                JunitCaseResult::Passed => {}
                JunitCaseResult::Failed(_) => totals.failures += 1,
                JunitCaseResult::Error(_) => totals.errors += 1,
                JunitCaseResult::Skipped(_) => totals.skipped += 1,
            }
        }
        totals
    }
}

/// Makes the case for the verdict on a service experiment, and one for each safety measure that it checked.
fn service_verdict_cases(run: &RunReport) -> Vec<JunitCase> {
    let reasons = verdict_reasons(run);
    let verdict = run.verdict.service_verdict();
    let lines = reasons.iter().map(|reason| format!("{}: {}", reason.kind.label(), reason.text));
    let explanation = lines.collect::<Vec<_>>().join("\n");
    let result = match verdict {
        ServiceVerdict::Pass => JunitCaseResult::Passed,
        ServiceVerdict::Fail => JunitCaseResult::Failed(explanation),
        ServiceVerdict::Inconclusive => JunitCaseResult::Error(explanation),
    };
    let mut cases = vec![JunitCase { name: "its verdict is pass".into(), result }];
    for measure in SafetyMeasure::ALL {
        let is_about = |reason: &&VerdictReason| reason.violation.as_ref().is_some_and(|it| it.measure == measure);
        let violations: Vec<_> = reasons.iter().filter(is_about).collect();
        let mut paragraphs: Vec<_> = violations.iter().map(|reason| reason.text.clone()).collect();
        if let (SafetyMeasure::Anomalies, Some(detail)) = (measure, run.service().and_then(|it| it.detail.as_ref())) {
            paragraphs.extend(anomaly_paragraphs(&detail.tables.anomalies));
        }
        let text = paragraphs.join("\n");
        let result = match violations.first().map(|reason| reason.kind) {
            Some(VerdictReasonKind::Allowed) => JunitCaseResult::Skipped(format!("Allowed: {text}")),
            Some(_) => JunitCaseResult::Failed(text),
            None if run.has_checked(measure) && !run.has_violated(measure) && run.verdict.is_finished() => {
                JunitCaseResult::Passed
            }
            None => continue,
        };
        cases.push(JunitCase { name: format!("safety: {}", measure.name()), result });
    }
    cases
}

fn cases(run: &RunReport) -> Vec<JunitCase> {
    use JunitCaseResult::{Error, Failed, Passed, Skipped};
    let case = |name: &str, result| JunitCase { name: name.into(), result };
    let failures = run.verdict.failure_messages().join("\n");
    let (finishes, applies_faults) = if !run.verdict.is_finished() {
        let reason = sanitize_line(format!("The run is unfinished. {failures}").trim_end(), 2000);
        (Error(reason), Skipped("An unfinished run is not judged.".into()))
    } else if run.verdict.service.inconclusive_reasons.contains(&InconclusiveReason::NoFaultApplied) {
        (Passed, Error("None of the required faults was applied.".into()))
    } else if failures.is_empty() {
        (Passed, Passed)
    } else {
        (Passed, Failed(failures))
    };
    let mut cases = if run.service().is_some() { service_verdict_cases(run) } else { Vec::new() };
    cases.extend([case("it runs to its end", finishes), case("its faults are applied", applies_faults)]);
    for CheckedExpectation { condition, held } in &run.verdict.expectations {
        let failure = || match run.referenced_values(condition) {
            values if run.verdict.is_undecided(condition) => Error(format!("{condition} could not be checked{values}")),
            values => Failed(format!("{condition} does not hold{values}")),
        };
        cases.push(case(condition, if *held { Passed } else { failure() }));
    }
    // A file without provenance comes from a version that did not record expectations either.
    if run.fact("invocation").is_none() && run.verdict.expectations.is_empty() {
        cases.push(case("its expectations hold", Skipped("This file does not record them.".into())));
    }
    cases
}

/// Returns the run's headline, followed by its worst findings and the commands that replay them.
fn evidence(run: &RunReport) -> String {
    let mut text = run_headline(run) + "\n";
    if run.service().is_some() {
        text.insert_str(0, &format!("Verdict: {}\n", run.verdict.service_verdict().name()));
    }
    if let Some((_, detail)) = run.campaign_with_detail() {
        for finding in detail.findings.shown.iter().take(MAX_FINDINGS) {
            let CampaignFindingDescription { title, outcome, ending, stderr, .. } = describe_finding(finding);
            let example = &finding.example;
            let replay = run.replay_command(example.id);
            let stderr: String = stderr.iter().map(|line| format!("  stderr: {line}\n")).collect();
            let switches = crate::report_tables::interleaving::sentences(finding.interleaving.as_ref());
            let switches: String = switches.iter().map(|sentence| format!("  {sentence}\n")).collect();
            let (fault, difference) = (&example.fault, &example.difference);
            text +=
                &format!("\n{title}\n  {outcome}: {fault}\n{switches}  {ending}; {difference}\n{stderr}  {replay}\n");
        }
    }
    sanitize_text(&text, 50_000)
}

fn suite(run: &RunReport, cases: &[JunitCase]) -> Markup {
    let JunitTotals { tests, failures, errors, skipped } = JunitTotals::of(cases);
    let evidence = evidence(run);
    let name = sanitize_line(&format!("{}: {}", run.target_name(), run.label), 300);
    let time = format!("{:.3}", run.common.seconds);
    let timestamp = run.fact("started").map(|started| sanitize_line(started.trim_end_matches('Z'), 30));
    html! {
        testsuite name=(name) tests=(tests) failures=(failures) errors=(errors) skipped=(skipped) time=(time)
            timestamp=[timestamp] {
            "\n" properties {
                @for (name, value) in reproduction_info(run) { property name=(name) value=(value) {} }
            } "\n"
            @for case in cases {
                testcase name=(sanitize_line(&case.name, 300)) classname=(name) time="0" {
                    @match &case.result {
                        JunitCaseResult::Passed => {},
                        JunitCaseResult::Failed(reason) => failure message=(sanitize_line(reason, 500)) {
                            (sanitize_text(reason, 10_000)) "\n\n" (evidence)
                        },
                        JunitCaseResult::Error(reason) => error message=(sanitize_line(reason, 2000)) {},
                        JunitCaseResult::Skipped(reason) => skipped message=(sanitize_line(reason, 2000)) {},
                    }
                } "\n"
            }
            system-out { (evidence) } "\n"
        } "\n"
    }
}

impl ResultsReport {
    pub fn junit(&self) -> String {
        let cases_by_run: Vec<_> = self.runs.iter().map(cases).collect();
        let JunitTotals { tests, failures, errors, .. } = JunitTotals::of(cases_by_run.iter().flatten());
        let document = html! {
            (PreEscaped("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"))
            testsuites name="faultload" tests=(tests) failures=(failures) errors=(errors) {
                "\n" @for (run, cases) in self.runs.iter().zip(&cases_by_run) { (suite(run, cases)) }
            } "\n"
        };
        document.into_string()
    }
}
