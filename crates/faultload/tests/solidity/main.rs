//! The product under its own kind of treatment: odd files, failing calls and kills. Also its package and its docs.

#[path = "../support/mod.rs"]
mod support;

mod chance;
mod docs;
mod failing_calls;
mod fuzzing;
mod kills;
mod package;
mod samples;
mod saved_files;
