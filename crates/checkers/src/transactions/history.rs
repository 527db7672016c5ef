//! A history of transactions, held compactly: reads of a list that agree with each other share its elements.

use crate::timed::OperationSpan;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::Range;

/// How many of a key's latest lists a read is compared with. A read that agrees with none starts another.
const MAX_COMPARED_LISTS: usize = 8;

/// The index of a transaction in its history.
pub(super) type TransactionIndex = u32;
/// The index of a step among those of all transactions.
pub(super) type StepIndex = u32;

/// What the keys of a transactional history hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TransactionDataModel {
    /// Lists, to which a write appends.
    ListAppend,
    /// Single values, which a write replaces.
    Register,
}

/// Transactions on keys that start empty. No value may be written to one key twice.
pub struct TransactionHistory {
    pub(super) model: TransactionDataModel,
    pub(super) transactions: Vec<RecordedTransaction>,
    pub(super) steps: Vec<RecordedStep>,
    pub(super) keys: Vec<RecordedKey>,
    key_indices: FxHashMap<i64, u32>,
}

pub(super) struct RecordedTransaction {
    pub span: OperationSpan,
    pub process: Option<i64>,
    pub steps: Range<StepIndex>,
}

#[derive(Clone, Copy)]
pub(super) struct RecordedStep {
    pub transaction: TransactionIndex,
    /// The index in the history's keys.
    pub key: u32,
    pub action: RecordedStepAction,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RecordedStepAction {
    Write(i64),
    /// A read of the first `length` elements of one of the key's lists.
    ReadList {
        list: u32,
        length: u32,
    },
    ReadRegister(Option<i64>),
}

pub(super) struct RecordedKey {
    pub name: i64,
    /// The longest reads of the key. There is more than one only if reads contradict each other.
    pub lists: SmallVec<[Vec<i64>; 1]>,
}

impl TransactionHistory {
    pub fn new(model: TransactionDataModel) -> Self {
        Self { model, transactions: Vec::new(), steps: Vec::new(), keys: Vec::new(), key_indices: FxHashMap::default() }
    }

    /// Adds a transaction, to which the following steps belong. Its id is the number of transactions before it. Those
    /// of one process must be added in the order in which it ran them.
    pub fn begin(&mut self, span: OperationSpan, process: Option<i64>) {
        let next = self.steps.len() as StepIndex;
        self.transactions.push(RecordedTransaction { span, process, steps: next..next });
    }

    /// Adds an append to a list, or a write to a register.
    pub fn write(&mut self, key: i64, value: i64) {
        let key = self.key_index(key);
        self.push(key, RecordedStepAction::Write(value));
    }

    /// Adds a read of a list, or of a register with its one value or none. It is left out unless its transaction
    /// succeeded.
    pub fn read(&mut self, key: i64, elements: &[i64]) {
        if !self.transactions.last().is_some_and(|transaction| transaction.span.is_ok()) {
            return;
        }
        let key = self.key_index(key);
        let action = match self.model {
            TransactionDataModel::Register => RecordedStepAction::ReadRegister(elements.first().copied()),
            TransactionDataModel::ListAppend => {
                let list = self.keys[key as usize].share(elements);
                RecordedStepAction::ReadList { list: list as u32, length: elements.len() as u32 }
            }
        };
        self.push(key, action);
    }

    /// The span of each transaction, for a caller that learns the order of events only at the end.
    pub fn spans_mut(&mut self) -> impl Iterator<Item = &mut OperationSpan> {
        self.transactions.iter_mut().map(|transaction| &mut transaction.span)
    }

    /// Whether a transaction that succeeded has a read. Without one, the history says nothing.
    pub fn has_reads(&self) -> bool {
        self.steps.iter().any(|step| !matches!(step.action, RecordedStepAction::Write(_)))
    }

    fn key_index(&mut self, name: i64) -> u32 {
        *self.key_indices.entry(name).or_insert_with(|| {
            self.keys.push(RecordedKey { name, lists: SmallVec::new() });
            self.keys.len() as u32 - 1
        })
    }

    fn push(&mut self, key: u32, action: RecordedStepAction) {
        self.transactions.last_mut().expect("a step follows the beginning of its transaction").steps.end += 1;
        self.steps.push(RecordedStep { transaction: self.transactions.len() as TransactionIndex - 1, key, action });
    }

    pub(super) fn step(&self, step: StepIndex) -> RecordedStep {
        self.steps[step as usize]
    }

    /// The index of the transaction that a step belongs to.
    pub(super) fn owner(&self, step: StepIndex) -> TransactionIndex {
        self.step(step).transaction
    }

    pub(super) fn transaction(&self, transaction: TransactionIndex) -> &RecordedTransaction {
        &self.transactions[transaction as usize]
    }

    /// The span of the transaction that a step belongs to.
    pub(super) fn span_of(&self, step: StepIndex) -> &OperationSpan {
        &self.transaction(self.owner(step)).span
    }

    /// The value of a write, or the elements that a read returned.
    pub(super) fn values(&self, step: StepIndex) -> &[i64] {
        let step = &self.steps[step as usize];
        match &step.action {
            RecordedStepAction::Write(value) => std::slice::from_ref(value),
            RecordedStepAction::ReadRegister(value) => value.as_slice(),
            &RecordedStepAction::ReadList { list, length } => {
                &self.keys[step.key as usize].lists[list as usize][..length as usize]
            }
        }
    }

    pub(super) fn is_write(&self, step: StepIndex) -> bool {
        matches!(self.step(step).action, RecordedStepAction::Write(_))
    }
}

impl RecordedKey {
    /// Returns the index of a list that starts with these elements, after extending or adding one if need be.
    fn share(&mut self, elements: &[i64]) -> usize {
        let agrees =
            |&index: &usize| self.lists[index].starts_with(elements) || elements.starts_with(&self.lists[index]);
        let Some(index) = (0..self.lists.len()).rev().take(MAX_COMPARED_LISTS).find(agrees) else {
            self.lists.push(elements.into());
            return self.lists.len() - 1;
        };
        let list = &mut self.lists[index];
        list.extend(elements.get(list.len()..).unwrap_or_default());
        index
    }
}
