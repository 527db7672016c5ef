//! The campaign's models on processes that are running already. The caller is a process of its own that then exits.

use crate::calls::LiveSyscallFailures;
use crate::{
    BitFaultOptions, CallFaultOptions, CampaignSpec, FaultAction, FaultModel, FaultModelContext, FaultModelName,
    SeededRng, TargetThread,
};
use anyhow::{Result, bail};
use linux::process::Pid;
use linux::status::ProcStatus;
use linux::tracee::{AttachedProcesses, Tracee, TraceeStop};
use linux::{maps, process};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use tracer::backtrace::CodeLocation;
use tracer::{SerializableOsString, objects};
use translator::DecodedInstruction;

const TICK: Duration = Duration::from_millis(10);
/// How long a flip waits for a thread to run where it can be hit.
const FLIP_TIMEOUT: Duration = Duration::from_secs(10);
/// A server is nearly always found in a system call, so a thread is first stepped up to so far from there.
const MAX_STEPS: u64 = 2000;

#[derive(Clone, Serialize, Deserialize)]
pub struct LiveBitFlip {
    /// `reg`, `mem` or `code`.
    pub model: FaultModelName,
    pub regions: Vec<String>,
    pub scope: Vec<String>,
    pub bits: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LiveSyscallFault {
    pub calls: CallFaultOptions,
    /// Of the calls that can fail so.
    pub share: f64,
}

impl LiveBitFlip {
    /// Says what it hit.
    pub fn inject(&self, processes: &[Pid], mut rng: SeededRng) -> Result<String> {
        let bits = BitFaultOptions { regions: self.regions.clone(), count: self.bits, ..Default::default() };
        let spec = CampaignSpec { scope: self.scope.clone(), bits, ..Default::default() };
        let tools = FaultModelContext {
            spec: spec.into(),
            objects: Default::default(),
            timed: true,
            created_names: Default::default(),
        };
        let FaultModel::Random(model) = self.model.build(&tools)? else {
            bail!("{} is no model of bit faults", self.model.name())
        };
        let code =
            processes.iter().flat_map(|&pid| maps::read(pid).unwrap_or_default()).filter(|mapping| mapping.executable);
        let files = code.filter_map(|mapping| objects::mapped_file(&mapping)).collect();
        crate::validate_scope(&tools, &files).and_then(|()| model.validate(&files))?;
        let needs_running_code = self.model != FaultModelName::Mem || !self.scope.is_empty();
        // Otherwise a process is as likely as it is large, so that a shell which only waits gets few.
        let size = |pid: &Pid| ProcStatus::for_pid(pid).and_then(|status| status.size_in_bytes("RssAnon")).unwrap_or(0);
        let chosen = rng.choose_weighted(processes, size).filter(|_| !needs_running_code && self.regions.is_empty());
        let (mut attached, start) = (
            AttachedProcesses::attach(chosen.map_or(processes, |(pid, _)| std::slice::from_ref(pid)))?,
            Instant::now(),
        );
        let mut steps = if needs_running_code { rng.below(MAX_STEPS) } else { 0 };
        while start.elapsed() < FLIP_TIMEOUT {
            let Some((thread, mut stop)) = attached.next_stop(TICK)? else { continue };
            let is_in_call = thread.registers.is_in_interrupted_syscall() || is_syscall_entry(thread, stop);
            while matches!(stop, TraceeStop::Paused | TraceeStop::SyscallExit)
                && !(needs_running_code && is_in_call)
                && start.elapsed() < FLIP_TIMEOUT
            {
                let description = if steps == 0 { try_flip(&tools, &*model, thread, &mut rng)? } else { None };
                if let Some(description) = description {
                    AttachedProcesses::resume(thread, stop);
                    return Ok(description);
                }
                if is_in_call || DecodedInstruction::decode_next(thread)?.is_system_call() {
                    break;
                }
                (steps, stop) = (steps.saturating_sub(1), thread.step()?.unwrap_or(stop));
            }
            AttachedProcesses::resume(thread, stop);
        }
        bail!("no thread ran within {FLIP_TIMEOUT:?} where such a fault could hit it; give the node work to do")
    }
}

/// The kernel puts this result in place before it makes a call.
fn is_syscall_entry(thread: &Tracee, stop: TraceeStop) -> bool {
    stop == TraceeStop::SyscallExit && thread.registers.rax as i64 == -i64::from(libc::ENOSYS)
}

fn try_flip(
    tools: &FaultModelContext,
    model: &dyn crate::RandomFaultModel,
    thread: &mut Tracee,
    rng: &mut SeededRng,
) -> Result<Option<String>> {
    let (mappings, address) = (maps::read(thread.pid())?, thread.registers.rip);
    let here = mappings.iter().find(|mapping| mapping.range.contains(&address));
    let is_named = |mapping| crate::scope_ranges(tools, mapping).iter().any(|range| range.contains(&address));
    if !tools.spec.scope.is_empty() && !here.is_some_and(is_named) {
        return Ok(None);
    }
    let stack_base = mappings.iter().find(|mapping| mapping.is_named("[stack]")).map_or(0, |stack| stack.range.end);
    let planned = model.choose_fault(&TargetThread { tracee: thread, mappings: &mappings, stack_base }, rng)?;
    let Some((label, FaultAction::Flip(flip))) = planned.map(|planned| (planned.label, planned.action)) else {
        return Ok(None);
    };
    if flip.afterwards && (DecodedInstruction::decode_next(thread)?.is_system_call() || thread.step()?.is_some()) {
        return Ok(None);
    }
    flip.word.modify(thread, |old| flip.corrupt(old, None))?;
    let frame = CodeLocation::resolve(address, &mappings, &tools.objects);
    let function = tools
        .objects
        .for_location(&frame)
        .and_then(|elf| Some(format!(", in {}", elf.symbol_at(frame.address)?.name())));
    Ok(Some(format!(
        "{} of {}{}",
        label.fault,
        ProcStatus::for_pid(thread.pid())?.field("Name")?,
        function.unwrap_or_default()
    )))
}

impl LiveSyscallFault {
    fn outage(&self, directory: &Path) -> Result<LiveSyscallFailures, crate::OptionError> {
        LiveSyscallFailures::new(&CampaignSpec {
            calls: self.calls.clone(),
            directory: SerializableOsString::new(directory),
            ..Default::default()
        })
    }

    /// Finds what is wrong without running anything.
    pub fn validate(&self) -> Result<()> {
        Ok(self.check()?)
    }

    /// Checks the fault's options without running anything.
    pub fn check(&self) -> Result<(), crate::OptionError> {
        self.outage(Path::new("/")).map(drop)
    }

    /// Until `SIGTERM` comes or the processes end. Says what failed, and fails if nothing did.
    pub fn inject(&self, processes: &[Pid], directory: &Path, mut rng: SeededRng) -> Result<String> {
        let (outage, is_over, mut attached) =
            (self.outage(directory)?, process::catch_interrupts()?, AttachedProcesses::attach(processes)?);
        let (mut count, mut first) = (0, None);
        while !is_over.load(Ordering::Relaxed) {
            let Ok(event) = attached.next_stop(TICK) else { break };
            let Some((thread, stop)) = event else { continue };
            if is_syscall_entry(thread, stop)
                && let Some((errno, call)) = outage.error_for(thread, &mut rng).filter(|_| rng.chance(self.share))
            {
                thread.skip_syscall();
                thread.registers.rax = -errno as u64;
                count += 1;
                first.get_or_insert(call);
            }
            AttachedProcesses::resume(thread, stop);
        }
        let Some(first) = first else { bail!("the node made no such call that the kernel could fail in that way") };
        Ok(format!("{count} calls failed, the first {first}"))
    }
}
