//! Parses Jepsen's histories from EDN, JSON, JSON Lines or text columns.

mod columns;
mod edn;
mod entries;
mod fields;
mod findings;
mod history;
mod labels;
mod model;
mod objects;
mod order;
mod origin;
mod pairing;
mod registers;
mod transactions;
mod values;

pub use findings::{JepsenCheckGap, JepsenCheckOptions, JepsenFindings};
pub use history::{JepsenHistory, JepsenRegisterHistory};
pub use labels::JepsenHistorySource;
pub use model::JepsenModel;
pub use order::JepsenEntryOrder;
pub use origin::{JepsenEntryPosition, JepsenOperationOrigin};
pub use pairing::JepsenFileContext;
pub use values::{JepsenValueInterner, parse_value};
