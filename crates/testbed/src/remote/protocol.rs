//! What the controller and an agent say to each other: one JSON value a line. Hosts are known by their index, and
//! times are seconds on the sender's stage.

use super::Sent;
use crate::director::{Act, State};
use crate::faults::Step;

use crate::network::Rule;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// The first line: all that an agent needs to set up its own stage.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
    pub(crate) directory: PathBuf,
    pub(crate) variant: String,
    pub(crate) vars: BTreeMap<String, String>,
    pub(crate) seed: u64,
    pub(crate) is_controlled: bool,
    pub(crate) machine: usize,
    pub(crate) machine_of: Vec<usize>,
    /// From this machine to each.
    pub(crate) delays: Vec<Duration>,
}

#[derive(Serialize, Deserialize)]
pub enum Cue {
    /// With the number that its reply is to have.
    Call(u64, Call),
    Act(Act),
    /// The first fault has, somewhere.
    Fired,
    /// The run is over, perhaps before its time. No rule is to fire, or to complain that it has not.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Gives the stage's age and the date, in seconds.
    Clock,
    /// Does nothing, but all that is due comes before its reply.
    Report,
    /// Starts a node, and answers when that is ready.
    BringUp(usize),
    RunPreludes,
    StartSensors,
    /// The measured time is to begin at this age.
    Begin(f64),
    /// For a hit, known by its firing and its number in that. Gives the evidence.
    Perform {
        host: usize,
        name: (u64, usize),
        step: Box<Step>,
    },
    /// For the switch. Gives how many frames the rule's paths have had.
    SetRule((u64, usize), Option<Rule>),
    /// Answers when all faults are over, and the nodes are back.
    Finish,
    /// Sends some of what has been kept on the machine, and gives whether there is more.
    Fetch,
    /// These two are for the tunnel.
    Sent,
    Missed(BTreeMap<usize, Sent>),
}

/// An agent's line is a list of these.
#[derive(Serialize, Deserialize)]
pub enum Entry {
    Reply(u64, Result<serde_json::Value, String>),
    State(usize, State),
    Sample(f64, usize, String, Option<f64>),
    Log(f64, usize, String),
    /// A line that a rule is waiting for.
    Heard(usize, String),
    /// Of a firing of its own. Its times count from the start of the measured time, which is the same everywhere.
    Hit(Box<results::service::Fault>),
    Note(String, bool),
    News(String),
    /// A node has failed at this moment of the measured time, and the run cannot go on unless a fault came before that.
    EarlyEnd(f64, String),
    /// The run cannot go on.
    Failed(String),
}
