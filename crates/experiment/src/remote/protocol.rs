//! What the controller and an agent say to each other: one JSON value a line. Hosts are known by their index, and
//! times are seconds on the sender's stage.

use super::SentFrameCount;
use crate::faults::FaultStep;
use crate::runner::{NodeState, RunPhase};

use network::LinkFaultRule;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// The first line: all that an agent needs to set up its own stage.
#[derive(Serialize, Deserialize)]
pub struct AgentAssignment {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
    pub(crate) directory: PathBuf,
    pub(crate) variant: String,
    pub(crate) vars: BTreeMap<String, String>,
    pub(crate) seed: u64,
    pub(crate) has_control_api: bool,
    pub(crate) machine: usize,
    pub(crate) placement: Vec<usize>,
    /// From this machine to each.
    pub(crate) delays: Vec<Duration>,
}

#[derive(Serialize, Deserialize)]
pub enum ControllerMessage {
    /// With the number that its reply is to have.
    Request(u64, RemoteAgentRequest),
    EnterPhase(RunPhase),
    /// The first fault has, somewhere.
    FirstFaultFired,
    /// The run is over, perhaps before its time. No rule is to fire, or to complain that it has not.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum RemoteAgentRequest {
    /// Gives the stage's age and the date, in seconds.
    ReadClock,
    /// Does nothing, but all that is due comes before its reply.
    Flush,
    /// Starts a node, and answers when that is ready.
    StartNode(usize),
    RunBeforeRunCommands,
    StartSensors,
    /// The measured time is to begin at this age.
    StartMeasurement(f64),
    /// For a hit, known by its firing and its number in that. Gives the evidence.
    ExecuteStep {
        host: usize,
        name: (u64, usize),
        step: Box<FaultStep>,
    },
    /// For the switch. Gives how many frames the rule's paths have had.
    SetLinkRule((u64, usize), Option<LinkFaultRule>),
    /// Answers when all faults are over, and the nodes are back.
    Finish,
    /// Sends some of what has been kept on the machine, and gives whether there is more.
    FetchSpooled,
    /// These two are for the tunnel.
    CountSentFrames,
    CountLostFrames(BTreeMap<usize, SentFrameCount>),
}

/// An agent's line is a list of these.
#[derive(Serialize, Deserialize)]
pub enum AgentReport {
    Reply(u64, Result<serde_json::Value, String>),
    NodeState(usize, NodeState),
    Sample(f64, usize, String, Option<f64>),
    Log(f64, usize, String),
    /// A line that a rule is waiting for.
    MatchedLogLine(usize, String),
    /// Of a firing of its own. Its times count from the start of the measured time, which is the same everywhere.
    FaultRow(Box<results::service::FaultRecord>),
    Note(String, bool),
    Announcement(String),
    /// A node has failed at this moment of the measured time, and the run cannot go on unless a fault came before that.
    EarlyExit(f64, String),
    /// The run cannot go on.
    Failed(String),
}
