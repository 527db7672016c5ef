//! Reads and upgrades results files that were written by an earlier version of faultload.
//!
//! Reading never changes a file. Temporary views, which belong to the connection, stand in front of the stored ones:
//! a view that the file lacks is empty, and a column that it lacks is NULL. Format 1 kept a fault's location and a
//! run's ending only as sentences, so for such a file the typed columns are computed from those sentences on demand.
//! This is the only code in the project that parses them.
//!
//! Before rows are added to an older campaign file, one transaction brings it to the current schema.

mod current_schema;
mod derived_columns;
mod sentences;
mod upgrade;
mod views;

pub use derived_columns::{register_functions, select_injection_rows};
pub use upgrade::upgrade_campaign;
pub use views::{CompatibilityViews, ResultsFileKind};
