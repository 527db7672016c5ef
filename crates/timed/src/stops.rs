//! Drives a run in timed mode: handles its stops, enforces its budget, and pauses threads for the hook.

use crate::TimedModeHangLimits;
use crate::server::TimedRunProcessRole;
use crate::state::{TimedModeRun, TimedRunStoppedThread};
use anyhow::Result;
use linux::process::Pid;
use linux::status::ProcStatus;
use linux::tracee::{TraceeSet, TraceeStop};
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use tracer::ServerStartError;
use tracer::hook::InjectionHook;
use tracer::objects::ElfCache;
use tracer::read_abort_message;
use tracer::run::{HangReason, ProgramTermination};
use tracer::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};

/// How long the processes that outlive the main one are given to finish.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How often the run's use of time and memory is measured.
const MEASUREMENT_INTERVAL: Duration = Duration::from_millis(20);
/// How often a server that is starting is looked at.
const READINESS_INTERVAL: Duration = Duration::from_millis(2);
/// The shortest time between two attempts to pause a thread where a fault can hit it.
const RETRY_INTERVAL: Duration = Duration::from_micros(150);
/// How many times the retry interval may double for a thread that makes no progress between pauses.
const MAX_RETRY_DOUBLINGS: u32 = 6;

impl TimedModeRun {
    /// Runs the program until it ends, passes its budget, or is given up by the hook. A server that does not start is
    /// an error, except in a golden run, whose access log then has the error.
    pub fn finish(&mut self, budget: &TimedModeHangLimits, hook: &mut dyn InjectionHook) -> Result<ProgramTermination> {
        let ending = self.serve(budget, hook);
        if ending.is_ok() && !hook.has_given_up() && self.begin_state_query() {
            self.serve(budget, &mut ())?;
        }
        let Some(access_log) = &mut self.access_log else { return ending };
        if let Some(server_log) = self.server.as_mut().and_then(|server| server.access_log.take()) {
            access_log.absorb_server_log(server_log);
        }
        ending.or_else(|error| {
            access_log.server_error = Some(error.downcast::<ServerStartError>()?);
            Ok(ProgramTermination::Hang(HangReason::Blocked))
        })
    }

    fn serve(&mut self, budget: &TimedModeHangLimits, hook: &mut dyn InjectionHook) -> Result<ProgramTermination> {
        let now = Instant::now();
        run_stop_loop(&mut TimedRunStopHandler {
            run: self,
            budget,
            hook,
            last_measurement: now,
            next_attempt: now,
            attempts: 0,
        })
    }
}

/// The stop loop's handler for a run in timed mode.
struct TimedRunStopHandler<'a> {
    run: &'a mut TimedModeRun,
    budget: &'a TimedModeHangLimits,
    hook: &'a mut dyn InjectionHook,
    last_measurement: Instant,
    /// The earliest time for the next attempt to pause a thread for the hook, or for the next look at the server.
    next_attempt: Instant,
    /// The number of attempts to pause a thread so far, which picks the running threads in turn.
    attempts: usize,
}

impl TimedRunStopHandler<'_> {
    /// Looks at a server that is starting, if that is due. Its time to start is no part of the program's budget.
    fn watch_server(&mut self, now: Instant) -> Result<()> {
        if now < self.next_attempt {
            return Ok(());
        }
        self.run.advance_server()?;
        let Some(server) = self.run.server.as_ref().filter(|_| self.run.is_waiting_for_server()) else {
            self.last_measurement = now;
            return Ok(());
        };
        let time = server.commands.timeout;
        if now >= self.last_measurement + MEASUREMENT_INTERVAL {
            let budget = TimedModeHangLimits { charged_time: time, wall_time: time.saturating_mul(3), ..*self.budget };
            let passed = now - std::mem::replace(&mut self.last_measurement, now);
            if self.run.check_budget(&budget, passed).is_some() || self.run.threads.len() > budget.threads {
                return Err(self.run.server_timeout_error());
            }
        }
        self.next_attempt = Instant::now() + READINESS_INTERVAL;
        Ok(())
    }

    /// Returns how the run has ended, if it is over or must be cut short.
    fn check_for_end(&mut self, now: Instant) -> Option<ProgramTermination> {
        let run = &mut *self.run;
        if run.termination.is_some()
            && (!run.has_program_threads() || now > run.started + run.usage.wall_time + EXIT_GRACE_PERIOD)
        {
            return run.termination;
        }
        if self.hook.has_given_up() {
            return Some(ProgramTermination::Hang(HangReason::Time));
        }
        if run.threads.len() > self.budget.threads {
            return Some(ProgramTermination::Hang(HangReason::Processes));
        }
        if now >= self.last_measurement + MEASUREMENT_INTERVAL {
            if let Some(reason) = run.check_budget(self.budget, now - self.last_measurement) {
                return Some(run.termination.unwrap_or(ProgramTermination::Hang(reason)));
            }
            self.last_measurement = now;
        }
        None
    }

    /// Interrupts a running thread if the hook is due to see one. Returns the time of the next attempt, if there is
    /// one.
    fn interrupt_thread_if_due(&mut self, now: Instant) -> Option<Instant> {
        // The hook's time counts from when the program was loaded.
        let sample_after = self.hook.sample_after().filter(|_| self.run.has_started)?;
        let due = self.next_attempt.max(self.run.started + sample_after);
        if due > now {
            return Some(due);
        }
        let is_running = |thread: &Pid| ProcStatus::for_pid(thread).is_ok_and(|status| status.is_runnable());
        let own_threads = self.run.threads.iter().filter(|(_, thread)| thread.role == TimedRunProcessRole::Program);
        let running: Vec<_> = own_threads.map(|(&id, _)| id).filter(is_running).collect();
        if running.is_empty() {
            self.hook.on_attempt_finished(now - self.run.started);
        } else {
            self.run.tracees.interrupt(running[self.attempts % running.len()]);
        }
        self.attempts += 1;
        self.next_attempt = Instant::now() + RETRY_INTERVAL;
        Some(self.next_attempt)
    }

    /// Shows a paused thread to the hook, if the hook is due to see one.
    fn on_pause(&mut self, id: Pid) -> Result<TraceeStopAction<ProgramTermination>> {
        let elapsed = self.run.started.elapsed();
        let TimedRunStoppedThread { tracee, thread, process } = self.run.stopped_thread(id)?;
        if !process.is_faultable() || self.hook.sample_after().is_none_or(|due| due > elapsed) {
            return Ok(TraceeStopAction::Resume);
        }
        let address = tracee.registers.instruction_pointer();
        thread.repeated_pauses = if address == thread.last_pause_address { thread.repeated_pauses + 1 } else { 0 };
        thread.last_pause_address = address;
        // A thread that is always paused again before it has been scheduled would never advance.
        let backoff = RETRY_INTERVAL * (1 << thread.repeated_pauses.min(MAX_RETRY_DOUBLINGS));
        let further_stop = self.hook.on_thread_paused(tracee, process.calling_thread(thread), elapsed)?;
        self.hook.on_attempt_finished(elapsed);
        self.next_attempt = Instant::now() + backoff;
        Ok(further_stop.map_or(TraceeStopAction::Resume, TraceeStopAction::Handle))
    }
}

impl TraceeStopHandler for TimedRunStopHandler<'_> {
    type Output = ProgramTermination;

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.run.tracees
    }

    fn next_step(&mut self) -> Result<StopLoopControl<ProgramTermination>> {
        let now = Instant::now();
        if self.run.is_waiting_for_server() {
            self.watch_server(now)?;
            return Ok(StopLoopControl::Wait(READINESS_INTERVAL));
        }
        if self.run.is_querying_state() {
            return self.run.advance_state_query();
        }
        if let Some(termination) = self.check_for_end(now) {
            return Ok(StopLoopControl::Finish(termination));
        }
        let mut wake_at = self.last_measurement + MEASUREMENT_INTERVAL;
        if let Some(next_attempt) = self.interrupt_thread_if_due(now) {
            wake_at = wake_at.min(next_attempt);
        }
        let delayed = self.run.threads.iter().filter_map(|(&id, thread)| Some((thread.delayed_until?, id)));
        match delayed.min() {
            Some((until, thread)) if until <= now => return Ok(StopLoopControl::Release(thread)),
            Some((until, _)) => wake_at = wake_at.min(until),
            None => {}
        }
        Ok(StopLoopControl::Wait(wake_at.saturating_duration_since(Instant::now())))
    }

    fn on_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<TraceeStopAction<ProgramTermination>> {
        match stop {
            TraceeStop::SyscallEntry { foreign } => return self.run.enter_syscall(thread, foreign, self.hook),
            TraceeStop::SyscallExit => self.run.finish_syscall(thread, self.hook)?,
            TraceeStop::Exec => self.run.finish_exec(thread, self.hook)?,
            TraceeStop::Signal(libc::SIGXFSZ) if !self.run.kernel.has_own_file_size_limit(thread) => {
                return Ok(TraceeStopAction::Finish(ProgramTermination::Hang(HangReason::Output)));
            }
            TraceeStop::Signal(signal) => {
                let TimedRunStoppedThread { tracee, process, .. } = self.run.stopped_thread(thread)?;
                let code = tracee.signal_info()?.code();
                process.last_signal_code = code;
                process.last_signal = signal;
                if process.role == TimedRunProcessRole::Program {
                    let is_abort = signal == libc::SIGABRT;
                    let message = is_abort.then(|| read_abort_message(tracee, &ElfCache::default())).flatten();
                    let memory_faults = &mut self.run.memory_faults;
                    memory_faults.record_delivery(signal, code);
                    memory_faults.abort_message = memory_faults.abort_message.take().or(message);
                }
            }
            TraceeStop::Paused => return self.on_pause(thread),
            TraceeStop::Killed(_) | TraceeStop::Blocked | TraceeStop::LimitExceeded => {}
        }
        Ok(TraceeStopAction::Resume)
    }

    fn stops_at_syscalls(&self, thread: Pid) -> bool {
        self.run.threads.get(&thread).is_some_and(|thread| thread.syscall_override.is_some())
    }

    fn on_release(&mut self, thread: Pid) -> Result<TraceeStopAction<ProgramTermination>> {
        self.run.execute_syscall(thread, self.hook)?;
        Ok(TraceeStopAction::Resume)
    }

    fn on_spawn(&mut self, parent: Option<Pid>, child: Pid, is_thread: bool) {
        self.run.add_thread(parent, child, is_thread);
    }

    fn on_exit(&mut self, thread: Pid, status: ExitStatus) -> Result<()> {
        self.run.remove_thread(thread, status)
    }
}
