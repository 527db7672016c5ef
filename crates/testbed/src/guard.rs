//! What programs say through their guard, in lines of their logs: marks, and the faults that they ask for.

use crate::director::{Act, Shared, Stage};
use dice::Dice;
use results::service::{Fault, Record};

const START: &str = "faultload-guard: ";

pub fn mark_pattern(name: &str) -> String {
    regex::escape(&format!("{START}mark {name}:"))
}

/// From which a host's programs draw the bits that they flip.
pub fn seed_of(stage: &Stage, host: usize) -> u64 {
    Dice::new(stage.seed, !(host as u64)).below(u64::MAX)
}

/// Each one in the measured time gets a row among the faults, and one that could not be injected fails the run.
pub fn record_requested_faults(stage: Shared) {
    let mut has_missed = vec![false; stage.nodes.len()];
    stage.watch_logs(move |host, line| {
        let node = &stage.nodes[host].name;
        let own = line.split_once(START).filter(|_| stage.variant.layout.is_here(host));
        match own.and_then(|(_, rest)| rest.split_once(' ')) {
            Some(("flipped", place)) if *stage.act.borrow() == Act::Measuring => {
                stage.recorder.record(Record::Fault(Fault {
                    id: stage.next_firing(),
                    hit: 0,
                    name: Some("requested".into()),
                    kind: "flip".into(),
                    node: node.to_string(),
                    start_s: stage.now(),
                    end_s: Some(stage.now()),
                    applied: true,
                    corrective: false,
                    evidence: Some(place.into()),
                    undo: None,
                }));
            }
            Some(("missed", why)) if !std::mem::replace(&mut has_missed[host], true) => {
                stage.recorder.object(format!("A fault that {node} asked for could not be applied: {why}."));
            }
            _ => {}
        }
        true
    });
}
