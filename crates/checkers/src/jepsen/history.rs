//! A parsed Jepsen history of registers, with the place in the file of each operation.

use super::origin::JepsenOperationOrigin;
use super::pairing::JepsenFileContext;
use crate::history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
use std::collections::BTreeMap;

/// The register operations of a Jepsen history file, with each invocation joined to its completion.
pub struct JepsenHistory {
    /// The history of each register by its key. A file without keys has one register, under `None`.
    pub registers: BTreeMap<Option<RegisterValue>, JepsenRegisterHistory>,
    pub context: JepsenFileContext,
    /// The value that every register holds at the start.
    pub initial: RegisterValue,
    /// The number of operations that say nothing about a register: failed ones, and reads without an answer.
    pub ignored_operations: usize,
    /// The number of reads of nil from a register that is never empty. They count as reads of its initial value.
    pub nil_reads: usize,
}

/// The operations on one register of a Jepsen history. Their clock is the order of the entries, or of their times.
#[derive(Default)]
pub struct JepsenRegisterHistory {
    pub operations: Vec<RegisterOperation>,
    /// Where each operation is in the file, at the same index as the operation.
    pub sources: Vec<JepsenOperationOrigin>,
    /// The indices, in order, of the reads of nil that are checked as reads of the initial value.
    pub nil_reads: Vec<usize>,
}

impl JepsenRegisterHistory {
    /// Turns reads of nil into reads of the initial value, unless some operation empties the register.
    /// A store answers nil for a key that was never written, whatever value the test thinks it starts with.
    pub(super) fn equate_nil_with(&mut self, initial: RegisterValue) {
        let empties = |operation: &RegisterOperation| {
            matches!(operation.action, HistoryRegisterAction::Write(None) | HistoryRegisterAction::Cas { to: None, .. })
        };
        if initial.is_none() || self.operations.iter().any(empties) {
            return;
        }
        for (index, operation) in self.operations.iter_mut().enumerate() {
            if operation.action == HistoryRegisterAction::Read(None) {
                operation.action = HistoryRegisterAction::Read(initial);
                self.nil_reads.push(index);
            }
        }
    }
}
