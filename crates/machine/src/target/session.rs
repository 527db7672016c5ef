//! One connection to a machine: its debugger's port, its console, and a clock.

use super::disk::Disk;
use super::qemu::Guest;
use crate::console::{Console, is_readable};
use crate::remote::{Gone, Remote, Stop};
use anyhow::{Result, ensure};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// How often an interrupt is looked for.
const TICK: Duration = Duration::from_millis(100);

pub enum Event {
    /// The console has more.
    Output,
    Breakpoint(u64),
    /// The time that was given has passed, and it is still running.
    Late,
    /// It cannot go on, for this reason.
    Ended(String),
}

pub enum Hardware {
    Guest(Guest),
    /// With the commands that reset it, and each place that has been changed with its bytes before and after.
    Board(Vec<String>, Vec<(u64, [Vec<u8>; 2])>),
}

pub struct Session {
    pub remote: Remote,
    pub console: Console,
    pub disk: Option<Disk>,
    pub(super) hardware: Hardware,
    /// Is typed when it next goes on.
    input: Option<String>,
    /// How long it had run when it last went on, when that was, and how long it had waited for a core by then.
    clock: (Duration, Instant, Duration),
}

impl Session {
    pub(super) fn new(remote: Remote, console: Console, hardware: Hardware, disk: Option<Disk>) -> Self {
        Self { remote, console, disk, hardware, input: None, clock: (Duration::ZERO, Instant::now(), Duration::ZERO) }
    }

    pub(super) fn begin(&mut self, input: Option<String>) {
        self.console.text.clear();
        // QEMU has itself read the start of the disk.
        self.disk.iter().for_each(|disk| disk.state().used.clear());
        (self.input, self.clock.0) = (input, Duration::ZERO);
    }

    fn time_without_a_core(&self) -> Duration {
        if let Hardware::Guest(guest) = &self.hardware { guest.time_without_a_core() } else { Duration::ZERO }
    }

    fn time_if_running(&self) -> Duration {
        let (before, since, waited) = self.clock;
        before + since.elapsed().saturating_sub(self.time_without_a_core().saturating_sub(waited))
    }

    /// How long it has run. Neither its halts count, nor the load of the machine that a guest runs on.
    pub fn time(&self) -> Duration {
        if self.remote.is_running { self.time_if_running() } else { self.clock.0 }
    }

    pub fn resume(&mut self) -> Result<()> {
        self.clock = (self.clock.0, Instant::now(), self.time_without_a_core());
        self.remote.resume()?;
        self.input.take().map_or(Ok(()), |text| self.console.type_in(&text))
    }

    /// Gives what it has stopped for, if that came first.
    pub fn halt(&mut self) -> Result<Option<Event>> {
        self.clock.0 = self.time();
        let stop = self.remote.halt();
        self.event_of(stop)
    }

    fn event_of(&mut self, stop: Result<Stop>) -> Result<Option<Event>> {
        self.console.listen()?;
        Ok(match (stop, &mut self.hardware) {
            (Ok(Stop::Interrupted), _) => None,
            (Ok(Stop::Trapped), _) => Some(Event::Breakpoint(self.remote.program_counter()?)),
            (Ok(Stop::Other(_)), Hardware::Guest(_)) => {
                Some(Event::Ended("the machine reset itself or powered off".into()))
            }
            (Ok(Stop::Other(signal)), _) => Some(Event::Ended(format!("the processor halted with signal {signal}"))),
            (Err(error), Hardware::Guest(guest)) if error.is::<Gone>() => {
                let how = guest.ending()?;
                self.console.listen()?;
                Some(Event::Ended(how))
            }
            (Err(error), _) => return Err(error),
        })
    }

    /// Of a machine that is running, by the time that it has run for `limit`.
    pub fn next(&mut self, limit: Duration) -> Result<Event> {
        loop {
            ensure!(!crate::campaign::is_interrupted().load(Ordering::Relaxed), "interrupted");
            if let Some(stop) = self.remote.stop(Duration::ZERO).transpose() {
                self.clock.0 = self.time_if_running();
                // OpenOCD tells of a locked-up processor as if it had been asked to halt it.
                return Ok(self.event_of(stop)?.unwrap_or(Event::Ended("the processor halted by itself".into())));
            }
            let (has_output, left) = (self.console.listen()?, limit.saturating_sub(self.time()));
            ensure!(
                !self.console.is_closed || matches!(self.hardware, Hardware::Guest(_)),
                "the board's console has closed"
            );
            if left.is_zero() {
                return Ok(Event::Late);
            } else if has_output {
                return Ok(Event::Output);
            }
            let both: Vec<_> = self.console.descriptor().into_iter().chain([self.remote.descriptor()]).collect();
            is_readable(&both, left.min(TICK))?;
        }
    }

    /// Whether the memory took it. A reset does not reload a board's, so that gets its old bytes back afterwards.
    pub fn change(&mut self, address: u64, old: &[u8], new: &[u8]) -> Result<bool> {
        if let Hardware::Board(_, changes) = &mut self.hardware {
            changes.push((address, [old.into(), new.into()]));
        }
        self.remote.poke(address, new)
    }

    fn release_board(&mut self) -> Result<()> {
        let Hardware::Board(reset, changes) = &self.hardware else { return Ok(()) };
        self.remote.halt().and_then(|_| self.remote.clear_breakpoints())?;
        for (address, [old, new]) in changes {
            if self.remote.read(*address, new.len())?.as_ref() == Some(new) {
                self.remote.poke(*address, old)?;
            }
        }
        reset.iter().try_for_each(|command| self.remote.monitor(command).map(drop))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // If its server has gone, the next connection tells of that.
        let _ = self.release_board();
    }
}
