//! The campaign's models on processes that are running already. The caller is a process of its own that then exits.

use crate::models::Dice;
use crate::models::calls::Outage;
use crate::models::{self, Blow, Model, Target, Tools};
use crate::stacks::Frame;
use crate::{BitOptions, CallOptions, ModelName, Spec, Text, objects};
use anyhow::{Result, bail};
use clock::Instruction;
use linux::maps;
use linux::process::{self, Pid};
use linux::status::Status;
use linux::tracee::{Attached, Stop, Tracee};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);
/// How long a flip waits for a thread to run where it can be hit.
const PATIENCE: Duration = Duration::from_secs(10);
/// A server is nearly always found in a system call, so a thread is first stepped up to so far from there.
const FARTHEST: u64 = 2000;

#[derive(Clone, Serialize, Deserialize)]
pub struct BitFlip {
    /// `reg`, `mem` or `code`.
    pub model: ModelName,
    pub regions: Vec<String>,
    pub scope: Vec<String>,
    pub bits: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FailingCalls {
    pub calls: CallOptions,
    /// Of the calls that can fail so.
    pub share: f64,
}

impl BitFlip {
    /// Says what it hit.
    pub fn strike(&self, processes: &[Pid], mut dice: Dice) -> Result<String> {
        let bits = BitOptions { regions: self.regions.clone(), count: self.bits, ..Default::default() };
        let spec = Spec { scope: self.scope.clone(), bits, ..Default::default() };
        let tools =
            Tools { spec: spec.into(), objects: Default::default(), timed: true, made_names: Default::default() };
        let Model::Random(model) = self.model.build(&tools)? else {
            bail!("{} is no model of bit faults", self.model.name())
        };
        let code =
            processes.iter().flat_map(|&pid| maps::of(pid).unwrap_or_default()).filter(|mapping| mapping.executable);
        let files = code.filter_map(|mapping| objects::file_of(&mapping)).collect();
        models::check_scope(&tools, &files).and_then(|()| model.check(&files))?;
        let needs_running_code = self.model != ModelName::Mem || !self.scope.is_empty();
        // Otherwise a process is as likely as it is large, so that a shell which only waits gets few.
        let size = |pid: &Pid| Status::of(pid).and_then(|status| status.size("RssAnon")).unwrap_or(0);
        let chosen = dice.among(processes, size).filter(|_| !needs_running_code && self.regions.is_empty());
        let (mut attached, start) =
            (Attached::to(chosen.map_or(processes, |(pid, _)| std::slice::from_ref(pid)))?, Instant::now());
        let mut steps = if needs_running_code { dice.below(FARTHEST) } else { 0 };
        while start.elapsed() < PATIENCE {
            let Some((thread, mut stop)) = attached.listen(TICK)? else { continue };
            let is_in_call = thread.registers.is_in_interrupted_call() || is_entering_call(thread, stop);
            while matches!(stop, Stop::Paused | Stop::Returned)
                && !(needs_running_code && is_in_call)
                && start.elapsed() < PATIENCE
            {
                let struck = if steps == 0 { try_flip(&tools, &*model, thread, &mut dice)? } else { None };
                if let Some(struck) = struck {
                    Attached::release(thread, stop);
                    return Ok(struck);
                }
                if is_in_call || Instruction::next_of(thread)?.is_system_call() {
                    break;
                }
                (steps, stop) = (steps.saturating_sub(1), thread.step()?.unwrap_or(stop));
            }
            Attached::release(thread, stop);
        }
        bail!("no thread ran within {PATIENCE:?} where such a fault could hit it; give the node work to do")
    }
}

/// The kernel puts this result in place before it makes a call.
fn is_entering_call(thread: &Tracee, stop: Stop) -> bool {
    stop == Stop::Returned && thread.registers.rax as i64 == -i64::from(libc::ENOSYS)
}

fn try_flip(tools: &Tools, model: &dyn models::Aim, thread: &mut Tracee, dice: &mut Dice) -> Result<Option<String>> {
    let (mappings, address) = (maps::of(thread.pid())?, thread.registers.rip);
    let here = mappings.iter().find(|mapping| mapping.range.contains(&address));
    let is_named = |mapping| models::ranges_of(tools, mapping).iter().any(|range| range.contains(&address));
    if !tools.spec.scope.is_empty() && !here.is_some_and(is_named) {
        return Ok(None);
    }
    let stack_base = mappings.iter().find(|mapping| mapping.is_named("[stack]")).map_or(0, |stack| stack.range.end);
    let shot = model.aim(&Target { tracee: thread, mappings: &mappings, stack_base }, dice)?;
    let Some((label, Blow::Flip(flip))) = shot.map(|shot| (shot.label, shot.blow)) else { return Ok(None) };
    if flip.afterwards && (Instruction::next_of(thread)?.is_system_call() || thread.step()?.is_some()) {
        return Ok(None);
    }
    flip.word.change(thread, |old| flip.corrupt(old, None))?;
    let frame = Frame::at(address, &mappings, &tools.objects);
    let function =
        tools.objects.of(&frame).and_then(|elf| Some(format!(", in {}", elf.symbol_at(frame.address)?.name())));
    Ok(Some(format!("{} of {}{}", label.fault, Status::of(thread.pid())?.word("Name")?, function.unwrap_or_default())))
}

impl FailingCalls {
    fn outage(&self, directory: &Path) -> Result<Outage> {
        Outage::new(&Spec { calls: self.calls.clone(), directory: Text::new(directory), ..Default::default() })
    }

    /// Finds what is wrong without running anything.
    pub fn validate(&self) -> Result<()> {
        self.outage(Path::new("/")).map(drop)
    }

    /// Until `SIGTERM` comes or the processes end. Says what failed, and fails if nothing did.
    pub fn strike(&self, processes: &[Pid], directory: &Path, mut dice: Dice) -> Result<String> {
        let (outage, is_over, mut attached) =
            (self.outage(directory)?, process::catch_interrupts()?, Attached::to(processes)?);
        let (mut count, mut first) = (0, None);
        while !is_over.load(Ordering::Relaxed) {
            let Ok(heard) = attached.listen(TICK) else { break };
            let Some((thread, stop)) = heard else { continue };
            if is_entering_call(thread, stop)
                && let Some((errno, call)) = outage.error_for(thread, &mut dice).filter(|_| dice.chance(self.share))
            {
                thread.skip_call();
                thread.registers.rax = -errno as u64;
                count += 1;
                first.get_or_insert(call);
            }
            Attached::release(thread, stop);
        }
        let Some(first) = first else { bail!("the node made no such call that the kernel could fail in that way") };
        Ok(format!("{count} calls failed, the first {first}"))
    }
}
