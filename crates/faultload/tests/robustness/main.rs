//! Tests faultload's own robustness against malformed files, failing system calls and SIGKILL. Also installs its Debian
//! package, and runs the examples in its manual.

#[path = "../support/mod.rs"]
mod support;

mod docs;
mod failing_calls;
mod fuzzing;
mod kills;
mod package;
mod random;
mod samples;
mod saved_files;
