//! A parsed Jepsen history of registers, with the place in the file of each operation.

use super::values::JepsenValueInterner;
use crate::history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
use std::collections::{BTreeMap, BTreeSet};

/// The register operations of a Jepsen history file, with each invocation joined to its completion.
#[derive(Default)]
pub struct JepsenHistory {
    /// The history of each register by its key. A file without keys has one register, under `None`.
    pub registers: BTreeMap<Option<RegisterValue>, JepsenRegisterHistory>,
    /// The file's own values, for which the operations hold numbers.
    pub values: JepsenValueInterner,
    /// The value that every register holds at the start.
    pub initial: RegisterValue,
    /// The number of operations that say nothing about a register: failed ones, and reads without an answer.
    pub ignored_operations: usize,
    /// The number of reads of nil from a register that is never empty. They count as reads of its initial value.
    pub nil_reads: usize,
    /// The names of fields in the entries that were not read, and are not known to be harmless.
    pub unread_fields: BTreeSet<String>,
}

/// The operations on one register of a Jepsen history. Their clock is the order of the entries, or of their times.
#[derive(Default)]
pub struct JepsenRegisterHistory {
    pub operations: Vec<RegisterOperation>,
    /// Where each operation is in the file, at the same index as the operation.
    pub sources: Vec<JepsenOperationOrigin>,
}

/// The process that ran an operation of a Jepsen history, and the file's entries for it.
pub struct JepsenOperationOrigin {
    pub process: RegisterValue,
    pub invoked: JepsenEntryPosition,
    pub completed: Option<JepsenEntryPosition>,
    /// Whether the file says that the operation read nil, which may be checked as a read of the initial value.
    pub read_nil: bool,
}

/// The line and time of one entry in a Jepsen history file.
#[derive(Clone, Copy)]
pub struct JepsenEntryPosition {
    pub line: usize,
    /// The entry's `:time`, in nanoseconds.
    pub time: Option<i64>,
    /// The entry's `:time` with its fraction, for ordering.
    pub(super) scaled_time: Option<i128>,
    /// The entry's number in the file, which serves as its logical time.
    pub(super) order: u64,
}

impl JepsenRegisterHistory {
    /// Turns reads of nil into reads of the initial value, unless some operation empties the register, and counts them.
    /// A store answers nil for a key that was never written, whatever value the test thinks it starts with.
    pub(super) fn equate_nil_with(&mut self, initial: RegisterValue) -> usize {
        let empties = |operation: &RegisterOperation| {
            matches!(operation.action, HistoryRegisterAction::Write(None) | HistoryRegisterAction::Cas { to: None, .. })
        };
        if initial.is_none() || self.operations.iter().any(empties) {
            return 0;
        }
        let mut nil_reads = 0;
        for operation in
            self.operations.iter_mut().filter(|operation| operation.action == HistoryRegisterAction::Read(None))
        {
            operation.action = HistoryRegisterAction::Read(initial);
            nil_reads += 1;
        }
        nil_reads
    }
}
