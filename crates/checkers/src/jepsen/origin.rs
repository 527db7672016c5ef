//! Where an operation is in a Jepsen history file.

use crate::history::RegisterValue;
use crate::timed::{HistoryOutcome, OperationSpan};

/// The process that ran an operation of a Jepsen history, and the file's entries for it.
#[derive(Clone, Copy)]
pub struct JepsenOperationOrigin {
    pub process: RegisterValue,
    pub invoked: JepsenEntryPosition,
    /// The `:ok` entry, if there is one.
    pub completed: Option<JepsenEntryPosition>,
    pub outcome: HistoryOutcome,
}

/// The line and time of one entry in a Jepsen history file.
#[derive(Clone, Copy)]
pub struct JepsenEntryPosition {
    pub line: usize,
    /// The entry's `:time`, in nanoseconds.
    pub time: Option<i64>,
    /// The entry's `:time` with its fraction, for ordering.
    pub(super) scaled_time: Option<i128>,
    /// The entry's logical time: its number in the file, or the rank of its time.
    pub(super) order: u64,
}

impl JepsenOperationOrigin {
    pub(super) fn span(&self) -> OperationSpan {
        let completed = self.completed.unwrap_or(self.invoked).order;
        OperationSpan { invoked: self.invoked.order, completed, outcome: self.outcome }
    }
}
