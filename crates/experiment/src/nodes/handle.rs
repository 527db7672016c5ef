//! One host of a run, and the state of its node.

use super::log_cap::NodeLogCap;
use super::log_tail::NodeLogTailAndExits;
use anyhow::Result;
use faults::NodeStatus;
use ipnet::IpNet;
use node::NodeAgentClient;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

/// Where a node is in its life cycle. The controller has a copy of it for each node on another machine.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeLifecycleState {
    pub is_running: bool,
    /// Whether the node has passed its readiness probe since it last started.
    pub is_ready: bool,
    /// Whether the node belongs to the service: it has started or joined, and has not left.
    pub is_member: bool,
    /// How many times the node has been started.
    pub generation: u64,
    /// How many faults hold the node paused.
    pub pause_count: u32,
    /// When the node last left the service, in seconds of measured time.
    pub left_at_s: f64,
    /// When the node last ended, in seconds of measured time.
    pub ended_at_s: f64,
    /// The status with which the node last ended, as a shell would give it.
    pub exit_status: i32,
    pub was_ended_by_fault: bool,
    /// When the node was last started, unless that was before the measured time.
    #[serde(skip)]
    pub restarted_at: Option<Instant>,
    /// How many of the node's restarts in a row have failed.
    pub failed_starts: u32,
    /// Whether the node's restart policy, or its manager, is about to start it.
    pub will_restart: bool,
    /// Whether a fault has started the node with a configuration that is meant to be wrong.
    pub may_fail_to_start: bool,
    /// The last time that something else started the node while a fault was keeping it down.
    pub unexpected_restart: Option<UnexpectedRestart>,
    /// For how long an external node ran after its latest restart before faults on its links and resources acted again.
    pub lapse_after_restart: Option<FaultLapse>,
    /// Whether the group's `setup` commands have run in the node's current directory.
    pub(super) is_set_up: bool,
    /// The terms on which a fault is ending the node, while one is.
    pub(super) termination: Option<PendingNodeKill>,
    /// Whether a log line has matched the `ready` pattern since the node last started.
    pub(super) has_logged_ready: bool,
}

/// A start of an external node that no fault and no policy of the experiment asked for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct UnexpectedRestart {
    /// The node's generation after that start.
    pub generation: u64,
    /// When the node was started, in seconds of measured time.
    pub time_s: f64,
}

/// The time between the restart of an external node and the moment when faultload had attached to it again.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FaultLapse {
    /// When the node restarted, in seconds of measured time.
    pub start_s: f64,
    /// When faults acted on the node again, in seconds of measured time.
    pub end_s: f64,
}

/// The terms on which a fault is ending a node.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct PendingNodeKill {
    /// Whether the node's restart policy may bring it back.
    pub may_restart: bool,
}

impl NodeLifecycleState {
    /// Whether a fault has begun to end the node.
    pub fn is_terminating(&self) -> bool {
        self.termination.is_some()
    }

    /// Whether the node has done its work and ended with success.
    pub fn has_completed(&self) -> bool {
        self.is_set_up && !self.is_running && self.exit_status == 0
    }

    /// The part of the state that faults see.
    pub fn status(&self) -> NodeStatus {
        let Self { is_running, is_member, generation, left_at_s, .. } = *self;
        NodeStatus { is_running, is_terminating: self.is_terminating(), is_member, generation, left_at_s }
    }
}

/// One host of a run: the connection to its node agent, and what is known of its node.
pub struct NodeHandle {
    /// The host's index in the layout.
    pub index: usize,
    pub name: Arc<str>,
    pub agent: NodeAgentClient,
    pub state: watch::Sender<NodeLifecycleState>,
    /// The addresses that an external node has in its own networks.
    pub addresses: RefCell<Vec<IpNet>>,
    /// The lock that is held while a fault or a restart policy ends or starts the node. It keeps a node from starting
    /// between the kill and the loss of data of a `power-loss`, for example.
    pub lifecycle_lock: Mutex<()>,
    /// The lock that is held while a fault starts the node. A `churn` does that without the node's `lifecycle_lock`.
    pub start_lock: Mutex<()>,
    pub(super) log_tail: RefCell<NodeLogTailAndExits>,
    pub(super) log_cap: RefCell<NodeLogCap>,
    /// The latest count of each log sensor whose sample waits until the lines that arrived together have been handled.
    pub deferred_log_counts: RefCell<BTreeMap<String, f64>>,
}

impl NodeHandle {
    pub fn new(index: usize, name: &str, agent: NodeAgentClient, host_count: usize) -> Self {
        Self {
            index,
            name: name.into(),
            agent,
            state: watch::Sender::default(),
            addresses: RefCell::default(),
            lifecycle_lock: Mutex::default(),
            start_lock: Mutex::default(),
            log_tail: RefCell::default(),
            log_cap: NodeLogCap::new(host_count).into(),
            deferred_log_counts: RefCell::default(),
        }
    }

    pub fn current_state(&self) -> NodeLifecycleState {
        *self.state.borrow()
    }

    pub async fn wait_for_state(&self, condition: impl FnMut(&NodeLifecycleState) -> bool) {
        // Waiting fails only without a sender, and `self` holds that.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Waits until the node is down, or has been started again since it had this generation.
    pub async fn wait_for_exit(&self, generation: u64) {
        self.wait_for_state(|state| !state.is_running || state.generation != generation).await
    }

    /// Sends a signal to all the node's processes, and returns a count such as "3 processes".
    pub async fn signal(&self, signal: i32) -> Result<String> {
        let count = self.agent.signal(signal).await?;
        Ok(format!("{count} process{}", if count == 1 { "" } else { "es" }))
    }

    /// Builds a sentence from the node's name and `predicate`, and appends the end of the node's log.
    pub fn message_with_log(&self, predicate: &str) -> String {
        format!("{} {predicate}; {}", self.name, self.log_tail.borrow().format_tail())
    }
}
