//! Shows results to people and to other programs. It only reads them.

#![forbid(unsafe_code)]

mod borderlines;
mod compare;
mod coverage;
mod findings;
mod injection;
mod service;
mod summary;
mod tables;
mod words;

pub use compare::Comparison;
pub use injection::describe_injection;
pub use results::to_json;
pub use service::service_text;
pub use summary::{summary_json, summary_text};
pub use tables::{to_csv, to_text};
pub use words::printable;
