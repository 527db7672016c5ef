//! Puts one fault into a run in timed mode.

use super::moments::Moments;
use crate::crowd::{Meddler, Process};
use crate::kernel::Tampering;
use crate::models::{self, Aftermath, Blow, CallFault, Census, Dice, Label, Model, Target};
use crate::plan::Order;
use crate::run::Files;
use crate::stacks::{Frame, Stacks};
use crate::worker::bench::Bench;
use crate::worker::protocol::Report;
use anyhow::Result;
use clock::Instruction;
use linux::maps;
use linux::process::Pid;
use linux::tracee::{Stop, Tracee};
use std::time::Duration;

pub struct Strike<'a> {
    bench: &'a Bench,
    order: &'a Order,
    aim: Aim<'a>,
    /// Those of the run.
    pub files: Option<Files>,
    /// The report so far, and a copy of the files at the fault.
    pub struck: Option<(Report, Option<Files>)>,
}

enum Aim<'a> {
    Moment(&'a mut Moments),
    Call(Box<InCall<'a>>),
}

struct InCall<'a> {
    fault: &'a CallFault,
    label: &'a Label,
    census: Census,
    aftermath: Option<Aftermath>,
    /// Until the call has returned, the thread that makes it.
    victim: Option<Pid>,
}

impl<'a> Strike<'a> {
    pub fn new(bench: &'a Bench, order: &'a Order, moments: &'a mut Moments) -> Result<Self> {
        let aim = match order.shot.as_ref().map(|shot| (&shot.label, &shot.blow)) {
            Some((label, Blow::SystemCall(fault))) => {
                let (census, aftermath) = (Census::new(&bench.tools)?, fault.aftermath(&bench.tools.spec)?);
                Aim::Call(InCall { fault, label, census, aftermath, victim: None }.into())
            }
            _ => Aim::Moment(moments),
        };
        Ok(Self { bench, order, aim, files: None, struck: None })
    }

    /// How long the fault itself holds up the run.
    pub fn delay(&self) -> Duration {
        if let Aim::Call(call) = &self.aim { call.fault.delay() } else { Duration::ZERO }
    }

    fn note(&mut self, mut label: Label, frames: Vec<Frame>, process: &Process) -> &mut Report {
        label.fault += &format!(", in {}", process.program.file_name().unwrap_or_default().display());
        // Other processes may be changing them, and then the golden files have to do.
        let at_fault = self.files.as_ref().and_then(|files| files.copy(true).ok());
        &mut self.struck.insert((Report { frames, ..self.bench.blank_report(self.order, label) }, at_fault)).0
    }
}

impl Meddler for Strike<'_> {
    fn traced_calls(&self) -> Vec<i64> {
        let Aim::Call(call) = &self.aim else { return Vec::new() };
        call.aftermath.as_ref().map_or(vec![call.fault.number], Aftermath::traced_calls)
    }

    fn before_call(&mut self, tracee: &mut Tracee, process: &Process) -> Result<Option<Tampering>> {
        let (Aim::Call(call), number) = (&mut self.aim, tracee.registers.call_number()) else { return Ok(None) };
        if self.struck.is_some() {
            let result = call.aftermath.as_ref().map_or(Ok(None), |aftermath| aftermath.refuse(tracee))?;
            return Ok(result.map(|result| Tampering::of(tracee).refused(result)));
        }
        if number != call.fault.number {
            return Ok(None);
        }
        let (wanted, found) =
            ((call.fault.likeness, self.order.moment), call.census.identify(tracee, process.caller(), number)?);
        let Some((request, ..)) = found.filter(|&(_, likeness, earlier)| (likeness, earlier) == wanted) else {
            return Ok(None);
        };
        call.aftermath.iter_mut().for_each(|aftermath| aftermath.follow(&request));
        call.victim = Some(tracee.pid());
        let (fault, label) = (call.fault, call.label.clone());
        self.note(label, Stacks::new(&self.bench.tools.objects).backtrace(tracee)?, process);
        fault.tamper(tracee).map(Some)
    }

    fn after_call(&mut self, thread: Pid, result: i64) {
        if let (Aim::Call(call), Some((report, _))) = (&mut self.aim, &mut self.struck)
            && call.victim.take_if(|victim| *victim == thread).is_some()
        {
            report.row.no_effect = !call.fault.shows_in(result);
        }
    }

    fn due(&self) -> Option<Duration> {
        if let (Aim::Moment(moments), None) = (&self.aim, &self.struck) { Some(moments.due()) } else { None }
    }

    fn end_try(&mut self, elapsed: Duration) {
        if let (Aim::Moment(moments), None) = (&mut self.aim, &self.struck) {
            moments.miss(elapsed);
        }
    }

    fn has_given_up(&self) -> bool {
        matches!(&self.aim, Aim::Moment(moments) if moments.is_past)
    }

    fn show(&mut self, tracee: &mut Tracee, process: &Process, elapsed: Duration) -> Result<Option<Stop>> {
        let (tools, registers) = (&self.bench.tools, tracee.registers);
        let instruction = Instruction::next_of(tracee)?;
        // A thread that is caught in the kernel stops where it comes out, which would get far more than its share.
        if registers.is_back_from_call()
            || registers.is_at_handler_entry()
            || registers.rsp == process.stack_base
            || (registers.resumes_instruction() && !instruction.repeats())
            || instruction.is_system_call()
        {
            return Ok(None);
        }
        let mappings = maps::of(tracee.pid())?;
        let here = mappings.iter().find(|mapping| mapping.range.contains(&registers.rip));
        let is_named = |mapping| models::ranges_of(tools, mapping).iter().any(|range| range.contains(&registers.rip));
        let Model::Random(model) = &self.bench.models[self.order.model] else { return Ok(None) };
        if !here.is_some_and(|mapping| tools.spec.scope.is_empty() || is_named(mapping)) {
            return Ok(None);
        }
        let target = Target { tracee, mappings: &mappings, stack_base: process.stack_base };
        let shot = model.aim(&target, &mut Dice::for_place(tools.spec.seed, self.order.id))?;
        let Some((label, Blow::Flip(flip))) = shot.map(|shot| (shot.label, shot.blow)) else { return Ok(None) };
        if flip.afterwards
            && let Some(stop) = tracee.step()?
        {
            return Ok(Some(stop).filter(|&stop| stop != Stop::Paused));
        }
        // Another thread may have unmapped the place by now, and then there is a next time.
        if let Ok([old, new]) = flip.word.change(tracee, |old| flip.corrupt(old, tools.spec.bits.stuck_at)) {
            let row = &mut self.note(label, vec![Frame::at(registers.rip, &mappings, &tools.objects)], process).row;
            row.fault += &format!(" at {elapsed:.1?}");
            row.no_effect = old == new;
        }
        Ok(None)
    }
}
