//! Keeps track of the appends, increments and messages that the service has acknowledged, so that the final phase knows
//! what to wait for. The verdict does not depend on this, since the checks read the recorded history.

use super::exchange::WorkloadOperation;
use results::service::{FinalOperationRecord, OperationAction, OperationData, TransactionStep};
use std::collections::HashSet;

/// What a service that has lost nothing holds or has delivered.
#[derive(Default)]
pub struct ExpectedFinalData {
    /// What the counter held before the run.
    pub initial_count: i64,
    /// The sum of the acknowledged increments.
    increments: i64,
    appended: Vec<i64>,
    enqueued: Vec<i64>,
    delivered: HashSet<i64>,
    /// How many messages the dequeues that got no answer may have removed.
    possibly_removed: usize,
}

impl ExpectedFinalData {
    pub fn add_acknowledged(&mut self, operation: &WorkloadOperation) {
        match (operation.action, &operation.data) {
            (OperationAction::Increment(delta), _) => self.increments += delta,
            (OperationAction::Enqueue { value, .. }, _) => self.enqueued.push(value),
            (_, OperationData::Messages(messages)) => self.delivered.extend(messages),
            (_, OperationData::Steps(steps)) => self.appended.extend(steps.iter().filter_map(|step| match step {
                TransactionStep::Append { value, .. } => Some(value),
                TransactionStep::Read { .. } => None,
            })),
            _ => {}
        }
    }

    /// Takes note of an operation that may or may not have happened.
    pub fn add_indeterminate(&mut self, action: OperationAction) {
        if let OperationAction::Dequeue { limit, .. } = action {
            self.possibly_removed += limit as usize;
        }
    }

    /// Whether these reads of the final phase, and the deliveries so far, account for every acknowledged write.
    pub fn is_met_by<'a>(&self, reads: impl Iterator<Item = &'a FinalOperationRecord>) -> bool {
        let (mut elements, mut highest_count) = (HashSet::<i64>::new(), None);
        for read in reads {
            match (read.action, &read.data) {
                (OperationAction::ReadCounter(count), _) => highest_count = highest_count.max(count),
                (_, OperationData::Steps(steps)) => {
                    for step in steps {
                        if let TransactionStep::Read { list: Some(list), .. } = step {
                            elements.extend(list);
                        }
                    }
                }
                _ => {}
            }
        }
        self.appended.iter().all(|value| elements.contains(value))
            && highest_count.is_none_or(|count| count >= self.initial_count.saturating_add(self.increments))
            && self.enqueued.iter().filter(|value| !self.delivered.contains(value)).count() <= self.possibly_removed
    }
}
