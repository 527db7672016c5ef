//! Reads the call stack of a traced thread, finds the user's own code in it, and names the call site.
//!
//! The work has three steps, of which only the first needs the thread:
//!
//! 1. A [`StackReader`] unwinds the machine code, and reads the frames of an interpreter if the process runs one.
//! 2. A [`Symbolizer`] gives each frame its function and source line, and decides whose code it is.
//! 3. A [`CallSiteTable`] collects the calls of a whole run, and names the place that is responsible for each. Faults
//!    whose calls get the same name are one finding.

#![forbid(unsafe_code)]

mod frame;
mod interpreters;
mod ownership;
mod reader;
mod sites;
mod symbolized;
mod symbolizer;
mod tail_calls;

pub use frame::{ScriptFrame, ScriptLanguage, StackFrame};
pub use interpreters::has_readable_interpreter;
pub use ownership::{is_runtime_object, is_runtime_source};
pub use reader::StackReader;
pub use sites::{CallFileOrigin, CallSiteName, CallSiteTable, RecordedCall, RecordedCallId};
pub use symbolized::{SourcePosition, SymbolizedFrame, SymbolizedStack};
pub use symbolizer::Symbolizer;
