//! The types of the data that runs store in a results file.

pub mod campaign;
pub mod crash;
pub mod final_state;
pub mod interleaving;
pub mod operation_columns;
pub mod operation_data;
pub mod safety;
pub mod service;
