//! The changes that faults make to a run, and the hooks that apply them in the tracer.
//!
//! A model chooses an action and a plan stores it, so nothing here depends on the models.

pub mod bus_fault;
pub mod flip;
pub mod function_fault;
pub mod mutant;
pub mod repetition;
pub mod skip;
pub mod syscall_fault;
