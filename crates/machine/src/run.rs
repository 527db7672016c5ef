//! One run of a machine from its start point to its end, with or without a fault.

use crate::crash::MachineCrash;
use crate::fault::{FaultBreakpoint, MachineFault, MachineFaultAction, MachineFaultApplyResult};
use crate::gdb::MachineStopReason;
use crate::outcome::{ConsoleOutcomeJudge, MachineRunTermination};
use crate::target::{MachineEvent, MachineSession, TargetMachine};
use anyhow::{Context, Result};
use results::{InjectionOutcome, InjectionRecord};
use std::time::Duration;

/// How long a run goes on after the last output of a machine that has reported a crash, in case a worse report follows.
const CRASH_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long a run waits for more output when the `end` pattern matches the very last bytes. With a pattern such as
/// `^sum \d+`, the match may not be complete yet.
const END_GRACE_PERIOD: Duration = Duration::from_millis(200);
/// The number of bytes of old console output that are searched again together with new output.
const SEARCH_OVERLAP: usize = 4096;

/// A run of a machine in progress, which watches the console for the patterns that end it.
pub struct MachineRun<'a> {
    pub session: MachineSession,
    target: &'a TargetMachine,
    judge: &'a ConsoleOutcomeJudge,
    crash_breakpoints: Vec<CrashBreakpoint<'a>>,
    /// The running time after which the run counts as timed out.
    timeout: Duration,
    /// The number of bytes of console output that have been searched for the patterns.
    scanned_length: usize,
    /// The running time at which the machine last printed anything.
    pub last_output_time: Duration,
    matches: ConsolePatternMatches,
}

/// A breakpoint on a function that `crash_at` names.
struct CrashBreakpoint<'a> {
    address: u64,
    function: &'a str,
}

/// Which of the user's patterns have matched a machine's console output so far.
#[derive(Default)]
struct ConsolePatternMatches {
    crash_or_error: bool,
    crash: bool,
    end: bool,
    /// Whether the `end` pattern has matched in a way that further output cannot extend.
    complete_end: bool,
}

/// The reason why a machine's run has paused or ended.
pub enum MachineRunStopReason {
    /// The machine is halted at the time that the caller asked for.
    TimeReached,
    /// The machine is halted at this address, where the caller has set a breakpoint.
    Breakpoint(u64),
    Ended(MachineRunTermination),
}

fn not_injected(row: InjectionRecord, reason: &str) -> InjectionRecord {
    InjectionRecord { outcome: InjectionOutcome::NotInjected, ending: Some(reason.into()), ..row }
}

impl<'a> MachineRun<'a> {
    /// Puts the machine at its start point, halted. The run times out once the machine has run for `timeout`.
    pub fn start(target: &'a TargetMachine, judge: &'a ConsoleOutcomeJudge, timeout: Duration) -> Result<Self> {
        let mut session = target.start_session()?;
        let mut crash_breakpoints = Vec::new();
        for function in target.config.crash_at.iter() {
            let address = target.symbols.entry_address(function, &session.gdb.processor).context("crash_at")?;
            session.gdb.set_breakpoint(address)?;
            crash_breakpoints.push(CrashBreakpoint { address, function });
        }
        Ok(Self {
            session,
            target,
            judge,
            crash_breakpoints,
            timeout,
            scanned_length: 0,
            last_output_time: Duration::ZERO,
            matches: ConsolePatternMatches::default(),
        })
    }

    /// Searches the new console output for the patterns.
    fn scan_console(&mut self) {
        let text = &self.session.console.text;
        if text.len() == self.scanned_length {
            return;
        }
        let overlap_start = self.scanned_length.min(text.len()).saturating_sub(SEARCH_OVERLAP);
        let line_start = text[..overlap_start].rfind('\n').map_or(0, |newline| newline + 1);
        let recent = &text[line_start..];
        let end = self.judge.find_end(recent);
        self.matches = ConsolePatternMatches {
            crash_or_error: self.matches.crash_or_error || self.judge.crash_or_error_line(recent).is_some(),
            crash: self.matches.crash || self.judge.shows_crash(recent),
            end: end.is_some(),
            complete_end: end.is_some_and(|end| end < recent.len() || recent.ends_with('\n')),
        };
        self.scanned_length = text.len();
        self.last_output_time = self.session.elapsed();
    }

    /// Returns the running time of the machine's next halt: its timeout, `pause_at`, or the end of a grace period after
    /// its console has shown the end or a crash, whichever comes first.
    fn next_deadline(&self, pause_at: Option<Duration>) -> Duration {
        // An error that is not a crash has no grace period, since the machine may work on without printing.
        let end_deadline = self.matches.end.then(|| self.last_output_time + END_GRACE_PERIOD);
        let crash_deadline = self.matches.crash.then(|| self.last_output_time + CRASH_GRACE_PERIOD);
        [end_deadline, crash_deadline, pause_at].into_iter().flatten().fold(self.timeout, Duration::min)
    }

    fn has_fallen_silent(&self) -> bool {
        self.session.elapsed() >= self.last_output_time + CRASH_GRACE_PERIOD.min(self.timeout / 2)
    }

    /// Returns the `crash_at` function that starts at an address, if there is one.
    fn crash_function_at(&self, address: u64) -> Option<&'a str> {
        let breakpoint = self.crash_breakpoints.iter().find(|breakpoint| breakpoint.address == address)?;
        Some(breakpoint.function)
    }

    /// Runs the machine until it ends, reaches a breakpoint, or has run for `pause_at` in total.
    pub fn run_until(&mut self, pause_at: Option<Duration>) -> Result<MachineRunStopReason> {
        use MachineRunStopReason::Ended;
        use MachineRunTermination::{Crashed, Finished, SilentAfterError, TimedOut};
        self.session.resume()?;
        loop {
            let deadline = self.next_deadline(pause_at);
            let event = match self.session.next_event(deadline)? {
                MachineEvent::TimedOut => self.session.halt()?.unwrap_or(MachineEvent::TimedOut),
                event => event,
            };
            self.scan_console();
            return Ok(match event {
                MachineEvent::Output if !self.matches.complete_end => continue,
                _ if self.matches.end => Ended(Finished),
                MachineEvent::Output => continue,
                MachineEvent::Crashed(crash) => Ended(Crashed(crash)),
                MachineEvent::Breakpoint(address) => match self.crash_function_at(address) {
                    Some(function) => Ended(Crashed(MachineCrash::new(format!("came to {function}")))),
                    None => MachineRunStopReason::Breakpoint(address),
                },
                MachineEvent::TimedOut if Some(deadline) == pause_at => MachineRunStopReason::TimeReached,
                MachineEvent::TimedOut if self.matches.crash_or_error && self.has_fallen_silent() => {
                    Ended(SilentAfterError)
                }
                // The machine printed more just as its grace period ran out.
                MachineEvent::TimedOut if deadline < self.timeout => {
                    self.session.resume()?;
                    continue;
                }
                MachineEvent::TimedOut => Ended(TimedOut(self.timeout)),
            });
        }
    }

    /// Runs the machine to the end of the run.
    pub fn finish(&mut self) -> Result<MachineRunTermination> {
        let termination = match self.run_until(None)? {
            MachineRunStopReason::Ended(termination) => termination,
            // A board also halts at a breakpoint instruction in its own code.
            MachineRunStopReason::Breakpoint(_) | MachineRunStopReason::TimeReached => {
                MachineRunTermination::Crashed(MachineCrash::unexpected_halt())
            }
        };
        if let Some(disk) = &self.session.disk {
            disk.ensure_image_was_readable()?;
        }
        Ok(termination)
    }

    /// Runs the machine to the point where a fault is due, and returns whether it got there.
    fn advance_to_fault(&mut self, fault: &MachineFault) -> Result<bool> {
        if !fault.at.is_zero() && !matches!(self.run_until(Some(fault.at))?, MachineRunStopReason::TimeReached) {
            return Ok(false);
        }
        let Some(FaultBreakpoint { location, hit }) = &fault.breakpoint else { return Ok(true) };
        let address = location.resolve(&self.target.symbols)?;
        self.session.gdb.set_breakpoint(address)?;
        for earlier_hits in 0..*hit {
            if earlier_hits > 0 && self.session.gdb.step_over(address)? != MachineStopReason::Trapped {
                return Ok(false);
            }
            if !matches!(self.run_until(None)?, MachineRunStopReason::Breakpoint(reached) if reached == address) {
                return Ok(false);
            }
        }
        if self.crash_function_at(address).is_none() {
            self.session.gdb.clear_breakpoint(address)?;
        }
        Ok(true)
    }

    /// Applies a fault that is due, and records in the row where the machine was.
    fn apply_fault(&mut self, fault: &MachineFault, row: &mut InjectionRecord) -> Result<MachineFaultApplyResult> {
        let halted_at = self.session.gdb.program_counter()?;
        if let Some(draw) = fault.core_draw() {
            row.thread = Some(self.session.gdb.select_core(draw)?);
        }
        let result = fault.apply(&mut self.session, &self.target.symbols)?;
        row.address = match &fault.action {
            MachineFaultAction::BadBlock(_) => None,
            // The fault may have selected another core than the one that halted.
            MachineFaultAction::Register { name, .. } if *name != self.session.gdb.processor.pc_register()?.name => {
                Some(self.session.gdb.program_counter()?)
            }
            _ => Some(halted_at),
        };
        let symbol = row.address.and_then(|address| self.target.symbols.symbol_at(address));
        row.function = symbol.map(|symbol| symbol.name.clone());
        row.object = Some(symbol.map_or("the machine", |symbol| &symbol.object).into());
        Ok(result)
    }

    /// Runs the machine with a fault, and returns the fault's row without its source line. `golden` is the golden run's
    /// comparable output.
    pub fn inject(&mut self, id: u64, fault: &MachineFault, golden: &str) -> Result<InjectionRecord> {
        let mut row = fault.new_row(id, &self.target.symbols, &self.session.gdb.processor)?;
        // The hang limit counts from the fault on, because QEMU emulates a page that has a breakpoint slowly.
        let hang_limit = std::mem::replace(&mut self.timeout, self.target.golden_timeout() + fault.at);
        if !self.advance_to_fault(fault)? {
            return Ok(not_injected(row, "the run ended before the fault was due"));
        }
        self.timeout = hang_limit + self.session.elapsed();
        match self.apply_fault(fault, &mut row)? {
            MachineFaultApplyResult::Applied => {}
            MachineFaultApplyResult::NoEffect => {
                return Ok(not_injected(InjectionRecord { no_effect: true, ..row }, "the register kept its value"));
            }
            MachineFaultApplyResult::NotApplied(reason) => return Ok(not_injected(row, reason)),
        }
        let termination = match self.finish()? {
            MachineRunTermination::TimedOut(_) => MachineRunTermination::TimedOut(hang_limit),
            other => other,
        };
        let is_bad_block = matches!(fault.action, MachineFaultAction::BadBlock(_));
        if is_bad_block && self.session.disk.as_ref().is_some_and(|disk| disk.state().failures == 0) {
            return Ok(not_injected(row, "the block was not used"));
        }
        self.judge.judge(&self.session.console.text, &termination, golden, &mut row);
        Ok(row)
    }
}
