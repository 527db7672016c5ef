//! The frame of an experiment file: its text and variables, its values, its nodes, and the checks of its keys.

#![forbid(unsafe_code)]

mod kinds;
pub mod layout;
mod nodes;
mod source;
mod table;
mod validator;
pub mod values;

pub use nodes::{NodeGroupConfig, ReadinessProbe, RestartPolicy};
pub use source::{ConfigKeyValidationError, ExperimentFileError, ExperimentSource};
pub use table::{ConfigError, ConfigTable, keys_of, suggest_name};
pub use table::{ConfigScalar, replace_variables, variable_names};
pub use validator::{ExperimentKeyValidator, ValidationResult, require, require_at_most};
