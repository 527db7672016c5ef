//! What is compared of campaigns. The faults of repeats are pooled.

use super::{Cell, Column, Section, Subject, figure};
use crate::words::count;
use results::significance::{self, Share};

/// In seconds. Below it, no overhead in time can be told.
const SHORTEST_TIME: f64 = 0.02;

fn share(subject: &Subject, outcomes: &[&str]) -> Share {
    let hits = outcomes.iter().map(|outcome| subject.total(outcome)).sum();
    Share { hits, total: subject.total("faults") - subject.total("not_injected") }
}

pub fn compare(subjects: &[Subject]) -> (Vec<Section>, Vec<String>) {
    let baseline = &subjects[0];
    let rate = |key: &str, outcomes: &[&str]| {
        Column::of(key, subjects, |subject| Cell::share(share(subject, outcomes), share(baseline, outcomes)))
    };
    let mut outcomes =
        vec![Column::of("injected", subjects, |subject| Cell::plain(Some(share(subject, &[]).total), count))];
    for outcome in ["correct", "silent", "detected", "crash", "hang", "leaked", "damaged"] {
        let is_worth_a_column = outcome == "silent" || subjects.iter().any(|subject| subject.total(outcome) > 0.0);
        outcomes.extend(is_worth_a_column.then(|| rate(outcome, &[outcome])));
    }

    // Timed mode has no count of instructions, and its time is the wall clock's.
    let is_counted = |subject: &Subject| subject.mean("run_length").is_some();
    let is_alike = |subject: &Subject| is_counted(subject) == is_counted(baseline);
    let is_brief = baseline.mean("golden_s").is_some_and(|seconds| seconds < SHORTEST_TIME);
    let cost = |key: &str, column: &str, show: fn(f64) -> String| {
        Column::of(key, subjects, |subject| {
            let (own, usual) = (subject.mean(column), baseline.mean(column).filter(|&usual| usual > 0.0));
            let more = own.zip(usual).filter(|_| is_alike(subject) && !std::ptr::eq(subject, baseline));
            let more = more.filter(|_| !(is_brief && column == "golden_s"));
            let more = more.map(|(own, usual)| format!(" ({:+.1}%)", 100.0 * (own / usual - 1.0))).unwrap_or_default();
            Cell::plain(own, |value| show(value) + &more)
        })
    };
    let costs = vec![
        cost("instructions", "run_length", count),
        cost("time", "golden_s", |seconds| figure(1e3 * seconds) + " ms"),
        cost("memory", "golden_memory", |bytes| count(bytes / 1024.0) + " KiB"),
    ];

    let length = |subject: &Subject| subject.mean(if is_counted(subject) { "run_length" } else { "golden_s" });
    let weighted = |key: &str, outcomes: &[&str]| {
        Column::of(key, subjects, |subject| {
            let weight = length(subject).zip(length(baseline)).map(|(own, usual)| own / usual);
            let Some(weight) = weight.filter(|weight| weight.is_normal() && is_alike(subject)) else {
                return Cell::plain(None, count);
            };
            let (own, usual) = (share(subject, outcomes), share(baseline, outcomes));
            // A time is too uncertain a weight to test with.
            let p = (is_counted(subject) && usual.total > 0.0)
                .then(|| significance::of_weighted_shares((own, weight), (usual, 1.0)));
            Cell::estimated(own.estimate().map(|ends| ends.map(|share| share * weight * 1e4)), figure, p)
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
        Section { title: "Outcomes, with 95% intervals".into(), columns: outcomes },
        Section { title: "Cost of a run without faults".into(), columns: costs },
        Section {
            title: "Violations are silent or leaked, and failures are all but correct. A longer run meets more faults, so\n\
                weighted figures count them in as many runs as it takes the baseline to meet 10,000."
                .into(),
            columns: failures,
        },
    ];
    (sections, notes)
}
