//! Experiments on external nodes: containers, systemd units and processes that the tests have started themselves.
//! Docker adds interfaces and mounts to the machine, which would upset the `services` suite's checks that a run leaves
//! none, so these tests are a suite of their own.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code, reason = "only the ways to run an experiment are used")]
#[path = "../services/experiments.rs"]
mod experiments;

mod clocks;
mod compose;
mod containers;
mod dns;
mod harness;
mod newcomers;
mod processes;
mod refusals;
mod units;
mod volumes;
