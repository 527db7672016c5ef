//! What the controller and a remote agent say to each other. Hosts are identified by their index in the layout.

use crate::file::PortableExperimentVariant;
use crate::nodes::NodeLifecycleState;
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use faults::{HostFaultFiringId, PlannedHostFault, ServiceFaultSpec};
use network::{LinkFaultRule, TunnelSentFrameCount};
use results::service::{NoteEffect, ServiceFaultRecord};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

/// The controller's first message to a remote agent: all that the agent needs to set up its part of a run.
#[derive(Serialize, Deserialize)]
pub struct AgentAssignment {
    pub(crate) variant: PortableExperimentVariant,
    pub(crate) seed: u64,
    pub(crate) has_control_api: bool,
    /// The number of the agent's own machine.
    pub(crate) machine: usize,
    /// The number of the machine that each host is on.
    pub(crate) placement: Vec<usize>,
    /// The real one-way delay from the agent's machine to each machine.
    pub(crate) delays: Vec<Duration>,
}

/// A message from the controller to a remote agent, after its assignment.
#[derive(Serialize, Deserialize)]
pub enum ControllerMessage {
    /// A request, with the id that its reply is to carry.
    Request(u64, RemoteAgentRequest),
    EnterPhase(ServiceRunPhase),
    /// The first fault of the run has fired, on any machine.
    FirstFaultFired,
    /// The run is over, perhaps early. No fault is to fire any more, or to be reported for not having fired.
    Stop,
}

/// One of the two steps of a fault on a host: applying it or undoing it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ApplyOrUndo {
    Apply,
    Undo,
}

/// Something that the controller asks a remote agent to do, and waits for.
#[derive(Serialize, Deserialize)]
pub enum RemoteAgentRequest {
    /// Replies with a [`AgentClockReading`].
    ReadClock,
    /// Does nothing, but all pending reports are sent before the reply.
    Flush,
    /// Starts a node at the beginning of the run, and replies when the node is ready.
    StartNode(usize),
    /// Starts a node on behalf of a fault that has hit another host, and replies at once with the evidence.
    StartNodeForFault {
        host: usize,
        may_fail: bool,
    },
    /// Runs the `before_workload` commands of this node.
    RunBeforeWorkload(usize),
    RunBeforeRunCommands,
    StartSensors,
    /// Makes the measured time begin when the agent's uptime has this value.
    StartMeasurement {
        uptime_s: f64,
    },
    /// Applies or undoes one hit of a fault, and replies with the evidence.
    ExecuteStep {
        id: HostFaultFiringId,
        fault: Box<ServiceFaultSpec>,
        hit: PlannedHostFault,
        step: ApplyOrUndo,
    },
    /// Adds a rule to the agent's switch, or with `None` removes it. Replies with its paths' count of frames.
    SetLinkRule(HostFaultFiringId, Option<LinkFaultRule>),
    /// Replies when the agent's own faults are over, and its nodes are back.
    Finish,
    /// Runs the `verify` commands of this node, and replies with how each has ended.
    RunVerify(usize),
    /// Sends a page of the samples and logs that were kept on the agent's machine, and replies whether there are more.
    FetchSpooled,
    /// Replies with the frames that the agent's tunnel has sent to each machine.
    CountSentFrames,
    /// Replies with the frames that the agent's tunnel has missed, given those that each machine has sent to it.
    CountLostFrames(BTreeMap<usize, TunnelSentFrameCount>),
}

/// Something that a remote agent tells the controller. Each line from an agent holds a list of these. The frequent
/// variants are tuples, which are shorter in JSON.
#[derive(Serialize, Deserialize)]
pub enum AgentToControllerMessage {
    /// The outcome of the request with this id.
    Reply(u64, Result<serde_json::Value, String>),
    /// The new state of a node.
    NodeState(usize, NodeLifecycleState),
    /// A sensor's sample: the agent's uptime in seconds, the node, the sensor's name and the value.
    Sample(f64, usize, String, Option<f64>),
    /// A line of a log: the agent's uptime in seconds, the node and the text.
    Log(f64, usize, String),
    /// A line of a node's log that a trigger on the controller is waiting for.
    MatchedLogLine(usize, String),
    /// The row of a fault that the agent has fired itself. Its times are measured times, which all machines share.
    FaultRow(Box<ServiceFaultRecord>),
    /// A note for the results, which fails the run if `fails` is set.
    Note { text: String, effect: NoteEffect },
    /// A line for the terminal.
    Announcement(String),
    /// A node has failed at this point of the measured time. The run cannot go on, unless a fault came before that.
    EarlyExit { time_s: f64, message: String },
    /// The run cannot go on, for this reason.
    Failed(String),
}

/// One machine's clocks at one moment.
#[derive(Serialize, Deserialize)]
pub struct AgentClockReading {
    /// The seconds since the run began on that machine.
    pub uptime_s: f64,
    pub unix_time_s: f64,
}

impl AgentClockReading {
    pub fn now(run: &ExperimentRunContext) -> Self {
        let uptime_s = run.clock.uptime_s();
        Self { uptime_s, unix_time_s: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() }
    }
}
