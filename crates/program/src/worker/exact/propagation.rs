//! Finds how a fault propagates: the first store and the first branch in which a faulted run differs from the golden
//! run.
//!
//! A faulted run and a fault-free run are stepped side by side, one instruction at a time. That is slow, so after the
//! first window they are only compared at intervals. The interval in which they come to differ is subdivided, in a new
//! pair of runs, until it is short enough to step through.

use super::injector::ExactModeInjector;
use crate::plan::InjectionRequest;
use crate::worker::protocol::RunDivergence;
use anyhow::{Result, anyhow};
use linux::maps;
use tracer::backtrace::CodeLocation;
use tracer::run::{ExactModeRun, ExactRunStopReason};
use translator::{DecodedX86Instruction, Translator, TranslatorStopCondition};

/// The number of instructions that are compared one by one after the fault, and after a divergent branch.
const FIRST_STEP_WINDOW: u64 = 10_000;
/// The length of an interval, in instructions, that is short enough to step through.
const STEP_WINDOW: u64 = 1000;
/// The number of parts into which a longer interval is cut.
const SEARCH_SUBDIVISIONS: u64 = 32;
/// The most bytes of one store that are compared.
const MAX_STORE_SIZE: u64 = 1 << 20;
/// The index of the faulted run in a pair of runs, which comes before the golden run.
const FAULTED: usize = 0;
/// The index of the fault-free run in a pair of runs.
const GOLDEN: usize = 1;

/// An instruction that a run has executed, with what it stored to memory.
struct SteppedInstruction {
    /// The number of instructions that the run had executed before this one.
    number: u64,
    address: u64,
    instruction: DecodedX86Instruction,
    /// The address and the bytes of the instruction's store, if it made one.
    store: Option<(u64, Vec<u8>)>,
}

/// One of the two runs that are executed side by side and compared.
struct LockstepRun {
    run: ExactModeRun,
    has_ended: bool,
}

/// The state of the search for the first store and the first branch that a fault changes.
struct DivergenceSearch<'a> {
    injector: &'a mut ExactModeInjector,
    request: &'a InjectionRequest,
    /// The faulted run and the fault-free run, at [`FAULTED`] and [`GOLDEN`].
    runs: [LockstepRun; 2],
    /// The number of instructions before the fault.
    start: u64,
    store: Option<RunDivergence>,
    branch: Option<RunDivergence>,
}

/// Returns the first store and the first branch that a fault changes, if there are any, in the order of execution.
pub fn find_divergences(injector: &mut ExactModeInjector, request: &InjectionRequest) -> Result<Vec<RunDivergence>> {
    injector.translators[request.model].enable_path_hash();
    let runs = start_run_pair(injector, request)?;
    let start = runs[FAULTED].run.instructions();
    let end = injector.budget.golden_instructions + 1;
    let mut search = DivergenceSearch { injector, request, runs, start, store: None, branch: None };
    let mut watches_memory = true;
    search.step_in_lockstep(start + FIRST_STEP_WINDOW)?;
    while search.branch.is_none() && !search.runs.iter().any(|lockstep| lockstep.has_ended) {
        let Some(until) = search.narrow(end, watches_memory && search.store.is_none())? else { break };
        search.step_in_lockstep(until)?;
        // If a difference in memory leads to no store, the search goes on for a branch alone.
        if search.store.is_none() && search.branch.is_none() && !std::mem::take(&mut watches_memory) {
            break;
        }
    }
    let mut found: Vec<_> = [search.store, search.branch].into_iter().flatten().collect();
    found.sort_by_key(|divergence| divergence.instructions_after);
    Ok(found)
}

/// Starts two runs and advances them to the fault's injection point. The fault is armed in the first.
fn start_run_pair(injector: &mut ExactModeInjector, request: &InjectionRequest) -> Result<[LockstepRun; 2]> {
    let mut approach = || injector.advance_to_fault(request)?.map_err(|missed| anyhow!(missed.row.fault));
    let ((mut faulted, resolved), (golden, _)) = (approach()?, approach()?);
    injector.arm(&mut faulted, &resolved)?;
    injector.budget.apply_to(&mut faulted, &resolved.report.row);
    Ok([faulted, golden].map(|run| LockstepRun { run, has_ended: false }))
}

impl LockstepRun {
    fn advance(&mut self, translator: &mut Translator, instructions: u64) -> Result<()> {
        self.has_ended = self.has_ended
            || self.run.advance(translator, TranslatorStopCondition::instructions(instructions))?
                != ExactRunStopReason::Reached;
        Ok(())
    }

    fn step(&mut self, translator: &mut Translator) -> Result<Option<SteppedInstruction>> {
        if self.has_ended {
            return Ok(None);
        }
        let number = self.run.instructions();
        let before = self.run.tracee.registers;
        let instruction = DecodedX86Instruction::decode_next(&self.run.tracee)?;
        self.advance(translator, number + 1)?;
        let written = instruction.transfers(before).into_iter().find(|transfer| transfer.writes && !self.has_ended);
        let store = written.and_then(|transfer| {
            let moved = self.run.tracee.registers.rdi.wrapping_sub(before.rdi);
            let size = if instruction.has_rep_prefix() && moved as i64 > 0 { moved } else { transfer.size as u64 };
            let mut bytes = vec![0; size.min(MAX_STORE_SIZE) as usize];
            self.run.tracee.read(transfer.address, &mut bytes).ok().map(|()| (transfer.address, bytes))
        });
        Ok(Some(SteppedInstruction { number, address: before.rip, instruction, store }))
    }

    fn next_store(&mut self, translator: &mut Translator, until: u64) -> Result<Option<SteppedInstruction>> {
        while let Some(step) = self.step(translator)?.filter(|step| step.number < until) {
            if step.store.is_some() {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }
}

/// Formats up to eight bytes from `offset` on as a little-endian hexadecimal number.
fn format_value(bytes: &[u8], offset: usize) -> String {
    let number = bytes[offset..].iter().take(8).rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    format!("{number:#x}")
}

/// Describes how an instruction's store differs from the golden run's. Returns `None` if it does not.
fn describe_store(step: &SteppedInstruction, golden: Option<&SteppedInstruction>) -> Option<String> {
    let (address, bytes) = step.store.as_ref()?;
    let description =
        match golden.filter(|golden| golden.address == step.address).and_then(|golden| golden.store.as_ref()) {
            Some((expected, _)) if expected != address => format!("writes to {address:#x}, not {expected:#x}"),
            Some((_, expected)) => {
                match bytes.iter().zip(expected).position(|(one, other)| one != other).map(|byte| byte & !7) {
                    Some(offset) => format!(
                        "writes {} to {:#x}, not {}",
                        format_value(bytes, offset),
                        address + offset as u64,
                        format_value(expected, offset)
                    ),
                    None if bytes.len() == expected.len() => return None,
                    None => format!("writes {} bytes to {address:#x}, not {}", bytes.len(), expected.len()),
                }
            }
            None => format!("writes {} to {address:#x}, which the golden run does not", format_value(bytes, 0)),
        };
    Some(format!("`{}` {description}", step.instruction))
}

impl DivergenceSearch<'_> {
    fn divergence(&self, kind: &str, number: u64, address: u64, description: String) -> Result<RunDivergence> {
        // The address is resolved in the fault-free run, because the faulted process may be gone.
        let frame = CodeLocation::resolve(
            address,
            &maps::read(self.runs[GOLDEN].run.tracee.pid())?,
            &self.injector.context.model_context.objects,
        );
        Ok(RunDivergence { kind: kind.into(), instructions_after: number - self.start, frame, description })
    }

    fn record_store(&mut self, step: &SteppedInstruction, golden: Option<&SteppedInstruction>) -> Result<()> {
        if let Some(description) = describe_store(step, golden).filter(|_| self.store.is_none()) {
            self.store = Some(self.divergence("store", step.number, step.address, description)?);
        }
        Ok(())
    }

    /// If the fault has skipped an instruction, lets the fault-free run execute it, and returns it. A store that the
    /// instruction makes there is missing from the faulted run.
    fn follow_skipped_instruction(&mut self) -> Result<Option<SteppedInstruction>> {
        if self.runs[FAULTED].has_ended || self.runs[FAULTED].run.instructions() <= self.runs[GOLDEN].run.instructions()
        {
            return Ok(None);
        }
        let skipped = self.runs[GOLDEN].step(&mut self.injector.translators[self.request.model])?;
        if let Some(SteppedInstruction { number, address, instruction, store: Some((target, bytes)) }) = &skipped {
            let mut kept = vec![0; bytes.len()];
            if self.store.is_none() && self.runs[FAULTED].run.tracee.read(*target, &mut kept).is_ok() && kept != *bytes
            {
                let description = format!("`{instruction}` does not write {} to {target:#x}", format_value(bytes, 0));
                self.store = Some(self.divergence("store", *number, *address, description)?);
            }
        }
        Ok(skipped)
    }

    /// Steps both runs and compares each instruction, up to the instruction count `until` or the first divergent
    /// branch.
    fn step_in_lockstep(&mut self, until: u64) -> Result<()> {
        let model = self.request.model;
        let now = self.runs[FAULTED].run.instructions();
        self.runs[FAULTED].advance(&mut self.injector.translators[model], now)?;
        let mut last = self.follow_skipped_instruction()?;
        while self.runs[FAULTED].run.instructions() <= until && !self.runs.iter().any(|lockstep| lockstep.has_ended) {
            let [actual, expected] = [FAULTED, GOLDEN].map(|index| self.runs[index].run.tracee.registers.rip);
            if actual != expected {
                let (number, address, subject) = match last {
                    Some(step) => (step.number, step.address, format!("`{}`", step.instruction)),
                    None => (now, expected, "the run".into()),
                };
                self.branch = Some(self.divergence(
                    "branch",
                    number,
                    address,
                    format!("{subject} goes to {actual:#x}, not {expected:#x}"),
                )?);
                return self.compare_stores();
            }
            let translator = &mut self.injector.translators[model];
            let golden = self.runs[GOLDEN].step(translator)?;
            last = self.runs[FAULTED].step(translator)?;
            if let Some(step) = &last {
                self.record_store(step, golden.as_ref())?;
            }
        }
        Ok(())
    }

    /// Compares the runs store by store, which is the only way once they have taken different paths.
    fn compare_stores(&mut self) -> Result<()> {
        let until = self.runs[FAULTED].run.instructions() + FIRST_STEP_WINDOW;
        while self.store.is_none() {
            let translator = &mut self.injector.translators[self.request.model];
            let Some(step) = self.runs[FAULTED].next_store(translator, until)? else { break };
            let golden = self.runs[GOLDEN].next_store(translator, until)?;
            self.record_store(&step, golden.as_ref())?;
        }
        Ok(())
    }

    fn advance_both(&mut self, instructions: u64) -> Result<()> {
        self.runs
            .iter_mut()
            .try_for_each(|lockstep| lockstep.advance(&mut self.injector.translators[self.request.model], instructions))
    }

    /// Whether the runs have taken different paths or, if `in_memory` is set, differ in memory. Memory that cannot be
    /// compared counts as different.
    fn runs_differ(&self, in_memory: bool) -> Result<bool> {
        let [faulted, golden] = &self.runs;
        let position = |lockstep: &LockstepRun| {
            (
                lockstep.has_ended,
                lockstep.run.instructions(),
                lockstep.run.tracee.registers.rip,
                lockstep.run.translator_state.path_hash,
            )
        };
        let (one, other) = (&faulted.run, &golden.run);
        Ok(position(faulted) != position(golden)
            || (in_memory
                && !one
                    .has_same_memory_as(other, &maps::read(other.tracee.pid())?, &one.effects.modified_ranges)
                    .unwrap_or(false)))
    }

    /// Brings both runs to a point shortly before they next differ. Returns the instruction count by which they will
    /// differ, or `None` if they never do.
    fn narrow(&mut self, mut end: u64, in_memory: bool) -> Result<Option<u64>> {
        let mut equal_until = self.runs[FAULTED].run.instructions();
        while end.saturating_sub(equal_until) > STEP_WINDOW {
            for lockstep in &mut self.runs {
                lockstep.run.translator_state.path_hash = 0;
            }
            let step_length = (end - equal_until).div_ceil(SEARCH_SUBDIVISIONS);
            end = loop {
                self.advance_both(equal_until + step_length)?;
                if self.runs_differ(in_memory)? {
                    break equal_until + step_length;
                } else if self.runs[GOLDEN].has_ended {
                    return Ok(None);
                }
                equal_until += step_length;
            };
            self.runs = start_run_pair(self.injector, self.request)?;
            self.advance_both(equal_until)?;
        }
        Ok(Some(end))
    }
}
