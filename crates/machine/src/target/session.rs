//! A connection to a machine for one run: its debug server, its console, and a stopwatch for its running time.

use super::disk::NbdDiskServer;
use super::qemu_process::QemuProcess;
use crate::console::{SerialConsole, poll_readable};
use crate::crash::MachineCrash;
use crate::gdb::{DebugServerDisconnected, GdbClient, MachineStopReason};
use anyhow::{Result, ensure};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// How often a wait for the machine checks whether the user has pressed Ctrl-C.
const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Something that happened to a running machine.
pub enum MachineEvent {
    /// The machine has printed more on its console.
    Output,
    /// The machine has halted at a breakpoint at this address.
    Breakpoint(u64),
    /// The time limit has passed, and the machine is still running.
    TimedOut,
    /// The machine cannot go on.
    Crashed(MachineCrash),
}

/// What a machine session is connected to: an emulated guest, or a real board that must be restored afterwards.
pub enum MachineSessionTarget {
    Guest(QemuProcess),
    Board {
        /// The debug server's commands that reset the board.
        reset_commands: Vec<String>,
        patches: Vec<BoardMemoryPatch>,
    },
}

/// A change to a board's memory, recorded so that it can be undone.
pub struct BoardMemoryPatch {
    address: u64,
    old: Vec<u8>,
    new: Vec<u8>,
}

/// Measures a machine's running time, without its halts and without the time that QEMU waited for a host CPU.
struct GuestRunStopwatch {
    /// The running time up to the last halt.
    accumulated: Duration,
    resumed_at: Instant,
    /// QEMU's total wait for a host CPU at the time when the machine was last resumed.
    run_queue_wait_at_resume: Duration,
}

/// A connection to one machine's debug server, console and disk. Dropping it ends a guest, or restores a board.
pub struct MachineSession {
    pub gdb: GdbClient,
    pub console: SerialConsole,
    pub disk: Option<NbdDiskServer>,
    pub(super) hardware: MachineSessionTarget,
    /// The text to type on the console when the machine is next resumed.
    pending_input: Option<String>,
    stopwatch: GuestRunStopwatch,
}

/// Fails if the user has pressed Ctrl-C. The first call installs the signal handler.
pub fn ensure_not_interrupted() -> Result<()> {
    static INTERRUPTED: OnceLock<&AtomicBool> = OnceLock::new();
    let interrupted = match INTERRUPTED.get() {
        Some(flag) => flag,
        None => {
            let flag = linux::process::catch_interrupts()?;
            INTERRUPTED.get_or_init(|| flag)
        }
    };
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

impl MachineSession {
    pub(super) fn new(
        gdb: GdbClient,
        console: SerialConsole,
        hardware: MachineSessionTarget,
        disk: Option<NbdDiskServer>,
    ) -> Self {
        let stopwatch = GuestRunStopwatch {
            accumulated: Duration::ZERO,
            resumed_at: Instant::now(),
            run_queue_wait_at_resume: Duration::ZERO,
        };
        Self { gdb, console, disk, hardware, pending_input: None, stopwatch }
    }

    /// Forgets everything that happened before the start point, and queues the run's console input.
    pub(super) fn begin_run(&mut self, input: Option<String>) {
        self.console.text.clear();
        if let Some(disk) = &self.disk {
            // QEMU itself has read the start of the disk.
            disk.state().used_blocks.clear();
        }
        self.pending_input = input;
        self.stopwatch.accumulated = Duration::ZERO;
    }

    /// Returns whether the session is connected to a QEMU guest and not to a hardware board.
    pub fn is_guest(&self) -> bool {
        matches!(self.hardware, MachineSessionTarget::Guest(_))
    }

    fn run_queue_wait(&self) -> Duration {
        match &self.hardware {
            MachineSessionTarget::Guest(qemu) => qemu.run_queue_wait(),
            MachineSessionTarget::Board { .. } => Duration::ZERO,
        }
    }

    fn elapsed_while_running(&self) -> Duration {
        let since_resume = self.stopwatch.resumed_at.elapsed();
        let waited = self.run_queue_wait().saturating_sub(self.stopwatch.run_queue_wait_at_resume);
        self.stopwatch.accumulated + since_resume.saturating_sub(waited)
    }

    /// Returns the machine's running time, which excludes its halts and any delay that the host's load caused.
    pub fn elapsed(&self) -> Duration {
        if self.gdb.is_running { self.elapsed_while_running() } else { self.stopwatch.accumulated }
    }

    pub fn resume(&mut self) -> Result<()> {
        self.stopwatch.resumed_at = Instant::now();
        self.stopwatch.run_queue_wait_at_resume = self.run_queue_wait();
        self.gdb.resume()?;
        if let Some(text) = self.pending_input.take() {
            self.console.send_input(&text)?;
        }
        Ok(())
    }

    /// Halts the machine. If it had just stopped for a reason of its own, that event is returned.
    pub fn halt(&mut self) -> Result<Option<MachineEvent>> {
        self.stopwatch.accumulated = self.elapsed();
        let stop = self.gdb.halt();
        self.event_for_stop(stop)
    }

    /// Translates a stop of the machine into an event. A stop that the debugger asked for gives none.
    fn event_for_stop(&mut self, stop: Result<MachineStopReason>) -> Result<Option<MachineEvent>> {
        self.console.read_available()?;
        let crash = match (stop, &mut self.hardware) {
            (Ok(MachineStopReason::Interrupted), _) => return Ok(None),
            (Ok(MachineStopReason::Trapped), _) => {
                return Ok(Some(MachineEvent::Breakpoint(self.gdb.program_counter()?)));
            }
            (Ok(MachineStopReason::Other(_)), MachineSessionTarget::Guest(_)) => {
                MachineCrash::new("the machine reset itself or powered off")
            }
            (Ok(MachineStopReason::Other(signal)), MachineSessionTarget::Board { .. }) => {
                MachineCrash::new(format!("the processor halted with signal {signal}"))
            }
            (Err(error), MachineSessionTarget::Guest(qemu)) if error.is::<DebugServerDisconnected>() => {
                let crash = qemu.wait_for_exit()?;
                self.console.read_available()?;
                crash
            }
            (Err(error), _) => return Err(error),
        };
        Ok(Some(MachineEvent::Crashed(crash)))
    }

    /// Waits for the next event of a running machine, at most until its running time reaches `limit`.
    pub fn next_event(&mut self, limit: Duration) -> Result<MachineEvent> {
        loop {
            ensure_not_interrupted()?;
            if let Some(stop) = self.gdb.poll_stop(Duration::ZERO).transpose() {
                self.stopwatch.accumulated = self.elapsed_while_running();
                // OpenOCD reports a locked-up processor as if the debugger had asked for the halt.
                let event = self.event_for_stop(stop)?;
                return Ok(event.unwrap_or_else(|| MachineEvent::Crashed(MachineCrash::unexpected_halt())));
            }
            let has_output = self.console.read_available()?;
            let time_left = limit.saturating_sub(self.elapsed());
            ensure!(self.is_guest() || !self.console.is_closed, "the board's console has closed");
            if time_left.is_zero() {
                return Ok(MachineEvent::TimedOut);
            } else if has_output {
                return Ok(MachineEvent::Output);
            }
            let descriptors: Vec<_> = self.console.descriptor().into_iter().chain([self.gdb.descriptor()]).collect();
            poll_readable(&descriptors, time_left.min(INTERRUPT_POLL_INTERVAL))?;
        }
    }

    /// Overwrites memory, and returns whether it then holds the new bytes. A reset does not reload a board's memory, so
    /// on a board the old bytes are put back when the session ends.
    pub fn patch_memory(&mut self, address: u64, old: &[u8], new: &[u8]) -> Result<bool> {
        if let MachineSessionTarget::Board { patches, .. } = &mut self.hardware {
            patches.push(BoardMemoryPatch { address, old: old.into(), new: new.into() });
        }
        self.gdb.write_memory(address, new)
    }

    /// Removes the session's breakpoints and memory patches from a board, and resets it.
    fn restore_board(&mut self) -> Result<()> {
        let MachineSessionTarget::Board { reset_commands, patches } = &self.hardware else { return Ok(()) };
        self.gdb.halt()?;
        self.gdb.clear_breakpoints()?;
        for BoardMemoryPatch { address, old, new } in patches {
            // Memory that the board has overwritten since no longer holds the fault.
            if self.gdb.read_memory(*address, new.len())?.as_ref() == Some(new) {
                self.gdb.write_memory(*address, old)?;
            }
        }
        for command in reset_commands {
            self.gdb.monitor(command)?;
        }
        Ok(())
    }
}

impl Drop for MachineSession {
    fn drop(&mut self) {
        // If the debug server has gone or refuses the reset, the next session fails in the same way and reports it.
        let _ = self.restore_board();
    }
}
