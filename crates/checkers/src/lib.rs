//! Consistency checks on recorded histories: linearizability of registers, and the contents of a set.
//!
//! The checks are pure functions of a history and do no I/O. See docs/histories.md for the algorithms.

#![forbid(unsafe_code)]

mod algorithm;
mod counterexample;
mod history;
pub mod jepsen;
mod level;
mod limits;
mod linearizability;
mod normalized;
mod search;
mod set;
#[cfg(test)]
mod tests;
mod zones;

pub use counterexample::LinearizabilityCounterexample;
pub use history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
pub use level::{ConsistencyLevel, TransactionOrdering};
pub use limits::ExceededCheckerLimit;
pub use linearizability::{LinearizabilityTimeLimit, MultiRegisterCheckResult, check_registers, find_violation};
pub use set::{SetCheckResult, SetInsertOperation, SetInsertOutcome, check_set};
