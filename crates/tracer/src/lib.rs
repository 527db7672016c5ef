//! Runs a program under ptrace, and emulates the system calls whose results would differ from run to run.
//!
//! - [`run`] is exact mode: one thread runs at a time, the translator counts its instructions, and a run can be forked.
//!   Timed mode, in which all threads run natively, is built on this crate in `timed`.
//! - [`kernel`] answers the system calls of both modes.
//! - [`hook`] is how a fault acts on a run in either mode.
//! - [`stop_loop`] and [`clock_calls`] serve both modes, and also the faults on running services.
//!
//! Code that depends on the processor's registers, instructions or structure layouts is in the `x86_64` module.

#![forbid(unsafe_code)]

mod abort_message;
pub mod backtrace;
pub mod clock_calls;
pub mod hook;
pub mod kernel;
pub mod objects;
mod os_text;
mod output_tail;
pub mod run;
mod server_commands;
pub mod stop_loop;
mod symbol_names;
mod termination;
mod x86_64;

pub use abort_message::read_abort_message;
pub use os_text::SerializableOsString;
pub use output_tail::{file_tail, quote_last_lines};
pub use server_commands::{ServerCommands, ServerStartError, ServerStateOutput};
pub use x86_64::CpuLevel;
