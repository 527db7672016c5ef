//! A history in the form that the algorithms share: values numbered densely, and one shape for every action.

use super::{Action, Operation, Value};
use rustc_hash::FxHashMap;

pub type ValueId = usize;
pub const INITIAL: ValueId = 0;

/// A read only expects, a write only writes, and a cas does both.
#[derive(Clone, Copy)]
pub struct Step {
    pub invoked: u64,
    /// The last moment at which it can take effect.
    pub deadline: u64,
    pub completed: bool,
    pub expects: Option<ValueId>,
    pub writes: Option<ValueId>,
}

pub struct Steps {
    /// In the input's order.
    pub all: Vec<Step>,
    /// The completed ones, in order of completion.
    pub completed: Vec<usize>,
    pub values: usize,
}

impl Steps {
    pub fn new(operations: &[Operation], initial: Value) -> Self {
        let mut ids = FxHashMap::from_iter([(initial, INITIAL)]);
        let mut id = |value: Value| {
            let next = ids.len();
            Some(*ids.entry(value).or_insert(next))
        };
        let step = |operation: &Operation| {
            let (expects, writes) = match operation.action {
                Action::Read(value) => (id(value), None),
                Action::Write(value) => (None, id(value)),
                Action::Cas { from, to } if from == to => (id(from), None),
                Action::Cas { from, to } => (id(from), id(to)),
            };
            let deadline = operation.completed.unwrap_or(u64::MAX).max(operation.invoked);
            Step { invoked: operation.invoked, deadline, completed: operation.completed.is_some(), expects, writes }
        };
        let all: Vec<_> = operations.iter().map(step).collect();
        let mut completed: Vec<_> = (0..all.len()).filter(|&index| all[index].completed).collect();
        completed.sort_by_key(|&index| all[index].deadline);
        Self { all, completed, values: ids.len() }
    }
}
