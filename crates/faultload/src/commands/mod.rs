//! The subcommands, one in each file, and what they share: their output and the way from a verdict to an exit status.

mod baseline;
pub mod clean;
pub mod compare;
mod conclusion;
pub mod doctor;
pub mod export;
pub mod generate;
pub mod init;
pub mod inject;
pub mod judge;
pub mod merge;
mod output;
mod provenance;
pub mod proxy;
pub mod query;
pub mod replay;
pub mod report;
pub mod run;
pub mod search;
pub mod task;
pub mod ui;
pub mod validate;

pub use conclusion::CliExitStatus;
pub use output::{clap_error_summary, print_error};
use output::{print, print_json};
pub use provenance::command_line_redactor;
