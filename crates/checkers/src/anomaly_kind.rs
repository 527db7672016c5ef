//! The kinds of anomaly, what each means, and which consistency levels forbid it.

use crate::level::{ConsistencyLevel, IsolationLevel, TransactionOrdering};
use std::fmt;
use std::str::FromStr;
use strum::IntoEnumIterator;

/// Adya's classes of dependency cycles, by their edges, from the gravest to the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::EnumIter, strum::IntoStaticStr)]
pub enum DependencyCycleClass {
    /// Only write-write edges.
    G0,
    /// At least one write-read edge, and no read-write edge.
    G1c,
    /// Exactly one read-write edge.
    #[strum(serialize = "G-single")]
    GSingle,
    /// Several read-write edges, of which none follows another.
    #[strum(serialize = "G-nonadjacent")]
    GNonadjacent,
    /// Two read-write edges in a row.
    #[strum(serialize = "G2-item")]
    G2Item,
}

/// A way in which a history can be wrong. Reports list the kinds in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum AnomalyKind {
    GarbageRead,
    DuplicateElements,
    IncompatibleOrder,
    #[strum(serialize = "G1a")]
    AbortedRead,
    #[strum(serialize = "G1b")]
    IntermediateRead,
    DirtyUpdate,
    FutureRead,
    /// A cycle, with the strongest order among its edges.
    #[strum(disabled)]
    Cycle(TransactionOrdering, DependencyCycleClass),
    LostUpdate,
    Internal,
    WrongTotal,
    MissingBalance,
    UnexpectedAccount,
    NegativeBalance,
    CountTooLow,
    CountTooHigh,
    Lost,
    Unexpected,
    Duplicated,
    FailedButPresent,
    Reordered,
    StaleRead,
}

impl AnomalyKind {
    /// Whether a history with this anomaly breaks the level. One that is not about isolation breaks every level.
    pub fn is_forbidden_by(self, level: ConsistencyLevel) -> bool {
        use DependencyCycleClass::{G0, G1c, G2Item, GNonadjacent, GSingle};
        let weakest_forbidding = match self {
            Self::Cycle(ordering, _) if ordering > level.ordering() => return false,
            Self::StaleRead => return level.ordering() == TransactionOrdering::Realtime,
            Self::Cycle(_, G0) => IsolationLevel::ReadUncommitted,
            Self::Cycle(_, G1c)
            | Self::IncompatibleOrder
            | Self::AbortedRead
            | Self::IntermediateRead
            | Self::DirtyUpdate
            | Self::FutureRead => IsolationLevel::ReadCommitted,
            Self::Cycle(_, GSingle | GNonadjacent) | Self::LostUpdate | Self::Internal => {
                IsolationLevel::SnapshotIsolation
            }
            Self::Cycle(_, G2Item) => IsolationLevel::RepeatableRead,
            _ => return true,
        };
        level.isolation() >= weakest_forbidding
    }

    /// Says what the anomaly is, as a clause.
    pub fn meaning(self) -> String {
        let clause = match self {
            Self::GarbageRead => "a transaction read a value that nobody wrote",
            Self::DuplicateElements => "a list holds a value twice that was appended once",
            Self::IncompatibleOrder => "a list was seen in orders that contradict each other",
            Self::AbortedRead => "a transaction read a write of one that failed (aborted read)",
            Self::IntermediateRead => "a transaction saw another one half done (intermediate read)",
            Self::DirtyUpdate => "a transaction appended to the write of one that failed",
            Self::FutureRead => "a transaction read a value before it wrote it",
            Self::Cycle(ordering, class) => return cycle_meaning(ordering, class),
            Self::LostUpdate => "two transactions read the same version of a key, and both changed it",
            Self::Internal => "a read contradicts the earlier steps of its own transaction",
            Self::WrongTotal => "the balances do not add up",
            Self::MissingBalance => "a read has no balance for an account",
            Self::UnexpectedAccount => "a read has an account that should not exist, or has one twice",
            Self::NegativeBalance => "an account was overdrawn",
            Self::CountTooLow => "a read of the counter is lower than the increments allow",
            Self::CountTooHigh => "a read of the counter is higher than the increments allow",
            Self::Lost => "an acknowledged value is gone",
            Self::Unexpected => "a value appeared that nobody wrote",
            Self::Duplicated => "a value appeared more often than it was written",
            Self::FailedButPresent => "a value appeared although its write had failed",
            Self::Reordered => "a message was delivered after one that was enqueued later",
            Self::StaleRead => "a read lacks a value that was acknowledged before it began",
        };
        clause.into()
    }
}

fn cycle_meaning(ordering: TransactionOrdering, class: DependencyCycleClass) -> String {
    let order = match ordering {
        TransactionOrdering::None => None,
        TransactionOrdering::Process => Some("in the order of a process"),
        TransactionOrdering::Realtime => Some("in real time"),
    };
    match (class, order) {
        (DependencyCycleClass::G0, None) => "transactions wrote over each other in a circle (write cycle)".into(),
        (DependencyCycleClass::G0, Some(order)) => format!("a write took effect before one that came earlier {order}"),
        (DependencyCycleClass::G1c, None) => {
            "transactions saw each other in a circle (circular information flow)".into()
        }
        (DependencyCycleClass::G1c, Some(order)) => format!("a transaction saw a write that came later {order}"),
        (DependencyCycleClass::GSingle, None) => {
            "a transaction missed a write of one that it depends on (read skew)".into()
        }
        (DependencyCycleClass::GSingle, Some(order)) => {
            format!("a transaction missed a write that came earlier {order}")
        }
        (DependencyCycleClass::GNonadjacent, _) => "transactions saw writes in different orders (long fork)".into(),
        (DependencyCycleClass::G2Item, _) => "transactions missed each other's writes (write skew)".into(),
    }
}

/// Writes the anomaly's name. Those of transactions are Elle's, without `-item` in `G-single` and `G-nonadjacent`.
impl fmt::Display for AnomalyKind {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        let Self::Cycle(ordering, class) = self else { return output.write_str(self.into()) };
        let suffix = match ordering {
            TransactionOrdering::None => "",
            TransactionOrdering::Process => "-process",
            TransactionOrdering::Realtime => "-realtime",
        };
        write!(output, "{}{suffix}", <&str>::from(class))
    }
}

impl FromStr for AnomalyKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let orderings = [TransactionOrdering::None, TransactionOrdering::Process, TransactionOrdering::Realtime];
        let cycles =
            DependencyCycleClass::iter().flat_map(|class| orderings.map(|ordering| Self::Cycle(ordering, class)));
        let all = Self::iter().chain(cycles);
        all.clone()
            .find(|kind| kind.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| format!("choose among {}", Vec::from_iter(all.map(|kind| kind.to_string())).join(", ")))
    }
}
