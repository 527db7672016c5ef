//! Runs of the program that are short of a resource.

use super::{Injector, date};
use crate::crowd::{Allowance, Crowd, Meddler, Process};
use crate::kernel::{Tampering, changes_files, link_to};
use crate::models::{self, Listed, Resource, Shortage};
use crate::plan::Order;
use crate::run::Files;
use crate::worker::protocol::Report;
use anyhow::{Context, Result};
use libc::*;
use linux::privileges::cap_limit_of;
use linux::process::Pid;
use linux::tracee::Tracee;
use results::{Outcome, Route};
use sandbox::cgroup::{Cgroup, Controller};
use std::time::{Duration, UNIX_EPOCH};

/// The processor is not cut so far that a run takes longer than about this.
const SLOWEST: Duration = Duration::from_secs(5);
const WRITES: [i64; 9] = [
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

fn may_take_room(tracee: &Tracee) -> bool {
    let (call, arguments) = (tracee.registers.call_number(), tracee.registers.call_arguments());
    // A write to a pipe may wait for long, and takes no room.
    let descriptor = arguments[if [SYS_splice, SYS_copy_file_range].contains(&call) { 2 } else { 0 }];
    let is_to_file = || std::fs::metadata(link_to(tracee.pid(), descriptor as i32)).is_ok_and(|it| it.is_file());
    // The first change to a real file copies it into the sandbox.
    changes_files(call, &arguments) || (WRITES.contains(&call) && is_to_file())
}

struct Squeeze {
    shortage: Shortage,
    cgroup: Option<Cgroup>,
    files: Option<Files>,
    /// The most that one call can add to files.
    largest_write: u64,
    /// The threads that are writing.
    writers: Vec<Pid>,
}

impl Squeeze {
    /// The sandbox keeps files in memory, which the kernel charges to their writer. That must not count.
    fn limit_memory(&self) -> Result<()> {
        let (cgroup, files) = self.cgroup.as_ref().zip(self.files.as_ref()).context("the run has no cgroup")?;
        let streams = [&files.stdout, &files.stderr].map(|file| file.metadata().map_or(0, |it| it.len()));
        let stored = files.tree.used()? + streams.iter().sum::<u64>() + self.largest_write * self.writers.len() as u64;
        cgroup.limit_memory_gently(self.shortage.level + stored)
    }
}

impl Meddler for Squeeze {
    fn traced_calls(&self) -> Vec<i64> {
        if self.shortage.resource == Resource::Memory { WRITES.into() } else { Vec::new() }
    }

    fn begin(&mut self, program: Pid) -> Result<()> {
        let Shortage { resource, level } = self.shortage;
        match resource {
            Resource::Memory => self.limit_memory()?,
            Resource::Cpu => {
                self.cgroup.iter().try_for_each(|it| it.limit(Controller::Cpu, Some(level as f64 / 1000.0)))?
            }
            Resource::Heap => cap_limit_of(program, RLIMIT_DATA, level)?,
            Resource::Descriptors => cap_limit_of(program, RLIMIT_NOFILE, level)?,
            Resource::Disk => self.files.iter().try_for_each(|files| files.tree.leave_room_for(level))?,
        }
        self.cgroup.iter().try_for_each(|cgroup| cgroup.add(program))
    }

    fn before_call(&mut self, tracee: &mut Tracee, _: &Process) -> Result<Option<Tampering>> {
        if self.shortage.resource != Resource::Memory || !may_take_room(tracee) {
            return Ok(None);
        }
        self.writers.push(tracee.pid());
        self.limit_memory().map(|()| Some(Tampering::of(tracee)))
    }

    fn after_call(&mut self, thread: Pid, _: i64) {
        // It is also told of calls whose arguments the sandbox has changed.
        let Some(index) = self.writers.iter().position(|&writer| writer == thread) else { return };
        self.writers.swap_remove(index);
        // The next write tries again, and reports a failure.
        let _ = self.limit_memory();
    }
}

impl Injector {
    pub(super) fn run_short(&self, order: &Order, shortage: Shortage) -> Result<Report> {
        let (bench, Shortage { resource, level }) = (&self.bench, shortage);
        let own = |all: &Cgroup| all.child(&format!("run-{}", UNIX_EPOCH.elapsed()?.as_nanos()));
        let cgroup = resource
            .controller()
            .map(|_| own(self.cgroup.as_ref().context("the worker has no cgroup")?))
            .transpose()?;
        let largest_write = self.golden.stored + bench.judge.golden.files.stdout.metadata()?.len() + (64 << 10);
        let mut squeeze = Squeeze { shortage, cgroup, files: None, largest_write, writers: Vec::new() };
        let mut crowd = Crowd::start(&bench.launcher, date(self.date_moves), None, &squeeze)?;
        squeeze.files = Some(crowd.files.clone());
        // Being slow is no failure, unless the user has given a deadline.
        let mut allowance = Allowance::beyond(&self.traced, Duration::ZERO);
        if resource == Resource::Cpu {
            allowance.wall_time += self.golden.wall_time.mul_f64(4000.0 / level as f64);
        }
        if let Some(timeout) = bench.tools.spec.timeout {
            (allowance.own_time, allowance.wall_time) = (Duration::MAX, timeout);
        }
        let (ending, files) = (crowd.finish(&allowance, &mut squeeze)?, crowd.files.clone());
        let seconds = crowd.usage.wall_time;
        drop(crowd);
        let mut report = bench.blank_report(order, shortage.listed().shot.label);
        bench.judge(&mut report, ending, &files, &bench.judge.golden.files)?;
        let kills =
            squeeze.cgroup.filter(|_| resource == Resource::Memory).map(|it| it.enforcements(Controller::Memory));
        match kills.transpose()? {
            Some(1..) => report.row.ending = Some(format!("{ending}, after an out-of-memory kill")),
            _ if resource == Resource::Cpu && !seconds.is_zero() => {
                report.row.ending = Some(format!("{ending}, after {seconds:.1?}"))
            }
            _ => {}
        }
        report.row.route = Route::Timed;
        Ok(report)
    }

    /// Searches for the borderline of each resource, and lists the levels around it.
    pub(super) fn list_shortages(&self) -> Result<Vec<Listed>> {
        let (usage, limits, mut listed) = (&self.golden, self.bench.launcher.limits, Vec::new());
        let order = Order { id: 0, model: 0, moment: 0, later: Vec::new(), shot: None };
        for resource in self.bench.tools.spec.short_resources() {
            let range = match resource {
                Resource::Memory => [128 << 10, 2 * usage.resident + (4 << 20), limits.memory],
                Resource::Heap => [64 << 10, usage.address_space, limits.memory],
                Resource::Cpu => {
                    [(1000.0 * usage.wall_time.div_duration_f64(SLOWEST)).clamp(10.0, 500.0) as u64, 1000, 1000]
                }
                Resource::Disk => [0, usage.stored + (64 << 10), limits.file_size],
                // The three standard streams are open already.
                Resource::Descriptors => [3, 32, 1024],
            };
            let at = |units: u64| Shortage { resource, level: units * resource.unit() };
            let works = |units| Ok(self.run_short(&order, at(units))?.row.outcome == Outcome::Correct);
            listed.extend(
                models::search(range.map(|level| level / resource.unit()), works)?
                    .into_iter()
                    .map(|it| at(it).listed()),
            );
        }
        Ok(listed)
    }
}
