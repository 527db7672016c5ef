//! A history in the form that the algorithms share: values numbered densely, and one shape for every action.

use super::{RegisterAction, RegisterOperation, RegisterValue};
use rustc_hash::FxHashMap;

pub type ValueId = usize;
pub const INITIAL_VALUE: ValueId = 0;

/// A read only expects, a write only writes, and a cas does both.
#[derive(Clone, Copy)]
pub struct NormalizedOperation {
    pub invoked: u64,
    /// The last moment at which it can take effect.
    pub deadline: u64,
    pub completed: bool,
    pub expects: Option<ValueId>,
    pub writes: Option<ValueId>,
}

pub struct NormalizedHistory {
    /// In the input's order.
    pub operations: Vec<NormalizedOperation>,
    /// The completed ones, in order of completion.
    pub completed: Vec<usize>,
    pub value_count: usize,
}

impl NormalizedHistory {
    pub fn new(operations: &[RegisterOperation], initial: RegisterValue) -> Self {
        let mut ids = FxHashMap::from_iter([(initial, INITIAL_VALUE)]);
        let mut id = |value: RegisterValue| {
            let next = ids.len();
            Some(*ids.entry(value).or_insert(next))
        };
        let step = |operation: &RegisterOperation| {
            let (expects, writes) = match operation.action {
                RegisterAction::Read(value) => (id(value), None),
                RegisterAction::Write(value) => (None, id(value)),
                RegisterAction::Cas { from, to } if from == to => (id(from), None),
                RegisterAction::Cas { from, to } => (id(from), id(to)),
            };
            let deadline = operation.completed.unwrap_or(u64::MAX).max(operation.invoked);
            NormalizedOperation {
                invoked: operation.invoked,
                deadline,
                completed: operation.completed.is_some(),
                expects,
                writes,
            }
        };
        let all: Vec<_> = operations.iter().map(step).collect();
        let mut completed: Vec<_> = (0..all.len()).filter(|&index| all[index].completed).collect();
        completed.sort_by_key(|&index| all[index].deadline);
        Self { operations: all, completed, value_count: ids.len() }
    }
}
