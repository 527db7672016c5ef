//! Campaigns on whole machines: a QEMU guest, or a board behind a debug server.
//!
//! Both are a [`target`] that is driven by GDB's [`remote`] protocol and heard on its [`console`]. A [`survey`] makes
//! the golden run, the [`plan`] draws the [`fault`]s, and each gets a [`trial`] of its own and a [`verdict`].

#![forbid(unsafe_code)]

mod campaign;
mod console;
mod fault;
mod gdb;
mod outcome;
mod plan;
mod profile;
mod run;
mod spec;
mod symbols;
mod target;
mod thumb;

pub use campaign::{MachineCampaignJob, PreparedMachineCampaign, is_machine_campaign, replay};
pub use spec::{MachineCampaignSpec, schema};
