//! The result of judging a data store by its content.

/// How the content of a data store after a faulted run relates to its content before and after the golden run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataStoreCondition {
    /// The store holds what the golden run leaves in it.
    Expected,
    /// The store holds what it did before the run, or another state that is normal after a reported failure.
    Recoverable,
    /// The store has lost nothing, but holds a part of the change.
    Incomplete,
    /// The store is corrupt, or has lost data.
    Destroyed,
}

/// The condition of a data store after a faulted run, with the reason in words.
#[derive(Debug, PartialEq)]
pub struct DataStoreAssessment {
    pub condition: DataStoreCondition,
    /// How the content differs from the golden one, as a clause without a subject. It is empty if it does not.
    pub description: String,
}

impl DataStoreAssessment {
    pub const EXPECTED: Self = Self { condition: DataStoreCondition::Expected, description: String::new() };

    pub fn new(condition: DataStoreCondition, description: impl Into<String>) -> Self {
        Self { condition, description: description.into() }
    }
}
