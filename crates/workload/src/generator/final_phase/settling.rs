//! Reads every target in rounds, until the service has settled or its time is up.

use super::probes::{FinalPhaseProber, snapshot_contents};
use crate::check_keys::WorkloadOperationFamily;
use crate::control::SettlingProgress;
use crate::driver::WorkloadProtocolDriver;
use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use results::service::{FinalOperationRecord, NodeWorkloadData, StoredWorkloadValue};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// The wait after the first round. It doubles with each round.
const FIRST_INTERVAL: Duration = Duration::from_millis(50);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// The fewest rounds after which the time can be up. Registers are written only in the second, and a stall of this
/// machine must not leave a service with a single chance.
const MIN_ROUNDS: u32 = 2;
/// After this many failed reads in a row, what a node gave earlier no longer stands for it.
const MAX_FAILED_READS: u32 = 2;

/// What the final phase has seen so far of one target that should answer.
#[derive(Default)]
pub struct FinalTargetObservation {
    pub node: usize,
    /// The node's latest data, with the measured time at which it was read.
    pub read: Option<(NodeWorkloadData, f64)>,
    /// The error of the latest read, if that failed.
    pub error: Option<String>,
    pub has_taken_write: bool,
    /// The reads of lists, accounts or a counter that gave the latest data. Only these join the history, so that a long
    /// wait does not fill it with copies.
    snapshot: Vec<FinalOperationRecord>,
    failed_reads: u32,
    /// How many of the workload's distinct requests the node has answered.
    answered_requests: u64,
}

/// Whether the service has been seen to take a write since the faults were lifted.
#[derive(PartialEq)]
pub enum FinalWriteState {
    NotTried,
    /// No target has taken a write; holds the latest error.
    Refused(String),
    /// A target has taken a write, or the workload makes none.
    Taken,
}

/// The state of the wait for a service to answer on every target, take writes, agree, and hold all that it acknowledged.
pub struct ServiceSettlingWait<'a, D: WorkloadProtocolDriver> {
    prober: FinalPhaseProber<'a, D>,
    pub targets: Vec<FinalTargetObservation>,
    pub write: FinalWriteState,
    /// Why the driver could not tell, in the latest round, which nodes speak for the service.
    pub role_error: Option<String>,
}

impl<'a, D: WorkloadProtocolDriver> ServiceSettlingWait<'a, D> {
    /// Reads `nodes` again and again, until the service has settled or `settle` has passed.
    pub async fn run(prober: FinalPhaseProber<'a, D>, nodes: &[usize], settle: Duration) -> Result<Self> {
        let context = &prober.generator.context;
        let is_write_needed = context.mix != WorkloadOperationFamily::Requests
            && !context.recorder.has_written_since_last_fault().await?;
        let mut wait = Self {
            prober,
            targets: nodes.iter().map(|&node| FinalTargetObservation { node, ..Default::default() }).collect(),
            write: if is_write_needed { FinalWriteState::NotTried } else { FinalWriteState::Taken },
            role_error: None,
        };
        let deadline = Instant::now() + settle;
        let time_left = || deadline.saturating_duration_since(Instant::now());
        let mut interval = FIRST_INTERVAL;
        for round in (1..).take_while(|_| !nodes.is_empty()) {
            wait.try_writes().await;
            wait.read_all(settle).await;
            let Some(reason) = wait.reason_to_wait() else { break };
            if round >= MIN_ROUNDS && time_left().is_zero() {
                break;
            }
            context.control.set_settling(&context.name, Some(SettlingProgress { reason, deadline }));
            sleep(interval.min(time_left())).await;
            interval = MAX_INTERVAL.min(2 * interval);
        }
        context.control.set_settling(&context.name, None);
        for target in wait.targets.iter().filter(|target| target.read.is_some()) {
            target.snapshot.iter().for_each(|read| wait.prober.record(read));
        }
        Ok(wait)
    }

    fn mix(&self) -> WorkloadOperationFamily {
        self.prober.generator.context.mix
    }

    /// Tries a write through each target until one is taken. It also tries one on each node whose set cannot be read,
    /// which tells a node that answers nothing from a read that cannot finish.
    async fn try_writes(&mut self) {
        let is_set = self.mix() == WorkloadOperationFamily::SetAdditions;
        // A write would cover up what a register has lost, so the registers are read first.
        let may_write = is_set || self.targets.iter().all(|target| target.read.is_some());
        let is_needed = may_write && self.write != FinalWriteState::Taken;
        let prober = &self.prober;
        let driver = &prober.generator.driver;
        let try_write = async |target: &mut FinalTargetObservation| {
            let is_in_doubt = is_set && target.error.is_some() && !target.has_taken_write;
            if !is_needed && !is_in_doubt {
                return None;
            }
            let node = match driver.route(target.node).await {
                Ok(node) if is_needed || node == target.node => node,
                Ok(_) => return None,
                Err(error) => return Some(Err(anyhow!(error))),
            };
            let outcome = prober.write(node).await;
            match outcome {
                Ok(()) => target.has_taken_write |= node == target.node,
                Err(_) => driver.on_failure(node),
            }
            Some(outcome)
        };
        for outcome in join_all(self.targets.iter_mut().map(&try_write)).await.into_iter().flatten() {
            match outcome {
                _ if self.write == FinalWriteState::Taken => {}
                Ok(()) => self.write = FinalWriteState::Taken,
                Err(error) => self.write = FinalWriteState::Refused(format!("{error:#}")),
            }
        }
    }

    /// Reads every target once. A large set may take half of `settle`.
    async fn read_all(&mut self, settle: Duration) {
        let (prober, mix) = (&self.prober, self.mix());
        let driver = &prober.generator.driver;
        let nodes: Vec<_> = self.targets.iter().map(|target| target.node).collect();
        let authoritative = timeout(prober.call_limit(), driver.authoritative_nodes(&nodes)).await;
        let authoritative = authoritative.unwrap_or_else(|_| Err(anyhow!("the nodes do not say what their roles are")));
        self.role_error = authoritative.as_ref().err().map(|error| format!("{error:#}"));
        let authoritative = authoritative.unwrap_or_default();

        let read_data = async |target: &mut FinalTargetObservation| match mix {
            WorkloadOperationFamily::SetAdditions => {
                prober.read_set(target.node, prober.call_limit().max(settle / 2)).await
            }
            WorkloadOperationFamily::Registers { .. } => {
                prober.read_registers(target.node, authoritative.contains(&target.node)).await
            }
            WorkloadOperationFamily::ListTransactions { .. }
            | WorkloadOperationFamily::BankTransfers { .. }
            | WorkloadOperationFamily::CounterIncrements => {
                let reads = prober.read_snapshot(target.node).await?;
                let contents = snapshot_contents(&reads);
                target.snapshot = if authoritative.contains(&target.node) { reads } else { Vec::new() };
                Ok(contents)
            }
            WorkloadOperationFamily::QueueMessages { count } => {
                prober.drain_queues(target.node, count, prober.call_limit().max(settle / 2)).await
            }
            WorkloadOperationFamily::Requests => {
                while target.answered_requests < driver.distinct_requests() {
                    prober.request(target.node, target.answered_requests).await?;
                    target.answered_requests += 1;
                }
                Ok(NodeWorkloadData::None)
            }
        };
        let observe = async |target: &mut FinalTargetObservation| match read_data(target).await {
            Ok(data) => (target.read, target.error, target.failed_reads) = (Some((data, prober.now_s())), None, 0),
            Err(error) => {
                target.error = Some(format!("{error:#}"));
                target.failed_reads += 1;
                target.read.take_if(|_| target.failed_reads >= MAX_FAILED_READS);
            }
        };
        join_all(self.targets.iter_mut().map(&observe)).await;
    }

    /// Says why the service has not settled yet, or returns `None` if it has.
    fn reason_to_wait(&self) -> Option<String> {
        let context = &self.prober.generator.context;
        // Peers may be cut off from a peer-to-peer system for good, and the system still answers.
        if D::SKIPS_DOWN_NODES {
            return self.targets.iter().all(|target| target.error.is_some()).then(|| "no node answers".into());
        }
        if let Some(target) = self.targets.iter().find(|target| target.error.is_some()) {
            return Some(format!("{} does not answer", self.prober.generator.pools[target.node].name));
        }
        let reads: Vec<_> = self.targets.iter().filter_map(|target| Some(&target.read.as_ref()?.0)).collect();
        let is_missing = |&value: &i64| !reads.iter().any(|read| holds(read, value));
        let snapshots = self.targets.iter().flat_map(|target| &target.snapshot);
        let reason = if self.write != FinalWriteState::Taken {
            "no target has taken a write"
        } else if self.role_error.is_some() {
            "the targets' roles are unclear"
        } else if self.prober.acknowledged.borrow().iter().any(is_missing)
            || !self.prober.generator.expected.borrow().is_met_by(snapshots)
        {
            "acknowledged writes are missing"
        } else if context.keys.replicated != Some(false) && !reads.windows(2).all(|pair| agree(pair[0], pair[1])) {
            "the replicas disagree"
        } else {
            return None;
        };
        Some(reason.into())
    }
}

/// Whether two nodes have the same data. A member that one of them has twice is a violation that no wait mends.
fn agree(one: &NodeWorkloadData, other: &NodeWorkloadData) -> bool {
    match (one, other) {
        (NodeWorkloadData::Set(one), NodeWorkloadData::Set(other)) => {
            one.chunk_by(PartialEq::eq).map(<[_]>::first).eq(other.chunk_by(PartialEq::eq).map(<[_]>::first))
        }
        _ => one == other,
    }
}

/// Whether a node's data accounts for an acknowledged value. What registers must hold is left to the history's check.
fn holds(data: &NodeWorkloadData, value: i64) -> bool {
    match data {
        NodeWorkloadData::Set(members) => members.binary_search(&StoredWorkloadValue::Number(value)).is_ok(),
        NodeWorkloadData::None | NodeWorkloadData::Registers(_) => true,
    }
}
