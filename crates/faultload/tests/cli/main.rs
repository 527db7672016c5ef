//! Drives the built program as a user would. There is a module for each behaviour, and `../programs` has the subjects.

mod support;

mod aiming;
mod bad_input;
mod clock;
mod containment;
mod judging;
mod oracle;
mod rates;
mod repeatability;
mod replay;
mod reporting;
mod results_file;
