//! Runs the program under a limit on one resource, and searches for the limits at which it starts to fail.

use super::injector::{TimedModeInjector, date_mode};
use crate::plan::InjectionRequest;
use crate::worker::protocol::WorkerInjectionResult;
use ::timed::{TimedModeHangLimits, TimedModeRun};
use anyhow::{Context, Result};
use libc::*;
use linux::privileges::lower_hard_limit;
use linux::process::Pid;
use linux::tracee::Tracee;
use models::{EnumeratedProgramFault, ProgramResourceLimitFault, ResourceLimitKind};
use results::{FaultedRunStrategy, InjectionOutcome};
use sandbox::cgroup::{Cgroup, CgroupController};
use std::time::{Duration, UNIX_EPOCH};
use tracer::hook::{CallingThread, InjectionHook};
use tracer::kernel::{SyscallOverride, changes_files, proc_fd_link};
use tracer::run::SandboxedRunFiles;

/// The approximate longest time that a run may take under the lowest CPU limit which is tried.
const MAX_THROTTLED_RUN_TIME: Duration = Duration::from_secs(5);
const WRITE_SYSCALLS: [i64; 9] = [
    SYS_write,
    SYS_pwrite64,
    SYS_writev,
    SYS_pwritev,
    SYS_pwritev2,
    SYS_sendfile,
    SYS_splice,
    SYS_copy_file_range,
    SYS_fallocate,
];

/// Whether the system call that a tracee is entering can add data to the sandbox's files.
fn may_grow_files(tracee: &Tracee) -> bool {
    let call = tracee.registers.syscall_number();
    let arguments = tracee.registers.syscall_arguments();
    // A write to a pipe does not count: it may block for long, and takes no space in a file.
    let descriptor = arguments[if [SYS_splice, SYS_copy_file_range].contains(&call) { 2 } else { 0 }];
    let is_to_file =
        || std::fs::metadata(proc_fd_link(tracee.pid(), descriptor as i32)).is_ok_and(|metadata| metadata.is_file());
    // The first change to a real file copies it into the sandbox.
    changes_files(call, &arguments) || (WRITE_SYSCALLS.contains(&call) && is_to_file())
}

/// The hook that imposes a resource limit on a run from its start.
struct ResourceLimitFaultHook {
    limit: ProgramResourceLimitFault,
    cgroup: Option<Cgroup>,
    files: Option<SandboxedRunFiles>,
    /// An upper bound on the bytes that one system call adds to files.
    largest_write: u64,
    /// The threads that are in a system call which may grow a file.
    writers: Vec<Pid>,
}

impl ResourceLimitFaultHook {
    /// Sets the cgroup's memory limit to the fault's level plus the size of the run's files. The sandbox keeps files in
    /// memory, which the kernel charges to their writer, and that must not count against the level.
    fn limit_memory(&self) -> Result<()> {
        let (cgroup, files) = self.cgroup.as_ref().zip(self.files.as_ref()).context("the run has no cgroup")?;
        let streams = [&files.stdout, &files.stderr].map(|file| file.metadata().map_or(0, |metadata| metadata.len()));
        let stored =
            files.tree.used_bytes()? + streams.iter().sum::<u64>() + self.largest_write * self.writers.len() as u64;
        cgroup.try_limit_memory(self.limit.level + stored)
    }
}

impl InjectionHook for ResourceLimitFaultHook {
    fn traced_syscalls(&self) -> Vec<i64> {
        if self.limit.resource == ResourceLimitKind::Memory { WRITE_SYSCALLS.into() } else { Vec::new() }
    }

    fn on_start(&mut self, program: Pid) -> Result<()> {
        let ProgramResourceLimitFault { resource, level } = self.limit;
        match resource {
            ResourceLimitKind::Memory => self.limit_memory()?,
            ResourceLimitKind::Cpu => {
                let cgroup = self.cgroup.as_ref().context("the run has no cgroup")?;
                cgroup.set_limit(CgroupController::Cpu, Some(level as f64 / 1000.0))?;
            }
            ResourceLimitKind::Heap => lower_hard_limit(program, RLIMIT_DATA, level)?,
            ResourceLimitKind::Descriptors => lower_hard_limit(program, RLIMIT_NOFILE, level)?,
            ResourceLimitKind::Disk => {
                self.files.as_ref().context("the run has no files")?.tree.set_free_space(level)?
            }
        }
        if let Some(cgroup) = &self.cgroup {
            cgroup.add(program)?;
        }
        Ok(())
    }

    fn before_syscall(&mut self, tracee: &mut Tracee, _: CallingThread) -> Result<Option<SyscallOverride>> {
        if self.limit.resource != ResourceLimitKind::Memory || !may_grow_files(tracee) {
            return Ok(None);
        }
        self.writers.push(tracee.pid());
        self.limit_memory().map(|()| Some(SyscallOverride::new(tracee)))
    }

    fn after_syscall(&mut self, thread: Pid, _: i64) -> Result<()> {
        // The hook is also called after system calls whose arguments the sandbox has changed.
        let Some(index) = self.writers.iter().position(|&writer| writer == thread) else { return Ok(()) };
        self.writers.swap_remove(index);
        self.limit_memory()
    }
}

impl TimedModeInjector {
    /// Runs the program once under a resource limit, and judges the outcome.
    pub(super) fn run_with_limit(
        &self,
        request: &InjectionRequest,
        limit: ProgramResourceLimitFault,
    ) -> Result<WorkerInjectionResult> {
        let context = &self.context;
        let ProgramResourceLimitFault { resource, level } = limit;
        let cgroup = if resource.controller().is_some() {
            let parent = self.cgroup.as_ref().context("the worker has no cgroup")?;
            Some(parent.child(&format!("run-{}", UNIX_EPOCH.elapsed()?.as_nanos()))?)
        } else {
            None
        };
        let largest_write =
            self.golden_usage.peak_file_bytes + context.judge.golden.files.stdout.metadata()?.len() + (64 << 10);
        let mut limiter = ResourceLimitFaultHook { limit, cgroup, files: None, largest_write, writers: Vec::new() };
        let mut timed_run = TimedModeRun::start(&context.launcher, date_mode(self.date_moves), None, &limiter)?;
        limiter.files = Some(timed_run.files.clone());
        // Being slow is no failure, unless the user has given a deadline.
        let mut allowance = TimedModeHangLimits::from_golden(&self.traced_usage, Duration::ZERO);
        if resource == ResourceLimitKind::Cpu {
            // The run may take four times the golden run's time, divided by its share of a core.
            allowance.wall_time += self.golden_usage.wall_time.mul_f64(4000.0 / level as f64);
        }
        if let Some(timeout) = context.model_context.spec.timeout {
            allowance.charged_time = Duration::MAX;
            allowance.wall_time = timeout;
        }
        let termination = timed_run.finish(&allowance, &mut limiter)?;
        let files = timed_run.files.clone();
        let wall_time = timed_run.usage.wall_time;
        drop(timed_run);
        let mut report = context.blank_report(request, limit.to_listed_fault().fault.label);
        report.row.level_text = Some(limit.amount());
        context.judge(
            &mut report,
            termination,
            &files,
            &context.judge.golden.files,
            &Default::default(),
            Default::default(),
        )?;
        let kills = limiter
            .cgroup
            .filter(|_| resource == ResourceLimitKind::Memory)
            .map(|cgroup| cgroup.enforcement_count(CgroupController::Memory));
        match kills.transpose()? {
            Some(1..) => report.row.ending = Some(format!("{termination}, after an out-of-memory kill")),
            _ if resource == ResourceLimitKind::Cpu && !wall_time.is_zero() => {
                report.row.ending = Some(format!("{termination}, after {wall_time:.1?}"))
            }
            _ => {}
        }
        report.row.route = FaultedRunStrategy::Timed;
        Ok(report)
    }

    /// Searches for each resource's failure threshold, and lists the limits around it as faults.
    pub(super) fn list_resource_limits(&self) -> Result<Vec<EnumeratedProgramFault>> {
        let usage = &self.golden_usage;
        let limits = self.context.launcher.limits;
        let mut listed = Vec::new();
        let request = InjectionRequest { id: 0, model: 0, moment: 0, later_moments: Vec::new(), fault: None };
        for resource in self.context.model_context.spec.limited_resources() {
            // Each range gives the lowest level, the first guess and the highest level.
            let range = match resource {
                ResourceLimitKind::Memory => [128 << 10, 2 * usage.peak_resident + (4 << 20), limits.memory],
                ResourceLimitKind::Heap => [64 << 10, usage.peak_address_space, limits.memory],
                ResourceLimitKind::Cpu => [
                    (1000.0 * usage.wall_time.div_duration_f64(MAX_THROTTLED_RUN_TIME)).clamp(10.0, 500.0) as u64,
                    1000,
                    1000,
                ],
                ResourceLimitKind::Disk => [0, usage.peak_file_bytes + (64 << 10), limits.file_size],
                // The three standard streams are open already.
                ResourceLimitKind::Descriptors => [3, 32, 1024],
            };
            let at = |units: u64| ProgramResourceLimitFault { resource, level: units * resource.unit() };
            let works = |units| Ok(self.run_with_limit(&request, at(units))?.row.outcome == InjectionOutcome::Correct);
            listed.extend(
                models::search_threshold(range.map(|level| level / resource.unit()), works)?
                    .into_iter()
                    .map(|units| at(units).to_listed_fault()),
            );
        }
        Ok(listed)
    }
}
