//! An exact instruction clock for a traced x86-64 process, with no hardware counters.
//!
//! The process runs copies of its code from a [cache](cache) that counts as it goes. Its registers, stack and
//! return addresses stay as they are natively, and whenever [`Clock::run`] returns it stands at a native address,
//! so it can be forked, corrupted or let go at any instruction.

#![forbid(unsafe_code)]

mod cache;
mod counter;
mod coverage;
mod defect;
mod emit;
mod instruction;
mod layout;
mod mutations;
mod operands;
mod regions;
mod step;
mod touches;
mod transfers;
mod translate;
mod word;

pub use counter::Count;
pub use coverage::{Coverage, Visit};
pub use defect::Defect;
pub use instruction::{Instruction, Query};
pub use mutations::Mutation;
pub use operands::{Access, Operand, Storage};
pub use regions::{Scope, Sites};
pub use touches::Touched;
pub use transfers::Transfer;
pub use translate::Landmark;
pub use word::Word;

use anyhow::{Context, Result};
use cache::{Cache, ExitId, TraceId};
use counter::{Armed, Weights};
use linux::tracee::{Registers, Stop, TRAP_CALL, Tracee};
use regions::{RegionId, Regions};
use std::ops::Range;
use std::rc::Rc;
use translate::{ExitKind, Repair};

/// What the clock knows of one process. A fork takes a copy.
#[derive(Clone, Default)]
pub struct Reading {
    pub count: Count,
    /// Instructions executed from memory that can change at any time, one costly step each.
    pub generated: u64,
    /// After [`Clock::sign_paths`], a hash of the branches that were passed.
    pub path: u64,
    regions: Rc<[RegionId]>,
    defect: Option<Defect>,
}

impl Reading {
    /// Whether the process has stuck bits, which only the clock keeps so.
    pub fn has_defect(&self) -> bool {
        self.defect.is_some()
    }
}

/// Where to stop, whichever comes first.
#[derive(Clone, Copy)]
pub struct Until {
    /// When this many instructions have been executed.
    pub instructions: u64,
    /// Just before the [site](Sites) with this number, from 0.
    pub site: u64,
    /// Just before any system call.
    pub next_call: bool,
    /// Just before any landmark too, which is then reported as a system call would be.
    pub next_landmark: bool,
    /// Instructions are fetched from the program's memory as it is now, a costly step each.
    pub in_place: bool,
}

impl Until {
    pub const END: Self =
        Self { instructions: u64::MAX, site: u64::MAX, next_call: false, next_landmark: false, in_place: false };

    pub fn instructions(instructions: u64) -> Self {
        Self { instructions, ..Self::END }
    }

    pub fn site(site: u64) -> Self {
        Self { site, ..Self::END }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Reached,
    /// The next instruction is a system call or a landmark.
    BeforeCall,
    /// The instruction has been counted. The caller gives the answer and moves past it.
    Query(Query),
    /// `xgetbv` has been executed, and `rax` tells which sets of registers the real processor has.
    RegisterSets,
    /// A call that stopped the process has been counted; an instruction that faulted has not.
    Stopped(Stop),
    /// Generated code has run for long enough that the caller should decide whether to go on.
    Crawling,
}

/// One clock serves any number of processes, one at a time, and they share its translations.
pub struct Clock {
    cache: Cache,
    regions: Regions,
    translating: bool,
    coverage: Option<Coverage>,
    shadow: Option<touches::Shadow>,
}

/// What to do after a stay in the cache.
enum Next {
    Report(Event),
    /// Go on, and let this exit lead straight there in future.
    Link(ExitId),
    Step,
    Continue,
}

impl Clock {
    pub fn new(sites: Sites) -> Result<Self> {
        Ok(Self { cache: Cache::new()?, regions: Regions::new(sites), translating: true, coverage: None, shadow: None })
    }

    /// The reference for the real clock: it single-steps every instruction where it is, thousands of times slower.
    pub fn single_stepping(sites: Sites) -> Result<Self> {
        Ok(Self { translating: false, ..Self::new(sites)? })
    }

    /// Prepares a program that has just been loaded and has its gadget. Its filter must trace every call from the
    /// tool's area that changes mappings, and `rt_sigreturn`.
    pub fn attach(&mut self, tracee: &mut Tracee, reading: &mut Reading) -> Result<()> {
        // What an earlier program of the same process executed is gone with it.
        self.coverage = self.coverage.take().map(|_| Coverage::default());
        self.cache.map_into(tracee)?;
        self.shadow.iter().try_for_each(|shadow| shadow.map_into(tracee))?;
        self.remap(tracee, reading, 0..u64::MAX, true)
    }

    /// Takes note that the mappings in `changed` are new, gone or protected differently.
    pub fn remap(
        &mut self,
        tracee: &Tracee,
        reading: &mut Reading,
        changed: Range<u64>,
        executable: bool,
    ) -> Result<()> {
        if executable || self.regions.overlap(&reading.regions, &changed) {
            reading.regions = self.regions.survey(tracee, &reading.regions, &changed)?;
            self.set_defect(reading, reading.defect);
        }
        Ok(())
    }

    /// From now on the process finds these bits stuck whenever it looks at them.
    pub fn set_defect(&mut self, reading: &mut Reading, defect: Option<Defect>) {
        reading.defect = defect;
        reading.regions = self.regions.with_defect(&reading.regions, defect.map(Defect::shape));
    }

    /// From now on two processes that take different paths can be told apart, at some cost in speed.
    pub fn sign_paths(&mut self) {
        self.cache.empty();
        self.cache.extras.signs_paths = true;
    }

    /// Makes these branches [landmarks](Until::next_landmark).
    pub fn set_landmarks(&mut self, landmarks: Vec<Landmark>) {
        self.cache.empty();
        self.cache.extras.landmarks = landmarks;
    }

    /// Notes from now on which instructions are executed, at some cost in speed.
    pub fn record_coverage(&mut self) {
        self.cache.empty();
        self.coverage = Some(Coverage::default());
    }

    pub fn take_coverage(&mut self) -> Coverage {
        self.cache.empty();
        self.coverage.take().unwrap_or_default()
    }

    pub fn run(&mut self, tracee: &mut Tracee, reading: &mut Reading, until: Until) -> Result<Event> {
        let mut next = Next::Continue;
        loop {
            if reading.count.instructions >= until.instructions {
                return Ok(Event::Reached);
            }
            if self.cache.is_full() {
                self.cache.empty();
                next = if matches!(next, Next::Link(_)) { Next::Continue } else { next };
            }
            self.cache.activate(&reading.regions);
            let trace = match next {
                Next::Step => None,
                _ if until.in_place => None,
                _ => self.trace_at(tracee, reading)?,
            };
            next = match trace {
                Some(trace) => {
                    if let Next::Link(exit) = next {
                        self.cache.link(exit, trace);
                    }
                    self.enter(tracee, reading, trace, until)?
                }
                None => self.step(tracee, reading, until)?.map_or(Next::Continue, Next::Report),
            };
            if let Next::Report(event) = next {
                return Ok(event);
            }
        }
    }

    /// The translation of the code where the process stands, unless it has to be stepped.
    fn trace_at(&mut self, tracee: &Tracee, reading: &Reading) -> Result<Option<TraceId>> {
        let Registers { rip, flags, .. } = tracee.registers;
        let block = self.coverage.as_mut().map(|coverage| coverage.enter_block(tracee, reading.count.instructions));
        let longest = block.unwrap_or(Ok(Weights::LONGEST))?;
        if !self.translating || flags & Registers::TRAP_FLAG != 0 || !tracee.registers.is_64_bit() {
            return Ok(None);
        }
        match self.regions.find(&reading.regions, rip) {
            Some(region) => self.cache.trace(tracee, &self.regions[region], longest),
            None => Ok(None),
        }
    }

    /// Runs in the cache from the start of `trace`, and brings the process back to a native address.
    fn enter(&mut self, tracee: &mut Tracee, reading: &mut Reading, mut trace: TraceId, until: Until) -> Result<Next> {
        let allowed = self.cache[trace].weights.allowed(reading.count, until);
        if allowed == 0 {
            return Ok(Next::Report(Event::Reached));
        }
        let partial = allowed < self.cache[trace].weights.length;
        if partial {
            let region = &self.regions[self.cache[trace].region];
            trace = self.cache.push_partial(tracee, region, allowed)?;
        }
        if let Some(shadow) = &mut self.shadow {
            self.cache.set_slot(layout::FS_BASE, tracee.registers.fs_base);
            if self.cache[trace].is_watched {
                shadow.note(&Instruction::next_of(tracee)?, tracee.registers);
            }
        }
        let armed = Armed::new(reading.count, until);
        self.cache.set_slot(layout::COUNTER, armed.charged(self.cache[trace].weights.whole()));
        self.cache.set_slot(layout::STOP_AT_CALLS, until.next_call.into());
        self.cache.set_slot(layout::STOP_AT_LANDMARKS, until.next_landmark.into());
        self.cache.set_slot(layout::PATH, reading.path);
        for (slot, value) in reading.defect.into_iter().flat_map(Defect::slots) {
            self.cache.set_slot(slot, value);
        }
        tracee.registers.rip = self.cache[trace].body;
        let next = match tracee.resume()? {
            stop @ (Stop::Blocked | Stop::Overdue | Stop::Killed(_)) => {
                reading.count = armed.read(self.cache.slot(layout::COUNTER));
                Next::Report(Event::Stopped(stop))
            }
            Stop::Call { .. } if tracee.registers.rip == self.cache.left_at() => {
                self.after_exit(tracee, reading, armed)
            }
            stop => self.after_interruption(tracee, reading, armed, stop)?,
        };
        reading.path = self.cache.slot(layout::PATH);
        if partial {
            self.cache.pop_partial();
        }
        Ok(if partial && matches!(next, Next::Link(_)) { Next::Continue } else { next })
    }

    /// The count when only the first `done` instructions of `trace`, which was charged in full, have been executed.
    fn count_at(&self, armed: Armed, trace: TraceId, done: u8) -> Count {
        armed.read(self.cache.slot(layout::COUNTER).wrapping_sub(self.cache[trace].weights.after(done)))
    }

    fn after_exit(&self, tracee: &mut Tracee, reading: &mut Reading, armed: Armed) -> Next {
        debug_assert_eq!(tracee.registers.orig_rax, TRAP_CALL);
        tracee.skip_call();
        let registers = &mut tracee.registers;
        [registers.rax, registers.rcx, registers.r11] = layout::LEAVING.map(|slot| self.cache.slot(slot));
        let id = ExitId(self.cache.slot(layout::EXIT) as u32);
        let (trace, exit) = self.cache.exit(id);
        let target = self.cache.slot(layout::TARGET);
        let (rip, done, next) = match exit.kind {
            ExitKind::Direct { .. } => (exit.pc, exit.done, Next::Link(id)),
            ExitKind::Expired => (exit.pc, exit.done, Next::Continue),
            ExitKind::BeforeCall => (exit.pc, exit.done, Next::Report(Event::BeforeCall)),
            ExitKind::Indirect { stack_change } if target >> 47 != 0 => {
                // A branch to an address that is not canonical may itself be what faults: let the processor say.
                registers.rsp = registers.rsp.wrapping_add_signed((-stack_change).into());
                (exit.pc, exit.done - 1, Next::Step)
            }
            ExitKind::Indirect { .. } => (target, exit.done, Next::Link(id)),
        };
        registers.rip = rip;
        reading.count = self.count_at(armed, trace, done);
        next
    }

    /// A signal or a traced call came in the middle of a trace.
    fn after_interruption(
        &mut self,
        tracee: &mut Tracee,
        reading: &mut Reading,
        armed: Armed,
        stop: Stop,
    ) -> Result<Next> {
        let inside = tracee.registers.rip;
        let (trace, position) = self
            .cache
            .position(inside)
            .with_context(|| format!("the clock lost its place at {inside:#x}: {stop:?}"))?;
        let native = self.regions[self.cache[trace].region].range.start + u64::from(position.native_offset);
        tracee.registers.rip = native;
        reading.count = self.count_at(armed, trace, position.done);
        match position.repair {
            Repair::Nothing => {}
            Repair::Restore(register) => *tracee.registers.general(register.into()) = self.cache.slot(layout::SPILL),
            Repair::ReturnAddress => tracee.registers.rcx = native,
            // The memory is gone, or can no longer change.
            Repair::Forcing => {
                let registers = &mut tracee.registers;
                [registers.rax, registers.rcx] = [layout::SPILLED_RAX, layout::SPILL].map(|slot| self.cache.slot(slot));
                self.set_defect(reading, None);
                return Ok(Next::Continue);
            }
        }
        if let Stop::Signal(_) = stop {
            let mut details = tracee.signal_details()?;
            if !details.was_sent() && details.address() == inside {
                details.set_address(native);
                tracee.set_signal_details(&details)?;
            }
        }
        Ok(Next::Report(Event::Stopped(stop)))
    }
}
