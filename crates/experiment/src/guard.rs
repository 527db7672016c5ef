//! What programs say through their guard, in lines of their logs: marks, and the faults that they ask for.

use crate::runner::{RunContext, RunContextRef, RunPhase};
use results::service::{ExperimentRecord, FaultRecord};
use rng::SeededRng;

const LINE_PREFIX: &str = "faultload-guard: ";

pub fn mark_pattern(name: &str) -> String {
    regex::escape(&format!("{LINE_PREFIX}mark {name}:"))
}

/// From which a host's programs draw the bits that they flip.
pub fn seed_for_host(context: &RunContext, host: usize) -> u64 {
    SeededRng::new(context.seed, !(host as u64)).below(u64::MAX)
}

/// Each one in the measured time gets a row among the faults, and one that could not be injected fails the run.
pub fn record_requested_faults(context: RunContextRef) {
    let mut has_missed = vec![false; context.nodes.len()];
    context.watch_logs(move |host, line| {
        let node = &context.nodes[host].name;
        let own = line.split_once(LINE_PREFIX).filter(|_| context.variant.layout.is_local(host));
        match own.and_then(|(_, rest)| rest.split_once(' ')) {
            Some(("flipped", place)) if *context.phase.borrow() == RunPhase::Measuring => {
                context.recorder.record(ExperimentRecord::Fault(FaultRecord {
                    id: context.next_firing_id(),
                    hit: 0,
                    name: Some("requested".into()),
                    kind: "flip".into(),
                    node: node.to_string(),
                    start_s: context.measured_s(),
                    end_s: Some(context.measured_s()),
                    applied: true,
                    corrective: false,
                    evidence: Some(place.into()),
                    undo: None,
                }));
            }
            Some(("missed", why)) if !std::mem::replace(&mut has_missed[host], true) => {
                context.recorder.note_failure(format!("A fault that {node} asked for could not be applied: {why}."));
            }
            _ => {}
        }
        true
    });
}
