//! A register's history in the form that both algorithms use: densely numbered values, and one shape for every action.

use crate::history::{HistoryRegisterAction, RegisterOperation, RegisterValue};
use rustc_hash::FxHashMap;

/// A small number that stands for one of the distinct values in a history.
pub type ValueId = usize;
pub const INITIAL_VALUE: ValueId = 0;

/// A register operation as an expected value and a written value. A read has only the first, a write only the second,
/// and a compare-and-set both.
#[derive(Clone, Copy)]
pub struct NormalizedRegisterOperation {
    pub invoked: u64,
    /// The last moment at which the operation can take effect.
    pub deadline: u64,
    pub completed: bool,
    pub expects: Option<ValueId>,
    pub writes: Option<ValueId>,
}

/// A register's history, prepared for the linearizability algorithms.
pub struct NormalizedHistory {
    /// All operations, in the order of the input.
    pub operations: Vec<NormalizedRegisterOperation>,
    /// The indices of the completed operations, in order of completion.
    pub completed: Vec<usize>,
    /// The number of distinct values, counting the initial one.
    pub value_count: usize,
}

impl NormalizedHistory {
    pub fn new(operations: &[RegisterOperation], initial: RegisterValue) -> Self {
        let mut ids = FxHashMap::from_iter([(initial, INITIAL_VALUE)]);
        let mut id = |value: RegisterValue| {
            let next = ids.len();
            Some(*ids.entry(value).or_insert(next))
        };
        let normalize = |operation: &RegisterOperation| {
            let (expects, writes) = match operation.action {
                HistoryRegisterAction::Read(value) => (id(value), None),
                HistoryRegisterAction::Write(value) => (None, id(value)),
                HistoryRegisterAction::Cas { from, to } if from == to => (id(from), None),
                HistoryRegisterAction::Cas { from, to } => (id(from), id(to)),
            };
            let deadline = operation.completed.unwrap_or(u64::MAX).max(operation.invoked);
            NormalizedRegisterOperation {
                invoked: operation.invoked,
                deadline,
                completed: operation.completed.is_some(),
                expects,
                writes,
            }
        };
        let all: Vec<_> = operations.iter().map(normalize).collect();
        let mut completed: Vec<_> = (0..all.len()).filter(|&index| all[index].completed).collect();
        completed.sort_by_key(|&index| all[index].deadline);
        Self { operations: all, completed, value_count: ids.len() }
    }
}
