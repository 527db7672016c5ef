//! One connection to a machine: its debugger's port, its console, and a clock.

use super::disk::NbdDiskServer;
use super::qemu::QemuGuest;
use crate::console::{SerialConsole, poll_readable};
use crate::gdb::{DebugServerDisconnected, GdbClient, MachineStopReason};
use anyhow::{Result, ensure};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// How often an interrupt is looked for.
const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub enum MachineEvent {
    /// The console has more.
    Output,
    Breakpoint(u64),
    /// The time that was given has passed, and it is still running.
    TimedOut,
    /// It cannot go on, for this reason.
    Ended(String),
}

pub enum MachineBackend {
    Guest(QemuGuest),
    /// With the commands that reset it, and each place that has been changed with its bytes before and after.
    Board(Vec<String>, Vec<(u64, [Vec<u8>; 2])>),
}

pub struct MachineSession {
    pub gdb: GdbClient,
    pub console: SerialConsole,
    pub disk: Option<NbdDiskServer>,
    pub(super) backend: MachineBackend,
    /// Is typed when it next goes on.
    pending_input: Option<String>,
    /// How long it had run when it last went on, when that was, and how long it had waited for a core by then.
    stopwatch: (Duration, Instant, Duration),
}

impl MachineSession {
    pub(super) fn new(
        gdb: GdbClient,
        console: SerialConsole,
        hardware: MachineBackend,
        disk: Option<NbdDiskServer>,
    ) -> Self {
        Self {
            gdb,
            console,
            disk,
            backend: hardware,
            pending_input: None,
            stopwatch: (Duration::ZERO, Instant::now(), Duration::ZERO),
        }
    }

    pub(super) fn begin_run(&mut self, input: Option<String>) {
        self.console.text.clear();
        // QEMU has itself read the start of the disk.
        self.disk.iter().for_each(|disk| disk.state().used_blocks.clear());
        (self.pending_input, self.stopwatch.0) = (input, Duration::ZERO);
    }

    fn run_queue_wait(&self) -> Duration {
        if let MachineBackend::Guest(guest) = &self.backend { guest.run_queue_wait() } else { Duration::ZERO }
    }

    fn elapsed_while_running(&self) -> Duration {
        let (before, since, waited) = self.stopwatch;
        before + since.elapsed().saturating_sub(self.run_queue_wait().saturating_sub(waited))
    }

    /// How long it has run. Neither its halts count, nor the load of the machine that a guest runs on.
    pub fn elapsed(&self) -> Duration {
        if self.gdb.is_running { self.elapsed_while_running() } else { self.stopwatch.0 }
    }

    pub fn resume(&mut self) -> Result<()> {
        self.stopwatch = (self.stopwatch.0, Instant::now(), self.run_queue_wait());
        self.gdb.resume()?;
        self.pending_input.take().map_or(Ok(()), |text| self.console.send_input(&text))
    }

    /// Gives what it has stopped for, if that came first.
    pub fn halt(&mut self) -> Result<Option<MachineEvent>> {
        self.stopwatch.0 = self.elapsed();
        let stop = self.gdb.halt();
        self.event_for_stop(stop)
    }

    fn event_for_stop(&mut self, stop: Result<MachineStopReason>) -> Result<Option<MachineEvent>> {
        self.console.read_available()?;
        Ok(match (stop, &mut self.backend) {
            (Ok(MachineStopReason::Interrupted), _) => None,
            (Ok(MachineStopReason::Trapped), _) => Some(MachineEvent::Breakpoint(self.gdb.program_counter()?)),
            (Ok(MachineStopReason::Other(_)), MachineBackend::Guest(_)) => {
                Some(MachineEvent::Ended("the machine reset itself or powered off".into()))
            }
            (Ok(MachineStopReason::Other(signal)), _) => {
                Some(MachineEvent::Ended(format!("the processor halted with signal {signal}")))
            }
            (Err(error), MachineBackend::Guest(guest)) if error.is::<DebugServerDisconnected>() => {
                let how = guest.wait_for_exit()?;
                self.console.read_available()?;
                Some(MachineEvent::Ended(how))
            }
            (Err(error), _) => return Err(error),
        })
    }

    /// Of a machine that is running, by the time that it has run for `limit`.
    pub fn next_event(&mut self, limit: Duration) -> Result<MachineEvent> {
        loop {
            ensure!(!crate::campaign::interrupt_flag().load(Ordering::Relaxed), "interrupted");
            if let Some(stop) = self.gdb.poll_stop(Duration::ZERO).transpose() {
                self.stopwatch.0 = self.elapsed_while_running();
                // OpenOCD tells of a locked-up processor as if it had been asked to halt it.
                return Ok(self
                    .event_for_stop(stop)?
                    .unwrap_or(MachineEvent::Ended("the processor halted by itself".into())));
            }
            let (has_output, left) = (self.console.read_available()?, limit.saturating_sub(self.elapsed()));
            ensure!(
                !self.console.is_closed || matches!(self.backend, MachineBackend::Guest(_)),
                "the board's console has closed"
            );
            if left.is_zero() {
                return Ok(MachineEvent::TimedOut);
            } else if has_output {
                return Ok(MachineEvent::Output);
            }
            let both: Vec<_> = self.console.descriptor().into_iter().chain([self.gdb.descriptor()]).collect();
            poll_readable(&both, left.min(INTERRUPT_POLL_INTERVAL))?;
        }
    }

    /// Whether the memory took it. A reset does not reload a board's, so that gets its old bytes back afterwards.
    pub fn patch_memory(&mut self, address: u64, old: &[u8], new: &[u8]) -> Result<bool> {
        if let MachineBackend::Board(_, changes) = &mut self.backend {
            changes.push((address, [old.into(), new.into()]));
        }
        self.gdb.write_memory(address, new)
    }

    fn release_board(&mut self) -> Result<()> {
        let MachineBackend::Board(reset, changes) = &self.backend else { return Ok(()) };
        self.gdb.halt().and_then(|_| self.gdb.clear_breakpoints())?;
        for (address, [old, new]) in changes {
            if self.gdb.read_memory(*address, new.len())?.as_ref() == Some(new) {
                self.gdb.write_memory(*address, old)?;
            }
        }
        reset.iter().try_for_each(|command| self.gdb.monitor(command).map(drop))
    }
}

impl Drop for MachineSession {
    fn drop(&mut self) {
        // If its server has gone, the next connection tells of that.
        let _ = self.release_board();
    }
}
