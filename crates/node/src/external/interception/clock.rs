//! Traces all processes of a container, and keeps them on its clocks.

use super::syncs::intercept_syncs;
use super::watcher::{ContainerWatcher, POLL_INTERVAL};
use crate::clock::{NodeClock, NodeClockSyscallHandler};
use crate::processes;
use anyhow::{Context, Result};
use linux::process::Pid;
use linux::status::ProcStatus;
use linux::tracee::{AllTraceesExited, TracedProcessTree, TraceeSet, TraceeStop};
use rustc_hash::FxHashSet;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Instant;
use tracer::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};

fn process_of(thread: Pid) -> Option<Pid> {
    Some(Pid::from_raw(ProcStatus::for_pid(thread).ok()?.number("Tgid", 10).ok()? as i32))
}

/// The stop loop's handler for a container with clock faults, all of whose processes stay traced.
pub struct ContainerClockTracer<'a> {
    handler: NodeClockSyscallHandler<'a>,
    watcher: ContainerWatcher<'a>,
    next_poll: Instant,
    disk: Option<&'a Path>,
    /// The processes that are traced, and are still to get their filters.
    unfiltered: FxHashSet<Pid>,
    report_failure: &'a dyn Fn(&anyhow::Error),
}

impl<'a> ContainerClockTracer<'a> {
    /// Serves the container until its watcher ends. `disk` is the directory that `sync` is to save.
    pub fn run(
        watcher: ContainerWatcher<'a>,
        clock: &'a NodeClock,
        disk: Option<&'a Path>,
        report_failure: &'a dyn Fn(&anyhow::Error),
    ) -> Result<()> {
        let handler = NodeClockSyscallHandler::new(clock, TracedProcessTree::empty()?);
        let unfiltered = FxHashSet::default();
        let mut tracer = Self { handler, watcher, next_poll: Instant::now(), disk, unfiltered, report_failure };
        loop {
            match run_stop_loop(&mut tracer) {
                Err(error) if error.is::<AllTraceesExited>() => std::thread::sleep(POLL_INTERVAL),
                ended => return ended,
            }
        }
    }

    fn add_filters(&mut self, pid: Pid) -> Result<()> {
        let (clock, disk) = (self.handler.clock, self.disk);
        let tracee = self.handler.tree.tracee_mut(pid)?;
        if !tracee.registers.is_64_bit() {
            return Ok(());
        }
        tracee.while_interrupted(|thread| {
            disk.map(|disk| intercept_syncs(thread, disk)).transpose()?;
            clock.add_filter(thread)?;
            if processes::is_launcher(pid) { Ok(()) } else { clock.install_late(thread) }
        })
    }
}

impl TraceeStopHandler for ContainerClockTracer<'_> {
    type Output = ();

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.handler.tree
    }

    fn next_step(&mut self) -> Result<StopLoopControl<()>> {
        if self.next_poll <= Instant::now() {
            let Some(members) = self.watcher.poll()? else { return Ok(StopLoopControl::Finish(())) };
            for pid in members {
                let tree = &mut self.handler.tree;
                // The agent's stressor jobs join the container's cgroup.
                if !tree.contains(pid) && !processes::is_own_fork(pid) && tree.adopt_running(pid)? {
                    self.unfiltered.insert(pid);
                }
            }
            self.next_poll = Instant::now() + POLL_INTERVAL;
        }
        Ok(StopLoopControl::Wait(POLL_INTERVAL))
    }

    fn on_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<TraceeStopAction<()>> {
        if !self.unfiltered.contains(&thread) {
            self.handler.serve_stop(thread, stop)?;
        } else if stop == TraceeStop::Paused && !self.handler.tree.tracee_mut(thread)?.is_in_syscall() {
            self.unfiltered.remove(&thread);
            self.add_filters(thread).with_context(|| format!("process {thread}"))?;
        } else {
            // Any stop uses up the interrupt.
            self.handler.tree.interrupt(thread);
        }
        Ok(TraceeStopAction::Resume)
    }

    fn stops_at_syscalls(&self, thread: Pid) -> bool {
        self.handler.stops_at_syscalls(thread)
    }

    fn on_spawn(&mut self, parent: Option<Pid>, child: Pid, is_thread: bool) {
        let Some(parent) = parent.filter(|_| !self.unfiltered.is_empty()) else { return };
        if self.unfiltered.contains(&parent) {
            self.handler.tree.interrupt(parent);
        }
        if !is_thread && process_of(parent).is_some_and(|process| self.unfiltered.contains(&process)) {
            self.unfiltered.insert(child);
            self.handler.tree.interrupt(child);
        }
    }

    fn on_exit(&mut self, thread: Pid, _: ExitStatus) -> Result<()> {
        self.unfiltered.remove(&thread);
        Ok(())
    }

    fn on_error(&mut self, thread: Pid, error: anyhow::Error) -> Result<()> {
        (self.report_failure)(&error);
        self.handler.on_error(thread, error)
    }
}
