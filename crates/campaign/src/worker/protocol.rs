//! What the coordinator and a worker say to each other: one JSON value a line, over the worker's stdin.

use crate::kernel::{Cpuid, Limits};
use crate::plan::{Order, Plan};
use crate::stacks::Frame;
use crate::{Spec, Text};
use anyhow::Result;
use results::{Cost, Injection};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// All that a worker needs to run the program.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub spec: Spec,
    pub program: Text,
    /// As `NAME=value`.
    pub environment: Vec<Text>,
    /// Results files, which the program must not see.
    pub hidden: Vec<Text>,
    pub golden_timeout: Duration,
    /// To repeat an earlier survey, the conditions that it settled on.
    pub conditions: Option<Conditions>,
    /// Where runs can be given limits.
    pub cgroups: Vec<sandbox::cgroup::Home>,
    /// How many share the machine's memory.
    pub workers: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Conditions {
    pub cpuid: Cpuid,
    pub limits: Limits,
    /// The places outside the usual ones that the program writes to.
    pub writable: Vec<Text>,
    pub timed: Option<Timed>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Timed {
    /// Why the clock is not used.
    pub reason: String,
    /// The program does not end as it should while the date stands still.
    pub date_moves: bool,
}

/// What the survey of the golden run found.
#[derive(Clone, Serialize, Deserialize)]
pub struct Golden {
    pub conditions: Conditions,
    /// Not counted in timed mode.
    pub instructions: Option<u64>,
    /// How many calls a lasting fault may have to stop for.
    pub calls: u64,
    /// Of the exit status and the results, if they are the same to the byte every time.
    pub digest: Option<String>,
    /// Whether the number of instructions is the same every time.
    pub repeats: bool,
    /// The program, its libraries and the files that it read.
    pub inputs: Vec<Text>,
    /// Processor time under the clock at even steps through the instructions, the last being the end. In timed
    /// mode, the time of a run that is left alone and of one that stops at its system calls.
    pub pace: Vec<Duration>,
    pub cost: Cost,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first request. Without a golden run to go by, the worker surveys one.
    Prepare {
        setup: Box<Setup>,
        golden: Option<Box<Golden>>,
        core: usize,
    },
    Inject(Order),
    /// Injects on the plain path, and explains.
    Replay(Order),
    /// Serves one debugger on the socket that is the worker's stdout.
    Debug(Order),
    /// Tries whether a sandbox and a traced process can be had, in place of `Prepare`.
    Probe,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The plan is empty unless the worker made the survey.
    Prepared(Box<(Golden, Plan)>),
    Injected(Box<Report>),
    /// What campaigns have to do without.
    Probed(Vec<String>),
    Done,
    Failed(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    /// Without its place in the code, which the coordinator looks up once for all workers.
    pub row: Injection,
    /// Where the fault struck. For a call, then where that was called from, and so on.
    pub frames: Vec<Frame>,
    /// From the fault to the end, if all were counted.
    pub instructions: Option<u64>,
    pub differences: Vec<String>,
    /// Only a replay looks for these.
    pub spread: Vec<Divergence>,
}

/// The first thing of its kind that a faulted run did otherwise than the golden one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Divergence {
    pub kind: String,
    /// The instructions since the fault.
    pub after: u64,
    pub frame: Frame,
    pub what: String,
}

pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        Ok(self.0.get_mut().write_all(&line)?)
    }

    /// `None` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        Ok(if self.0.read_line(&mut line)? == 0 { None } else { Some(serde_json::from_str(&line)?) })
    }
}
