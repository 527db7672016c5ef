//! Records the faults that programs inject into themselves through the guard library, which reports them in the log.

use crate::nodes::RunNodeHandles;
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use faults::GUARD_LINE_PREFIX;
use results::service::{ServiceEventRecord, ServiceFaultRecord};
use rng::SeededRng;

/// The seed from which the programs on a host draw the bits that they flip.
pub fn seed_for_host(run: &ExperimentRunContext, host: usize) -> u64 {
    SeededRng::new(run.seed, !(host as u64)).below(u64::MAX)
}

/// Gives each flip in the measured time a row among the faults. A flip that could not be made fails the run.
pub fn record_requested_faults(nodes: &RunNodeHandles) {
    let run = nodes.run.clone();
    let mut has_reported_miss = vec![false; run.layout().hosts.len()];
    nodes.watch_logs(move |node, line| {
        // Another machine's agent records the flips of its own nodes.
        let report = line.split_once(GUARD_LINE_PREFIX).filter(|_| run.layout().is_local(node.index));
        match report.and_then(|(_, rest)| rest.split_once(' ')) {
            Some(("flipped", location)) if run.clock.phase() == ServiceRunPhase::Measuring => {
                run.workload.note_fault();
                run.recorder.record(ServiceEventRecord::Fault(ServiceFaultRecord {
                    id: run.firings.next_id(),
                    hit: 0,
                    name: Some("requested".into()),
                    kind: "flip".into(),
                    node: node.name.to_string(),
                    start_s: run.clock.measured_s(),
                    end_s: Some(run.clock.measured_s()),
                    applied: true,
                    corrective: false,
                    required: true,
                    evidence: Some(location.into()),
                    undo: None,
                }));
            }
            Some(("missed", reason)) if !has_reported_miss[node.index] => {
                has_reported_miss[node.index] = true;
                let name = &node.name;
                run.recorder.note_failure(format!("A fault that {name} asked for could not be applied: {reason}."));
            }
            _ => {}
        }
        true
    });
}
