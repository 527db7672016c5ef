//! The ways in which a run can end.

use crate::x86_64::hardware_exception;
use libc::*;
use linux::process::signal_name;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    Exit(u8),
    /// `code` is the kernel's reason for the signal.
    Signal {
        number: i32,
        code: i32,
    },
    Hang(HangReason),
    /// A golden run used something that the clock cannot follow.
    Unsupported(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HangReason {
    Instructions,
    Syscalls,
    Time,
    Blocked,
    Output,
    Memory,
    Processes,
}

impl Termination {
    /// The end that a signal brings which is neither caught nor ignored.
    pub fn from_unhandled_signal(number: i32, code: i32) -> Self {
        if matches!(number, SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU) {
            Self::Hang(HangReason::Blocked)
        } else {
            Self::Signal { number, code }
        }
    }
}

impl fmt::Display for Termination {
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
            Self::Hang(HangReason::Time) => output.write_str("passed its budget of time"),
            Self::Hang(HangReason::Blocked) => output.write_str("waits for what cannot come"),
            Self::Hang(HangReason::Output) => output.write_str("passed its budget of output"),
            Self::Hang(HangReason::Memory) => output.write_str("passed its budget of memory"),
            Self::Hang(HangReason::Processes) => output.write_str("passed its budget of processes and threads"),
            Self::Unsupported(what) => write!(output, "used {what}"),
        }
    }
}
