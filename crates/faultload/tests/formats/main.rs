//! Checks that results files written by earlier releases stay usable. `format-1/` has the files.
//!
//! The expected counts and verdicts are those that the release which wrote a file gives for it.

#[path = "../support/mod.rs"]
mod support;

mod fixtures;
mod reading;
mod typed_columns;
mod writing;
