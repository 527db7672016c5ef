//! Names the place in a program that is responsible for each call, so that one bug is one finding and two are two.
//!
//! The first of these rules that applies gives a call its site:
//!
//! 1. If a `try` statement swallows the call's error, or a caller ignores the error that a helper returns, the site is
//!    that statement or that caller's line.
//! 2. If a helper is handed an open file and keeps its errors to itself, the site is that helper. This does not hold for
//!    a buffered stream, where the line whose call fails is not the one that wrote the data.
//! 3. All other calls on a file that the program opened itself, and not through a dependency, share one site: the
//!    line that opens it, in the innermost function within which all of those calls are made.
//! 4. Any other call's site is its innermost own line, or its file if it has no such line.

mod error_path;
mod error_syntax;
mod identity;
mod source_text;
mod table;

pub use table::{CallFileOrigin, CallSiteName, CallSiteTable, RecordedCall, RecordedCallId};
