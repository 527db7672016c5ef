//! The clock of a host that has clock faults.
//!
//! Its processes are traced, so that each program gets the [`FalseClock`] as it starts. The tracer also answers those
//! that ask the kernel directly, and turns deadlines into true time: otherwise a clock that is an hour ahead would make
//! each sleep an hour longer.

use anyhow::{Result, ensure};
use libc::*;
use linux::false_clock::{CODE, FalseClock, Hand, Skew};
use linux::process::{self, Pid};
use linux::seccomp::{Action, Condition, Filter};
use linux::tracee::{Family, News, Stop, TRAP_CALL, Tracee};
use nix::time::{ClockId, clock_gettime};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::time::Duration;

const SECOND: i64 = 1_000_000_000;
const HANDS: [Hand; 2] = [Hand::Wall, Hand::Monotonic];

/// What a fault does to the clocks. Times are nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ClockChange {
    /// Whether it hits the wall clock, and the monotonic one.
    pub hands: [bool; 2],
    pub offset: i64,
    /// An offset that is never taken back.
    pub jump: i64,
    pub drift: f64,
}

pub struct Clock {
    shared: FalseClock,
    /// By their firing, each with when it began and the readings until then.
    active: FxHashMap<u64, (ClockChange, i64, u64)>,
}

fn true_time(clock: i32) -> i64 {
    clock_gettime(ClockId::from_raw(clock)).map_or(0, |time| time.tv_sec() * SECOND + time.tv_nsec())
}

fn now(hand: Hand) -> i64 {
    true_time(if hand == Hand::Wall { CLOCK_REALTIME } else { CLOCK_MONOTONIC })
}

impl Clock {
    pub fn new() -> Result<Self> {
        Ok(Self { shared: FalseClock::new()?, active: FxHashMap::default() })
    }

    /// Makes a firing's change or, with `None`, takes it back. Gives the evidence.
    pub fn change(&mut self, firing: u64, change: Option<ClockChange>) -> Result<String> {
        let (readings, ended) = (self.shared.readings(), self.active.remove(&firing));
        let mut moves = Vec::new();
        for hand in
            HANDS.into_iter().filter(|&hand| change.or(ended.map(|it| it.0)).is_some_and(|it| it.hands[hand as usize]))
        {
            let step = match (change, ended) {
                (Some(change), _) => change.offset + change.jump,
                // A monotonic clock never goes back.
                (_, Some((old, since, _))) if hand == Hand::Wall => {
                    -old.offset - ((now(Hand::Monotonic) - since) as f64 * old.drift) as i64
                }
                _ => 0,
            };
            let all = self.active.values().map(|it| it.0).chain(change);
            let drift: f64 = all.filter(|it| it.hands[hand as usize]).map(|it| it.drift).sum();
            let shown = self.shared.skew(hand).shown_at(now(hand)).checked_add(step);
            ensure!(drift > -1.0, "together with the other faults it would stop the clock");
            ensure!(shown.is_some_and(|it| (0..i64::MAX / 5 * 4).contains(&it)), "the clock would leave 1970 to 2200");
            moves.push((hand, step, drift));
        }
        self.active.extend(change.map(|change| (firing, (change, now(Hand::Monotonic), readings))));
        let mut evidence = Vec::new();
        for (hand, step, drift) in moves {
            self.shared.change(hand, |old| {
                let since = now(hand);
                Skew { since, offset: old.shown_at(since) - since + step, drift }
            });
            let (name, offset) = (["wall", "monotonic"][hand as usize], self.shared.skew(hand).offset as f64 / 1e9);
            let gain = if drift == 0.0 { String::new() } else { format!(" and gains {}%", 100.0 * drift) };
            evidence.push(format!("its {name} clock is off by {offset:+.3} s{gain}"));
        }
        Ok(ended.map_or(evidence.join(", "), |(.., before)| format!("the time was read {} times", readings - before)))
    }

    /// Runs `work` in a child, and in another a tracer for it and its descendants, which first calls `prepare`.
    pub fn fork(&self, work: impl FnOnce() -> i32, prepare: impl FnOnce() -> Result<()>) -> Result<Pid> {
        let (mut traced, announce) = io::pipe()?;
        let mut announce = Some(announce);
        let child = process::fork(|| {
            drop(announce.take());
            if traced.read_exact(&mut [0]).is_ok() && filter().install().is_ok() {
                work()
            } else {
                super::jobs::OWN_FAILURE
            }
        })?;
        process::fork(|| {
            let adopted = prepare().and_then(|()| Family::adopt(child));
            let Ok(mut family) = adopted.inspect_err(|error| eprintln!("faultload: {error:#}")) else { return 1 };
            let _ = announce.take().map(|mut announce| announce.write_all(&[0]));
            let Err(error) = self.trace(&mut family);
            let has_ended = error.downcast_ref::<io::Error>().is_some_and(|it| it.raw_os_error() == Some(ECHILD));
            i32::from(!has_ended)
        })?;
        Ok(child)
    }

    fn trace(&self, family: &mut Family) -> Result<std::convert::Infallible> {
        // The threads that are in a call with a changed argument, and their own arguments.
        let mut lent = FxHashMap::default();
        loop {
            let (thread, stop) = match family.listen(Duration::from_secs(3600))? {
                Some(News::Stopped(thread, stop)) => (thread, stop),
                Some(News::Born { parent: Some(parent), .. }) => (parent, Stop::Paused),
                _ => continue,
            };
            let mut serve = || {
                let tracee = family.member(thread)?;
                match stop {
                    Stop::Exec if tracee.finish_call()? == Stop::Returned && tracee.registers.is_64_bit() => {
                        self.shared.install(tracee)?
                    }
                    Stop::Call { .. } => lent.extend(self.serve_call(tracee).map(|own| (thread, own))),
                    Stop::Returned => {
                        lent.remove(&thread).into_iter().for_each(|own| tracee.registers.set_call_arguments(own))
                    }
                    _ => {}
                }
                family.release(
                    thread,
                    if let Stop::Signal(signal) = stop { signal } else { 0 },
                    lent.contains_key(&thread),
                )
            };
            if let Some(error) = serve().err().filter(|_| !family.has_died(thread)) {
                eprintln!("faultload: a process is killed, as it cannot be given the node's clock: {error:#}");

                let _ = process::send_signal(thread, SIGKILL);
            }
        }
    }

    /// Gives the call's own arguments, if they have to be put back. A bad pointer is left to the kernel.
    fn serve_call(&self, tracee: &mut Tracee) -> Option<[u64; 6]> {
        let (number, own) = (tracee.registers.call_number(), tracee.registers.call_arguments());
        if let Some(result) = self.tell_time(tracee, number, own) {
            tracee.skip_call();
            tracee.registers.rax = result;
            return None;
        }
        let of_futex = if own[1] as i32 & FUTEX_CLOCK_REALTIME != 0 { Hand::Wall } else { Hand::Monotonic };
        // Which argument has the deadline, after how many other words, and by which clock if the call says.
        #[expect(non_upper_case_globals, reason = "the names of system calls")]
        let (argument, skipped, hand) = match (number, own[1] as i32 & FUTEX_CMD_MASK) {
            (SYS_clock_nanosleep, _) => (2, 0, Some(Hand::of(own[0] as i32)?)),
            (SYS_futex, FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI | FUTEX_LOCK_PI2) => (3, 0, Some(of_futex)),
            (SYS_futex, FUTEX_LOCK_PI) => (3, 0, Some(Hand::Wall)),
            (SYS_futex_waitv, _) => (3, 0, Some(Hand::of(own[4] as i32)?)),
            (SYS_mq_timedsend | SYS_mq_timedreceive, _) => (4, 0, Some(Hand::Wall)),
            (SYS_timerfd_settime | SYS_timer_settime, _) => (2, 2, None),
            _ => return None,
        };
        let [seconds, nanoseconds] = tracee.read_words(own[argument] + 8 * skipped).ok()?;
        let shown = (seconds as i64).checked_mul(SECOND)?.checked_add(nanoseconds as i64).filter(|&time| time > 0)?;
        let distance = |hand: &Hand| self.shared.skew(*hand).shown_at(now(*hand)).abs_diff(shown);
        let hand = hand.or(HANDS.into_iter().min_by_key(distance))?;
        let truth = self.shared.skew(hand).truth_of(shown).max(1);
        let interval: [u64; 2] = tracee.read_words(own[argument]).ok()?;
        let words = [&interval[..skipped as usize], &[(truth / SECOND) as u64, (truth % SECOND) as u64]].concat();
        // Below the red zone, where the program keeps nothing.
        let mut changed = own;
        changed[argument] = tracee.registers.rsp - 128 - 32;
        tracee.write_words(changed[argument], &words).ok().filter(|()| nanoseconds < SECOND as u64)?;
        tracee.registers.set_call_arguments(changed);
        Some(own)
    }

    /// The result of a call that reads a clock.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn tell_time(&self, tracee: &mut Tracee, number: i64, [first, second, ..]: [u64; 6]) -> Option<u64> {
        let shown = |clock| Some(self.shared.skew(Hand::of(clock)?).shown_at(true_time(clock)));
        let parts = |time: i64, unit: i64| [time / SECOND, time % SECOND / unit].map(|part| part as u64);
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

fn filter() -> Filter {
    use Condition::*;
    let absolute = ArgumentHas(1, TIMER_ABSTIME as u32);
    let has = |argument| ArgumentHas(argument, u32::MAX);
    let traced: [&[Condition]; 11] = [
        &[Call(SYS_clock_gettime)],
        &[Call(SYS_gettimeofday)],
        &[Call(SYS_time)],
        &[Call(SYS_clock_nanosleep), absolute],
        &[Call(SYS_timerfd_settime), absolute],
        &[Call(SYS_timer_settime), absolute],
        // The operations from 8 up, among which are those with deadlines, and one more.
        &[Call(SYS_futex), ArgumentHas(1, 8), has(3)],
        &[Call(SYS_futex), Argument(1, (FUTEX_LOCK_PI | FUTEX_PRIVATE_FLAG) as u32), has(3)],
        &[Call(SYS_futex_waitv), has(3)],
        &[Call(SYS_mq_timedsend), has(4)],
        &[Call(SYS_mq_timedreceive), has(4)],
    ];
    let own = Filter::lenient().rule(&[Call(TRAP_CALL as i64)], Action::Trace).rule(&[Near(CODE)], Action::Allow);
    traced.into_iter().fold(own, |filter, conditions| filter.rule(conditions, Action::Trace)).otherwise(Action::Allow)
}
