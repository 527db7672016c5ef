//! The workload on an SQL server, which the kinds `postgres` and `mysql` share. It sends the operations of a consistency
//! check to tables that it creates, or else the user's own transactions.

mod check_tables;
mod driver;
mod invariants;
mod isolation;
mod keys;
mod user_transactions;

pub use keys::SqlWorkload;
