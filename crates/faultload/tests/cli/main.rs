//! Drives the built program as a user would. There is a module for each behaviour, and `../programs` has the subjects.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod baseline;
mod bit_faults;
mod call_sites;
mod call_table;
mod clock;
mod columns;
mod containment;
mod crashes;
mod failing_calls;
mod fast_forward;
mod golden_run;
mod identity;
mod judge;
mod judge_anomalies;
mod judging;
mod loader;
mod mutation;
mod numeric_errors;
mod oracle;
mod planted_bugs;
mod races;
mod rates;
mod recovery;
mod repeatability;
mod replay;
mod reporting;
mod resources;
mod results_file;
mod runaways;
mod sandbox_fidelity;
mod secrets;
mod server;
mod several_call_faults;
mod severity;
mod skipping;
mod targeting;
mod threads;
mod timed;
mod without_namespaces;
