//! The clock of a host that has clock faults.
//!
//! Its processes are traced, so that each program gets the [`FalseClock`] as it starts. The tracer also answers those
//! that ask the kernel directly, and turns deadlines into true time: otherwise a clock that is an hour ahead would make
//! each sleep an hour longer.

use anyhow::{Result, ensure};
use libc::*;
use linux::process::{self, Pid};
use linux::seccomp::{SeccompAction, SeccompCondition, SeccompFilter};
use linux::skewed_clock::{CODE_ADDRESS, ClockKind, ClockSkew, SkewedClock};
use linux::tracee::{TRAP_SYSCALL, TracedProcessTree, Tracee, TraceeEvent, TraceeStop};
use nix::time::{ClockId, clock_gettime};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::time::Duration;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const CLOCK_KINDS: [ClockKind; 2] = [ClockKind::Wall, ClockKind::Monotonic];

/// What a fault does to the clocks. Times are nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ClockChange {
    /// Whether it hits the wall clock, and the monotonic one.
    #[serde(rename = "hands")]
    pub clocks: [bool; 2],
    pub offset: i64,
    /// An offset that is never taken back.
    pub jump: i64,
    pub drift: f64,
}

pub struct NodeClock {
    shared: SkewedClock,
    /// By their firing, each with when it began and the readings until then.
    active: FxHashMap<u64, (ClockChange, i64, u64)>,
}

fn real_time(clock: i32) -> i64 {
    clock_gettime(ClockId::from_raw(clock)).map_or(0, |time| time.tv_sec() * NANOS_PER_SECOND + time.tv_nsec())
}

fn now(clock_kind: ClockKind) -> i64 {
    real_time(if clock_kind == ClockKind::Wall { CLOCK_REALTIME } else { CLOCK_MONOTONIC })
}

impl NodeClock {
    pub fn new() -> Result<Self> {
        Ok(Self { shared: SkewedClock::new()?, active: FxHashMap::default() })
    }

    /// Makes a firing's change or, with `None`, takes it back. Gives the evidence.
    pub fn apply_change(&mut self, firing: u64, change: Option<ClockChange>) -> Result<String> {
        let (readings, ended) = (self.shared.read_count(), self.active.remove(&firing));
        let mut moves = Vec::new();
        for clock_kind in CLOCK_KINDS
            .into_iter()
            .filter(|&clock_kind| change.or(ended.map(|it| it.0)).is_some_and(|it| it.clocks[clock_kind as usize]))
        {
            let step = match (change, ended) {
                (Some(change), _) => change.offset + change.jump,
                // A monotonic clock never goes back.
                (_, Some((old, since, _))) if clock_kind == ClockKind::Wall => {
                    -old.offset - ((now(ClockKind::Monotonic) - since) as f64 * old.drift) as i64
                }
                _ => 0,
            };
            let all = self.active.values().map(|it| it.0).chain(change);
            let drift: f64 = all.filter(|it| it.clocks[clock_kind as usize]).map(|it| it.drift).sum();
            let shown = self.shared.skew(clock_kind).to_skewed(now(clock_kind)).checked_add(step);
            ensure!(drift > -1.0, "together with the other faults it would stop the clock");
            ensure!(shown.is_some_and(|it| (0..i64::MAX / 5 * 4).contains(&it)), "the clock would leave 1970 to 2200");
            moves.push((clock_kind, step, drift));
        }
        self.active.extend(change.map(|change| (firing, (change, now(ClockKind::Monotonic), readings))));
        let mut evidence = Vec::new();
        for (clock_kind, step, drift) in moves {
            self.shared.update(clock_kind, |old| {
                let since = now(clock_kind);
                ClockSkew { since, offset: old.to_skewed(since) - since + step, drift }
            });
            let (name, offset) =
                (["wall", "monotonic"][clock_kind as usize], self.shared.skew(clock_kind).offset as f64 / 1e9);
            let gain = if drift == 0.0 { String::new() } else { format!(" and gains {}%", 100.0 * drift) };
            evidence.push(format!("its {name} clock is off by {offset:+.3} s{gain}"));
        }
        Ok(ended.map_or(evidence.join(", "), |(.., before)| format!("the time was read {} times", readings - before)))
    }

    /// Runs `work` in a child, and in another a tracer for it and its descendants, which first calls `prepare`.
    pub fn fork_traced(&self, work: impl FnOnce() -> i32, prepare: impl FnOnce() -> Result<()>) -> Result<Pid> {
        let (mut traced, announce) = io::pipe()?;
        let mut announce = Some(announce);
        let child = process::fork(|| {
            drop(announce.take());
            if traced.read_exact(&mut [0]).is_ok() && seccomp_filter().install().is_ok() {
                work()
            } else {
                super::jobs::INTERNAL_ERROR_STATUS
            }
        })?;
        process::fork(|| {
            let adopted = prepare().and_then(|()| TracedProcessTree::adopt(child));
            let Ok(mut family) = adopted.inspect_err(|error| eprintln!("faultload: {error:#}")) else { return 1 };
            let _ = announce.take().map(|mut announce| announce.write_all(&[0]));
            let Err(error) = self.trace(&mut family);
            let has_ended = error.downcast_ref::<io::Error>().is_some_and(|it| it.raw_os_error() == Some(ECHILD));
            i32::from(!has_ended)
        })?;
        Ok(child)
    }

    fn trace(&self, family: &mut TracedProcessTree) -> Result<std::convert::Infallible> {
        // The threads that are in a call with a changed argument, and their own arguments.
        let mut saved_arguments = FxHashMap::default();
        loop {
            let (thread, stop) = match family.next_event(Duration::from_secs(3600))? {
                Some(TraceeEvent::Stopped(thread, stop)) => (thread, stop),
                Some(TraceeEvent::Spawned { parent: Some(parent), .. }) => (parent, TraceeStop::Paused),
                _ => continue,
            };
            let mut serve = || {
                let tracee = family.tracee_mut(thread)?;
                match stop {
                    TraceeStop::Exec
                        if tracee.finish_syscall()? == TraceeStop::SyscallExit && tracee.registers.is_64_bit() =>
                    {
                        self.shared.install(tracee)?
                    }
                    TraceeStop::SyscallEntry { .. } => {
                        saved_arguments.extend(self.handle_syscall(tracee).map(|own| (thread, own)))
                    }
                    TraceeStop::SyscallExit => saved_arguments
                        .remove(&thread)
                        .into_iter()
                        .for_each(|own| tracee.registers.set_syscall_arguments(own)),
                    _ => {}
                }
                family.resume(
                    thread,
                    if let TraceeStop::Signal(signal) = stop { signal } else { 0 },
                    saved_arguments.contains_key(&thread),
                )
            };
            if let Some(error) = serve().err().filter(|_| !family.has_died(thread)) {
                eprintln!("faultload: a process is killed, as it cannot be given the node's clock: {error:#}");

                let _ = process::send_signal(thread, SIGKILL);
            }
        }
    }

    /// Gives the call's own arguments, if they have to be put back. A bad pointer is left to the kernel.
    fn handle_syscall(&self, tracee: &mut Tracee) -> Option<[u64; 6]> {
        let (number, own) = (tracee.registers.syscall_number(), tracee.registers.syscall_arguments());
        if let Some(result) = self.emulate_time_syscall(tracee, number, own) {
            tracee.skip_syscall();
            tracee.registers.rax = result;
            return None;
        }
        let of_futex = if own[1] as i32 & FUTEX_CLOCK_REALTIME != 0 { ClockKind::Wall } else { ClockKind::Monotonic };
        // Which argument has the deadline, after how many other words, and by which clock if the call says.
        #[expect(non_upper_case_globals, reason = "the names of system calls")]
        let (argument, skipped, clock_kind) = match (number, own[1] as i32 & FUTEX_CMD_MASK) {
            (SYS_clock_nanosleep, _) => (2, 0, Some(ClockKind::from_clock_id(own[0] as i32)?)),
            (SYS_futex, FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI | FUTEX_LOCK_PI2) => (3, 0, Some(of_futex)),
            (SYS_futex, FUTEX_LOCK_PI) => (3, 0, Some(ClockKind::Wall)),
            (SYS_futex_waitv, _) => (3, 0, Some(ClockKind::from_clock_id(own[4] as i32)?)),
            (SYS_mq_timedsend | SYS_mq_timedreceive, _) => (4, 0, Some(ClockKind::Wall)),
            (SYS_timerfd_settime | SYS_timer_settime, _) => (2, 2, None),
            _ => return None,
        };
        let [seconds, nanoseconds] = tracee.read_words(own[argument] + 8 * skipped).ok()?;
        let shown =
            (seconds as i64).checked_mul(NANOS_PER_SECOND)?.checked_add(nanoseconds as i64).filter(|&time| time > 0)?;
        let distance =
            |clock_kind: &ClockKind| self.shared.skew(*clock_kind).to_skewed(now(*clock_kind)).abs_diff(shown);
        let clock_kind = clock_kind.or(CLOCK_KINDS.into_iter().min_by_key(distance))?;
        let real_deadline = self.shared.skew(clock_kind).to_real(shown).max(1);
        let interval: [u64; 2] = tracee.read_words(own[argument]).ok()?;
        let words = [
            &interval[..skipped as usize],
            &[(real_deadline / NANOS_PER_SECOND) as u64, (real_deadline % NANOS_PER_SECOND) as u64],
        ]
        .concat();
        // Below the red zone, where the program keeps nothing.
        let mut changed = own;
        changed[argument] = tracee.registers.rsp - 128 - 32;
        tracee.write_words(changed[argument], &words).ok().filter(|()| nanoseconds < NANOS_PER_SECOND as u64)?;
        tracee.registers.set_syscall_arguments(changed);
        Some(own)
    }

    /// The result of a call that reads a clock.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn emulate_time_syscall(&self, tracee: &mut Tracee, number: i64, [first, second, ..]: [u64; 6]) -> Option<u64> {
        let shown = |clock| Some(self.shared.skew(ClockKind::from_clock_id(clock)?).to_skewed(real_time(clock)));
        let parts =
            |time: i64, unit: i64| [time / NANOS_PER_SECOND, time % NANOS_PER_SECOND / unit].map(|part| part as u64);
        match number {
            SYS_clock_gettime => tracee.write_words(second, &parts(shown(first as i32)?, 1)).ok().map(|()| 0),
            SYS_gettimeofday => {
                (second != 0).then(|| tracee.write_words(second, &[0]));
                tracee.write_words(first, &parts(shown(CLOCK_REALTIME)?, 1000)).ok().map(|()| 0)
            }
            SYS_time => {
                let [seconds, _] = parts(shown(CLOCK_REALTIME)?, 1);
                (first == 0 || tracee.write_words(first, &[seconds]).is_ok()).then_some(seconds)
            }
            _ => None,
        }
    }
}

fn seccomp_filter() -> SeccompFilter {
    use SeccompCondition::*;
    let absolute = ArgumentHasBits(1, TIMER_ABSTIME as u32);
    let has = |argument| ArgumentHasBits(argument, u32::MAX);
    let traced: [&[SeccompCondition]; 11] = [
        &[Syscall(SYS_clock_gettime)],
        &[Syscall(SYS_gettimeofday)],
        &[Syscall(SYS_time)],
        &[Syscall(SYS_clock_nanosleep), absolute],
        &[Syscall(SYS_timerfd_settime), absolute],
        &[Syscall(SYS_timer_settime), absolute],
        // The operations from 8 up, among which are those with deadlines, and one more.
        &[Syscall(SYS_futex), ArgumentHasBits(1, 8), has(3)],
        &[Syscall(SYS_futex), ArgumentEquals(1, (FUTEX_LOCK_PI | FUTEX_PRIVATE_FLAG) as u32), has(3)],
        &[Syscall(SYS_futex_waitv), has(3)],
        &[Syscall(SYS_mq_timedsend), has(4)],
        &[Syscall(SYS_mq_timedreceive), has(4)],
    ];
    let own = SeccompFilter::allowing_32_bit()
        .rule(&[Syscall(TRAP_SYSCALL as i64)], SeccompAction::Trace)
        .rule(&[CalledNear(CODE_ADDRESS)], SeccompAction::Allow);
    traced
        .into_iter()
        .fold(own, |filter, conditions| filter.rule(conditions, SeccompAction::Trace))
        .otherwise(SeccompAction::Allow)
}
