//! Timed mode: a new native run for each fault, for programs that exact mode cannot run.
//!
//! A bit fault is injected after a time that is drawn from the seed. A system call fault is injected into the call that
//! has the same match key and ordinal as in the golden run. The same seed does not give the same rows.

mod controls;
mod injection;
mod injector;
mod profile;
mod resource_limits;
mod schedule;

pub(super) use injector::date_mode;
pub(super) use profile::{native_time, prepare};
