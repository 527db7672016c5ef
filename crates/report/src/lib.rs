//! Shows results to people and to other programs. It only reads them.

#![forbid(unsafe_code)]

mod borderlines;
mod compare;
mod coverage;
mod digest;
mod export;
mod findings;
mod format;
pub mod html;
mod injection;
mod json;
mod junit;
mod markdown;
mod save;
mod service;
mod sheets;
mod summary;
mod tables;
mod words;

pub use compare::Comparison;
pub use digest::{Options, Report, Verdict};
pub use export::{Export, to_text};
pub use format::Format;
pub use injection::describe_injection;
pub use results::to_json;
pub use save::{write_to_stdout, write_whole};
pub use service::service_text;
pub use summary::{summary_json, summary_text};
pub use tables::{to_cell, to_csv};
pub use words::{printable, some};
