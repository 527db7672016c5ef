//! The operations that a running experiment offers to faults.

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use network::{LinkConditions, LinkFaultRule};
use node::NodeAgentClient;
use node::protocol::NodeAgentJob;
use proxy::ProxyEngineHandle;
use results::service::ExperimentRecorderHandle;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{sleep, timeout};
use workload::WorkloadControl;

/// How long an undo or a repair command may keep running after the measured time has ended.
const POST_RUN_TIMEOUT: Duration = Duration::from_secs(60);
/// How soon after a job has failed its node must end for the two to count as killed together.
const SHARED_DEATH_WINDOW: Duration = Duration::from_secs(2);
/// The most characters of a job's output that are kept as evidence.
const MAX_EVIDENCE_CHARS: usize = 300;

/// Identifies what one firing of a fault does to one host.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostFaultFiringId {
    /// The number of the firing in the run, which is the `id` of the `faults` view.
    pub firing: u64,
    /// The position of the host among those that the firing hits.
    pub index: usize,
}

/// The part of a node's current state that faults depend on.
#[derive(Clone, Copy, Default)]
pub struct NodeStatus {
    pub is_running: bool,
    /// Whether a fault has begun to end the node.
    pub is_terminating: bool,
    /// Whether the node belongs to the service: it has started or joined, and has not left.
    pub is_member: bool,
    /// How many times the node has been started.
    pub generation: u64,
    /// When the node last left the service, in seconds of measured time.
    pub left_at_s: f64,
}

/// The primitives from which faults are built. A running experiment implements them.
///
/// Hosts are identified by their index in the [layout](Self::layout). A method that acts on a node must be called on
/// the machine that runs the node, unless it says otherwise.
#[async_trait(?Send)]
pub trait ServiceFaultPrimitives {
    fn layout(&self) -> &ExperimentHostList;

    /// The recorder of the run's results, for notes to the reader.
    fn recorder(&self) -> &ExperimentRecorderHandle;

    /// The switches of the running workload, such as its rate.
    fn workload(&self) -> &WorkloadControl;

    /// The port that the workload sends to, if there is a workload whose protocol the proxy speaks.
    fn workload_port(&self) -> Option<u16>;

    /// The current state of a node on any machine.
    fn node_status(&self, host: usize) -> NodeStatus;

    /// The agent that takes requests and runs jobs inside a host's namespaces.
    fn node_agent(&self, host: usize) -> &NodeAgentClient;

    /// The addresses that an external node has in its own networks, apart from the one in the layout.
    fn external_addresses(&self, host: usize) -> Vec<IpAddr>;

    /// The fault proxies in front of a host's ports. Fails if the host has none.
    fn proxies(&self, host: usize) -> Result<&ProxyEngineHandle>;

    /// The conditions that now hold on the path from one host to another. Fails if the network is not emulated.
    fn link_conditions(&self, path: (usize, usize)) -> Result<LinkConditions>;

    /// Adds a rule to the emulated network of every machine, or removes it. Returns how many frames the rule's paths
    /// have carried since the run began.
    async fn set_link_rule(&self, id: HostFaultFiringId, rule: &LinkFaultRule, is_active: bool) -> Result<u64>;

    /// Starts a node on any machine, unless it is running, and returns the evidence. It does not wait until the node
    /// is ready. With `may_fail`, a node that does not come up does not fail the run.
    async fn start_node(&self, host: usize, may_fail: bool) -> Result<String>;

    /// Kills a node's processes, after `SIGTERM` and a wait if there is a `grace`, and returns the evidence. With
    /// `may_restart`, the node's restart policy then applies.
    async fn terminate_node(&self, host: usize, grace: Option<Duration>, may_restart: bool) -> Result<String>;

    /// Takes a node that has ended out of the service, and empties its directory.
    async fn decommission_node(&self, host: usize) -> Result<()>;

    /// Sends a signal to all of a node's processes, and returns a count such as "3 processes".
    async fn signal_node(&self, host: usize, signal: i32) -> Result<String>;

    /// Adds to the number of faults that hold a node paused, and returns the new number.
    fn adjust_pause_count(&self, host: usize, change: i32) -> u32;

    /// Waits until a node is down, or has been started again since it had this generation.
    async fn wait_for_exit(&self, host: usize, generation: u64);

    /// Waits until a node is running in another generation than this one.
    async fn wait_for_restart(&self, host: usize, generation: u64);

    /// Waits until the measured time is over and the last operations have been answered.
    async fn wait_for_end_of_run(&self);
}

/// A running experiment as one hit of a fault sees it: the run, and the host that is hit.
#[derive(Clone)]
pub struct HostFaultContext {
    pub run: Rc<dyn ServiceFaultPrimitives>,
    pub host: usize,
    pub id: HostFaultFiringId,
    /// The state of the node just before the fault was applied.
    pub status_before: NodeStatus,
}

impl HostFaultContext {
    pub fn new(run: Rc<dyn ServiceFaultPrimitives>, host: usize, id: HostFaultFiringId) -> Self {
        Self { status_before: run.node_status(host), run, host, id }
    }

    pub fn node_name(&self) -> &str {
        &self.run.layout().hosts[self.host].name
    }

    pub fn status(&self) -> NodeStatus {
        self.run.node_status(self.host)
    }

    pub fn agent(&self) -> &NodeAgentClient {
        self.run.node_agent(self.host)
    }

    /// Whether the node has been running at any time since the fault was applied.
    pub fn has_node_run(&self) -> bool {
        self.status_before.is_running || self.status().generation != self.status_before.generation
    }

    /// Whether the node has run without a break since the fault was applied, and no fault is ending it.
    pub fn has_node_survived(&self) -> bool {
        let status = self.status();
        status.is_running && !status.is_terminating && status.generation == self.status_before.generation
    }

    /// Starts the node unless it is running, and returns the evidence.
    pub async fn start_node(&self) -> Result<String> {
        self.run.start_node(self.host, false).await
    }

    /// Ends the node as [`ServiceFaultPrimitives::terminate_node`] does. Fails if another fault is ending it, which
    /// happens when a remote agent and the controller have chosen the node at the same moment.
    pub async fn end_node(&self, grace: Option<Duration>, may_restart: bool) -> Result<String> {
        ensure!(!self.status().is_terminating, "another fault has just ended it");
        ensure!(self.status().is_running, "it is not running");
        self.run.terminate_node(self.host, grace, may_restart).await
    }

    /// Runs a job on the host, and returns the last line of its output. Fails if the job outlasts the run for long.
    pub async fn run_job(&self, job: NodeAgentJob) -> Result<String> {
        let deadline = async {
            self.run.wait_for_end_of_run().await;
            sleep(POST_RUN_TIMEOUT).await
        };
        tokio::select! {
            output = self.agent().spawn_job(job).wait() => Ok(last_line(&output?)),
            () = deadline => bail!("it was still running {POST_RUN_TIMEOUT:?} after the end of the run"),
        }
    }

    /// Turns a step's failure into empty evidence if the node has died meanwhile. A signal then finds no process, and a
    /// job in the node's cgroup can be killed too: by systemd, or by the kernel if the node frees too little memory.
    pub async fn excuse_if_node_died(&self, outcome: Result<String>) -> Result<String> {
        if outcome.is_ok() || !self.status_before.is_running {
            return outcome;
        }
        let exit = self.run.wait_for_exit(self.host, self.status_before.generation);
        if timeout(SHARED_DEATH_WINDOW, exit).await.is_ok() { Ok(String::new()) } else { outcome }
    }
}

/// The last line of a successful job's output, which serves as its evidence.
pub fn last_line(output: &str) -> String {
    output.lines().next_back().unwrap_or("exit 0").chars().take(MAX_EVIDENCE_CHARS).collect()
}
