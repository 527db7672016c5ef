//! Parses a Jepsen history of registers from EDN, JSON or JSON Lines.

mod builder;
mod edn;
mod entries;
mod history;
mod values;

pub use history::{JepsenEntryPosition, JepsenHistory, JepsenOperationOrigin, JepsenRegisterHistory};
pub use values::{JepsenValueInterner, parse_value};
