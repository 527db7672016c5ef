//! The tables and figures that several formats share, as plain text that each format then lays out.

pub mod anomalies;
pub mod campaign;
pub mod crash;
pub mod interleaving;
pub mod run;
pub mod service;
mod table;

pub use table::{ReportTable, TableCell};
