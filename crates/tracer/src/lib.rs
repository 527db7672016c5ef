//! Runs a program under ptrace, in exact mode or in timed mode, and emulates the system calls that would not repeat.

#![forbid(unsafe_code)]

pub mod backtrace;
pub mod kernel;
pub mod objects;
mod os_text;
pub mod run;
pub mod timed;

pub use kernel::CpuLevel;
pub use os_text::SerializableOsString;
