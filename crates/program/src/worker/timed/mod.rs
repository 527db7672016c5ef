//! Timed mode: a fresh native run for each fault, struck at a seeded moment or in a call that is known by its number.

mod injection;
mod injector;
mod profile;
mod resource_limits;
mod schedule;

pub(super) use profile::prepare;
