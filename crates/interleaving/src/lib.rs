//! Controlled concurrency testing: the search for an interleaving of threads in which a program fails. This crate does
//! no I/O. It is told where threads have stopped, and says which runs next.
//!
//! 1. A [`SharingProfile`] learns from a few runs which memory and which files the threads share.
//! 2. Each run draws a [`ScheduleFocus`] from the resulting [`FocusCatalogue`]. The focus says which accesses and system
//!    calls are *events*, before which a thread stops.
//! 3. An [`Interleaver`] holds each thread at its next event. Once no other can run, a [`ScheduleStrategy`] lets one go
//!    on. The decisions are recorded as a list of [`ThreadTurn`]s.
//! 4. If the run fails, [`shrink`] replays shorter lists until no forced switch can be left out.

#![forbid(unsafe_code)]

mod decision;
mod explorer;
mod focus;
mod interleaver;
mod script;
mod sharing;
mod shrinking;
mod strategy;
#[cfg(test)]
mod tests;

pub use decision::{DecisionPoint, EventPosition, SchedulingDecision, SwitchEvent, ThreadTurn, TurnEnd};
pub use focus::{FocusCatalogue, FocusedCalls, ScheduleFocus, SiteRole};
pub use interleaver::Interleaver;
pub use sharing::{ProfiledAccess, SharingProfile};
pub use shrinking::{forced_switches, shrink};
pub use strategy::ScheduleStrategy;
