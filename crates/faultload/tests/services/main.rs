//! Runs service experiments as a user would, on real servers. Experiments run in real time, so they are a suite of
//! their own, which never shares the processors with the campaigns' tests.

#[path = "../support/mod.rs"]
mod support;

mod experiments;
mod planted_store;

mod answers;
mod benchmarks;
mod cleanup;
mod clients;
mod clocks;
mod collisions;
mod control;
mod disks;
mod dns;
mod files;
mod final_phase;
mod guest;
mod isolation;
mod limits;
mod links;
mod live_faults;
mod log_caps;
mod measures;
mod messages;
mod moments;
mod node_faults;
mod nodes;
mod operators;
mod restarts;
mod scenarios;
mod search;
mod secrets;
mod sensors;
mod tls;
mod transactions;
mod triggers;
mod verdict_matrix;
mod verdicts;
mod workloads;
