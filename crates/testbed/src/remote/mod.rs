//! One run across several machines. Each has a stage of its own, with the nodes that are placed there.
//!
//! The controller has the workload and the results, and conducts the agents through its [`troupe`]. An [`agent`] starts,
//! watches and strikes its own nodes, and fires the [`rules`] that are about them alone. Whoever calls this has chosen
//! the machines, and provides a line to each and a [`Tunnel`] between them.

mod agent;
mod line;
mod losses;
mod member;
mod protocol;
mod rules;
mod troupe;

pub use crate::file::hosts::{Demand, Demands, Hosts};
pub use crate::supervisor::play_part;
pub use protocol::Part;

pub(crate) use agent::Understudy;
pub(crate) use protocol::{Call, Entry};
pub(crate) use rules::machine_of_rule;
pub(crate) use troupe::Troupe;

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

/// The number of the machine on which the user has started the run.
pub const CONTROLLER: usize = 0;

/// Carries frames between the machines' switches.
pub trait Tunnel: Send + Sync {
    /// Never waits.
    fn send(&self, machine: usize, host: usize, frame: &[u8]);
    /// Hands over each frame that comes, with the host that it is for, and never returns.
    fn receive(&self, deliver: &mut dyn FnMut(usize, &[u8]));
    /// So far, by the machine that they were for.
    fn sent(&self) -> BTreeMap<usize, Sent>;
    /// Of what the others say that they have sent to this machine.
    fn missed(&self, sent: &BTreeMap<usize, Sent>) -> Missed;
}

/// From one machine to another.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sent {
    pub frames: u64,
    /// The short spans of time in which there were any. They tell an outage from a burst that found a full queue.
    pub spans: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Missed {
    pub frames: u64,
    /// Each machine from which nothing got through for a time, and how long ago that first began.
    pub outages: Vec<(usize, Duration)>,
}

/// The machines of a run, as the controller has them.
pub struct Fleet {
    pub agents: Vec<Agent>,
    /// By the host's index in the layout.
    pub machine_of: Vec<usize>,
    /// The real ones, one way, by the machine that sends and then by the one that receives.
    pub delays: Vec<Vec<Duration>>,
    pub tunnel: Arc<dyn Tunnel>,
    /// For the results.
    pub notes: Vec<String>,
}

pub struct Agent {
    pub machine: usize,
    pub name: String,
    pub line: UnixStream,
    pub cores: f64,
    /// Available bytes.
    pub memory: u64,
}

/// What a stage is to the others.
pub(crate) enum Role {
    Alone,
    Controller(Troupe),
    Agent(Box<Understudy>),
}

impl Role {
    pub fn tunnel(&self) -> Option<Arc<dyn Tunnel>> {
        match self {
            Self::Alone => None,
            Self::Controller(troupe) => Some(troupe.tunnel.clone()),
            Self::Agent(understudy) => Some(understudy.tunnel.clone()),
        }
    }

    pub fn troupe(&self) -> Option<&Troupe> {
        if let Self::Controller(troupe) = self { Some(troupe) } else { None }
    }
}
