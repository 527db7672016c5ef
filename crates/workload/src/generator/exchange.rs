//! Hands an operation to the driver in the form that the service knows, and completes it with the service's answer.

use super::operation::{OperationAttemptEnd, OperationFailure, classify};
use super::state::LoadGenerator;
use crate::driver::{WorkloadOperationResult, WorkloadProtocolDriver};
use results::service::{OperationAction, OperationData, OperationOutcome, TransactionStep};
use std::io;
use std::ops::Range;

/// What one operation asks the service to do and, once it has succeeded, what it has read.
#[derive(Clone)]
pub struct WorkloadOperation {
    pub action: OperationAction,
    pub data: OperationData,
}

impl From<OperationAction> for WorkloadOperation {
    fn from(action: OperationAction) -> Self {
        Self { action, data: OperationData::None }
    }
}

impl WorkloadOperation {
    pub fn transaction(number: u64, steps: Vec<TransactionStep>) -> Self {
        let writes = steps.iter().any(|step| matches!(step, TransactionStep::Append { .. }));
        Self { action: OperationAction::Transaction { number, writes }, data: OperationData::Steps(steps) }
    }

    /// A transaction that reads each of these lists.
    pub fn reading_lists(number: u64, keys: Range<i64>) -> Self {
        Self::transaction(number, keys.map(|key| TransactionStep::Read { key, list: None }).collect())
    }

    /// Fills in what a successful answer has told. `key_offset` is the one with which the operation was sent.
    fn complete(&mut self, result: &WorkloadOperationResult, key_offset: i64) {
        use WorkloadOperationResult::{Balances, Declined, Lists, Messages, Value};
        match (&mut self.action, result) {
            (OperationAction::Read { value, .. }, Value(read)) => *value = *read,
            (OperationAction::ReadCounter(count), Value(read)) => *count = Some(read.unwrap_or(0)),
            (OperationAction::Cas { swapped, .. }, Declined) => *swapped = false,
            (OperationAction::Transfer { amount, .. }, Declined) => *amount = 0,
            (_, Messages(messages)) => self.data = OperationData::Messages(messages.clone()),
            (_, Balances(read)) => {
                let mut balances: Vec<_> =
                    read.iter().map(|&(account, balance)| (account.wrapping_sub(key_offset), balance)).collect();
                balances.sort_unstable();
                self.data = OperationData::Balances(balances);
            }
            (_, Lists(lists)) => {
                let OperationData::Steps(steps) = &mut self.data else { return };
                let mut lists = lists.iter().cloned();
                for step in steps {
                    if let TransactionStep::Read { list, .. } = step {
                        *list = lists.next();
                    }
                }
            }
            _ => {}
        }
    }
}

/// The action as it is sent to the service, with `offset` added to its set member, key, accounts or commit mark.
fn with_key_offset(mut action: OperationAction, offset: i64) -> OperationAction {
    match &mut action {
        OperationAction::Add(number)
        | OperationAction::Write { key: number, .. }
        | OperationAction::Read { key: number, .. }
        | OperationAction::Cas { key: number, .. }
        | OperationAction::Enqueue { key: number, .. }
        | OperationAction::Dequeue { key: number, .. }
        | OperationAction::Custom { mark: Some(number), .. } => *number += offset,
        OperationAction::Transfer { from, to, .. } => (*from, *to) = (*from + offset, *to + offset),
        _ => {}
    }
    action
}

/// Sends one operation on a connection to `node`, and waits for its answer.
pub async fn send<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    connection: &mut D::Connection,
    node: usize,
    operation: &WorkloadOperation,
) -> io::Result<WorkloadOperationResult> {
    let offset = generator.context.key_offset.get();
    let OperationData::Steps(steps) = &operation.data else {
        return generator.driver.perform(connection, node, with_key_offset(operation.action, offset)).await;
    };
    let mut steps = steps.clone();
    for TransactionStep::Append { key, .. } | TransactionStep::Read { key, .. } in &mut steps {
        *key += offset;
    }
    generator.driver.transact(connection, &steps).await
}

/// Completes an operation that was due at `due_s` with its answer, and tells the generator what that has shown. Returns
/// the operation as it is recorded, and why it did not succeed if it did not.
pub fn finish<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    mut operation: WorkloadOperation,
    end: OperationAttemptEnd,
    due_s: f64,
) -> (WorkloadOperation, Option<OperationFailure>) {
    let is_acknowledged = end.success().is_some();
    if let Some(result) = end.success() {
        operation.complete(result, generator.context.key_offset.get());
    }
    if let Some(label) = generator.driver.acknowledged_write(operation.action) {
        operation.data = OperationData::AcknowledgedWrite(label);
    }
    let failure = classify(end, operation.action);
    let outcome = failure.as_ref().map_or(OperationOutcome::Ok, |failure| failure.outcome);
    generator.planner.borrow_mut().observe(operation.action, outcome, due_s);
    if is_acknowledged {
        generator.expected.borrow_mut().add_acknowledged(&operation);
    } else if outcome != OperationOutcome::Failed {
        generator.expected.borrow_mut().add_indeterminate(operation.action);
    }
    (operation, failure)
}
