//! What the experiment's runner tells the workload when the final phase begins.

use std::time::Duration;
use tokio::time::Instant;

/// The state of the run at the start of its final phase, when the faults have been lifted.
#[derive(Clone)]
pub struct FinalPhaseRequest {
    /// The start of the measured time.
    pub origin: Instant,
    /// The length of the measured time.
    pub duration: Duration,
    /// The state of each node, by its index among the hosts.
    pub nodes: Vec<NodeEndState>,
}

/// The state of a node once the faults have been lifted.
#[derive(Clone)]
pub enum NodeEndState {
    /// The node is running, or is about to be started again.
    Running,
    /// The node is a spare that never joined.
    NeverStarted,
    /// The node went down at `since_s` of the measured time, and nothing will start it.
    Down { cause: NodeDownCause, since_s: f64 },
}

/// Why a node stays down at the end of a run.
#[derive(Clone)]
pub enum NodeDownCause {
    /// A fault without `for` ended the node.
    Killed,
    /// A fault took the node out of the service, and emptied its directory.
    Left,
    /// The node ended by itself with this exit status. It is excused if a fault hit it that a correct program need not
    /// survive, such as a bit flip or a full disk.
    Exited { status: i32, is_excused: bool },
}
