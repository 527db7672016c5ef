//! The back end for campaigns on one unmodified program.

#![forbid(unsafe_code)]

mod coordinator;
mod outcome;
mod plan;
mod worker;

pub use coordinator::{
    CampaignJob, PreparedCampaign, ShardCollector, debug, diagnose, find_input, merge, replay, serve_task,
};
pub use outcome::validate_spec;
pub use worker::{WORKER_COMMAND, serve};
