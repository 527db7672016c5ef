//! The frame of an experiment file: its text and variables, its values, its nodes, and the checks of its keys.

#![forbid(unsafe_code)]

pub mod layout;
mod nodes;
mod source;
mod validator;
pub mod values;

pub use nodes::{NodeGroup, ReadinessProbe, RestartPolicy};
pub use source::{ExperimentSource, ValidationError, suggest_name};
pub use validator::{KeyValidator, ValidationResult, require, require_at_most};
