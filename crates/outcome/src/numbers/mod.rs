//! The numbers in a program's outputs, as text or as binary arrays, and how far they are from the golden run's.

mod array;
mod error_size;
mod output_types;
mod text;

pub use array::NumberArrayLayout;
pub use error_size::NumericErrorSize;
pub use output_types::{OutputNumberFormat, OutputNumberFormats, ToleranceGap};
pub use text::{NUMBER_PATTERN, parse_number};
