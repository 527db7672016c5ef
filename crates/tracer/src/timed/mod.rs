//! A run in timed mode: any number of processes and threads, natively, from the start to the end.

mod syscalls;
mod usage;

pub use usage::{ResourceBudget, ResourceUsage};

use crate::kernel::{
    DeterministicRandom, GoldenAccessLog, PID_TARGETING_SYSCALLS, SyscallOverride, VirtualKernel, VirtualWallClock,
    filter,
};
use crate::objects;
use crate::run::{HangReason, ProgramLauncher, RunFiles, Termination, make_image_deterministic};
use anyhow::{Context, Result, ensure};
use linux::maps;
use linux::process::{Pid, signal_name};
use linux::tracee::{TracedProcessTree, Tracee, TraceeEvent, TraceeStop};
use rustc_hash::FxHashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// How long the processes that outlive the program get to finish.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(20);
/// The least time between two tries to catch a thread where a fault can hit it.
const RETRY_INTERVAL: Duration = Duration::from_micros(150);

/// Watches a run, or puts a fault into it.
pub trait InjectionHook {
    /// The calls that it needs to see.
    fn traced_syscalls(&self) -> Vec<i64> {
        Vec::new()
    }

    /// The program has been loaded, and is about to run.
    fn on_start(&mut self, _program: Pid) -> Result<()> {
        Ok(())
    }

    /// With `Some`, [`after_call`](Self::after_call) follows.
    fn before_syscall(&mut self, _: &mut Tracee, _: &TracedProcess) -> Result<Option<SyscallOverride>> {
        Ok(None)
    }

    fn after_syscall(&mut self, _thread: Pid, _result: i64) {}

    /// From how long after the start on it wants to be shown running threads.
    fn sample_after(&self) -> Option<Duration> {
        None
    }

    /// Gives the stop that the thread is in, if it let the thread run into one.
    fn on_thread_paused(
        &mut self,
        _: &mut Tracee,
        _: &TracedProcess,
        _elapsed: Duration,
    ) -> Result<Option<TraceeStop>> {
        Ok(None)
    }

    /// A thread has been shown, or none was running.
    fn on_attempt_finished(&mut self, _elapsed: Duration) {}

    /// Whether the run is of no more use to it, and can be cut short.
    fn has_given_up(&self) -> bool {
        false
    }
}

/// Leaves the run alone.
impl InjectionHook for () {}

#[derive(Clone, Default)]
pub struct TracedProcess {
    /// Each fork and each exec gives a new number.
    image_id: u64,
    /// That of the process which it is a fork of.
    parent_image_id: u64,
    /// Empty until the program has been loaded.
    pub program: PathBuf,
    pub stack_base: u64,
    random: DeterministicRandom,
    /// The latest signal that it was given, with the kernel's reason.
    last_signal: (i32, i32),
    cpu_time: Duration,
}

impl TracedProcess {
    pub fn caller(&self) -> CallingProcess<'_> {
        CallingProcess { image: self.image_id, parent_image: self.parent_image_id, program: &self.program }
    }
}

struct TracedThread {
    process: Pid,
    /// Of the call that it is in.
    syscall_override: Option<SyscallOverride>,
    delayed_until: Option<Instant>,
    /// Where it was last paused, and how often in a row.
    paused_at: (u64, u32),
}

pub struct TimedRun {
    tracees: TracedProcessTree,
    pub files: RunFiles,
    pub access_log: Option<GoldenAccessLog>,
    pub usage: ResourceUsage,
    /// The first process besides the program itself that a signal killed.
    pub first_killed_child: Option<String>,
    kernel: VirtualKernel,
    processes: FxHashMap<Pid, TracedProcess>,
    threads: FxHashMap<Pid, TracedThread>,
    main_pid: Option<Pid>,
    image_count: u64,
    started: Instant,
    next_attempt: Instant,
    termination: Option<Termination>,
}

impl TimedRun {
    pub fn start(
        launcher: &ProgramLauncher,
        wall_clock: VirtualWallClock,
        access_log: Option<GoldenAccessLog>,
        hook: &dyn InjectionHook,
    ) -> Result<Self> {
        let (files, kernel) = (RunFiles::new(launcher.new_tree()?)?, launcher.new_kernel(Some(wall_clock)));
        let prepare = || {
            files.tree.expose_files(&[])?;
            launcher.set_up_child(&files)?;
            // Timed mode can do without.
            let _ = linux::privileges::disable_aslr();
            kernel.cap_own_limits()
        };
        let exec = || {
            let confine = || {
                nix::unistd::setsid()?;
                // A golden run is looked at once more before each process ends.
                let last = access_log.as_ref().map(|_| libc::SYS_exit_group);
                let aimed = if files.tree.uses_landlock() { PID_TARGETING_SYSCALLS.into() } else { Vec::new() };
                filter::tracing(&[hook.traced_syscalls(), Vec::from_iter(last), aimed].concat()).install()?;
                filter::TIMED.install()
            };
            confine().context("seccomp filters are not allowed").err().unwrap_or_else(|| launcher.exec_program())
        };
        let tracees = TracedProcessTree::launch(files.tree.clone_flags(), prepare, exec)?;
        let (usage, first_killed_child, processes, threads, main, images, termination) = Default::default();
        let (started, next_try) = (Instant::now(), Instant::now());
        Ok(Self {
            tracees,
            files,
            access_log,
            usage,
            first_killed_child,
            kernel,
            processes,
            threads,
            main_pid: main,
            image_count: images,
            started,
            next_attempt: next_try,
            termination,
        })
    }

    pub fn finish(&mut self, budget: &ResourceBudget, hook: &mut dyn InjectionHook) -> Result<Termination> {
        let (mut next_tick, mut tries) = (Instant::now() + TICK, 0);
        loop {
            let now = Instant::now();
            if let Some(termination) = self.termination
                && (self.threads.is_empty() || now > self.started + self.usage.wall_time + EXIT_GRACE_PERIOD)
            {
                return Ok(termination);
            }
            if hook.has_given_up() {
                return Ok(Termination::Hang(HangReason::Time));
            }
            if self.threads.len() > budget.threads {
                return Ok(Termination::Hang(HangReason::Processes));
            }
            if now >= next_tick {
                if let Some(hang) = self.check_budget(budget, now - (next_tick - TICK)) {
                    return Ok(self.termination.unwrap_or(Termination::Hang(hang)));
                }
                next_tick = now + TICK;
            }
            // Time counts from when the program has been loaded.
            let due = hook
                .sample_after()
                .filter(|_| self.image_count > 1)
                .map(|due| self.next_attempt.max(self.started + due));
            if due.is_some_and(|due| due <= now) {
                let running = self.running_threads();
                match running.get(tries % running.len().max(1)) {
                    Some(&thread) => self.tracees.interrupt(thread),
                    None => hook.on_attempt_finished(now - self.started),
                }
                (self.next_attempt, tries) = (Instant::now() + RETRY_INTERVAL, tries + 1);
            }
            let held = self.threads.iter().filter_map(|(&id, thread)| Some((thread.delayed_until?, id))).min();
            let wake = [due.map(|due| due.max(self.next_attempt)), held.map(|(until, _)| until)].into_iter().flatten();
            let timeout = wake.fold(next_tick, Instant::min).saturating_duration_since(Instant::now());
            let (thread, served) = match held.filter(|&(until, _)| until <= now) {
                Some((_, thread)) => (thread, self.execute_syscall(thread, hook)),
                None => match self.tracees.next_event(timeout)? {
                    None => continue,
                    Some(TraceeEvent::Exited(thread, status)) => {
                        self.on_task_exited(thread, status)?;
                        continue;
                    }
                    Some(TraceeEvent::Spawned { parent, child, is_thread }) => {
                        self.on_task_spawned(parent, child, is_thread);
                        let Some(parent) = parent else { continue };
                        (parent, self.resume(parent, 0))
                    }
                    Some(TraceeEvent::Stopped(thread, stop)) => (thread, self.handle_stop(thread, stop, hook)),
                },
            };
            match served {
                Err(error) if error.is::<syscalls::OutputLimitExceeded>() => {
                    return Ok(Termination::Hang(HangReason::Output));
                }
                Err(error) if !self.tracees.has_died(thread) => return Err(error),
                _ => {}
            }
        }
    }

    fn on_task_spawned(&mut self, parent: Option<Pid>, child: Pid, is_thread: bool) {
        let owner = parent.and_then(|parent| self.threads.get(&parent)).map(|thread| thread.process);
        let process = owner.filter(|_| is_thread).unwrap_or(child);
        if process == child {
            self.image_count += 1;
            let copy = |old: &mut TracedProcess| TracedProcess {
                image_id: self.image_count,
                parent_image_id: old.image_id,
                random: old.random.for_child(),
                cpu_time: Duration::ZERO,
                ..old.clone()
            };
            let new = owner.and_then(|owner| self.processes.get_mut(&owner)).map(copy).unwrap_or_default();
            self.processes.insert(child, new);
        }
        self.main_pid.get_or_insert(child);
        self.threads
            .insert(child, TracedThread { process, syscall_override: None, delayed_until: None, paused_at: (0, 0) });
        self.usage.peak_threads = self.usage.peak_threads.max(self.threads.len());
    }

    fn on_task_exited(&mut self, thread: Pid, status: ExitStatus) -> Result<()> {
        self.threads.remove(&thread);
        let Some(process) = self.processes.remove(&thread) else { return Ok(()) };
        if Some(thread) == self.main_pid {
            ensure!(process.program.is_absolute(), self.tracees.launch_error());
            self.usage.wall_time = self.started.elapsed();
            self.termination = Some(match (status.signal(), process.last_signal) {
                (Some(number), (given, code)) => {
                    Termination::Signal { number, code: if given == number { code } else { 0 } }
                }
                (None, _) => Termination::Exit(status.code().unwrap_or_default() as u8),
            });
        } else if let Some(signal) = status.signal().filter(|&signal| signal != libc::SIGPIPE) {
            let name = process.program.file_name().unwrap_or_default().display();
            self.first_killed_child.get_or_insert(format!("{name} was killed by {}", signal_name(signal)));
        }
        Ok(())
    }

    fn thread_state(&mut self, id: Pid) -> Result<(&mut Tracee, &mut TracedThread, &mut TracedProcess)> {
        let thread = self.threads.get_mut(&id).context("a thread of the run went unnoticed")?;
        let process = self.processes.get_mut(&thread.process).context("a process of the run went unnoticed")?;
        Ok((self.tracees.tracee_mut(id)?, thread, process))
    }

    fn resume(&mut self, thread: Pid, signal: i32) -> Result<()> {
        let awaits_result = self.thread_state(thread)?.1.syscall_override.is_some();
        self.tracees.resume(thread, signal, awaits_result)
    }

    fn handle_stop(&mut self, thread: Pid, stop: TraceeStop, hook: &mut dyn InjectionHook) -> Result<()> {
        if stop == TraceeStop::Signal(libc::SIGXFSZ) && !self.kernel.has_own_file_size_limit(thread) {
            return Err(syscalls::OutputLimitExceeded.into());
        }
        let elapsed = self.started.elapsed();
        let (tracee, TracedThread { paused_at, .. }, process) = self.thread_state(thread)?;
        match stop {
            TraceeStop::SyscallEntry { foreign } => return self.handle_syscall(thread, foreign, hook),
            TraceeStop::SyscallExit => self.finish_syscall(thread, hook)?,
            TraceeStop::Exec => self.handle_exec(thread, hook)?,
            TraceeStop::Signal(signal) => {
                process.last_signal = (signal, tracee.signal_info()?.code());
                return self.resume(thread, signal);
            }
            TraceeStop::Paused
                if process.program.is_absolute() && hook.sample_after().is_some_and(|due| due <= elapsed) =>
            {
                let (place, times) = (tracee.registers.rip, paused_at.1 + 1);
                *paused_at = (place, if place == paused_at.0 { times } else { 0 });
                // One that is paused again before it has had the core never gets anywhere.
                let rest = RETRY_INTERVAL * (1 << paused_at.1.min(6));
                let stop = hook.on_thread_paused(tracee, process, elapsed)?;
                hook.on_attempt_finished(elapsed);
                self.next_attempt = Instant::now() + rest;
                if let Some(stop) = stop {
                    return self.handle_stop(thread, stop, hook);
                }
            }
            TraceeStop::Paused | TraceeStop::Killed(_) | TraceeStop::Blocked | TraceeStop::LimitExceeded => {}
        }
        self.resume(thread, 0)
    }

    fn handle_exec(&mut self, id: Pid, hook: &mut dyn InjectionHook) -> Result<()> {
        self.image_count += 1;
        let (image, is_first) = (self.image_count, !self.thread_state(id)?.2.program.is_absolute());
        self.with_kernel(id, |tracee, kernel, _, access_log| {
            ensure!(tracee.finish_syscall()? == TraceeStop::SyscallExit, "an exec did not return");
            make_image_deterministic(tracee, kernel, access_log)
        })?;
        let (tracee, thread, process) = self.thread_state(id)?;
        if thread.syscall_override.take().is_some() {
            hook.after_syscall(id, 0);
        }
        (process.image_id, process.parent_image_id) = (image, 0);
        process.program = sandbox::inner_path(&std::fs::read_link(format!("/proc/{id}/exe"))?);
        process.stack_base = tracee.registers.rsp;
        if is_first {
            hook.on_start(id)?;
            self.started = Instant::now();
        }
        Ok(())
    }

    /// Takes note of the libraries that a process has loaded.
    fn record_loaded_objects(&mut self, process: Pid) {
        if let Some(access_log) = &mut self.access_log {
            let code = maps::read(process).unwrap_or_default().into_iter().filter(|mapping| mapping.executable);
            access_log.objects.extend(code.filter_map(|mapping| objects::mapped_file(&mapping)));
        }
    }

    fn running_threads(&self) -> Vec<Pid> {
        let is_running =
            |thread: &Pid| linux::status::ProcStatus::for_pid(thread).is_ok_and(|status| status.is_runnable());
        self.threads.keys().copied().filter(is_running).collect()
    }
}

/// The process that makes a call.
#[derive(Clone, Copy)]
pub struct CallingProcess<'a> {
    /// Differs after each fork and exec.
    pub image: u64,
    /// The image that it is a fork of.
    pub parent_image: u64,
    pub program: &'a Path,
}
