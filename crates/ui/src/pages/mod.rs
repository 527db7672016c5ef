//! The pages of the site. Each has a file, which also holds the API actions that the page's script calls.

pub mod editor;
mod layout;
pub mod live;
pub mod manual_faults;
pub mod reports;
pub mod runs;
pub mod sql;

pub use layout::{error_page, link};
