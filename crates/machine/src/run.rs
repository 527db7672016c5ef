//! One run of the machine from its start to its end, with a fault or without.

use crate::fault::{FaultApplyResult, MachineFault, MachineFaultAction};
use crate::gdb::MachineStopReason;
use crate::outcome::{ConsoleOutcomeJudge, MachineRunTermination};
use crate::target::{MachineEvent, MachineSession, TargetMachine};
use anyhow::{Context, Result};
use results::{ExecutionRoute, InjectionOutcome, InjectionRecord};
use std::time::Duration;

/// A machine that has told of a crash gets so long after its last word to tell of worse.
const CRASH_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// An end that is the last thing heard may be only the start of one, as with `^sum \d+`. The rest gets so long to come.
const END_GRACE_PERIOD: Duration = Duration::from_millis(200);
/// As much of the console is searched again when more has come.
const SEARCH_OVERLAP: usize = 4096;

pub struct MachineRun<'a> {
    pub session: MachineSession,
    judge: &'a ConsoleOutcomeJudge,
    /// The functions of `crash_at`, by their address.
    crash_breakpoints: Vec<(u64, &'a str)>,
    timeout: Duration,
    /// How much of the console has been searched.
    scanned_length: usize,
    /// When it last printed anything.
    pub last_output_time: Duration,
    matches: ConsolePatternMatches,
}

/// What the console has had so far.
#[derive(Default)]
struct ConsolePatternMatches {
    crash_or_error: bool,
    crash: bool,
    end: bool,
    /// And no more can be a part of it.
    complete_end: bool,
}

/// Where a trial has got to.
pub enum MachineRunStop {
    /// It has halted at the time that was asked for.
    TimeReached,
    Breakpoint(u64),
    Ended(MachineRunTermination),
}

impl<'a> MachineRun<'a> {
    pub fn start(target: &'a TargetMachine, judge: &'a ConsoleOutcomeJudge, budget: Duration) -> Result<Self> {
        let (mut session, mut traps) = (target.start_session()?, Vec::new());
        for name in target.config.crash_at.iter() {
            let address = target.symbols.entry_address(name, &session.gdb.processor).context("crash_at")?;
            session.gdb.set_breakpoint(address)?;
            traps.push((address, name.as_str()));
        }
        Ok(Self {
            session,
            judge,
            crash_breakpoints: traps,
            timeout: budget,
            scanned_length: 0,
            last_output_time: Duration::ZERO,
            matches: ConsolePatternMatches::default(),
        })
    }

    fn scan_console(&mut self) {
        let text = &self.session.console.text;
        if text.len() == self.scanned_length {
            return;
        }
        let start = text[..self.scanned_length.min(text.len()).saturating_sub(SEARCH_OVERLAP)]
            .rfind('\n')
            .map_or(0, |at| at + 1);
        let (new, end) = (&text[start..], self.judge.find_end(&text[start..]));
        self.matches = ConsolePatternMatches {
            crash_or_error: self.matches.crash_or_error || self.judge.crash_or_error_line(new).is_some(),
            crash: self.matches.crash || self.judge.shows_crash(new),
            end: end.is_some(),
            complete_end: end.is_some_and(|end| end < new.len() || new.ends_with('\n')),
        };
        (self.scanned_length, self.last_output_time) = (text.len(), self.session.elapsed());
    }

    /// Lets it run until the time has come, if one is given.
    pub fn run_until(&mut self, until: Option<Duration>) -> Result<MachineRunStop> {
        self.session.resume()?;
        loop {
            // After a mere error it may work on in silence, and so has all of its time.
            let waits =
                [self.matches.end.then_some(END_GRACE_PERIOD), self.matches.crash.then_some(CRASH_GRACE_PERIOD)];
            let limit = waits
                .into_iter()
                .flatten()
                .map(|wait| self.last_output_time + wait)
                .chain(until)
                .fold(self.timeout, Duration::min);
            let event = match self.session.next_event(limit)? {
                MachineEvent::TimedOut => self.session.halt()?.unwrap_or(MachineEvent::TimedOut),
                event => event,
            };
            self.scan_console();
            let is_silent =
                || self.session.elapsed() >= self.last_output_time + CRASH_GRACE_PERIOD.min(self.timeout / 2);
            return Ok(match event {
                MachineEvent::Output if !self.matches.complete_end => continue,
                _ if self.matches.end => MachineRunStop::Ended(MachineRunTermination::Finished),
                MachineEvent::Output => continue,
                MachineEvent::Ended(how) => MachineRunStop::Ended(MachineRunTermination::Crashed(how)),
                MachineEvent::Breakpoint(address) => match self.crash_breakpoints.iter().find(|trap| trap.0 == address)
                {
                    Some((_, name)) => MachineRunStop::Ended(MachineRunTermination::Crashed(format!("came to {name}"))),
                    None => MachineRunStop::Breakpoint(address),
                },
                MachineEvent::TimedOut if Some(limit) == until => MachineRunStop::TimeReached,
                MachineEvent::TimedOut if self.matches.crash_or_error && is_silent() => {
                    MachineRunStop::Ended(MachineRunTermination::SilentAfterError)
                }
                // It has printed more just as it was halted.
                MachineEvent::TimedOut if limit < self.timeout => {
                    self.session.resume()?;
                    continue;
                }
                MachineEvent::TimedOut => MachineRunStop::Ended(MachineRunTermination::TimedOut(self.timeout)),
            });
        }
    }

    pub fn finish(&mut self) -> Result<MachineRunTermination> {
        Ok(match self.run_until(None)? {
            MachineRunStop::Ended(termination) => termination,
            // On a board, an instruction can be a breakpoint of its own.
            MachineRunStop::Breakpoint(_) | MachineRunStop::TimeReached => {
                MachineRunTermination::Crashed("the processor halted by itself".into())
            }
        })
    }

    /// Whether it came that far.
    fn advance_to_fault(&mut self, fault: &MachineFault, target: &TargetMachine) -> Result<bool> {
        if !fault.at.is_zero() && !matches!(self.run_until(Some(fault.at))?, MachineRunStop::TimeReached) {
            return Ok(false);
        }
        let Some((location, hits)) = &fault.breakpoint else { return Ok(true) };
        let address = location.resolve(&target.symbols)?;
        self.session.gdb.set_breakpoint(address)?;
        for hit in 0..*hits {
            let is_on = hit == 0 || self.session.gdb.step_over(address)? == MachineStopReason::Trapped;
            if !is_on || !matches!(self.run_until(None)?, MachineRunStop::Breakpoint(here) if here == address) {
                return Ok(false);
            }
        }
        let is_trap = self.crash_breakpoints.iter().any(|trap| trap.0 == address);
        if is_trap { Ok(true) } else { self.session.gdb.clear_breakpoint(address).map(|()| true) }
    }

    /// Gives the row, without its source line.
    pub fn inject(
        &mut self,
        id: u64,
        fault: &MachineFault,
        target: &TargetMachine,
        golden: &str,
    ) -> Result<InjectionRecord> {
        let (model, route) = (fault.model().name().into(), ExecutionRoute::Timed);
        let mut row = InjectionRecord { id, model, fault: fault.describe(), route, ..InjectionRecord::default() };
        if let MachineFaultAction::Mutant { kind, odc, .. } = &fault.action {
            (row.kind, row.odc) = (Some(kind.clone()), Some(odc.clone()));
        }
        let missed = |row, why: &str| {
            Ok(InjectionRecord { outcome: InjectionOutcome::NotInjected, ending: Some(why.into()), ..row })
        };
        // Its time is not the run's own: a page with a breakpoint is emulated slowly.
        let budget = std::mem::replace(&mut self.timeout, target.golden_timeout() + fault.at);
        if !self.advance_to_fault(fault, target)? {
            return missed(row, "the run ended before the fault was due");
        }
        self.timeout = budget + self.session.elapsed();
        let (is_on_disk, before) =
            (matches!(fault.action, MachineFaultAction::BadBlock(_)), self.session.gdb.program_counter()?);
        let effect = fault.apply(&mut self.session, &target.symbols)?;
        // Another core may have been chosen for it.
        let is_on_core = matches!(&fault.action, MachineFaultAction::Register { name, .. } if *name != self.session.gdb.processor.pc_register()?.name);
        row.address =
            if is_on_core { Some(self.session.gdb.program_counter()?) } else { (!is_on_disk).then_some(before) };
        let symbol = row.address.and_then(|address| target.symbols.symbol_at(address));
        (row.function, row.object) = symbol.map(|it| (it.name.clone(), it.object.clone())).unzip();
        row.object.get_or_insert("the machine".into());
        match effect {
            FaultApplyResult::Applied => {}
            FaultApplyResult::NoEffect => {
                return missed(InjectionRecord { no_effect: true, ..row }, "the register kept its value");
            }
            FaultApplyResult::NotApplied(why) => return missed(row, why),
        }
        let termination = match self.finish()? {
            MachineRunTermination::TimedOut(_) => MachineRunTermination::TimedOut(budget),
            other => other,
        };
        if self.session.disk.as_ref().is_some_and(|disk| is_on_disk && disk.state().failures == 0) {
            return missed(row, "the block was not used");
        }
        self.judge.judge(&self.session.console.text, &termination, golden, &mut row);
        Ok(row)
    }
}
