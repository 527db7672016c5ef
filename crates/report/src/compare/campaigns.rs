//! What is compared of campaigns. The faults of repeats are pooled.

use super::{ComparedVariant, ComparisonCell, ComparisonColumn, ComparisonSection, format_number};
use crate::humanize::format_count;
use results::significance::{self, Proportion};

/// In seconds. Below it, no overhead in time can be told.
const MIN_COMPARABLE_SECONDS: f64 = 0.02;

fn outcome_proportion(subject: &ComparedVariant, outcomes: &[&str]) -> Proportion {
    let hits = outcomes.iter().map(|outcome| subject.total(outcome)).sum();
    Proportion { hits, total: subject.total("faults") - subject.total("not_injected") }
}

pub fn compare(subjects: &[ComparedVariant]) -> (Vec<ComparisonSection>, Vec<String>) {
    let baseline = &subjects[0];
    let rate = |key: &str, outcomes: &[&str]| {
        ComparisonColumn::new(key, subjects, |subject| {
            ComparisonCell::from_proportion(
                outcome_proportion(subject, outcomes),
                outcome_proportion(baseline, outcomes),
            )
        })
    };
    let mut outcomes = vec![ComparisonColumn::new("injected", subjects, |subject| {
        ComparisonCell::plain(Some(outcome_proportion(subject, &[]).total), format_count)
    })];
    for outcome in ["correct", "silent", "detected", "crash", "hang", "leaked", "damaged"] {
        let is_worth_a_column = outcome == "silent" || subjects.iter().any(|subject| subject.total(outcome) > 0.0);
        outcomes.extend(is_worth_a_column.then(|| rate(outcome, &[outcome])));
    }

    // Timed mode has no count of instructions, and its time is the wall clock's.
    let is_counted = |subject: &ComparedVariant| subject.mean("run_length").is_some();
    let is_alike = |subject: &ComparedVariant| is_counted(subject) == is_counted(baseline);
    let is_brief = baseline.mean("golden_s").is_some_and(|seconds| seconds < MIN_COMPARABLE_SECONDS);
    let cost = |key: &str, column: &str, show: fn(f64) -> String| {
        ComparisonColumn::new(key, subjects, |subject| {
            let (own, usual) = (subject.mean(column), baseline.mean(column).filter(|&usual| usual > 0.0));
            let more = own.zip(usual).filter(|_| is_alike(subject) && !std::ptr::eq(subject, baseline));
            let more = more.filter(|_| !(is_brief && column == "golden_s"));
            let more = more.map(|(own, usual)| format!(" ({:+.1}%)", 100.0 * (own / usual - 1.0))).unwrap_or_default();
            ComparisonCell::plain(own, |value| show(value) + &more)
        })
    };
    let costs = vec![
        cost("instructions", "run_length", format_count),
        cost("time", "golden_s", |seconds| format_number(1e3 * seconds) + " ms"),
        cost("memory", "golden_memory", |bytes| format_count(bytes / 1024.0) + " KiB"),
    ];

    let length = |subject: &ComparedVariant| subject.mean(if is_counted(subject) { "run_length" } else { "golden_s" });
    let weighted = |key: &str, outcomes: &[&str]| {
        ComparisonColumn::new(key, subjects, |subject| {
            let weight = length(subject).zip(length(baseline)).map(|(own, usual)| own / usual);
            let Some(weight) = weight.filter(|weight| weight.is_normal() && is_alike(subject)) else {
                return ComparisonCell::plain(None, format_count);
            };
            let (own, usual) = (outcome_proportion(subject, outcomes), outcome_proportion(baseline, outcomes));
            // A time is too uncertain a weight to test with.
            let p = (is_counted(subject) && usual.total > 0.0)
                .then(|| significance::weighted_poisson_test((own, weight), (usual, 1.0)));
            ComparisonCell::with_interval(
                own.estimate().map(|ends| ends.map(|share| share * weight * 1e4)),
                format_number,
                p,
            )
        })
    };
    let failures = vec![
        rate("violations", &["silent", "leaked"]),
        weighted("weighted_violations", &["silent", "leaked"]),
        weighted("weighted_failures", &["silent", "detected", "crash", "hang"]),
    ];

    let mut notes = Vec::new();
    if !subjects.iter().all(is_alike) {
        notes.push(
            "Costs and weights cannot be compared between timed mode and the instruction clock; choose with --only."
                .into(),
        );
    } else if !is_counted(baseline) {
        notes.push("Timed mode has no count of instructions, so the weights are times, and are not tested.".into());
    }
    if is_brief {
        notes.push("So short a time is mostly the start of the process and noise; go by the instructions.".into());
    }
    let unfinished = subjects.iter().filter(|subject| subject.is_unfinished());
    notes.extend(
        unfinished
            .map(|subject| format!("{} is unfinished, and its faults lean to the start of the run.", subject.name)),
    );
    let sections = vec![
        ComparisonSection { title: "Outcomes, with 95% intervals".into(), columns: outcomes },
        ComparisonSection { title: "Cost of a run without faults".into(), columns: costs },
        ComparisonSection {
            title: "Violations are silent or leaked, and failures are all but correct. A longer run meets more faults, so\n\
                weighted figures count them in as many runs as it takes the baseline to meet 10,000."
                .into(),
            columns: failures,
        },
    ];
    (sections, notes)
}
