//! The campaign back end for whole machines: a QEMU guest, or a hardware board behind a debug server.
//!
//! Both kinds of target are controlled through GDB's remote protocol, and observed on their serial console. The golden
//! run gives the correct console output and the places where faults can be injected. Each planned fault then gets a run
//! of its own, from a snapshot or a reset, and its outcome is judged from the console.

#![forbid(unsafe_code)]

mod backend;
mod console;
mod crash;
mod fault;
mod gdb;
mod injector;
mod manifest;
mod outcome;
mod plan;
mod profile;
mod run;
mod spec;
mod symbols;
mod target;
mod thumb;

pub use backend::{MachineCampaignBackend, replay};
pub use manifest::{MachineManifest, is_machine_campaign};
pub use spec::{MachineCampaignSpec, schema};
