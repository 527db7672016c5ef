//! The clocks of a node that has clock faults.
//!
//! The node's processes are traced, so that each program is given the [`ClockSkewSharedMemory`] when it starts. The
//! tracer also answers programs that ask the kernel for the time directly, and converts their deadlines to real time.

use anyhow::{Result, ensure};
use libc::*;
use linux::process::{self, Pid};
use linux::seccomp::{SeccompAction, SeccompCondition, SeccompFilter};
use linux::skewed_clock::{CODE_ADDRESS, ClockKind, ClockSkew, ClockSkewSharedMemory};
use linux::tracee::{AllTraceesExited, InterruptedThread, TRAP_SYSCALL, TracedProcessTree, TraceeSet, TraceeStop};
use nix::time::{ClockId, clock_gettime};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::Duration;
use tracer::clock_calls::{self, SECOND, TraceeClockSource};
use tracer::stop_loop::{StopLoopControl, TraceeStopAction, TraceeStopHandler, run_stop_loop};

const CLOCK_KINDS: [ClockKind; 2] = [ClockKind::Wall, ClockKind::Monotonic];
/// The latest time that a clock may be set to, in about the year 2200. It leaves room for arithmetic in nanoseconds.
const MAX_CLOCK_VALUE: i64 = i64::MAX / 5 * 4;

/// What one clock fault does to a node's clocks. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockChange {
    /// Whether the fault affects the wall clock (first) and the monotonic clock (second).
    pub clocks: [bool; 2],
    /// An offset that is taken back from the wall clock when the fault ends.
    pub offset: i64,
    /// An offset that stays after the fault ends.
    pub jump: i64,
    /// The seconds that the clock gains in each real second while the fault lasts.
    pub drift: f64,
}

impl ClockChange {
    fn affects(&self, kind: ClockKind) -> bool {
        let [wall, monotonic] = self.clocks;
        match kind {
            ClockKind::Wall => wall,
            ClockKind::Monotonic => monotonic,
        }
    }
}

/// A clock fault that has begun and not yet ended.
#[derive(Clone, Copy)]
struct ActiveClockChange {
    change: ClockChange,
    /// The real monotonic time at which the fault began.
    began: i64,
    /// How often the node's programs had read the time when the fault began.
    earlier_readings: u64,
}

impl ActiveClockChange {
    /// The step by which a clock moves when the fault ends.
    fn undo_step(&self, kind: ClockKind) -> i64 {
        match kind {
            ClockKind::Wall => {
                -self.change.offset - ((real_now(ClockKind::Monotonic) - self.began) as f64 * self.change.drift) as i64
            }
            // A monotonic clock never goes back.
            ClockKind::Monotonic => 0,
        }
    }
}

/// The skewed clocks that all processes of one node read, and the clock faults that are active on them.
pub struct NodeClock {
    shared: ClockSkewSharedMemory,
    /// The active faults, by the id of the firing that began each.
    active: FxHashMap<u64, ActiveClockChange>,
}

/// Reads a real clock in nanoseconds. Returns `None` if this machine lacks that clock.
fn real_time(clock: i32) -> Option<i64> {
    let time = clock_gettime(ClockId::from_raw(clock)).ok()?;
    Some(time.tv_sec() * SECOND as i64 + time.tv_nsec())
}

fn real_now(kind: ClockKind) -> i64 {
    let clock = match kind {
        ClockKind::Wall => CLOCK_REALTIME,
        ClockKind::Monotonic => CLOCK_MONOTONIC,
    };
    real_time(clock).expect("every kernel has these two clocks")
}

impl NodeClock {
    pub fn new() -> Result<Self> {
        Ok(Self { shared: ClockSkewSharedMemory::new()?, active: FxHashMap::default() })
    }

    /// Begins the clock fault of a firing or, with `None`, ends it. Returns the evidence: how far the clocks are off
    /// when a fault begins, and how often they were read when it ends.
    pub fn apply_change(&mut self, firing: u64, change: Option<ClockChange>) -> Result<String> {
        let readings = self.shared.read_count();
        let ended = self.active.remove(&firing);
        // Both clocks are checked before either is changed.
        let mut adjustments = Vec::new();
        for kind in CLOCK_KINDS {
            let step = match (change, ended) {
                (Some(change), _) if change.affects(kind) => change.offset + change.jump,
                (None, Some(ended)) if ended.change.affects(kind) => ended.undo_step(kind),
                _ => continue,
            };
            let changes = self.active.values().map(|active| active.change).chain(change);
            let drift: f64 = changes.filter(|change| change.affects(kind)).map(|change| change.drift).sum();
            let new_time = self.skewed_now(kind).checked_add(step);
            ensure!(drift > -1.0, "together with the other faults it would stop the clock");
            ensure!(
                new_time.is_some_and(|time| (0..MAX_CLOCK_VALUE).contains(&time)),
                "the clock would leave 1970 to 2200"
            );
            adjustments.push((kind, step, drift));
        }
        if let Some(change) = change {
            self.active.insert(
                firing,
                ActiveClockChange { change, began: real_now(ClockKind::Monotonic), earlier_readings: readings },
            );
        }
        let mut evidence = Vec::new();
        for (kind, step, drift) in adjustments {
            evidence.push(self.adjust(kind, step, drift));
        }
        Ok(match ended {
            Some(ended) => format!("the time was read {} times", readings - ended.earlier_readings),
            None => evidence.join(", "),
        })
    }

    /// Moves a clock by `step`, sets its drift, and describes the result.
    fn adjust(&mut self, kind: ClockKind, step: i64, drift: f64) -> String {
        self.shared.update(kind, |old| {
            let since = real_now(kind);
            ClockSkew { since, offset: old.to_skewed(since) - since + step, drift }
        });
        let name = match kind {
            ClockKind::Wall => "wall",
            ClockKind::Monotonic => "monotonic",
        };
        let offset = self.shared.skew(kind).offset as f64 / 1e9;
        let gain = if drift == 0.0 { String::new() } else { format!(" and gains {}%", 100.0 * drift) };
        format!("its {name} clock is off by {offset:+.3} s{gain}")
    }

    fn skewed_now(&self, kind: ClockKind) -> i64 {
        self.shared.skew(kind).to_skewed(real_now(kind))
    }

    /// The descriptor that a tracer must keep open.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.descriptor()
    }

    /// Makes a running process stop for its tracer at the calls that involve a clock.
    pub fn add_filter(&self, thread: &mut InterruptedThread) -> Result<()> {
        thread.add_filter(&seccomp_filter())
    }

    /// Gives the clocks to a program that has started without them, and has been given the [filter](Self::add_filter).
    pub fn install_late(&self, thread: &mut InterruptedThread) -> Result<()> {
        thread.install_gadget()?;
        self.shared.install_through_gadget(thread.tracee)
    }

    /// Runs `work` in a child that reads the node's clocks, and returns that child's id. A second child calls `prepare`
    /// and then traces the first with all its descendants. If that tracer fails, the kernel kills them.
    pub fn fork_traced(&self, work: impl FnOnce() -> i32, prepare: impl FnOnce() -> Result<()>) -> Result<Pid> {
        // The first child waits on this pipe until it is traced.
        let (mut go_reader, go_writer) = io::pipe()?;
        let mut go_writer = Some(go_writer);
        let child = process::fork(|| {
            drop(go_writer.take());
            if go_reader.read_exact(&mut [0]).is_ok() && seccomp_filter().install().is_ok() {
                work()
            } else {
                crate::child::INTERNAL_ERROR_STATUS
            }
        })?;
        process::fork(|| {
            let trace = || {
                prepare()?;
                let tree = TracedProcessTree::adopt(child)?;
                if let Some(mut go_writer) = go_writer.take() {
                    go_writer.write_all(&[0])?;
                }
                run_stop_loop(&mut NodeClockSyscallHandler::new(self, tree))
            };
            let Err(error) = trace();
            if error.is::<AllTraceesExited>() {
                return 0;
            }
            eprintln!("faultload: {error:#}");
            1
        })?;
        Ok(child)
    }
}

impl TraceeClockSource for NodeClock {
    fn now(&self, clock: i32) -> Option<u64> {
        let skew = self.shared.skew(ClockKind::from_clock_id(clock)?);
        Some(skew.to_skewed(real_time(clock)?).max(0) as u64)
    }

    fn real_deadline(&self, clock: Option<i32>, deadline: u64) -> Option<u64> {
        let deadline = deadline as i64;
        let kind = match clock {
            Some(clock) => ClockKind::from_clock_id(clock)?,
            // A timer's deadline is taken to be on the clock that is nearest to it.
            None => CLOCK_KINDS.into_iter().min_by_key(|&kind| self.skewed_now(kind).abs_diff(deadline))?,
        };
        // A deadline of zero would disarm a timer.
        Some(self.shared.skew(kind).to_real(deadline).max(1) as u64)
    }
}

/// The stop loop's handler that keeps a node's processes on the node's clocks.
pub struct NodeClockSyscallHandler<'a> {
    pub clock: &'a NodeClock,
    pub tree: TracedProcessTree,
    /// For each thread that is in a call whose deadline was converted, the arguments to restore when the call returns.
    original_arguments: FxHashMap<Pid, [u64; 6]>,
}

impl<'a> NodeClockSyscallHandler<'a> {
    pub fn new(clock: &'a NodeClock, tree: TracedProcessTree) -> Self {
        Self { clock, tree, original_arguments: FxHashMap::default() }
    }

    /// Deals with a stop, after which the thread can be resumed.
    pub fn serve_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<()> {
        let tracee = self.tree.tracee_mut(thread)?;
        match stop {
            TraceeStop::Exec if tracee.finish_syscall()? == TraceeStop::SyscallExit && tracee.registers.is_64_bit() => {
                self.clock.shared.install(tracee)?;
            }
            TraceeStop::SyscallEntry { .. } => {
                let number = tracee.registers.syscall_number();
                let arguments = tracee.registers.syscall_arguments();
                if let Some(result) = clock_calls::answer_clock_read(tracee, number, arguments, self.clock) {
                    tracee.answer_syscall(result);
                    return Ok(());
                }
                // A thread whose stack has no room for the converted deadline waits for its own, and is not killed.
                if let Ok(Some(converted)) = clock_calls::translate_deadline(tracee, number, arguments, self.clock) {
                    tracee.registers.set_syscall_arguments(converted);
                    self.original_arguments.insert(thread, arguments);
                }
            }
            TraceeStop::SyscallExit => {
                if let Some(arguments) = self.original_arguments.remove(&thread) {
                    tracee.registers.set_syscall_arguments(arguments);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl TraceeStopHandler for NodeClockSyscallHandler<'_> {
    type Output = Infallible;

    fn tracees(&mut self) -> &mut impl TraceeSet {
        &mut self.tree
    }

    fn next_step(&mut self) -> Result<StopLoopControl<Infallible>> {
        // There is nothing to do between events, so any long timeout will do.
        Ok(StopLoopControl::Wait(Duration::from_secs(3600)))
    }

    fn on_stop(&mut self, thread: Pid, stop: TraceeStop) -> Result<TraceeStopAction<Infallible>> {
        self.serve_stop(thread, stop).map(|()| TraceeStopAction::Resume)
    }

    fn stops_at_syscalls(&self, thread: Pid) -> bool {
        self.original_arguments.contains_key(&thread)
    }

    /// Kills the one process, which must not run on with the real time, and goes on serving the others.
    fn on_error(&mut self, thread: Pid, error: anyhow::Error) -> Result<()> {
        eprintln!("faultload: a process is killed, as it cannot be given the node's clock: {error:#}");
        // This fails only if the process has already ended.
        let _ = process::send_signal(thread, SIGKILL);
        Ok(())
    }
}

/// The filter that stops a process for the tracer when it reads a clock or passes an absolute deadline.
fn seccomp_filter() -> SeccompFilter {
    use SeccompCondition::*;
    let absolute = ArgumentHasBits(1, TIMER_ABSTIME as u32);
    let is_given = |argument| ArgumentHasBits(argument, u32::MAX);
    let traced: [&[SeccompCondition]; 11] = [
        &[Syscall(SYS_clock_gettime)],
        &[Syscall(SYS_gettimeofday)],
        &[Syscall(SYS_time)],
        &[Syscall(SYS_clock_nanosleep), absolute],
        &[Syscall(SYS_timerfd_settime), absolute],
        &[Syscall(SYS_timer_settime), absolute],
        // Bit 3 selects the operations from 8 to 15, which include all with deadlines but the one in the next rule.
        &[Syscall(SYS_futex), ArgumentHasBits(1, 8), is_given(3)],
        &[Syscall(SYS_futex), ArgumentEquals(1, (FUTEX_LOCK_PI | FUTEX_PRIVATE_FLAG) as u32), is_given(3)],
        &[Syscall(SYS_futex_waitv), is_given(3)],
        &[Syscall(SYS_mq_timedsend), is_given(4)],
        &[Syscall(SYS_mq_timedreceive), is_given(4)],
    ];
    let base = SeccompFilter::allowing_32_bit()
        .rule(&[Syscall(TRAP_SYSCALL as i64)], SeccompAction::Trace)
        .rule(&[CalledNear(CODE_ADDRESS)], SeccompAction::Allow);
    traced
        .into_iter()
        .fold(base, |filter, conditions| filter.rule(conditions, SeccompAction::Trace))
        .otherwise(SeccompAction::Allow)
}
