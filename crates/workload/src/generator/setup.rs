//! The workload's steps before the measured time: preparing the targets, and noting the data that they already have.

use super::exchange::WorkloadOperation;
use super::operation::OperationAttemptEnd;
use super::planner::FINAL_DEQUEUE_LIMIT;
use super::single_call::{perform_once, with_connection};
use super::state::LoadGenerator;
use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{FatalWorkloadSetupError, OPENING_BALANCE, WorkloadOperationResult, WorkloadProtocolDriver};
use anyhow::{Context, Error, Result, bail, ensure};
use futures_util::future::join_all;
use results::service::{HistoryCheckParameters, OperationAction, ServiceEventRecord};
use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};
use tls::TlsHandshakeRefusal;
use tokio::time::{Instant, sleep};

/// How long a service whose nodes are ready may take to give its first good answers.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How many registers or lists must be found empty before the rest are taken to be empty too.
const SAMPLED_KEYS: i64 = 64;
/// No run adds more members to its set than this, so a larger number in the set is never in its way.
const MAX_MEMBERS: i64 = 1_000_000_000;

fn is_permanent(error: &Error) -> bool {
    error.is::<FatalWorkloadSetupError>() || error.chain().any(TlsHandshakeRefusal::is_cause_of)
}

/// Repeats `attempt` until it succeeds. Returns its last error once the service has had its time to start, or at once
/// if that error is permanent.
async fn retry_during_startup<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(error) if start.elapsed() < STARTUP_TIMEOUT && !is_permanent(&error) => sleep(RETRY_INTERVAL).await,
            result => return result.context("the workload gets no good answer even without a fault"),
        }
    }
}

/// The targets that run from the start.
fn initial_targets<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>) -> Vec<usize> {
    generator.targets.iter().copied().filter(|&node| generator.context.control.is_member(node)).collect()
}

/// Makes one attempt at `work` on every target that runs from the start. An error names its node.
async fn on_each_target<D: WorkloadProtocolDriver, T>(
    generator: &LoadGenerator<D>,
    work: impl AsyncFn(&mut D::Connection, usize) -> Result<T>,
) -> Result<Vec<T>> {
    let attempt = async |node| {
        let result =
            with_connection(generator, node, D::SETUP_TIMEOUT, async |connection| work(connection, node).await);
        result.await.with_context(|| generator.context.node_name(node).to_owned())
    };
    join_all(initial_targets(generator).into_iter().map(&attempt)).await.into_iter().collect()
}

/// Has the driver prepare every target that runs from the start, and retries until all of them succeed.
pub async fn prepare_targets<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>) -> Result<()> {
    let LoadGenerator { driver, context, .. } = generator;
    let prepare_all = async || {
        driver.route(initial_targets(generator)[0]).await?;
        on_each_target(generator, async |connection, node| driver.prepare(connection, node).await).await
    };
    // The targets run the same service, so their notes are alike.
    if let Some(note) = retry_during_startup(prepare_all).await?.into_iter().flatten().next() {
        context.recorder.note(note);
    }
    Ok(())
}

/// Notes the data that the service has before the workload begins, so that it can neither raise an alarm nor hide one.
pub async fn read_initial_data<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>) -> Result<()> {
    let LoadGenerator { driver, context, .. } = generator;
    let key_offset = &context.key_offset;
    match context.mix {
        WorkloadOperationFamily::Requests => return Ok(()),
        WorkloadOperationFamily::SetAdditions => {
            let read =
                async || on_each_target(generator, async |connection, _| driver.read_set(connection).await).await;
            let members: HashSet<_> = retry_during_startup(read).await?.into_iter().flatten().collect();
            if !members.is_empty() {
                let count = members.len();
                context
                    .recorder
                    .note(format!("Members that the set had before the run, which are not checked: {count}."));
            }
            key_offset.update(|offset| offset_past(&members, offset));
            generator.initial_members.replace(members);
        }
        // With an offset, the keys are new.
        _ if key_offset.get() != 0 => {}
        // Accounts that were there already have kept their total.
        WorkloadOperationFamily::BankTransfers { .. } => {}
        WorkloadOperationFamily::ListTransactions { .. } => {
            let read = WorkloadOperation::reading_lists(0, 0..SAMPLED_KEYS);
            if let WorkloadOperationResult::Lists(lists) = perform_during_startup(generator, read).await?
                && lists.iter().any(|list| !list.is_empty())
            {
                key_offset.set(UNIX_EPOCH.elapsed()?.as_micros() as i64);
            }
        }
        WorkloadOperationFamily::CounterIncrements => {
            let read = OperationAction::ReadCounter(None).into();
            if let WorkloadOperationResult::Value(Some(count)) = perform_during_startup(generator, read).await? {
                generator.expected.borrow_mut().initial_count = count;
            }
        }
        WorkloadOperationFamily::QueueMessages { count } => {
            for key in 0..count.into() {
                let dequeue = OperationAction::Dequeue { key, limit: FINAL_DEQUEUE_LIMIT };
                let start = Instant::now();
                while perform_during_startup(generator, dequeue.into()).await?
                    != WorkloadOperationResult::Messages(Vec::new())
                {
                    ensure!(start.elapsed() < STARTUP_TIMEOUT, "queue {key} cannot be emptied before the run");
                }
            }
        }
        WorkloadOperationFamily::Registers { count, .. } => {
            let values = retry_during_startup(async || read_initial_registers(generator, count.into()).await).await?;
            context.recorder.record(ServiceEventRecord::InitialRegisters(values));
        }
    }
    if key_offset.get() != 0 {
        let offset = key_offset.get();
        context.recorder.note(format!("In the service, {offset} is added to the workload's members and keys."));
    }
    Ok(())
}

/// Performs an operation on the first target, again and again until it succeeds.
async fn perform_during_startup<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    operation: WorkloadOperation,
) -> Result<WorkloadOperationResult> {
    let attempt = async || {
        let node = generator.driver.route(initial_targets(generator)[0]).await?;
        let perform = async |connection: &mut D::Connection| {
            super::exchange::send(generator, connection, node, &operation).await?.require_success()
        };
        with_connection(generator, node, D::SETUP_TIMEOUT, perform).await
    };
    retry_during_startup(attempt).await
}

/// Records what the workload's check needs to know besides the history.
pub fn record_check_parameters<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>) {
    let LoadGenerator { driver, context, .. } = generator;
    let parameters = match context.mix {
        WorkloadOperationFamily::ListTransactions { .. } => {
            let given = context.checks.consistency.as_ref().and_then(|name| name.parse().ok());
            HistoryCheckParameters::Append { consistency: given.unwrap_or_else(|| driver.claimed_consistency()) }
        }
        WorkloadOperationFamily::BankTransfers { count } => HistoryCheckParameters::Bank {
            accounts: (0..count.into()).collect(),
            total: OPENING_BALANCE * i64::from(count),
            negative_balances: false,
        },
        WorkloadOperationFamily::CounterIncrements => {
            HistoryCheckParameters::Counter { initial: generator.expected.borrow().initial_count }
        }
        WorkloadOperationFamily::QueueMessages { .. } => HistoryCheckParameters::Queue {
            ordered: context.checks.ordered.unwrap_or(true),
            redelivers: context.checks.redelivers.unwrap_or(false),
        },
        WorkloadOperationFamily::Requests
        | WorkloadOperationFamily::SetAdditions
        | WorkloadOperationFamily::Registers { .. } => return,
    };
    context.recorder.record(ServiceEventRecord::CheckParameters(parameters));
}

/// The least offset, from `offset` up, with which the workload adds none of these members again.
fn offset_past(members: &HashSet<String>, mut offset: i64) -> i64 {
    let mut numbers: Vec<i64> = members.iter().filter_map(|member| member.parse().ok()).collect();
    numbers.sort_unstable();
    for number in numbers {
        if (offset..offset + MAX_MEMBERS).contains(&number) {
            offset = number + 1;
        }
    }
    offset
}

/// Reads the key and the value of each register that holds a number.
async fn read_initial_registers<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    count: i64,
) -> Result<Vec<(i64, i64)>> {
    let node = generator.driver.route(initial_targets(generator)[0]).await?;
    let mut values = Vec::new();
    for key in 0..count {
        if key == SAMPLED_KEYS && values.is_empty() {
            break;
        }
        match perform_once(generator, node, D::SETUP_TIMEOUT, &OperationAction::Read { key, value: None }.into()).await
        {
            OperationAttemptEnd::Answered(WorkloadOperationResult::Value(value)) => {
                values.extend(value.map(|value| (key, value)))
            }
            OperationAttemptEnd::Answered(WorkloadOperationResult::Wrong(_)) => {}
            _ => bail!("{}: register {key} cannot be read", generator.context.node_name(node)),
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_offset_moves_past_the_members_that_are_in_the_way() {
        let offset = |members: &[&str], from| offset_past(&members.iter().map(|&member| member.into()).collect(), from);
        assert_eq!(offset(&["-5", "x", "2147483647"], 0), 0);
        assert_eq!(offset(&["7", "0", "300"], 0), 301);
        assert_eq!(offset(&["7", "300"], 1000), 1000);
        assert_eq!(offset(&["900000000", "1500000000", "9223372036854775807"], 0), 1_500_000_001);
    }
}
