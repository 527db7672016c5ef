//! The values of options that a campaign's spec holds: kinds of bus pins, and the entries of a fault list.

pub mod list_file;
pub mod pin;
pub mod whole_number;
