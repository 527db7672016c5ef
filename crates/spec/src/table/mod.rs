//! TOML tables that remember where each value was written, and that deserialise with errors fit for users.

mod deserializer;
mod error;
mod extract;
mod scalars;
mod tree;
mod variables;

pub use error::{ConfigError, suggest_name};
pub use extract::keys_of;
pub use scalars::ConfigScalar;
pub use tree::ConfigTable;
pub use variables::{replace_variables, variable_names};
