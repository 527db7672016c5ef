//! Runs service experiments as a user would, on real servers. Experiments run in real time, so they are a suite of
//! their own, which never shares the processors with the campaigns' tests.

#[path = "../support/mod.rs"]
mod support;

mod experiments;

mod benchmarks;
mod cleanup;
mod clocks;
mod control;
mod disks;
mod files;
mod guest;
mod limits;
mod links;
mod live_faults;
mod measures;
mod messages;
mod node_faults;
mod nodes;
mod operators;
mod sensors;
mod triggers;
mod workloads;
