//! The framework of fault injection campaigns, which programs and whole machines share.
//!
//! A back end ([`CampaignBackend`]) makes the golden run, plans the faults and injects them one at a time. This crate
//! does everything else. A [`PreparedCampaign`] creates or resumes the results file, dispatches the missing faults to a
//! pool of workers, and commits their rows until it is done or interrupted. [`merge()`] joins the files of shards.
//! [`serve_task`] and [`ShardCollector`] are the two ends of a campaign that runs as a batch job on a cluster.

#![forbid(unsafe_code)]

mod backend;
mod collector;
mod destination;
mod dispatch;
mod job;
mod manifest;
mod merge;
mod prepared;
mod shard;
mod task;
mod task_protocol;
#[cfg(test)]
mod tests;

pub use backend::{BatchBackend, CampaignBackend, CampaignFaultInjector, CampaignWorkerPool, GoldenRunContext};
pub use collector::{BatchTaskLogLineKind, FaultsDoneAndPlanned, ShardCollector};
pub use dispatch::DispatchProgress;
pub use job::CampaignRunConfig;
pub use manifest::{CampaignIdentityField, CampaignManifest, hash_file};
pub use merge::merge;
pub use prepared::PreparedCampaign;
pub use shard::{CampaignShard, MAX_SHARDS, format_ranges};
pub use task::{TaskCompletion, serve_task};
