//! The `flip` fault of service experiments: a bit flip in processes that are already running.

use super::{AppliedFlip, BitFlipAttemptOutcome, POLL_INTERVAL, flip_stopped_thread};
use crate::{
    BitFaultOptions, FaultModelContext, FaultModelName, ProgramCampaignSpec, ProgramFaultModel, RandomSiteFaultModel,
    SeededRng,
};
use anyhow::{Result, bail, ensure};
use linux::maps;
use linux::process::Pid;
use linux::status::ProcStatus;
use linux::tracee::{AttachedProcesses, TraceeSet, TraceeStop};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use tracer::objects;
use tracer::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};
use translator::DecodedX86Instruction;

/// How long a flip waits for a thread to run where it can be hit.
const FLIP_TIMEOUT: Duration = Duration::from_secs(10);
/// The most instructions that threads are single-stepped before a flip. A server is nearly always found in a system
/// call, so without stepping every flip would hit the code just after one.
const MAX_STEPS: u64 = 2000;

/// A bit flip in the registers, memory or code of a service that is already running.
#[derive(Clone, Serialize, Deserialize)]
pub struct LiveBitFlip {
    /// The fault model: `reg`, `mem` or `code`.
    pub model: FaultModelName,
    /// The memory areas and variables that a `mem` fault may hit. If empty, the stack, the heap and static data.
    pub regions: Vec<String>,
    /// The functions and objects in which a thread must be running when it is hit. If empty, any code.
    pub scope: Vec<String>,
    /// How many bits of one word are flipped.
    pub bits: u32,
}

impl LiveBitFlip {
    /// Flips bits in one of `processes`, and returns a description of what was hit.
    pub fn inject(&self, processes: &[Pid], mut rng: SeededRng) -> Result<String> {
        let bits = BitFaultOptions { regions: self.regions.clone(), count: self.bits, ..Default::default() };
        let spec = ProgramCampaignSpec { scope: self.scope.clone(), bits, ..Default::default() };
        let context = FaultModelContext {
            spec: spec.into(),
            objects: Default::default(),
            timed: true,
            created_names: Default::default(),
        };
        let ProgramFaultModel::Random(model) = self.model.build(&context)? else {
            bail!("{} is no model of bit faults", self.model.name())
        };
        // A process that has just ended has no mappings and no size, and the fault hits one of the others.
        let mappings = processes.iter().flat_map(|&pid| maps::read(pid).unwrap_or_default());
        let size = |pid: &Pid| ProcStatus::for_pid(pid).and_then(|status| status.size_in_bytes("RssAnon")).unwrap_or(0);
        let files =
            mappings.filter(|mapping| mapping.executable).filter_map(|code| objects::mapped_file(&code)).collect();
        crate::validate_scope(&context, &files)?;
        model.validate(&files)?;

        let needs_running_code = self.model != FaultModelName::Mem || !self.scope.is_empty();
        // If any memory will do, processes are weighted by size, so that a shell which only waits is seldom hit.
        let candidates = match rng.choose_weighted(processes, size) {
            Some((pid, _)) if !needs_running_code && self.regions.is_empty() => std::slice::from_ref(pid),
            _ => processes,
        };
        run_stop_loop(&mut LiveFlipHandler {
            processes: AttachedProcesses::attach(candidates)?,
            context: &context,
            model: &*model,
            needs_running_code,
            steps_left: if needs_running_code { rng.below(MAX_STEPS) } else { 0 },
            rng,
            deadline: Instant::now() + FLIP_TIMEOUT,
            evidence: None,
        })
    }
}

/// The stop loop's handler that looks for a thread which a [`LiveBitFlip`] can hit.
struct LiveFlipHandler<'a> {
    processes: AttachedProcesses,
    context: &'a FaultModelContext,
    model: &'a dyn RandomSiteFaultModel,
    /// Whether the fault depends on the next instruction, and so cannot hit a thread that is inside a system call.
    needs_running_code: bool,
    /// The instructions that are still to be single-stepped before the first attempt.
    steps_left: u64,
    rng: SeededRng,
    deadline: Instant,
    /// The description of the flip, once it has been applied.
    evidence: Option<String>,
}

impl LiveFlipHandler<'_> {
    fn describe(&self, flip: &AppliedFlip, thread: Pid) -> Result<String> {
        let mut evidence = format!("{} of {}", flip.label.fault, ProcStatus::for_pid(thread)?.field("Name")?);
        if let Some(elf) = self.context.objects.for_location(&flip.location)
            && let Some(function) = elf.symbol_at(flip.location.address)
        {
            evidence += &format!(", in {}", function.name());
        }
        Ok(evidence)
    }
}

impl TraceeStopHandler for LiveFlipHandler<'_> {
    type Output = String;

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.processes
    }

    fn next_step(&mut self) -> Result<StopLoopControl<String>> {
        if let Some(evidence) = self.evidence.take() {
            return Ok(StopLoopControl::Finish(evidence));
        }
        ensure!(
            Instant::now() < self.deadline,
            "no thread ran within {FLIP_TIMEOUT:?} where such a fault could hit it; give the node work to do"
        );
        Ok(StopLoopControl::Wait(POLL_INTERVAL))
    }

    /// Single-steps the thread until the flip is applied or the thread reaches a system call.
    fn on_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<TraceeStopAction<String>> {
        let tracee = self.processes.tracee_mut(thread)?;
        let is_in_syscall = match stop {
            TraceeStop::SyscallEntry { .. } => true,
            TraceeStop::Paused | TraceeStop::SyscallExit => {
                tracee.is_in_syscall() || tracee.registers.is_in_interrupted_syscall()
            }
            _ => return Ok(TraceeStopAction::Resume),
        };
        if is_in_syscall && self.needs_running_code {
            return Ok(TraceeStopAction::Resume);
        }
        while Instant::now() < self.deadline {
            if self.steps_left == 0 {
                match flip_stopped_thread(self.context, self.model, tracee, None, &mut self.rng)? {
                    BitFlipAttemptOutcome::Applied(flip) => {
                        self.evidence = Some(self.describe(&flip, thread)?);
                        break;
                    }
                    BitFlipAttemptOutcome::Interrupted(stop) => return Ok(TraceeStopAction::Handle(stop)),
                    BitFlipAttemptOutcome::Missed => {}
                }
            }
            if is_in_syscall || DecodedX86Instruction::decode_next(tracee)?.is_system_call() {
                break;
            }
            self.steps_left = self.steps_left.saturating_sub(1);
            if let Some(stop) = tracee.step()? {
                return Ok(TraceeStopAction::Handle(stop));
            }
        }
        Ok(TraceeStopAction::Resume)
    }

    fn stops_at_syscalls(&self, _: Pid) -> bool {
        true
    }
}
