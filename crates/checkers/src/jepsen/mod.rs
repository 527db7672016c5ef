//! Parses a Jepsen history of registers from EDN, JSON or JSON Lines.

mod builder;
mod edn;
mod entries;
mod fields;
mod history;
mod order;
mod values;

pub use history::{JepsenEntryPosition, JepsenHistory, JepsenOperationOrigin, JepsenRegisterHistory};
pub use order::JepsenEntryOrder;
pub use values::{JepsenValueInterner, parse_value};
