//! The tables and views of the current results format.
//!
//! A column or view may be added without a new format number, because the `migration` module presents what a file
//! lacks as NULL or empty. A new column must therefore allow NULL or have a default, and goes last in its view.

pub mod campaign;
mod findings;
pub mod provenance;
pub mod service;
