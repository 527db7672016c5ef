//! A report for CI: a suite for each run, and a case for each thing that decides the run's exit status.

use crate::digest::{Detail, Report, Run};
use crate::sheets;
use crate::words::{line, paragraph};
use maud::{Markup, PreEscaped, html};

#[derive(PartialEq)]
enum Ending {
    Passed,
    Failed(String),
    /// It could not be judged, which must not pass.
    Error(String),
    Skipped(String),
}

/// The values of the summary's columns that a condition names.
fn values(run: &Run, condition: &str) -> String {
    let words = condition.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let named = words.filter_map(|word| Some(format!("{word} is {}", run.summary.0.get(&word.to_lowercase())?)));
    named.collect::<indexmap::IndexSet<_>>().into_iter().map(|value| format!("; {value}")).collect()
}

fn cases(run: &Run) -> Vec<(String, Ending)> {
    let objections = run.objections().join("\n");
    let (end, faults) = match (run.is_finished(), objections.is_empty()) {
        (true, true) => (Ending::Passed, Ending::Passed),
        (true, false) => (Ending::Passed, Ending::Failed(objections)),
        (false, _) => {
            let why = line(format!("The run is unfinished. {objections}").trim_end(), 2000);
            (Ending::Error(why), Ending::Skipped("An unfinished run is not judged.".into()))
        }
    };
    let mut cases = vec![("it runs to its end".into(), end), ("its faults are applied".into(), faults)];
    for (condition, held) in &run.expectations {
        let failure = || Ending::Failed(format!("{condition} does not hold{}", values(run, condition)));
        cases.push((condition.clone(), if *held { Ending::Passed } else { failure() }));
    }
    if run.fact("invocation").is_none() && run.expectations.is_empty() {
        cases.push(("its expectations hold".into(), Ending::Skipped("This file does not record them.".into())));
    }
    cases
}

/// The finding, and how to see each fault behind it.
fn evidence(run: &Run) -> String {
    let mut text = run.finding() + "\n";
    if let Some(Detail::Campaign(campaign)) = &run.detail {
        for finding in campaign.findings.iter().take(20) {
            let ([outcome, place, _], replay) = (sheets::about_finding(finding), run.replay_command(finding));
            text += &format!(
                "\n{outcome}: {} in {place}\n  {}\n  {replay}\n",
                finding.text("fault"),
                finding.text("difference")
            );
        }
    }
    paragraph(&text, 50_000)
}

/// All the cases, the failures, the errors and those skipped.
fn counts<'a>(cases: impl Iterator<Item = &'a (String, Ending)>) -> [usize; 4] {
    cases.fold([0; 4], |mut counts, (_, ending)| {
        counts[0] += 1;
        match ending {
            Ending::Passed => {}
            Ending::Failed(_) => counts[1] += 1,
            Ending::Error(_) => counts[2] += 1,
            Ending::Skipped(_) => counts[3] += 1,
        }
        counts
    })
}

fn suite(run: &Run, cases: &[(String, Ending)]) -> Markup {
    let ([tests, failures, errors, skipped], evidence) = (counts(cases.iter()), evidence(run));
    let name = line(&format!("{}: {}", run.subject(), run.label), 300);
    let (time, started) = (format!("{:.3}", run.summary.total("seconds")), run.fact("started"));
    html! {
        testsuite name=(name) tests=(tests) failures=(failures) errors=(errors) skipped=(skipped) time=(time)
            timestamp=[started.map(|time| line(time.trim_end_matches('Z'), 30))] {
            "\n" properties {
                @for (name, value) in sheets::setting(run) { property name=(name) value=(value) {} }
            } "\n"
            @for (case, ending) in cases {
                testcase name=(line(case, 300)) classname=(name) time="0" {
                    @match ending {
                        Ending::Passed => {},
                        Ending::Failed(why) => failure message=(line(why, 500)) { (paragraph(why, 10_000)) "\n\n" (evidence) },
                        Ending::Error(why) => error message=(why) {},
                        Ending::Skipped(why) => skipped message=(why) {},
                    }
                } "\n"
            }
            system-out { (evidence) } "\n"
        } "\n"
    }
}

impl Report {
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
