//! System calls that send signals or wait for them, in exact mode. A program can signal only its own processes.

use super::blocking::SyscallWait;
use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext};
use anyhow::Result;
use libc::*;
use linux::status::ProcStatus;
use linux::tracee::{SCRATCH, SignalInfo, Tracee};
use nix::errno::Errno;
use scheduler::{TaskId, WakeCondition, signal_bit};

const MAX_SIGNAL: i32 = 64;

/// Reads the alternate signal stack that the real kernel has for a tracee.
pub(super) fn read_signal_stack(tracee: &mut Tracee) -> Result<Option<[u64; 3]>> {
    tracee.checked_syscall(SYS_sigaltstack, &[0, SCRATCH])?;
    let [start, flags, size] = tracee.read_words(SCRATCH)?;
    Ok((flags as i32 & SS_DISABLE == 0).then_some([start, (flags as i32 & !SS_ONSTACK) as u32 as u64, size]))
}

/// Gives a tracee another alternate signal stack, even if it is running on the present one.
pub(crate) fn load_signal_stack(tracee: &mut Tracee, stack: Option<[u64; 3]>) -> Result<()> {
    tracee.write_words(SCRATCH, &stack.unwrap_or([0, SS_DISABLE as u64, 0]))?;
    let stack_pointer = std::mem::take(&mut tracee.registers.rsp);
    tracee.checked_syscall(SYS_sigaltstack, &[SCRATCH, 0])?;
    tracee.registers.rsp = stack_pointer;
    Ok(())
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    pub(super) fn handle_kill(&mut self) -> Result<i64> {
        let id_count = if matches!(self.number, SYS_tgkill | SYS_rt_tgsigqueueinfo) { 2 } else { 1 };
        let (id, signal) = (self.arguments[id_count - 1] as i32, self.arguments[id_count] as i32);
        if !(0..=MAX_SIGNAL).contains(&signal) {
            return fail_with(Errno::EINVAL);
        }
        let is_for_thread = !matches!(self.number, SYS_kill | SYS_rt_sigqueueinfo);
        let targets = if is_for_thread { self.addressed_thread(id) } else { self.addressed_processes(id) };
        if targets.is_empty() {
            return fail_with(Errno::ESRCH);
        }
        if signal == 0 {
            return Ok(0);
        }
        let info = self.sent_signal_info(signal, self.arguments[id_count + 1])?;
        self.kernel.tasks.current_thread_mut().signal_mask = self.tracee.signal_mask()?;
        for target in targets {
            match is_for_thread {
                true => self.kernel.tasks.signal_thread(target, info),
                false => self.kernel.tasks.signal_process(target, info),
            }
        }
        Ok(0)
    }

    fn addressed_thread(&self, id: i32) -> Vec<TaskId> {
        let thread = self.kernel.tasks.thread(id as TaskId);
        let thread = thread.filter(|thread| self.number == SYS_tkill || thread.process == self.arguments[0] as TaskId);
        thread.map(|thread| thread.id).into_iter().collect()
    }

    fn addressed_processes(&self, id: i32) -> Vec<TaskId> {
        let tasks = &self.kernel.tasks;
        let caller = tasks.current_process();
        let named = tasks.thread(id as TaskId).map_or(id as TaskId, |thread| thread.process);
        let addressed = tasks.processes().filter(|process| match id {
            1.. => process.id == named,
            _ if self.number != SYS_kill => false,
            0 => process.group == caller.group,
            -1 => process.id != caller.id,
            _ => process.group == id.unsigned_abs(),
        });
        addressed.map(|process| process.id).collect()
    }

    /// Returns the details of a signal that the call sends. Two of the calls take them at the address `given`.
    fn sent_signal_info(&self, signal: i32, given: u64) -> Result<SignalInfo> {
        if matches!(self.number, SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo) {
            let [_, code, sender, value] = self.read_words(given)?;
            return Ok(SignalInfo::new(signal, code as i32, [sender, value]));
        }
        let user = ProcStatus::for_pid(self.tracee.pid())?.number("Uid", 10)?;
        let code = if self.number == SYS_kill { SI_USER } else { SI_TKILL };
        Ok(SignalInfo::new(signal, code, [user << 32 | u64::from(self.kernel.tasks.current_process_id()), 0]))
    }

    /// Handles `pause` and `rt_sigsuspend`.
    pub(super) fn handle_suspend(&mut self) -> Result<SyscallDisposition> {
        let temporary_mask = match self.number {
            SYS_pause => None,
            _ => Some(self.read_words::<1>(self.arguments[0])?[0]),
        };
        Ok(self.wait(SyscallWait { temporary_mask, ..SyscallWait::new(WakeCondition::Nothing, None) })?.disposition(0))
    }

    pub(super) fn handle_sigtimedwait(&mut self) -> Result<SyscallDisposition> {
        let [set, details, timeout, ..] = self.arguments;
        let awaited_signals = self.read_words::<1>(set)?[0] & !(signal_bit(SIGKILL) | signal_bit(SIGSTOP));
        let deadline = self.deadline(|call| call.read_timeout(timeout, 1))?;
        self.kernel.collect_pending_signals(self.tracee)?;
        if let Some(info) = self.kernel.tasks.take_signal(awaited_signals) {
            self.write_words_unless_null(details, &info.0)?;
            return Ok(SyscallDisposition::Returns(info.signal().into()));
        }
        let wait = SyscallWait { awaited_signals, ..SyscallWait::new(WakeCondition::Nothing, deadline) };
        Ok(self.wait(wait)?.disposition(-i64::from(EAGAIN)))
    }

    /// Makes the real call, and notes the stack, which has to be loaded again whenever the thread runs.
    pub(super) fn handle_sigaltstack(&mut self) -> Result<i64> {
        let result = self.execute()?;
        if result == 0 && self.arguments[0] != 0 {
            let stack = read_signal_stack(self.tracee)?;
            self.kernel.tasks.current_thread_mut().signal_stack = stack;
            self.kernel.tasks.current_process_mut().loaded_signal_stack = stack;
        }
        Ok(result)
    }

    pub(super) fn handle_signalfd(&mut self) -> Result<i64> {
        self.kernel.tasks.current_process_mut().has_signal_descriptor = true;
        self.execute()
    }

    /// Lets the real kernel show a `signalfd` the pending signals, before a call that may use one.
    pub(super) fn show_pending_signals(&mut self) -> Result<()> {
        if self.kernel.tasks.current_process().has_signal_descriptor {
            self.kernel.queue_pending_signals(self.tracee)?;
            self.kernel.may_have_real_signal = true;
        }
        Ok(())
    }

    /// The condition on which a call that waits for these descriptors is tried again.
    pub(super) fn descriptors_ready(&self, descriptors: Vec<(i32, i16)>) -> WakeCondition {
        // A `signalfd` that the tracer polls would show the tracer's own signals.
        match self.kernel.tasks.current_process().has_signal_descriptor {
            true => WakeCondition::OtherThreadRan,
            false => WakeCondition::Descriptors(descriptors),
        }
    }
}
