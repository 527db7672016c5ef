//! The `syscall` fault of service experiments: system calls fail in processes that are already running.

use super::POLL_INTERVAL;
use crate::calls::{LiveSyscallFailure, LiveSyscallFaultFilter};
use crate::{CallFaultOptions, CliOptionError, ProgramCampaignSpec, SeededRng};
use anyhow::{Context, Result};
use linux::process::{self, Pid};
use linux::tracee::{AllTraceesExited, TraceeSet, TraceeStop};
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use tracer::SerializableOsString;
use tracer::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};

/// A fault that makes chosen system calls of a running service fail for as long as it lasts.
#[derive(Clone, Serialize, Deserialize)]
pub struct LiveSyscallFault {
    /// Which calls fail, on which files and with which errors.
    pub calls: CallFaultOptions,
    /// The probability, from 0 to 1, that each matching call fails.
    pub share: f64,
}

impl LiveSyscallFault {
    fn failures(&self, directory: &Path) -> Result<LiveSyscallFaultFilter, CliOptionError> {
        LiveSyscallFaultFilter::new(&ProgramCampaignSpec {
            calls: self.calls.clone(),
            directory: SerializableOsString::new(directory),
            ..Default::default()
        })
    }

    /// Checks the fault's options without running anything.
    pub fn check(&self) -> Result<(), CliOptionError> {
        self.failures(Path::new("/")).map(drop)
    }

    /// Fails calls of `processes` until this process gets `SIGTERM` or they have all exited. A thread is spared for as
    /// long as `is_spared` says so. Relative path patterns start at `directory`. Returns a description of what failed,
    /// or an error if no call did or if the tracing broke off.
    pub fn inject(
        &self,
        processes: impl TraceeSet,
        is_spared: fn(Pid) -> bool,
        directory: &Path,
        rng: SeededRng,
    ) -> Result<String> {
        LiveSyscallFaultHandler {
            processes,
            is_spared,
            failures: self.failures(directory)?,
            share: self.share,
            rng,
            is_over: process::catch_interrupts()?,
            failed_count: 0,
            first_failure: None,
        }
        .run()
    }
}

/// The stop loop's handler that fails the system calls which a [`LiveSyscallFault`] selects.
struct LiveSyscallFaultHandler<'a, T> {
    processes: T,
    is_spared: fn(Pid) -> bool,
    failures: LiveSyscallFaultFilter,
    share: f64,
    rng: SeededRng,
    /// Set when the fault is to end.
    is_over: &'a AtomicBool,
    failed_count: u64,
    /// A description of the first call that was failed.
    first_failure: Option<String>,
}

impl<T: TraceeSet> LiveSyscallFaultHandler<'_, T> {
    fn run(mut self) -> Result<String> {
        match run_stop_loop(&mut self) {
            // The fault may well be what ended the processes.
            Err(error) if error.is::<AllTraceesExited>() => {}
            // After any other error the node ran on without its fault, which therefore must not count as applied.
            result => result.context("the node's calls could not be traced to the end of the fault")?,
        }
        let first = self.first_failure.context("the node made no such call that the kernel could fail in that way")?;
        Ok(format!("{} calls failed, the first {first}", self.failed_count))
    }
}

impl<T: TraceeSet> TraceeStopHandler for LiveSyscallFaultHandler<'_, T> {
    type Output = ();

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.processes
    }

    fn next_step(&mut self) -> Result<StopLoopControl<()>> {
        Ok(if self.is_over.load(Ordering::Relaxed) {
            StopLoopControl::Finish(())
        } else {
            StopLoopControl::Wait(POLL_INTERVAL)
        })
    }

    fn on_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<TraceeStopAction<()>> {
        let tracee = self.processes.tracee_mut(thread)?;
        if matches!(stop, TraceeStop::SyscallEntry { .. })
            && let Some(LiveSyscallFailure { errno, signal, description }) =
                self.failures.error_for(tracee, &mut self.rng)
            && !(self.is_spared)(thread)
            && self.rng.chance(self.share)
        {
            tracee.answer_syscall(-i64::from(errno));
            // The call counts only once the kernel has taken the change.
            tracee.flush_registers()?;
            if let Some(signal) = signal {
                tracee.raise(signal)?;
            }
            self.failed_count += 1;
            self.first_failure.get_or_insert(description);
        }
        Ok(TraceeStopAction::Resume)
    }

    fn stops_at_syscalls(&self, _: Pid) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::{anyhow, bail};
    use linux::tracee::{Tracee, TraceeEvent};
    use std::time::Duration;

    /// Processes that report one event or error, and then have all exited. Their threads cannot be accessed.
    struct SingleEventTraceeSet(Option<Result<TraceeEvent>>);

    impl TraceeSet for SingleEventTraceeSet {
        fn next_event(&mut self, _: Duration) -> Result<Option<TraceeEvent>> {
            self.0.take().context(AllTraceesExited)?.map(Some)
        }

        fn tracee_mut(&mut self, _: Pid) -> Result<&mut Tracee> {
            bail!("no access")
        }

        fn has_died(&mut self, _: Pid) -> bool {
            false
        }
    }

    fn fault(names: &str, errors: &str, paths: &str) -> LiveSyscallFault {
        let list = |text: &str| text.split_whitespace().map(String::from).collect();
        let calls =
            CallFaultOptions { names: list(names), errors: list(errors), paths: list(paths), ..Default::default() };
        LiveSyscallFault { calls, share: 1.0 }
    }

    /// Runs a fault that has already failed one call to its end.
    fn finish_after(event: Option<Result<TraceeEvent>>) -> Result<String> {
        let failer = LiveSyscallFaultHandler {
            processes: SingleEventTraceeSet(event),
            is_spared: |_| false,
            failures: fault("write", "EIO", "").failures(Path::new("/"))?,
            share: 1.0,
            rng: SeededRng::new(1, 0),
            is_over: &AtomicBool::new(false),
            failed_count: 1,
            first_failure: Some("write with EIO".into()),
        };
        failer.run()
    }

    #[test]
    fn a_fault_counts_if_its_processes_exit_but_not_if_the_tracer_fails() {
        assert_eq!(finish_after(None).unwrap(), "1 calls failed, the first write with EIO");
        let stop = TraceeEvent::Stopped(Pid::from_raw(7), TraceeStop::SyscallEntry { foreign: false });
        for (event, cause) in [(Err(anyhow!("wait failed")), "wait failed"), (Ok(stop), "no access")] {
            assert_eq!(finish_after(Some(event)).unwrap_err().root_cause().to_string(), cause);
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_option() {
        assert_eq!(fault("write", "EIO", "*.log").check(), Ok(()));
        for (fault, key, start) in [
            (fault("wirte", "EIO", ""), "calls", "wirte is no system call"),
            (fault("write", "short", ""), "errors", "short is for campaigns"),
            (fault("write", "EIO", "a["), "path", "a[: "),
        ] {
            let error = fault.check().unwrap_err();
            assert!(error.key() == key && error.reason.starts_with(start), "{error}");
        }
    }
}
