//! What a fault does to a system call, and to those that follow if it lasts.

use super::failures::{Failure, Failures, is_shortage};
use super::signatures::{Family, Signature};
use super::subject::{Loss, Request};
use super::{Seen, paths};
use crate::globs::Globs;
use crate::kernel::{Delay, Tampering, filter};
use crate::run::{Fault, Run, Then};
use crate::{Spec, Text};
use anyhow::{Context, Result};
use clock::{Clock, Instruction};
use linux::tracee::{SCRATCH, SCRATCH_SIZE, Stop, Tracee};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Serialize, Deserialize)]
pub enum Effect {
    /// The call does nothing, and gives this error.
    Fail(i32),
    /// The call does its work, but reports that an earlier write has failed.
    Late(i32, Loss),
    /// Only so many bytes are transferred.
    Short(u64),
    Delay(Delay),
    /// The parameter at this position gets a bit flipped, a value, or a text of some length.
    Flip(usize, u32),
    Set(usize, u64),
    Text(usize, usize),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CallFault {
    pub number: i64,
    /// See [`Census::identify`](super::Census::identify).
    pub likeness: u64,
    effect: Effect,
    /// If it lasts, the files that it is about.
    lasts_for: Option<Vec<Text>>,
}

/// Fails the later calls of a fault that lasts.
pub struct Aftermath {
    errno: i32,
    family: Family,
    files: Vec<Text>,
    paths: Globs,
}

/// What a call returns that fails. `brk` has no error, and gives the old end of the heap.
fn refusal(tracee: &mut Tracee, number: i64, errno: i32) -> Result<i64> {
    if number == libc::SYS_brk { tracee.call(number, &[0]) } else { Ok(-i64::from(errno)) }
}

impl CallFault {
    pub(super) fn new(call: &Seen, effect: Effect, lasts: bool) -> Self {
        let lasts_for = lasts.then(|| call.request.names.iter().map(Text::new).collect());
        Self { number: call.request.signature.number, likeness: 0, effect, lasts_for }
    }

    fn signature(&self) -> Result<Signature> {
        Signature::of(self.number).context("a fault is in an unknown system call")
    }

    pub fn aftermath(&self, spec: &Spec) -> Result<Option<Aftermath>> {
        let (Effect::Fail(errno), Some(files)) = (self.effect.clone(), self.lasts_for.clone()) else { return Ok(None) };
        Ok(Some(Aftermath { errno, family: self.signature()?.family, files, paths: paths(spec)? }))
    }

    /// For a tracee that is about to make the call.
    pub fn tamper(&self, tracee: &mut Tracee) -> Result<Tampering> {
        let (signature, mut tampering) = (self.signature()?, Tampering::of(tracee));
        let position = |name| signature.position(name);
        match self.effect {
            Effect::Fail(errno) => {
                // An interrupted sleep says how much of it is left, which is all.
                if let Some([time, left]) = position("time")
                    .zip(position("time_left"))
                    .map(|(a, b)| [a, b].map(|index| tampering.arguments[index]))
                {
                    let _ = tracee.read_words::<2>(time).and_then(|words| tracee.write_words(left, &words));
                }
                tampering = tampering.refused(refusal(tracee, self.number, errno)?);
            }
            Effect::Late(errno, ref loss) => {
                loss.apply(tracee, tampering.arguments[0] as i32).context("cannot take back a write")?;
                tampering.result = Some(-i64::from(errno));
            }
            Effect::Short(length) => match position("count") {
                Some(count) => tampering.arguments[count] = length.min(tampering.arguments[count]),
                None => shorten_vector(tracee, &mut tampering, length)?,
            },
            Effect::Delay(delay) => tampering.delay = Some(delay),
            Effect::Flip(index, bit) => tampering.arguments[index] ^= 1 << bit,
            Effect::Set(index, value) => tampering.arguments[index] = value,
            Effect::Text(index, length) => {
                // At the end, out of the way of the tracer's own calls.
                tampering.arguments[index] = SCRATCH + SCRATCH_SIZE - length as u64 - 1;
                tracee.write(tampering.arguments[index], &[vec![b'x'; length], vec![0]].concat())?;
            }
        }
        Ok(tampering)
    }

    pub fn delay(&self) -> Duration {
        if let Effect::Delay(delay) = self.effect { delay.length } else { Duration::ZERO }
    }

    /// Whether a call that gave this result did meet the fault.
    pub fn shows_in(&self, result: i64) -> bool {
        match self.effect {
            Effect::Short(length) => result == length as i64,
            Effect::Delay(_) => true,
            // The kernel's codes for a call that a signal cut off, and that is made again as the program meant it.
            _ => !(-516..=-512).contains(&result),
        }
    }

    pub fn under_the_clock(self, spec: &Spec) -> Result<impl Fault + use<>> {
        Ok(Clocked { aftermath: self.aftermath(spec)?, fault: self, made: None })
    }
}

/// Cuts the list of buffers of `readv` and its like after `length` bytes.
fn shorten_vector(tracee: &mut Tracee, tampering: &mut Tampering, mut length: u64) -> Result<()> {
    let [_, vector, count, ..] = tampering.arguments;
    for (index, size_at) in (0..count).map(|index| (index, vector + 16 * index + 8)) {
        match length.checked_sub(tracee.read_words::<1>(size_at)?[0]) {
            Some(rest @ 1..) => length = rest,
            _ => {
                tampering.arguments[2] = index + 1;
                return tampering.patch(tracee, size_at, length);
            }
        }
    }
    Ok(())
}

impl Aftermath {
    pub fn traced_calls(&self) -> Vec<i64> {
        self.family.numbers()
    }

    /// For a run in which the files of the fault may have other names than in the golden one.
    pub fn follow(&mut self, request: &Request) {
        self.files = request.names.iter().map(Text::new).collect();
    }

    /// The result of the traced call that the tracee is in, if it is one of those that fail now.
    pub fn refuse(&self, tracee: &mut Tracee) -> Result<Option<i64>> {
        let number = tracee.registers.call_number();
        let Some(signature) = Signature::of(number).filter(|call| call.family == self.family) else { return Ok(None) };
        let request = Request::of(tracee, signature);
        let is_same_file = request.names.iter().map(|name| name.as_path()).eq(self.files.iter().map(Text::path));
        // Stderr is taken to be a terminal, so that the program can still say what is wrong.
        let is_elsewhere = request.names == [Path::new("/dev/stderr")] || !request.is_among(&self.paths);
        let is_hit = (is_same_file || (is_shortage(self.errno) && !is_elsewhere))
            && Failures::of(&request, Default::default()).contains(Failure::Error(self.errno));
        is_hit.then(|| refusal(tracee, number, self.errno)).transpose()
    }
}

struct Clocked {
    fault: CallFault,
    aftermath: Option<Aftermath>,
    /// While the call is being made, with where it returns to.
    made: Option<(Tampering, u64)>,
}

impl Fault for Clocked {
    fn act(&mut self, run: &mut Run, _: &mut Clock) -> Result<Then> {
        let Some((tampering, returns_to)) = self.made.take() else {
            let instruction = Instruction::next_of(&run.tracee)?;
            // Only a golden run that does not repeat can be somewhere else.
            if !instruction.is_system_call() || i64::from(run.tracee.registers.rax as i32) != self.fault.number {
                return Ok(Then::Done);
            }
            run.detach()?;
            let tampering = self.fault.tamper(&mut run.tracee)?;
            run.tracee.registers.set_call_arguments(tampering.arguments);
            if tampering.skips {
                // The instruction still runs, with a call that does nothing.
                run.tracee.registers.rax = libc::SYS_getppid as u64;
            }
            (self.made, run.evidence.applied) = (Some((tampering, instruction.end())), true);
            return Ok(Then::after(1, run));
        };
        if run.tracee.registers.rip == returns_to {
            tampering.finish(&mut run.tracee)?;
            run.evidence.applied = self.fault.shows_in(run.tracee.registers.rax as i64);
        }
        if tampering.delay.map_or(Ok(false), |delay| run.kernel.delay(delay, &mut run.tracee))? {
            return Ok(Then::Serve(Stop::Returned));
        }
        let Some(aftermath) = &self.aftermath else { return Ok(Then::Done) };
        run.tracee.add_filter(&filter::tracing(&aftermath.traced_calls()))?;
        Ok(Then::Lurks)
    }

    fn refuse_call(&mut self, tracee: &mut Tracee) -> Result<Option<i64>> {
        self.aftermath.as_ref().map_or(Ok(None), |aftermath| aftermath.refuse(tracee))
    }
}
