//! The consistency levels of transactions, with the names that Elle gives them.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// What a database promises about concurrent transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ConsistencyLevel {
    ReadUncommitted,
    ReadCommitted,
    /// Adya's PL-2.99, which forbids write skew. PostgreSQL's level of this name is snapshot isolation.
    RepeatableRead,
    SnapshotIsolation,
    Serializable,
    StrongSessionReadUncommitted,
    StrongSessionReadCommitted,
    StrongSessionSnapshotIsolation,
    StrongSessionSerializable,
    StrongReadUncommitted,
    StrongReadCommitted,
    StrongSnapshotIsolation,
    StrictSerializable,
}

/// The part of a consistency level that says how transactions may interleave, from the weakest to the strongest.
/// Repeatable read and snapshot isolation are not comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum IsolationLevel {
    ReadUncommitted,
    ReadCommitted,
    SnapshotIsolation,
    RepeatableRead,
    Serializable,
}

/// The order among transactions that a level respects besides their dependencies. Each includes the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TransactionOrdering {
    None,
    /// The transactions of one client take effect in the order in which it ran them.
    Process,
    /// A transaction takes effect after all that completed before it began.
    Realtime,
}

impl ConsistencyLevel {
    /// Every level, each after those that it implies.
    pub const ALL: [Self; 13] = [
        Self::ReadUncommitted,
        Self::StrongSessionReadUncommitted,
        Self::StrongReadUncommitted,
        Self::ReadCommitted,
        Self::StrongSessionReadCommitted,
        Self::StrongReadCommitted,
        Self::SnapshotIsolation,
        Self::StrongSessionSnapshotIsolation,
        Self::StrongSnapshotIsolation,
        Self::RepeatableRead,
        Self::Serializable,
        Self::StrongSessionSerializable,
        Self::StrictSerializable,
    ];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether the level is about the sessions of clients, so that only a history with processes can show it.
    pub fn has_sessions(self) -> bool {
        self.ordering() == TransactionOrdering::Process
    }

    pub(crate) fn isolation(self) -> IsolationLevel {
        match self {
            Self::ReadUncommitted | Self::StrongSessionReadUncommitted | Self::StrongReadUncommitted => {
                IsolationLevel::ReadUncommitted
            }
            Self::ReadCommitted | Self::StrongSessionReadCommitted | Self::StrongReadCommitted => {
                IsolationLevel::ReadCommitted
            }
            Self::SnapshotIsolation | Self::StrongSessionSnapshotIsolation | Self::StrongSnapshotIsolation => {
                IsolationLevel::SnapshotIsolation
            }
            Self::RepeatableRead => IsolationLevel::RepeatableRead,
            Self::Serializable | Self::StrongSessionSerializable | Self::StrictSerializable => {
                IsolationLevel::Serializable
            }
        }
    }

    pub(crate) fn ordering(self) -> TransactionOrdering {
        match self {
            Self::ReadUncommitted
            | Self::ReadCommitted
            | Self::RepeatableRead
            | Self::SnapshotIsolation
            | Self::Serializable => TransactionOrdering::None,
            Self::StrongSessionReadUncommitted
            | Self::StrongSessionReadCommitted
            | Self::StrongSessionSnapshotIsolation
            | Self::StrongSessionSerializable => TransactionOrdering::Process,
            Self::StrongReadUncommitted
            | Self::StrongReadCommitted
            | Self::StrongSnapshotIsolation
            | Self::StrictSerializable => TransactionOrdering::Realtime,
        }
    }

    /// Whether every history that satisfies this level also satisfies `other`.
    pub fn implies(self, other: Self) -> bool {
        let are_incomparable = (self, other.isolation()) == (Self::RepeatableRead, IsolationLevel::SnapshotIsolation);
        !are_incomparable && self.isolation() >= other.isolation() && self.ordering() >= other.ordering()
    }
}

impl fmt::Display for ConsistencyLevel {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(self.name())
    }
}

impl FromStr for ConsistencyLevel {
    type Err = String;

    /// Reads a level's name in any case, with hyphens, spaces or underscores, and with or without a keyword's colon.
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().trim_start_matches(':').to_lowercase().replace([' ', '_'], "-");
        let name = match name.as_str() {
            "strong-serializable" => "strict-serializable",
            "conflict-serializable" => "serializable",
            name => name,
        };
        Self::ALL.into_iter().find(|level| level.name() == name).ok_or_else(|| {
            format!("{text:?} is not a consistency level; choose one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
