//! What the histories of transactions, banks, counters, sets and queues have in common.

/// What a client learnt about one of its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HistoryOutcome {
    /// The operation took effect before it completed.
    Ok,
    /// The operation did not take effect.
    Failed,
    /// The operation may take effect at any time after its invocation, or never.
    Unknown,
}

/// When an operation ran, and how it ended. One operation precedes another only if it succeeded and completed strictly
/// before the other was invoked.
#[derive(Clone, Copy, Debug)]
pub struct OperationSpan {
    pub invoked: u64,
    /// This means nothing unless the outcome is [`HistoryOutcome::Ok`].
    pub completed: u64,
    pub outcome: HistoryOutcome,
}

impl OperationSpan {
    pub fn is_ok(&self) -> bool {
        self.outcome == HistoryOutcome::Ok
    }

    pub fn precedes(&self, other: &Self) -> bool {
        self.is_ok() && self.completed < other.invoked
    }
}

/// One operation of a history.
#[derive(Clone, Debug)]
pub struct TimedOperation<Action> {
    /// The caller's number for the operation, by which [`HistoryLabels`] is asked about it.
    pub id: usize,
    pub span: OperationSpan,
    pub action: Action,
}

/// The words for the parts of a history, of which the checkers know only numbers.
pub trait HistoryLabels {
    /// Says where the reader can find an operation, as in `process 2, lines 7 to 9`.
    fn origin(&self, id: usize) -> String;

    /// Formats a key, an account or a value.
    fn scalar(&self, number: i64) -> String {
        number.to_string()
    }
}

/// The most elements of a list that an explanation shows.
const MAX_LISTED_ELEMENTS: usize = 8;

/// Formats a list, and leaves out the start of a long one.
pub(crate) fn format_list(labels: &dyn HistoryLabels, elements: &[i64]) -> String {
    let omitted = elements.len().saturating_sub(MAX_LISTED_ELEMENTS);
    let shown: Vec<_> = elements[omitted..].iter().map(|&element| labels.scalar(element)).collect();
    format!("[{}{}]", if omitted > 0 { "… " } else { "" }, shown.join(" "))
}

/// Labels that name an operation by its number.
#[cfg(test)]
pub(crate) struct NumberLabels;

#[cfg(test)]
impl HistoryLabels for NumberLabels {
    fn origin(&self, id: usize) -> String {
        format!("#{id}")
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    pub fn seeded() -> ProptestConfig {
        ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
    }

    pub fn any_span() -> impl Strategy<Value = OperationSpan> {
        use HistoryOutcome::{Failed, Ok, Unknown};
        (0..12u64, 0..5u64, prop::sample::select(&[Ok, Ok, Ok, Failed, Unknown][..]))
            .prop_map(|(invoked, length, outcome)| OperationSpan { invoked, completed: invoked + length, outcome })
    }
}
