//! The drawing of a shrunk schedule, with a column for each thread and time going down.

use crate::text_table::align_columns;
use humanize::{pluralize, sanitize_line};
use results::{InterleavingStep, InterleavingStepRole, ShrunkInterleaving};

/// Lists the threads that have a step, in the order of their columns.
pub fn threads(interleaving: &ShrunkInterleaving) -> Vec<u32> {
    let mut threads: Vec<_> = interleaving.steps.iter().map(|step| step.thread).collect();
    threads.sort_unstable();
    threads.dedup();
    threads
}

/// Says how many steps before this one are left out, if any are.
pub fn describe_gap(step: &InterleavingStep) -> Option<String> {
    (step.skipped > 0).then(|| format!("… {}", pluralize(step.skipped as f64, "step")))
}

/// Returns the sentences that tell the forced switches, made safe to show.
pub fn sentences(interleaving: Option<&ShrunkInterleaving>) -> Vec<String> {
    let all = interleaving.iter().flat_map(|interleaving| &interleaving.sentences);
    all.map(|sentence| sanitize_line(sentence, 400)).collect()
}

/// Draws the threads side by side as lines of text.
pub fn draw_as_text(interleaving: Option<&ShrunkInterleaving>) -> Vec<String> {
    let Some(interleaving) = interleaving else { return Vec::new() };
    let threads = threads(interleaving);
    let mut rows = vec![Vec::from_iter(threads.iter().map(|thread| format!("thread {thread}")))];
    for step in &interleaving.steps {
        rows.extend(describe_gap(step).map(|gap| vec![gap]));
        let mark = if step.role == InterleavingStepRole::Context { "" } else { "* " };
        let place = step.place.as_ref().map(|place| format!(", {place}")).unwrap_or_default();
        let text = sanitize_line(&format!("{mark}{}{place}", step.action), 60);
        rows.push(
            threads.iter().map(|&thread| if thread == step.thread { text.clone() } else { "|".into() }).collect(),
        );
    }
    align_columns(&rows, |_| false).lines().map(String::from).collect()
}
