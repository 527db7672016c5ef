//! The workload's steps outside the measured time: preparing the targets before it, and reading their data after it.

use super::state::LoadGenerator;
use crate::driver::{FatalWorkloadSetupError, WorkloadOperationFamily, WorkloadProtocolDriver};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use results::service::ServiceEventRecord;
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// How long a service whose nodes are ready may take to give its first good answers.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a service may take, once the faults are lifted, before its data can be read.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Repeats `attempt` until it succeeds. Returns its last error once `limit` has passed, or at once if that is
/// permanent.
async fn retry_until_timeout<T>(limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(error) if start.elapsed() < limit && !error.is::<FatalWorkloadSetupError>() => {
                sleep(RETRY_INTERVAL).await
            }
            result => return result,
        }
    }
}

/// Makes one attempt at `work` on a connection to the node, within the driver's time limit. An error names the node.
async fn with_connection<D: WorkloadProtocolDriver, T>(
    generator: &LoadGenerator<D>,
    node: usize,
    work: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
) -> Result<T> {
    let attempt = async {
        let connection = generator.take_connection(node).await;
        let mut connection =
            connection.with_context(|| format!("cannot connect to {}", generator.context.address(node)))?;
        let result = work(&mut connection).await?;
        generator.return_connection(node, connection);
        Ok(result)
    };
    let result = timeout(D::SETUP_TIMEOUT, attempt).await;
    let result = result.unwrap_or_else(|_| Err(anyhow!("no answer within {:?}", D::SETUP_TIMEOUT)));
    result.with_context(|| generator.context.node_name(node).to_owned())
}

/// Has the driver prepare every target that runs from the start, and retries until all of them succeed.
pub async fn prepare_targets<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>) -> Result<()> {
    let LoadGenerator { driver, context, key_offset, .. } = generator;
    let members: Vec<_> = generator.targets.iter().copied().filter(|&node| context.control.is_member(node)).collect();
    let prepare =
        async |node| with_connection(generator, node, async |connection| driver.prepare(connection, node).await).await;
    let prepare_all = async || {
        driver.route(members[0]).await?;
        join_all(members.iter().copied().map(&prepare)).await.into_iter().collect::<Result<Vec<_>>>()
    };
    let notes = retry_until_timeout(STARTUP_TIMEOUT, prepare_all).await;
    let notes = notes.context("the workload gets no good answer even without a fault")?;
    // The targets run the same service, so their notes are alike.
    if let Some(note) = notes.into_iter().flatten().next() {
        context.recorder.note(note);
    }
    if *key_offset != 0 && context.mix != WorkloadOperationFamily::Requests {
        context.recorder.note(format!("In the service, {key_offset} is added to the workload's members and keys."));
    }
    Ok(())
}

/// Reads the union of the sets on the authoritative nodes, so a write has survived if any of those nodes has it.
async fn read_final_set<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    running: &[usize],
) -> Result<Vec<String>> {
    ensure!(!running.is_empty(), "no target is running");
    let driver = &generator.driver;
    let read =
        async |node| with_connection(generator, node, async |connection| driver.read_set(connection).await).await;
    let read_all = async || {
        let sets = join_all(driver.authoritative_nodes(running).await?.into_iter().map(&read)).await;
        Ok(sets.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    };
    retry_until_timeout(SETTLE_TIMEOUT, read_all).await
}

/// The members of the workload's set as they were read back after the run.
#[derive(Debug, Default, PartialEq)]
struct FinalSetContents {
    /// The numbers from this run, without the key offset.
    members: Vec<i64>,
    /// The members that are not numbers, which the workload cannot have written.
    malformed: BTreeSet<String>,
}

impl FinalSetContents {
    fn parse(members: Vec<String>, key_offset: i64) -> Self {
        let mut set = Self::default();
        for text in members {
            match text.parse::<i64>() {
                Ok(member) if member >= key_offset => set.members.push(member - key_offset),
                // An earlier run on the same external node added it.
                Ok(_) => {}
                Err(_) => drop(set.malformed.insert(text)),
            }
        }
        set
    }
}

/// Records the final members of the set, and the violations of the data's invariants. What cannot be read gets a note.
pub async fn read_final_state<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>, running: &[bool]) {
    let recorder = &generator.context.recorder;
    if generator.context.mix != WorkloadOperationFamily::SetAdditions {
        return;
    }
    let targets: Vec<_> = generator.targets.iter().copied().filter(|&node| running[node]).collect();
    let FinalSetContents { members, malformed } = match read_final_set(generator, &targets).await {
        Ok(members) => FinalSetContents::parse(members, generator.key_offset),
        Err(error) => return recorder.note(format!("Lost writes could not be counted: {error:#}.")),
    };
    match with_connection(generator, targets[0], async |connection| generator.driver.violations(connection).await).await
    {
        Ok(Some(violations)) => recorder.record(ServiceEventRecord::Violations(violations)),
        Ok(None) => {}
        Err(error) => recorder.note(format!("The data could not be checked: {error:#}.")),
    }
    if let Some(example) = malformed.first() {
        let example: String = example.chars().take(100).collect();
        recorder.note(format!(
            "The set has members that are not numbers, and that the workload never wrote: {} in all, such as {example:?}.",
            malformed.len()
        ));
    }
    recorder.record(ServiceEventRecord::FinalSetMembers(members));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_final_set_keeps_malformed_members_and_leaves_out_those_of_earlier_runs() {
        let set = FinalSetContents::parse(["1005", "7", "10\u{1}5", ""].map(String::from).into(), 1000);
        assert_eq!(set, FinalSetContents { members: vec![5], malformed: ["".into(), "10\u{1}5".into()].into() });
    }
}
