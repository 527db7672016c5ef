//! Consistency checks on recorded histories: registers, transactions, sets, banks, counters and queues.
//!
//! The checks are pure functions of a history and do no I/O. See docs/histories.md for the algorithms.

#![forbid(unsafe_code)]

mod algorithm;
mod anomaly;
mod anomaly_kind;
mod bank;
mod counter;
mod counterexample;
mod history;
pub mod jepsen;
mod level;
mod limits;
mod linearizability;
mod normalized;
mod queue;
mod search;
mod set;
mod set_history;
#[cfg(test)]
mod tests;
mod timed;
mod transactions;
mod zones;

pub use anomaly::{Anomaly, AnomalyExample, AnomalyTally, DependencyKind};
pub use anomaly_kind::{AnomalyKind, DependencyCycleClass};
pub use bank::{BankRead, BankRules, check_bank};
pub use counter::{CounterAction, CounterBounds, check_counter};
pub use counterexample::LinearizabilityCounterexample;
pub use history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
pub use level::{ConsistencyLevel, TransactionOrdering};
pub use limits::ExceededCheckerLimit;
pub use linearizability::{LinearizabilityTimeLimit, MultiRegisterCheckResult, check_registers, find_violation};
pub use queue::{QueueAction, QueueRules, QueueViolation, check_queue};
pub use set::{SetCheckResult, SetInsertOperation, SetInsertOutcome, check_set};
pub use set_history::{CollectionCheckResult, SetAction, check_set_history};
pub use timed::{HistoryLabels, HistoryOutcome, OperationSpan, TimedOperation};
pub use transactions::{TransactionDataModel, TransactionHistory, check_transactions};
