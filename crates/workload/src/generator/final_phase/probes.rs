//! The single reads, writes and requests with which the final phase examines one node.

use crate::check_keys::WorkloadOperationFamily;
use crate::driver::WorkloadProtocolDriver;
use crate::generator::exchange::{self, WorkloadOperation};
use crate::generator::planner::FINAL_DEQUEUE_LIMIT;
use crate::generator::single_call::{perform_once, with_connection};
use crate::generator::state::LoadGenerator;
use anyhow::{Result, bail, ensure};
use results::service::{
    FinalOperationRecord, NodeWorkloadData, OperationAction, OperationData, OperationOutcome, ServiceEventRecord,
    StoredWorkloadValue, TransactionStep,
};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;
use tokio::time::Instant;

/// The least time that the service gets to answer one call, however short the workload's `timeout` is.
const MIN_CALL_LIMIT: Duration = Duration::from_secs(5);
/// How many numbers are skipped after those of the measured time, so that a service which invents the next value is
/// not taken for right.
const NUMBER_GAP: u64 = 1000;
/// How many lists one transaction of the final phase reads.
const LISTS_PER_READ: i64 = 50;

/// Sends the operations of the final phase, and records them as the end of the run's history.
pub struct FinalPhaseProber<'a, D: WorkloadProtocolDriver> {
    pub generator: &'a LoadGenerator<D>,
    /// The start of the measured time.
    origin: Instant,
    /// A number that no operation of this run has had.
    next_number: Cell<u64>,
    /// The keys of the registers to read.
    keys: Vec<i64>,
    /// The members of the set that the service has acknowledged, in the measured time or since.
    pub acknowledged: RefCell<Vec<i64>>,
}

impl<'a, D: WorkloadProtocolDriver> FinalPhaseProber<'a, D> {
    pub async fn new(generator: &'a LoadGenerator<D>, origin: Instant) -> Result<Self> {
        let recorder = &generator.context.recorder;
        let (mut keys, mut acknowledged) = (Vec::new(), Vec::new());
        match generator.context.mix {
            WorkloadOperationFamily::SetAdditions => acknowledged = recorder.acknowledged_members().await?,
            WorkloadOperationFamily::Registers { .. } => keys = recorder.used_register_keys().await?,
            _ => {}
        }
        if keys.is_empty() {
            keys.push(0);
        }
        let next_number = Cell::new(recorder.highest_operation_number().await? + NUMBER_GAP);
        Ok(Self { generator, origin, next_number, keys, acknowledged: acknowledged.into() })
    }

    /// The measured time, in seconds.
    pub fn now_s(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    /// How long the service gets to answer one operation.
    pub fn call_limit(&self) -> Duration {
        self.generator.timeout.max(MIN_CALL_LIMIT)
    }

    fn take_number(&self) -> u64 {
        self.next_number.replace(self.next_number.get() + 1)
    }

    /// Performs one operation, and returns its record.
    async fn perform(&self, node: usize, operation: impl Into<WorkloadOperation>) -> FinalOperationRecord {
        let (sent_s, operation) = (self.now_s(), operation.into());
        let end = perform_once(self.generator, node, self.call_limit(), &operation).await;
        let ended_s = self.now_s();
        let (WorkloadOperation { action, data }, failure) = exchange::finish(self.generator, operation, end, sent_s);
        let (outcome, detail) = failure.map(|failure| (failure.outcome, failure.detail)).unzip();
        let node = self.generator.pools[node].name.to_string();
        FinalOperationRecord {
            sent_s,
            ended_s,
            node,
            outcome: outcome.unwrap_or(OperationOutcome::Ok),
            action,
            data,
            detail,
        }
    }

    /// Adds an operation to the history.
    pub fn record(&self, operation: &FinalOperationRecord) {
        self.generator.context.recorder.record(ServiceEventRecord::FinalOperation(operation.clone()));
    }

    /// Has the node answer the workload's request with this index. A wrong answer is an answer, which the checks of
    /// the history then find.
    pub async fn request(&self, node: usize, index: u64) -> Result<()> {
        let driver = &self.generator.driver;
        let number = self.take_number() * driver.distinct_requests() + index;
        let operation =
            self.perform(node, driver.custom_action(number).unwrap_or(OperationAction::Request(number))).await;
        self.record(&operation);
        require_answer(&operation)
    }

    /// Writes a new value on the node, to show that the service takes writes.
    pub async fn write(&self, node: usize) -> Result<()> {
        let write = loop {
            let number = self.take_number();
            match self.generator.driver.custom_action(number) {
                Some(action) if action.is_read_only() => {}
                Some(action) => break action.into(),
                None => break self.generator.planner.borrow_mut().write(number, self.keys[0]),
            }
        };
        let operation = self.perform(node, write).await;
        self.record(&operation);
        if let (OperationAction::Add(value) | OperationAction::Custom { mark: Some(value), .. }, OperationOutcome::Ok) =
            (operation.action, operation.outcome)
        {
            self.acknowledged.borrow_mut().push(value);
        }
        require_answer(&operation)
    }

    /// Reads every register from the node. The reads join the history only if `is_authoritative` is set.
    pub async fn read_registers(&self, node: usize, is_authoritative: bool) -> Result<NodeWorkloadData> {
        let mut registers = Vec::new();
        for &key in &self.keys {
            let operation = self.perform(node, OperationAction::Read { key, value: None }).await;
            if is_authoritative {
                self.record(&operation);
            }
            require_answer(&operation)?;
            let content = match operation.action {
                OperationAction::Read { value: Some(value), .. } => Some(StoredWorkloadValue::Number(value)),
                // Only a wrong answer has a detail here.
                _ => operation.detail.map(StoredWorkloadValue::Text),
            };
            registers.push((key, content));
        }
        Ok(NodeWorkloadData::Registers(registers))
    }

    /// Reads all of the node's lists, its accounts or its counter. The caller decides which reads join the history.
    pub async fn read_snapshot(&self, node: usize) -> Result<Vec<FinalOperationRecord>> {
        let reads: Vec<WorkloadOperation> = match self.generator.context.mix {
            WorkloadOperationFamily::BankTransfers { .. } => vec![OperationAction::ReadBalances.into()],
            WorkloadOperationFamily::CounterIncrements => vec![OperationAction::ReadCounter(None).into()],
            _ => {
                let count = self.generator.planner.borrow().list_count();
                let read = |first: i64| {
                    WorkloadOperation::reading_lists(self.take_number(), first..count.min(first + LISTS_PER_READ))
                };
                (0..count).step_by(LISTS_PER_READ as usize).map(read).collect()
            }
        };
        let mut records = Vec::new();
        for read in reads {
            let record = self.perform(node, read).await;
            require_answer(&record)?;
            records.push(record);
        }
        Ok(records)
    }

    /// Takes messages from each of `count` queues until it is empty, for no longer than `limit`.
    pub async fn drain_queues(&self, target: usize, count: u32, limit: Duration) -> Result<NodeWorkloadData> {
        let (driver, start) = (&self.generator.driver, Instant::now());
        let node = driver.route(target).await?;
        for key in 0..count.into() {
            loop {
                let operation = self.perform(node, OperationAction::Dequeue { key, limit: FINAL_DEQUEUE_LIMIT }).await;
                self.record(&operation);
                require_answer(&operation).inspect_err(|_| driver.on_failure(node))?;
                if operation.data == OperationData::Messages(Vec::new()) {
                    break;
                }
                ensure!(start.elapsed() < limit, "queue {key} is not empty after {limit:.0?}");
            }
        }
        Ok(NodeWorkloadData::None)
    }

    /// Reads the whole set from the node, without the members that were there before the run.
    pub async fn read_set(&self, node: usize, limit: Duration) -> Result<NodeWorkloadData> {
        let LoadGenerator { driver, context, initial_members, .. } = self.generator;
        let key_offset = &context.key_offset;
        let read = async |connection: &mut D::Connection| driver.read_set(connection).await;
        let members = with_connection(self.generator, node, limit, read).await?;
        let own_numbers = key_offset.get()..key_offset.get() + self.next_number.get() as i64;
        Ok(NodeWorkloadData::Set(parse_members(members, &initial_members.borrow(), own_numbers)))
    }
}

/// What the reads of [`FinalPhaseProber::read_snapshot`] have found, by key, in a form that compares between nodes.
pub fn snapshot_contents(reads: &[FinalOperationRecord]) -> NodeWorkloadData {
    let mut contents = Vec::new();
    for read in reads {
        match (read.action, &read.data) {
            (OperationAction::ReadCounter(count), _) => contents.push((0, count.map(StoredWorkloadValue::Number))),
            (_, OperationData::Balances(balances)) => {
                contents.extend(balances.iter().map(|&(account, sum)| (account, sum.map(StoredWorkloadValue::Number))))
            }
            (_, OperationData::Steps(steps)) => contents.extend(steps.iter().filter_map(|step| match step {
                TransactionStep::Read { key, list } => {
                    Some((*key, list.as_ref().map(|list| StoredWorkloadValue::Text(format!("{list:?}")))))
                }
                TransactionStep::Append { .. } => None,
            })),
            _ => {}
        }
    }
    NodeWorkloadData::Registers(contents)
}

/// Fails with the operation's error, unless the service carried it out or gave a wrong answer.
fn require_answer(operation: &FinalOperationRecord) -> Result<()> {
    match operation.outcome {
        OperationOutcome::Ok | OperationOutcome::Wrong => Ok(()),
        OperationOutcome::Failed | OperationOutcome::Unknown => bail!(operation.detail.clone().unwrap_or_default()),
    }
}

/// Sorts the members of a set that are not `initial` ones. `own_numbers` are those that this run may have added, and
/// they lose the key offset at which that range starts.
fn parse_members(members: Vec<String>, initial: &HashSet<String>, own_numbers: Range<i64>) -> Vec<StoredWorkloadValue> {
    let offset = own_numbers.start;
    let parse = |text: String| match text.parse::<i64>() {
        // With an offset, a foreign number has to stay text, or it could be taken for one of this run's.
        Ok(number) if number.to_string() == text && (offset == 0 || own_numbers.contains(&number)) => {
            StoredWorkloadValue::Number(number - offset)
        }
        _ => StoredWorkloadValue::Text(text),
    };
    let mut values: Vec<_> = members.into_iter().filter(|text| !initial.contains(text)).map(parse).collect();
    values.sort_unstable();
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use StoredWorkloadValue::{Number, Text};

    #[test]
    fn only_the_members_from_before_the_run_are_left_out() {
        let members = ["1005", "7", "8", "old", "01005", "1005", "9999"].map(String::from);
        let initial = ["7", "old"].map(String::from).into();
        let expected = [Number(5), Number(5), Text("01005".into()), Text("8".into()), Text("9999".into())];
        assert_eq!(parse_members(members.into(), &initial, 1000..2000), expected);
        assert_eq!(parse_members(vec!["9999".into(), "-1".into()], &initial, 0..2000), [Number(-1), Number(9999)]);
    }
}
