//! The campaign framework that programs and whole machines share.

#![forbid(unsafe_code)]

mod shard;

pub use shard::{CampaignShard, MAX_SHARDS, format_ranges};
