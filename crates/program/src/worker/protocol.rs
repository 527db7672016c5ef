//! What the coordinator and a worker say to each other: one JSON value a line, over the worker's stdin.

use crate::plan::{CampaignPlan, InjectionRequest};
use anyhow::Result;
use models::CampaignSpec;
use results::{GoldenRunCost, InjectionRecord};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::backtrace::CodeLocation;
use tracer::kernel::{ContainmentLimits, VirtualCpuid};

/// All that a worker needs to run the program.
#[derive(Clone, Serialize, Deserialize)]
pub struct WorkerSetup {
    pub spec: CampaignSpec,
    pub program: SerializableOsString,
    /// As `NAME=value`.
    pub environment: Vec<SerializableOsString>,
    /// Results files, which the program must not see.
    pub hidden: Vec<SerializableOsString>,
    pub golden_timeout: Duration,
    /// To repeat an earlier survey, the conditions that it settled on.
    pub conditions: Option<GoldenRunConditions>,
    /// Where runs can be given limits.
    pub cgroups: Vec<sandbox::cgroup::CgroupDir>,
    /// How many share the machine's memory.
    pub workers: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GoldenRunConditions {
    pub cpuid: VirtualCpuid,
    pub limits: ContainmentLimits,
    /// The places outside the usual ones that the program writes to.
    pub writable: Vec<SerializableOsString>,
    pub timed: Option<TimedModeSettings>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TimedModeSettings {
    /// Why the clock is not used.
    pub reason: String,
    /// The program does not end as it should while the date stands still.
    pub date_moves: bool,
}

/// What the survey of the golden run found.
#[derive(Clone, Serialize, Deserialize)]
pub struct GoldenProfile {
    pub conditions: GoldenRunConditions,
    /// Not counted in timed mode.
    pub instructions: Option<u64>,
    /// How many calls a lasting fault may have to stop for.
    pub calls: u64,
    /// Of the exit status and the results, if they are the same to the byte every time.
    pub digest: Option<String>,
    /// Whether the number of instructions is the same every time.
    #[serde(rename = "repeats")]
    pub is_deterministic: bool,
    /// The program, its libraries and the files that it read.
    pub inputs: Vec<SerializableOsString>,
    /// Processor time under the clock at even steps through the instructions, the last being the end. In timed
    /// mode, the time of a run that is left alone and of one that stops at its system calls.
    #[serde(rename = "pace")]
    pub time_samples: Vec<Duration>,
    pub cost: GoldenRunCost,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerRequest {
    /// The first request. Without a golden run to go by, the worker surveys one.
    Prepare {
        setup: Box<WorkerSetup>,
        golden: Option<Box<GoldenProfile>>,
        core: usize,
    },
    Inject(InjectionRequest),
    /// Injects on the plain path, and explains.
    Replay(InjectionRequest),
    /// Serves one debugger on the socket that is the worker's stdout.
    Debug(InjectionRequest),
    /// Tries whether a sandbox and a traced process can be had, in place of `Prepare`.
    Probe,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerReply {
    /// The plan is empty unless the worker made the survey.
    Prepared(Box<(GoldenProfile, CampaignPlan)>),
    Injected(Box<InjectionReport>),
    /// What campaigns have to do without.
    Probed(Vec<String>),
    Done,
    Failed(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InjectionReport {
    /// Without its place in the code, which the coordinator looks up once for all workers.
    pub row: InjectionRecord,
    /// Where the fault struck. For a call, then where that was called from, and so on.
    pub frames: Vec<CodeLocation>,
    /// From the fault to the end, if all were counted.
    pub instructions: Option<u64>,
    pub differences: Vec<String>,
    /// Only a replay looks for these.
    pub divergences: Vec<RunDivergence>,
}

/// The first thing of its kind that a faulted run did otherwise than the golden one.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunDivergence {
    pub kind: String,
    /// The instructions since the fault.
    pub instructions_after: u64,
    pub frame: CodeLocation,
    pub description: String,
}

pub struct JsonLinesChannel(BufReader<UnixStream>);

impl JsonLinesChannel {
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
