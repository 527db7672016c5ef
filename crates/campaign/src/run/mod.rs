//! One process of the program, from its start or its fork to its end.

mod convergence;
mod ending;
mod fault;
mod files;
mod fork;
mod image;
mod launch;
mod signals;

pub use convergence::Words;
pub use ending::{Ending, Hang};
pub use fault::{Evidence, Fault, Then};
pub use files::Files;
pub use fork::Unforkable;
pub use image::steady_image;
pub use launch::Launcher;

use crate::kernel::{self, Answer, Call, Journal, Kernel, Level};
use anyhow::{Result, bail};
use clock::{Clock, Event, Instruction, Query, Reading, Until};
use fork::Sharing;
use linux::tracee::{Stop, Stuck, Tracee};

/// The clock stops at least this often, in instructions, so that limits on time are looked at.
const SLICE: u64 = 1 << 27;
/// A faulted run that has stepped through this much generated code would take hours to reach its budget.
const MOST_GENERATED: u64 = 100_000;

pub struct Run {
    pub tracee: Tracee,
    pub reading: Reading,
    pub files: Files,
    /// Only a golden run keeps one.
    pub journal: Option<Journal>,
    /// The traced calls, trapped instructions and signals so far: few instructions, but slow.
    pub stops: u64,
    pub most_stops: u64,
    /// How many handlers it has entered.
    pub signals: u64,
    /// Where the stack pointer was at the start. The arguments and the environment lie above.
    pub stack_base: u64,
    /// How many programs the process has loaded.
    pub images: u64,
    /// Some of its instructions were taken over from the golden run.
    pub has_leapt: bool,
    pub evidence: Evidence,
    pub kernel: Kernel,
    fault: Option<Box<dyn Fault>>,
    /// When the fault acts next.
    wake: Option<Until>,
    sharing: Sharing,
    is_native: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Reached,
    BeforeCall,
    Ended(Ending),
}

impl Run {
    pub fn instructions(&self) -> u64 {
        self.reading.count.instructions
    }

    /// Runs under the clock.
    pub fn advance(&mut self, clock: &mut Clock, until: Until) -> Result<Progress> {
        self.advance_unless(clock, until, |_| false)
    }

    fn advance_unless(
        &mut self,
        clock: &mut Clock,
        until: Until,
        is_far_enough: fn(&Self) -> bool,
    ) -> Result<Progress> {
        while !is_far_enough(self) {
            let wake = self.wake.unwrap_or(Until::END);
            let slice = Until {
                instructions: until.instructions.min(wake.instructions).min(self.instructions() + SLICE),
                site: until.site.min(wake.site),
                next_call: until.next_call || self.sharing == Sharing::Everything,
                next_landmark: until.next_landmark,
                in_place: wake.in_place,
            };
            let ending = match clock.run(&mut self.tracee, &mut self.reading, slice)? {
                Event::Reached => {
                    let at_site = self.instructions() < slice.instructions;
                    if self.instructions() >= wake.instructions || (at_site && slice.site == wake.site) {
                        self.wake_fault(clock)?
                    } else if at_site || self.instructions() >= until.instructions {
                        break;
                    } else {
                        None
                    }
                }
                Event::BeforeCall if until.next_call => return Ok(Progress::BeforeCall),
                Event::BeforeCall => self.detach().map(|()| None)?,
                Event::Query(query) => self.answer(query).map(|()| None)?,
                Event::RegisterSets => {
                    self.tracee.registers.rax &= self.kernel.level().map_or(u32::MAX, Level::register_sets) as u64;
                    None
                }
                Event::Crawling if self.journal.is_some() => Some(Ending::Unsupported("generated code")),
                Event::Crawling => {
                    (self.reading.generated >= MOST_GENERATED).then_some(Ending::Hang(Hang::Instructions))
                }
                Event::Stopped(stop) => self.serve(stop, clock)?,
            };
            if let Some(ending) = self.or_past_limits(ending)? {
                return Ok(Progress::Ended(ending));
            }
        }
        Ok(Progress::Reached)
    }

    /// Executes the system call or the landmark that it stands before.
    pub fn pass(&mut self, clock: &mut Clock) -> Result<Progress> {
        self.advance(clock, Until::instructions(self.instructions() + 1))
    }

    /// Runs under the clock to the end. It is a hang to reach `budget` instructions.
    pub fn finish_counting(&mut self, clock: &mut Clock, budget: u64) -> Result<Ending> {
        Ok(match self.advance(clock, Until::instructions(budget))? {
            Progress::Ended(ending) => ending,
            _ => Ending::Hang(Hang::Instructions),
        })
    }

    /// Runs at full speed to the end. Instructions are no longer counted.
    pub fn finish_natively(&mut self, clock: &mut Clock) -> Result<Ending> {
        self.detach()?;
        self.go_native()?;
        loop {
            let stop = self.tracee.resume()?;
            let ending = self.serve(stop, clock)?;
            if let Some(ending) = self.or_past_limits(ending)? {
                return Ok(ending);
            }
        }
    }

    fn or_past_limits(&self, ending: Option<Ending>) -> Result<Option<Ending>> {
        Ok(match ending {
            None if self.stops > self.most_stops => Some(Ending::Hang(Hang::Calls)),
            None if self.tracee.watch.is_overdue(self.tracee.pid())? => Some(Ending::Hang(Hang::Time)),
            ending => ending,
        })
    }

    fn answer(&mut self, query: Query) -> Result<()> {
        // Where the processor can't trap `cpuid`, only the clock sees it.
        self.stops += u64::from(query != Query::Cpuid);
        self.tracee.registers.rip = Instruction::next_of(&self.tracee)?.end();
        self.kernel.answer(query, &mut self.tracee);
        Ok(())
    }

    /// Does what a stop asks for, and leaves the process ready to go on unless it has ended.
    fn serve(&mut self, stop: Stop, clock: &mut Clock) -> Result<Option<Ending>> {
        self.kernel.keep_alarm(&mut self.tracee);
        match stop {
            Stop::Call { foreign: true } => {
                self.give_result(-i64::from(libc::ENOSYS));
                self.stops += 1;
                Ok(None)
            }
            Stop::Call { foreign: false } => match self.serve_call(clock) {
                Err(error) if error.is::<Stuck>() => Ok(Some(Ending::Hang(Hang::Blocked))),
                served => served,
            },
            Stop::Returned | Stop::Paused => self.take_ready_signal(clock),
            Stop::Exec => match self.tracee.finish_call()? {
                Stop::Returned => self.prepare_image(clock).map(|()| None),
                other => bail!("exec ended with {other:?}"),
            },
            Stop::Signal(signal) => self.serve_signal(signal, clock),
            Stop::Killed(number) => Ok(Some(Ending::Signal { number, code: libc::SI_KERNEL })),
            Stop::Blocked => Ok(Some(Ending::Hang(Hang::Blocked))),
            Stop::Overdue => Ok(Some(Ending::Hang(Hang::Time))),
        }
    }

    fn serve_call(&mut self, clock: &mut Clock) -> Result<Option<Ending>> {
        let (number, arguments) = (self.tracee.registers.call_number(), self.tracee.registers.call_arguments());
        if let Some(result) = self.fault.as_mut().map_or(Ok(None), |fault| fault.refuse_call(&mut self.tracee))? {
            self.stops += 1;
            self.give_result(result);
            return Ok(None);
        }
        // Some of these stop only under the clock, and a run must be judged the same without it.
        self.stops += u64::from(!matches!(number, libc::SYS_rt_sigreturn | libc::SYS_mmap));
        if kernel::changes_files(number, &arguments) {
            self.own_tree()?;
        }
        let (kernel, tracee, journal) = (&mut self.kernel, &mut self.tracee, self.journal.as_mut());
        match (Call { kernel, tracee, tree: &self.files.tree, journal, number, arguments }).answer()? {
            Answer::Returns(value) => self.give_result(value),
            Answer::Signalled(value) => {
                self.give_result(value);
                return self.take_ready_signal(clock);
            }
            Answer::Remapped { value, range, executable } => {
                self.give_result(value);
                clock.remap(&self.tracee, &mut self.reading, range, executable)?;
            }
            Answer::InPlace | Answer::InPlaceWith(_) => {
                let stop = self.tracee.finish_call()?;
                return self.serve(stop, clock);
            }
            Answer::Ends(ending) => return Ok(Some(ending)),
        }
        Ok(None)
    }

    fn give_result(&mut self, value: i64) {
        self.tracee.skip_call();
        self.tracee.registers.rax = value as u64;
    }
}
