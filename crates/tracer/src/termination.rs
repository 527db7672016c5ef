//! The ways in which a run can end.

use crate::x86_64::hardware_exception;
use libc::*;
use linux::process::signal_name;
use std::fmt;

/// How a run of a program ended: by an exit, by a signal, or by being stopped as a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramTermination {
    /// The program exited with this status.
    Exit(u8),
    /// A signal killed the program. `code` is the signal's `si_code`, the kernel's reason for raising it.
    Signal { number: i32, code: i32 },
    /// The tracer stopped the run because it was blocked or had passed a budget.
    Hang(HangReason),
    /// A golden run used the named feature, which exact mode cannot follow.
    Unsupported(&'static str),
    /// A thread of a golden run seems to wait for another by spinning, which needs the preemptive scheduling policy.
    Spins,
}

/// Why a run was stopped as a hang: the budget that it passed, or that it was blocked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HangReason {
    Instructions,
    /// The run passed its budget of system calls and signals.
    Syscalls,
    /// The run passed its budget of `cpuid` and `xgetbv` instructions, each of which stops for the tracer.
    CpuQueries,
    Time,
    /// The run waits for something that can never happen.
    Blocked,
    /// The run has several threads, and all of them do.
    Deadlock,
    /// The run wrote a file or a stream past the size limit.
    Output,
    Memory,
    /// The run has too many processes and threads at once.
    Processes,
}

/// The signals for invalid memory accesses that a run's processes have had, whether or not those ended the run.
#[derive(Clone, Debug, Default)]
pub struct MemoryFaultSignals {
    /// The first such signal that the kernel raised in any process, which may have caught it.
    pub raised: Option<i32>,
    /// The first such signal that killed a process other than the main one.
    pub killed_child: Option<i32>,
    /// Whether a process other than the main one has aborted or trapped.
    pub has_child_aborted: bool,
    /// The message with which glibc raised the first `SIGABRT`, which may be about a corrupt heap or stack.
    pub abort_message: Option<Vec<u8>>,
}

impl MemoryFaultSignals {
    /// Records a signal that is about to be delivered. `code` is its `si_code`, which is positive unless a process sent it.
    pub fn record_delivery(&mut self, signal: i32, code: i32) {
        self.raised = self.raised.or((is_memory_signal(signal) && code > 0).then_some(signal));
    }

    /// Records the signal that has killed a process other than the main one.
    pub fn record_child_death(&mut self, signal: i32) {
        self.killed_child = self.killed_child.or(is_memory_signal(signal).then_some(signal));
        self.has_child_aborted |= matches!(signal, SIGABRT | SIGILL | SIGFPE | SIGTRAP);
    }
}

fn is_memory_signal(signal: i32) -> bool {
    matches!(signal, SIGSEGV | SIGBUS)
}

impl ProgramTermination {
    /// Whether the program was killed by the signal for an invalid memory access.
    pub fn is_memory_fault(self) -> bool {
        matches!(self, Self::Signal { number, .. } if is_memory_signal(number))
    }
}

impl fmt::Display for ProgramTermination {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Exit(status) => write!(output, "exit {status}"),
            Self::Signal { number, code } => {
                output.write_str(&signal_name(number))?;
                match hardware_exception(number, code) {
                    Some(check) => write!(output, " ({check})"),
                    None => Ok(()),
                }
            }
            Self::Hang(HangReason::Instructions) => output.write_str("passed its budget of instructions"),
            Self::Hang(HangReason::Syscalls) => output.write_str("passed its budget of system calls and signals"),
            Self::Hang(HangReason::CpuQueries) => output.write_str("passed its budget of trapped instructions"),
            Self::Hang(HangReason::Time) => output.write_str("passed its budget of time"),
            Self::Hang(HangReason::Blocked) => output.write_str("waits for what cannot come"),
            Self::Hang(HangReason::Deadlock) => output.write_str("deadlocked"),
            Self::Hang(HangReason::Output) => output.write_str("passed its budget of output"),
            Self::Hang(HangReason::Memory) => output.write_str("passed its budget of memory"),
            Self::Hang(HangReason::Processes) => output.write_str("passed its budget of processes and threads"),
            Self::Unsupported(what) => write!(output, "used {what}"),
            Self::Spins => output.write_str("spins"),
        }
    }
}
