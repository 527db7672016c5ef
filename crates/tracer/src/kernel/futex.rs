//! Futexes in exact mode. Their queues are in the task table, and the real kernel never sees a wait.

use super::blocking::{SyscallWait, SyscallWaitOutcome};
use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext};
use crate::clock_calls::futex_clock;
use anyhow::Result;
use libc::*;
use nix::errno::Errno;
use scheduler::{FutexWait, TaskId, WakeCondition};

const ANY_BITSET: u32 = u32::MAX;
/// The most entries of a list of robust futexes that are followed, as in Linux.
const MAX_ROBUST_ENTRIES: usize = 2048;

/// Decodes the operation of `FUTEX_WAKE_OP`. Returns the word's new value, and whether its `old` one passes the test.
fn apply_wake_operation(encoded: u32, old: u32) -> Option<(u32, bool)> {
    // Both operands are signed numbers of 12 bits.
    let (operand, comparand) = ((encoded << 8) as i32 >> 20, (encoded << 20) as i32 >> 20);
    let is_shifted = (encoded >> 28) as i32 & FUTEX_OP_OPARG_SHIFT != 0;
    let operand = if is_shifted { 1 << (operand & 31) } else { operand as u32 };
    let new = match (encoded >> 28 & 7) as i32 {
        FUTEX_OP_SET => operand,
        FUTEX_OP_ADD => old.wrapping_add(operand),
        FUTEX_OP_OR => old | operand,
        FUTEX_OP_ANDN => old & !operand,
        FUTEX_OP_XOR => old ^ operand,
        _ => return None,
    };
    let order = (old as i32).cmp(&comparand);
    let passes = match (encoded >> 24 & 15) as i32 {
        FUTEX_OP_CMP_EQ => order.is_eq(),
        FUTEX_OP_CMP_NE => order.is_ne(),
        FUTEX_OP_CMP_LT => order.is_lt(),
        FUTEX_OP_CMP_LE => order.is_le(),
        FUTEX_OP_CMP_GT => order.is_gt(),
        FUTEX_OP_CMP_GE => order.is_ge(),
        _ => return None,
    };
    Some((new, passes))
}

impl SyscallHandlerContext<'_> {
    pub(super) fn handle_futex(&mut self) -> Result<SyscallDisposition> {
        let [address, operation, value, second_value, second_address, third_value] = self.arguments;
        let (operation, count, third_value) = (operation as i32, value as i32, third_value as u32);
        let may_be_shared = operation & FUTEX_PRIVATE_FLAG == 0;
        let command = operation & FUTEX_CMD_MASK;
        let bitset = if matches!(command, FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET) { third_value } else { ANY_BITSET };
        if address % 4 != 0 || bitset == 0 {
            return fail_with(Errno::EINVAL);
        }
        let futex = FutexWait { address, bitset, may_be_shared, ticket: self.kernel.tasks.progress() };
        Ok(SyscallDisposition::Returns(match command {
            FUTEX_WAIT => return self.wait_on_futex(futex, None),
            FUTEX_WAIT_BITSET => return self.wait_on_futex(futex, Some(futex_clock(operation))),
            FUTEX_LOCK_PI => return self.lock_inheriting_futex(address, CLOCK_REALTIME),
            FUTEX_LOCK_PI2 => return self.lock_inheriting_futex(address, futex_clock(operation)),
            FUTEX_TRYLOCK_PI if self.try_inheriting_futex(address)? => 0,
            FUTEX_TRYLOCK_PI => return fail_with(Errno::EAGAIN),
            FUTEX_UNLOCK_PI if self.read_futex(address)? & FUTEX_TID_MASK != self.kernel.tasks.current_thread_id() => {
                return fail_with(Errno::EPERM);
            }
            FUTEX_UNLOCK_PI => self.write_futex(address, 0).map(|()| 0)?,
            FUTEX_WAKE | FUTEX_WAKE_BITSET => self.wake_futex(futex, count.max(1)),
            FUTEX_CMP_REQUEUE if self.read_futex(address)? != third_value => return fail_with(Errno::EAGAIN),
            FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
                let woken = self.wake_futex(futex, count);
                let mut moved = self.futex_waiters(futex);
                moved.truncate(second_value as u32 as usize);
                for &thread in &moved {
                    self.kernel.tasks.move_futex_waiter(thread, second_address.wrapping_sub(address));
                }
                woken + moved.len() as i64
            }
            FUTEX_WAKE_OP => {
                let applied = apply_wake_operation(third_value, self.read_futex(second_address)?);
                let Some((new, passes)) = applied else { return fail_with(Errno::ENOSYS) };
                self.write_futex(second_address, new)?;
                let second = FutexWait { address: second_address, ..futex };
                self.wake_futex(futex, count.max(1))
                    + self.wake_futex(second, if passes { second_value as i32 } else { 0 })
            }
            _ => return fail_with(Errno::ENOSYS),
        }))
    }

    fn read_futex(&self, address: u64) -> Result<u32> {
        let mut bytes = [0; 4];
        self.tracee.read(address, &mut bytes).or_else(fail_with)?;
        Ok(u32::from_ne_bytes(bytes))
    }

    fn write_futex(&mut self, address: u64, value: u32) -> Result<()> {
        self.write_bytes(address, &value.to_ne_bytes())
    }

    /// Returns the call's deadline. Its timeout is a time on `clock`, or else a duration.
    fn futex_deadline(&self, clock: Option<i32>) -> Result<Option<u64>> {
        self.deadline(|call| {
            let given = call.read_timeout(call.arguments[3], 1)?;
            Ok(given.map(|time| clock.map_or(time, |clock| call.kernel.time.time_until(clock, time))))
        })
    }

    fn wait_on_futex(&mut self, futex: FutexWait, clock: Option<i32>) -> Result<SyscallDisposition> {
        let deadline = self.futex_deadline(clock)?;
        let until = match self.earlier_attempt.as_ref().map(|attempt| attempt.until.clone()) {
            Some(WakeCondition::Woken) => return Ok(SyscallDisposition::Returns(0)),
            Some(queued) => queued,
            None if self.read_futex(futex.address)? != self.arguments[2] as u32 => return fail_with(Errno::EAGAIN),
            None => WakeCondition::Futex(futex),
        };
        Ok(self.wait(SyscallWait::restartable(until, deadline))?.disposition(-i64::from(ETIMEDOUT)))
    }

    /// Identifies a word of shared memory by its file and its offset there. Returns `None` for private memory.
    fn shared_location(&self, process: TaskId, address: u64) -> Option<(u64, u64)> {
        let mappings = linux::maps::read(*self.kernel.real_pids.get(&process)?).ok()?;
        let mapping = mappings.iter().find(|mapping| mapping.shared && mapping.range.contains(&address))?;
        Some((mapping.inode, mapping.offset + address - mapping.range.start))
    }

    fn futex_waiters(&self, futex: FutexWait) -> Vec<TaskId> {
        let caller = self.kernel.tasks.current_process_id();
        let is_same_word = |process, wait: FutexWait| match process == caller {
            true => wait.address == futex.address,
            false => {
                futex.may_be_shared
                    && wait.may_be_shared
                    && wait.address % linux::PAGE_SIZE == futex.address % linux::PAGE_SIZE
                    && (self.shared_location(caller, futex.address))
                        .is_some_and(|location| self.shared_location(process, wait.address) == Some(location))
            }
        };
        self.kernel.tasks.futex_waiters(|process, wait| wait.bitset & futex.bitset != 0 && is_same_word(process, wait))
    }

    /// Wakes at most `count` of the threads that wait on a futex, and returns how many that was.
    fn wake_futex(&mut self, futex: FutexWait, count: i32) -> i64 {
        let mut waiters = self.futex_waiters(futex);
        waiters.truncate(count.max(0) as usize);
        waiters.iter().for_each(|&thread| self.kernel.tasks.wake_from_futex(thread));
        waiters.len() as i64
    }

    /// Takes a futex with priority inheritance if it is free. Its word holds the id of its owner.
    fn try_inheriting_futex(&mut self, address: u64) -> Result<bool> {
        let (word, caller) = (self.read_futex(address)?, self.kernel.tasks.current_thread_id());
        match word & FUTEX_TID_MASK {
            0 => self.write_futex(address, word & FUTEX_OWNER_DIED | caller).map(|()| true),
            owner if owner == caller => fail_with(Errno::EDEADLK),
            _ => Ok(false),
        }
    }

    fn lock_inheriting_futex(&mut self, address: u64, clock: i32) -> Result<SyscallDisposition> {
        if self.try_inheriting_futex(address)? {
            return Ok(SyscallDisposition::Returns(0));
        }
        Ok(match self.wait(SyscallWait::new(WakeCondition::OtherThreadRan, self.futex_deadline(Some(clock))?))? {
            SyscallWaitOutcome::Interrupted { .. } => SyscallDisposition::Restarts,
            outcome => outcome.disposition(-i64::from(ETIMEDOUT)),
        })
    }

    /// Does what the kernel does to the futexes of a thread of the current process that ends: it marks the robust
    /// mutexes that the thread holds, and wakes whoever waits to join it. Like the kernel, it ignores bad addresses.
    pub(crate) fn release_futexes_of(&mut self, id: TaskId) {
        let Some(thread) = self.kernel.tasks.thread(id) else { return };
        let (head, clear_on_exit) = (thread.robust_list, thread.clear_on_exit);
        let mut released = Vec::new();
        if let Some([first, offset, in_progress]) = (head != 0).then(|| self.tracee.read_words(head).ok()).flatten() {
            // The lowest bit of a link marks a futex with priority inheritance.
            let next = |&entry: &u64| self.tracee.read_words(entry).ok().map(|[link]| link & !1);
            let listed = std::iter::successors(Some(first & !1), next).take_while(|&entry| entry != head);
            for entry in listed.take(MAX_ROBUST_ENTRIES).chain((in_progress != 0).then_some(in_progress & !1)) {
                let address = entry.wrapping_add(offset);
                let word = self.read_futex(address).ok().filter(|word| word & FUTEX_TID_MASK == id);
                released.extend(word.map(|word| (address, word & FUTEX_WAITERS | FUTEX_OWNER_DIED)));
            }
        }
        released.extend((clear_on_exit != 0).then_some((clear_on_exit, 0)));
        for (address, word) in released {
            if self.write_futex(address, word).is_ok() {
                self.wake_futex(FutexWait { address, bitset: ANY_BITSET, may_be_shared: true, ticket: 0 }, 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wake_operation_changes_the_word_and_tests_its_old_value() {
        let apply = |operation, operand, test, comparand, old| {
            apply_wake_operation(FUTEX_OP(operation, operand, test, comparand) as u32, old)
        };
        assert_eq!(apply(FUTEX_OP_SET, 0, FUTEX_OP_CMP_GT, 1, 2), Some((0, true)));
        assert_eq!(apply(FUTEX_OP_ADD, -1, FUTEX_OP_CMP_LT, -1, 0), Some((u32::MAX, false)));
        assert_eq!(apply(FUTEX_OP_OR | FUTEX_OP_OPARG_SHIFT, 4, FUTEX_OP_CMP_EQ, 1, 1), Some((17, true)));
        assert_eq!(apply(7, 0, FUTEX_OP_CMP_EQ, 0, 0), None);
    }
}
