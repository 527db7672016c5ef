//! The campaign back end for one unmodified program.
//!
//! The coordinator stays outside the sandbox and connects the campaign framework to the workers. Each worker is a
//! process in its own sandbox that runs the program under ptrace, injects the faults that it is sent, and judges their
//! outcomes against the golden run.

#![forbid(unsafe_code)]

mod coordinator;
mod plan;
mod redaction;
mod worker;

pub use coordinator::{ProgramCampaignBackend, ProgramCampaignManifest, debug, diagnose, find_input, replay};
pub use outcome::validate_spec;
pub use worker::{WORKER_COMMAND, serve};
