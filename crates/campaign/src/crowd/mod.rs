//! A run in timed mode: any number of processes and threads, natively, from the start to the end.

mod calls;
mod usage;

pub use usage::{Allowance, Usage};

use crate::kernel::{AIMED_CALLS, Date, Journal, Kernel, Random, Tampering, filter};
use crate::models::Caller;
use crate::objects;
use crate::run::{Ending, Files, Hang, Launcher, steady_image};
use anyhow::{Context, Result, ensure};
use linux::maps;
use linux::process::{Pid, signal_name};
use linux::tracee::{Family, News, Stop, Tracee};
use rustc_hash::FxHashMap;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// How long the processes that outlive the program get to finish.
const GRACE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(20);
/// The least time between two tries to catch a thread where a fault can hit it.
const RETRY: Duration = Duration::from_micros(150);

/// Watches a run, or puts a fault into it.
pub trait Meddler {
    /// The calls that it needs to see.
    fn traced_calls(&self) -> Vec<i64> {
        Vec::new()
    }

    /// The program has been loaded, and is about to run.
    fn begin(&mut self, _program: Pid) -> Result<()> {
        Ok(())
    }

    /// With `Some`, [`after_call`](Self::after_call) follows.
    fn before_call(&mut self, _: &mut Tracee, _: &Process) -> Result<Option<Tampering>> {
        Ok(None)
    }

    fn after_call(&mut self, _thread: Pid, _result: i64) {}

    /// From how long after the start on it wants to be shown running threads.
    fn due(&self) -> Option<Duration> {
        None
    }

    /// Gives the stop that the thread is in, if it let the thread run into one.
    fn show(&mut self, _: &mut Tracee, _: &Process, _elapsed: Duration) -> Result<Option<Stop>> {
        Ok(None)
    }

    /// A thread has been shown, or none was running.
    fn end_try(&mut self, _elapsed: Duration) {}

    /// Whether the run is of no more use to it, and can be cut short.
    fn has_given_up(&self) -> bool {
        false
    }
}

/// Leaves the run alone.
impl Meddler for () {}

#[derive(Clone, Default)]
pub struct Process {
    /// Each fork and each exec gives a new number.
    image: u64,
    /// That of the process which it is a fork of.
    parent_image: u64,
    /// Empty until the program has been loaded.
    pub program: PathBuf,
    pub stack_base: u64,
    random: Random,
    /// The latest signal that it was given, with the kernel's reason.
    last_signal: (i32, i32),
    cpu_time: Duration,
}

impl Process {
    pub fn caller(&self) -> Caller<'_> {
        Caller { image: self.image, parent_image: self.parent_image, program: &self.program }
    }
}

struct Thread {
    process: Pid,
    /// Of the call that it is in.
    tampering: Option<Tampering>,
    held_until: Option<Instant>,
    /// Where it was last paused, and how often in a row.
    paused_at: (u64, u32),
}

pub struct Crowd {
    family: Family,
    pub files: Files,
    pub journal: Option<Journal>,
    pub usage: Usage,
    /// The first process besides the program itself that a signal killed.
    pub casualty: Option<String>,
    kernel: Kernel,
    processes: FxHashMap<Pid, Process>,
    threads: FxHashMap<Pid, Thread>,
    main: Option<Pid>,
    images: u64,
    started: Instant,
    next_try: Instant,
    ending: Option<Ending>,
}

impl Crowd {
    pub fn start(launcher: &Launcher, date: Date, journal: Option<Journal>, meddler: &dyn Meddler) -> Result<Self> {
        let (files, kernel) = (Files::new(launcher.fresh_tree()?)?, launcher.kernel(Some(date)));
        let prepare = || {
            files.tree.show(&[])?;
            launcher.settle_in(&files)?;
            // Timed mode can do without.
            let _ = linux::privileges::fix_addresses();
            kernel.cap_own_limits()
        };
        let exec = || {
            let confine = || {
                nix::unistd::setsid()?;
                // A golden run is looked at once more before each process ends.
                let last = journal.as_ref().map(|_| libc::SYS_exit_group);
                let aimed = if files.tree.is_fenced() { AIMED_CALLS.into() } else { Vec::new() };
                filter::tracing(&[meddler.traced_calls(), Vec::from_iter(last), aimed].concat()).install()?;
                filter::TIMED.install()
            };
            confine().context("seccomp filters are not allowed").err().unwrap_or_else(|| launcher.exec_program())
        };
        let family = Family::launch(files.tree.namespaces(), prepare, exec)?;
        let (usage, casualty, processes, threads, main, images, ending) = Default::default();
        let (started, next_try) = (Instant::now(), Instant::now());
        Ok(Self {
            family,
            files,
            journal,
            usage,
            casualty,
            kernel,
            processes,
            threads,
            main,
            images,
            started,
            next_try,
            ending,
        })
    }

    pub fn finish(&mut self, allowance: &Allowance, meddler: &mut dyn Meddler) -> Result<Ending> {
        let (mut next_tick, mut tries) = (Instant::now() + TICK, 0);
        loop {
            let now = Instant::now();
            if let Some(ending) = self.ending
                && (self.threads.is_empty() || now > self.started + self.usage.wall_time + GRACE)
            {
                return Ok(ending);
            }
            if meddler.has_given_up() {
                return Ok(Ending::Hang(Hang::Time));
            }
            if self.threads.len() > allowance.threads {
                return Ok(Ending::Hang(Hang::Processes));
            }
            if now >= next_tick {
                if let Some(hang) = self.measure(allowance, now - (next_tick - TICK)) {
                    return Ok(self.ending.unwrap_or(Ending::Hang(hang)));
                }
                next_tick = now + TICK;
            }
            // Time counts from when the program has been loaded.
            let due = meddler.due().filter(|_| self.images > 1).map(|due| self.next_try.max(self.started + due));
            if due.is_some_and(|due| due <= now) {
                let running = self.running_threads();
                match running.get(tries % running.len().max(1)) {
                    Some(&thread) => self.family.pause(thread),
                    None => meddler.end_try(now - self.started),
                }
                (self.next_try, tries) = (Instant::now() + RETRY, tries + 1);
            }
            let held = self.threads.iter().filter_map(|(&id, thread)| Some((thread.held_until?, id))).min();
            let wake = [due.map(|due| due.max(self.next_try)), held.map(|(until, _)| until)].into_iter().flatten();
            let patience = wake.fold(next_tick, Instant::min).saturating_duration_since(Instant::now());
            let (thread, served) = match held.filter(|&(until, _)| until <= now) {
                Some((_, thread)) => (thread, self.perform_call(thread, meddler)),
                None => match self.family.listen(patience)? {
                    None => continue,
                    Some(News::Gone(thread, status)) => {
                        self.bury(thread, status)?;
                        continue;
                    }
                    Some(News::Born { parent, child, is_thread }) => {
                        self.welcome(parent, child, is_thread);
                        let Some(parent) = parent else { continue };
                        (parent, self.release(parent, 0))
                    }
                    Some(News::Stopped(thread, stop)) => (thread, self.serve(thread, stop, meddler)),
                },
            };
            match served {
                Err(error) if error.is::<calls::TooMuchOutput>() => return Ok(Ending::Hang(Hang::Output)),
                Err(error) if !self.family.has_died(thread) => return Err(error),
                _ => {}
            }
        }
    }

    fn welcome(&mut self, parent: Option<Pid>, child: Pid, is_thread: bool) {
        let owner = parent.and_then(|parent| self.threads.get(&parent)).map(|thread| thread.process);
        let process = owner.filter(|_| is_thread).unwrap_or(child);
        if process == child {
            self.images += 1;
            let copy = |old: &mut Process| Process {
                image: self.images,
                parent_image: old.image,
                random: old.random.for_child(),
                cpu_time: Duration::ZERO,
                ..old.clone()
            };
            let new = owner.and_then(|owner| self.processes.get_mut(&owner)).map(copy).unwrap_or_default();
            self.processes.insert(child, new);
        }
        self.main.get_or_insert(child);
        self.threads.insert(child, Thread { process, tampering: None, held_until: None, paused_at: (0, 0) });
        self.usage.threads = self.usage.threads.max(self.threads.len());
    }

    fn bury(&mut self, thread: Pid, status: ExitStatus) -> Result<()> {
        self.threads.remove(&thread);
        let Some(process) = self.processes.remove(&thread) else { return Ok(()) };
        if Some(thread) == self.main {
            ensure!(process.program.is_absolute(), self.family.failure_to_start());
            self.usage.wall_time = self.started.elapsed();
            self.ending = Some(match (status.signal(), process.last_signal) {
                (Some(number), (given, code)) => {
                    Ending::Signal { number, code: if given == number { code } else { 0 } }
                }
                (None, _) => Ending::Exit(status.code().unwrap_or_default() as u8),
            });
        } else if let Some(signal) = status.signal().filter(|&signal| signal != libc::SIGPIPE) {
            let name = process.program.file_name().unwrap_or_default().display();
            self.casualty.get_or_insert(format!("{name} was killed by {}", signal_name(signal)));
        }
        Ok(())
    }

    fn parts(&mut self, id: Pid) -> Result<(&mut Tracee, &mut Thread, &mut Process)> {
        let thread = self.threads.get_mut(&id).context("a thread of the run went unnoticed")?;
        let process = self.processes.get_mut(&thread.process).context("a process of the run went unnoticed")?;
        Ok((self.family.member(id)?, thread, process))
    }

    fn release(&mut self, thread: Pid, signal: i32) -> Result<()> {
        let awaits_result = self.parts(thread)?.1.tampering.is_some();
        self.family.release(thread, signal, awaits_result)
    }

    fn serve(&mut self, thread: Pid, stop: Stop, meddler: &mut dyn Meddler) -> Result<()> {
        if stop == Stop::Signal(libc::SIGXFSZ) && !self.kernel.limits_own_files(thread) {
            return Err(calls::TooMuchOutput.into());
        }
        let elapsed = self.started.elapsed();
        let (tracee, Thread { paused_at, .. }, process) = self.parts(thread)?;
        match stop {
            Stop::Call { foreign } => return self.serve_call(thread, foreign, meddler),
            Stop::Returned => self.finish_call(thread, meddler)?,
            Stop::Exec => self.serve_exec(thread, meddler)?,
            Stop::Signal(signal) => {
                process.last_signal = (signal, tracee.signal_details()?.code());
                return self.release(thread, signal);
            }
            Stop::Paused if process.program.is_absolute() && meddler.due().is_some_and(|due| due <= elapsed) => {
                let (place, times) = (tracee.registers.rip, paused_at.1 + 1);
                *paused_at = (place, if place == paused_at.0 { times } else { 0 });
                // One that is paused again before it has had the core never gets anywhere.
                let rest = RETRY * (1 << paused_at.1.min(6));
                let stop = meddler.show(tracee, process, elapsed)?;
                meddler.end_try(elapsed);
                self.next_try = Instant::now() + rest;
                if let Some(stop) = stop {
                    return self.serve(thread, stop, meddler);
                }
            }
            Stop::Paused | Stop::Killed(_) | Stop::Blocked | Stop::Overdue => {}
        }
        self.release(thread, 0)
    }

    fn serve_exec(&mut self, id: Pid, meddler: &mut dyn Meddler) -> Result<()> {
        self.images += 1;
        let (image, is_first) = (self.images, !self.parts(id)?.2.program.is_absolute());
        self.with_kernel(id, |tracee, kernel, _, journal| {
            ensure!(tracee.finish_call()? == Stop::Returned, "an exec did not return");
            steady_image(tracee, kernel, journal)
        })?;
        let (tracee, thread, process) = self.parts(id)?;
        if thread.tampering.take().is_some() {
            meddler.after_call(id, 0);
        }
        (process.image, process.parent_image) = (image, 0);
        process.program = sandbox::inner_path(&std::fs::read_link(format!("/proc/{id}/exe"))?);
        process.stack_base = tracee.registers.rsp;
        if is_first {
            meddler.begin(id)?;
            self.started = Instant::now();
        }
        Ok(())
    }

    /// Takes note of the libraries that a process has loaded.
    fn note_objects(&mut self, process: Pid) {
        if let Some(journal) = &mut self.journal {
            let code = maps::of(process).unwrap_or_default().into_iter().filter(|mapping| mapping.executable);
            journal.objects.extend(code.filter_map(|mapping| objects::file_of(&mapping)));
        }
    }

    fn running_threads(&self) -> Vec<Pid> {
        let is_running = |thread: &Pid| linux::status::Status::of(thread).is_ok_and(|status| status.is_runnable());
        self.threads.keys().copied().filter(is_running).collect()
    }
}
