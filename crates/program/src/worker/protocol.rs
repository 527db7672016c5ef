//! The messages between the coordinator and a worker process. They travel as JSON lines over a socket that is the
//! worker's stdin, and every request gets one reply.

use crate::plan::{CampaignPlan, InjectionRequest};
use crash::CrashPlan;
use models::ProgramCampaignSpec;
use results::{GoldenRunCost, InjectionRecord};
use serde::{Deserialize, Serialize};
use stacks::StackFrame;
use std::sync::Arc;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::backtrace::CodeLocation;
use tracer::kernel::{ContainmentLimits, VirtualCpuid};
use tracer::run::SchedulingPolicy;

/// Everything that a worker process needs to know to run the program.
#[derive(Clone, Serialize, Deserialize)]
pub struct WorkerSetup {
    pub spec: ProgramCampaignSpec,
    /// The path of the executable.
    pub program: SerializableOsString,
    /// The program's environment variables, as `NAME=value` strings.
    pub environment: Vec<SerializableOsString>,
    /// The paths of the results files, which the program must not see.
    pub hidden: Vec<SerializableOsString>,
    /// The longest time that a run without a fault may take.
    pub golden_timeout: Duration,
    /// The exit status that the golden run must have, or `None` if it is compared with a stored one instead.
    pub golden_status: Option<u8>,
    /// Whether the worker is only to find out if the program reads its standard input.
    pub is_stdin_trial: bool,
    /// The conditions of an earlier golden run, if that run is to be repeated.
    pub conditions: Option<GoldenRunConditions>,
    /// The cgroups under which the worker can limit a run's memory and CPU time.
    pub cgroups: Vec<sandbox::cgroup::CgroupDir>,
    /// The number of workers in the campaign, which share the machine's memory.
    pub workers: usize,
}

/// The choices that were made for a golden run, which every other run of the campaign must repeat.
#[derive(Clone, Serialize, Deserialize)]
pub struct GoldenRunConditions {
    pub cpuid: VirtualCpuid,
    pub limits: ContainmentLimits,
    /// The paths that the program writes to, besides those that the sandbox makes writable by default.
    pub writable: Vec<SerializableOsString>,
    /// What ends a thread's time slice in exact mode.
    #[serde(default)]
    pub policy: SchedulingPolicy,
    /// The seed of the golden run's schedule, if the program fails under that of the campaign's seed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule_seed: Option<u64>,
    /// The settings of timed mode, or `None` if instructions are counted.
    pub timed: Option<TimedModeSettings>,
}

/// The settings of a campaign that injects faults by elapsed time instead of by instruction count.
#[derive(Clone, Serialize, Deserialize)]
pub struct TimedModeSettings {
    /// The reason why instructions are not counted, as it is shown to the user.
    pub reason: String,
    /// Whether the wall clock advances for the program, because it does not end properly while the date is frozen.
    pub date_moves: bool,
}

/// The measurements and results of a program's golden run, which is its run without any fault.
#[derive(Clone, Serialize, Deserialize)]
pub struct GoldenProfile {
    pub conditions: GoldenRunConditions,
    /// The number of instructions that the golden run executes, or `None` in timed mode.
    pub instructions: Option<u64>,
    /// The number of calls at which a permanent fault may have to stop the program.
    pub calls: u64,
    /// The number of `cpuid` and `xgetbv` instructions that the golden run executes in exact mode.
    #[serde(default)]
    pub cpu_queries: u64,
    /// The reason why `--tolerance` would have no effect at all, if the type of an output is missing for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tolerance_refusal: Option<String>,
    /// A digest of the exit status and the outputs, or `None` if they are not byte for byte the same in every run.
    pub digest: Option<String>,
    /// Whether every run without a fault executes the same number of instructions.
    // Results files store it under this name.
    #[serde(rename = "repeats")]
    pub is_deterministic: bool,
    /// The paths of the program, its libraries and the files that it read.
    pub inputs: Vec<SerializableOsString>,
    /// The paths of the other files that can change the rows, such as those that `--check` reads. A manifest keeps them
    /// only with their hashes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub related_files: Vec<SerializableOsString>,
    /// The exit status, which a manifest of format 1 lacks.
    #[serde(default)]
    pub exit_status: Option<u8>,
    /// The CPU time that the translated run had used at evenly spaced instruction counts, the last of which is its end.
    /// In timed mode, the durations of an undisturbed run and of a run that is stopped at each system call.
    // Results files store it under this name.
    #[serde(rename = "pace")]
    pub time_samples: Vec<Duration>,
    pub cost: GoldenRunCost,
    /// Caveats about the golden run, which are shown with the campaign's results.
    pub notes: Vec<String>,
}

/// A request from the coordinator to a worker process.
#[derive(Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Pins the worker to a core and prepares it, as its first request. If no golden profile is given, the worker makes
    /// one and plans the campaign.
    Prepare { setup: Box<WorkerSetup>, golden: Option<Box<GoldenProfile>>, core: usize },
    /// Gives a prepared worker the recorded run and the crash states that it is to judge.
    AdoptCrashPlan(Arc<CrashPlan>),
    /// Injects one fault, with any shortcut that the campaign allows.
    Inject(InjectionRequest),
    /// Injects one fault in a run of its own, and reports where that run first diverges from the golden run.
    Replay(InjectionRequest),
    /// Injects one fault under the control of gdb, which connects to the socket that is the worker's stdout.
    Debug(InjectionRequest),
    /// Tests whether the worker can create a sandbox and trace a process. It is sent instead of `Prepare`.
    Probe,
}

/// A worker process's reply to a request from the coordinator.
#[derive(Serialize, Deserialize)]
pub enum WorkerReply {
    /// The worker is ready to inject faults. The plan is empty unless this worker made the golden profile.
    Prepared(Box<(GoldenProfile, CampaignPlan)>),
    /// The worker has injected or replayed a fault.
    Injected(Box<WorkerInjectionResult>),
    /// The sandbox works. The list describes the features that campaigns have to do without on this machine.
    Probed(Vec<String>),
    /// The worker exits after its trial of the program's standard input.
    TriedStdin { is_read: bool },
    /// The gdb session has ended, or the plan has been adopted.
    Done,
    /// The worker exits because of the error that this message describes.
    Failed(String),
    /// The worker exits because this machine cannot give it a sandbox.
    NoSandbox(sandbox::MissingPrerequisiteError),
}

/// The result of one fault injection, as a worker process reports it to the coordinator.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerInjectionResult {
    /// The results row without its code location, which the coordinator looks up with one cache for all workers.
    pub row: InjectionRecord,
    /// The code location of the fault. For a faulted call, its callers follow, from the innermost outwards.
    pub frames: Vec<StackFrame>,
    /// The number of instructions from the fault to the end of the run, if all of them were counted.
    pub instructions: Option<u64>,
    /// A sentence for each way in which the run's outputs differ from the golden run's.
    pub differences: Vec<String>,
    /// The points at which the run first diverged from the golden run. Only a replay looks for them.
    pub divergences: Vec<RunDivergence>,
}

/// The first event of one kind, such as a store or a branch, in which a faulted run differs from the golden run.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunDivergence {
    pub kind: String,
    /// The number of instructions between the fault and the divergence.
    pub instructions_after: u64,
    pub frame: CodeLocation,
    pub description: String,
}
