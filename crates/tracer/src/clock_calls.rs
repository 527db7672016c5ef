//! Decodes and answers the system calls that read a clock or wait for a deadline.
//!
//! Exact mode, timed mode and nodes with clock faults all show a program a time other than the real one. Each supplies
//! that time as a [`TraceeClockSource`]. Where the real kernel does the waiting, an absolute deadline must also be
//! converted back to real time: with a clock that is an hour ahead, every sleep would otherwise last an hour longer.

use crate::x86_64;
use libc::*;
use linux::tracee::Tracee;
use nix::errno::Errno;

/// One second in nanoseconds, the unit of all times here.
pub const SECOND: u64 = 1_000_000_000;
/// One microsecond in nanoseconds.
pub const MICROSECOND: u64 = 1000;

/// The time that a traced program is shown, in nanoseconds.
pub trait TraceeClockSource {
    /// Reads the clock with this `CLOCK_*` id. Returns `None` if the real kernel should answer for that clock.
    fn now(&self, clock: i32) -> Option<u64>;

    /// Converts a deadline on the program's clock to the real one, or returns `None` if it needs no conversion. `clock`
    /// is `None` for a timer, since the call that sets a timer does not name its clock.
    fn real_deadline(&self, clock: Option<i32>, deadline: u64) -> Option<u64>;
}

/// Splits nanoseconds into the two words of a `timespec` (`unit` 1) or a `timeval` (`unit` 1000).
pub(crate) fn split_seconds(nanoseconds: u64, unit: u64) -> [u64; 2] {
    [nanoseconds / SECOND, nanoseconds % SECOND / unit]
}

/// Answers `clock_gettime`, `gettimeofday` or `time`: writes the time to the tracee's memory, and returns the call's
/// raw result. Returns `None` for any other call, and for a clock that `source` leaves to the kernel.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
pub fn answer_clock_read(
    tracee: &mut Tracee,
    number: i64,
    arguments: [u64; 6],
    source: &impl TraceeClockSource,
) -> Option<i64> {
    let [first, second, ..] = arguments;
    let mut write_unless_null =
        |address, words: &[u64]| if address == 0 { Ok(()) } else { tracee.write_words(address, words) };
    let result = match number {
        SYS_clock_gettime => tracee.write_words(second, &split_seconds(source.now(first as i32)?, 1)).map(|()| 0),
        SYS_gettimeofday => {
            const UTC: [u64; 1] = [0];
            let time = split_seconds(source.now(CLOCK_REALTIME)?, MICROSECOND);
            write_unless_null(first, &time).and_then(|()| write_unless_null(second, &UTC)).map(|()| 0)
        }
        SYS_time => {
            let seconds = source.now(CLOCK_REALTIME)? / SECOND;
            write_unless_null(first, &[seconds]).map(|()| seconds as i64)
        }
        _ => return None,
    };
    Some(result.unwrap_or_else(|errno| -(errno as i64)))
}

/// Where a system call takes an absolute deadline.
#[derive(Debug, PartialEq)]
enum DeadlineArgument {
    /// The argument at `index` points to a `timespec` on the clock with this id.
    Timespec { index: usize, clock: i32 },
    /// The argument at `index` points to an `itimerspec`, in which an interval precedes the deadline.
    Timer { index: usize },
}

impl DeadlineArgument {
    /// Returns `None` for a call that takes no deadline, or only a relative timeout.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn decode(number: i64, arguments: [u64; 6]) -> Option<Self> {
        let flags = arguments[1] as i32;
        let is_absolute = flags & TIMER_ABSTIME != 0;
        Some(match number {
            SYS_clock_nanosleep if is_absolute => Self::Timespec { index: 2, clock: arguments[0] as i32 },
            SYS_timer_settime | SYS_timerfd_settime if is_absolute => Self::Timer { index: 2 },
            SYS_futex => {
                let clock = match flags & FUTEX_CMD_MASK {
                    FUTEX_LOCK_PI => CLOCK_REALTIME,
                    FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI | FUTEX_LOCK_PI2 => futex_clock(flags),
                    _ => return None,
                };
                Self::Timespec { index: 3, clock }
            }
            SYS_futex_waitv => Self::Timespec { index: 3, clock: arguments[4] as i32 },
            SYS_mq_timedsend | SYS_mq_timedreceive => Self::Timespec { index: 4, clock: CLOCK_REALTIME },
            _ => return None,
        })
    }
}

/// The clock that the flags of a futex operation select for its deadline.
pub(crate) fn futex_clock(operation: i32) -> i32 {
    if operation & FUTEX_CLOCK_REALTIME != 0 { CLOCK_REALTIME } else { CLOCK_MONOTONIC }
}

/// Converts a `timespec` to nanoseconds. Returns `None` if it is invalid, if it is zero (which disarms a timer), or if
/// it is so far away that it means "never".
fn deadline_nanoseconds(seconds: u64, nanoseconds: u64) -> Option<u64> {
    let time = seconds.checked_mul(SECOND)?.checked_add(nanoseconds)?;
    (nanoseconds < SECOND && (1..=i64::MAX as u64).contains(&time)).then_some(time)
}

/// Converts the absolute deadline of a system call to real time, and returns the arguments with which the kernel should
/// make the call. The caller must restore the original arguments when the call returns.
///
/// The program's own structure is left alone, and a converted copy is put below its stack. Returns `None` if the call
/// can run as it is, which includes a bad pointer or an invalid time that the kernel will reject. Fails if there is no
/// room for the copy.
pub fn translate_deadline(
    tracee: &mut Tracee,
    number: i64,
    mut arguments: [u64; 6],
    source: &impl TraceeClockSource,
) -> Result<Option<[u64; 6]>, Errno> {
    // The words of an `itimerspec`. A lone `timespec` uses only the last two.
    let mut words = [0; 4];
    let (index, clock, first_word) = match DeadlineArgument::decode(number, arguments) {
        Some(DeadlineArgument::Timespec { index, clock }) => {
            let Ok(deadline) = tracee.read_words::<2>(arguments[index]) else { return Ok(None) };
            words[2..].copy_from_slice(&deadline);
            (index, Some(clock), 2)
        }
        Some(DeadlineArgument::Timer { index }) => {
            let Ok(timer) = tracee.read_words(arguments[index]) else { return Ok(None) };
            words = timer;
            (index, None, 0)
        }
        None => return Ok(None),
    };
    let deadline = deadline_nanoseconds(words[2], words[3]);
    let Some(real) = deadline.and_then(|deadline| source.real_deadline(clock, deadline)) else { return Ok(None) };
    words[2..].copy_from_slice(&split_seconds(real, 1));
    // The kernel reads the copy before a signal handler can overwrite it.
    arguments[index] = x86_64::free_space_below_stack(&tracee.registers);
    tracee.write_words(arguments[index], &words[first_word..])?;
    Ok(Some(arguments))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_absolute_deadlines_are_decoded() {
        let decode =
            |number, clock: i32, flags: i32| DeadlineArgument::decode(number, [clock as u64, flags as u64, 0, 0, 0, 0]);
        let timespec = |index, clock| Some(DeadlineArgument::Timespec { index, clock });
        assert_eq!(decode(SYS_clock_nanosleep, CLOCK_TAI, TIMER_ABSTIME), timespec(2, CLOCK_TAI));
        assert_eq!(decode(SYS_timerfd_settime, 5, TIMER_ABSTIME), Some(DeadlineArgument::Timer { index: 2 }));
        assert_eq!(decode(SYS_futex, 0, FUTEX_WAIT_BITSET | FUTEX_PRIVATE_FLAG), timespec(3, CLOCK_MONOTONIC));
        assert_eq!(decode(SYS_futex, 0, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME), timespec(3, CLOCK_REALTIME));
        assert_eq!(decode(SYS_futex, 0, FUTEX_LOCK_PI), timespec(3, CLOCK_REALTIME));
        for (number, flags) in
            [(SYS_clock_nanosleep, 0), (SYS_timer_settime, 0), (SYS_futex, FUTEX_WAIT), (SYS_read, 1)]
        {
            assert_eq!(decode(number, 0, flags), None, "call {number}");
        }
    }

    #[test]
    fn a_deadline_that_is_zero_invalid_or_endless_is_left_to_the_kernel() {
        assert_eq!(deadline_nanoseconds(2, 5), Some(2 * SECOND + 5));
        for (seconds, nanoseconds) in [(0, 0), (1, SECOND), (-1i64 as u64, 0), (i64::MAX as u64, 0), (1 << 34, 0)] {
            assert_eq!(deadline_nanoseconds(seconds, nanoseconds), None, "{seconds} s {nanoseconds} ns");
        }
    }
}
