//! What the analyses of a list and of a register share: the index of a key's writes, and the checks of single reads.

use super::history::{StepIndex, TransactionHistory};
use crate::anomaly::DependencyKind;
use crate::anomaly_kind::AnomalyKind;
use crate::level::TransactionOrdering;
use crate::timed::HistoryOutcome;
use rustc_hash::FxHashMap;

/// Receives what the analysis of one key finds.
pub(super) trait KeyFindingsSink {
    /// The transaction of each step in `before` precedes that of each step in `after`, unless they are the same. This
    /// holds at the levels that respect `assuming`.
    fn dependencies(
        &mut self,
        kind: DependencyKind,
        assuming: TransactionOrdering,
        before: &[StepIndex],
        after: &[StepIndex],
    );

    fn anomaly(&mut self, _anomaly: KeyAnomaly) {}

    /// One dependency that holds at every level.
    fn dependency(&mut self, kind: DependencyKind, before: StepIndex, after: StepIndex) {
        self.dependencies(kind, TransactionOrdering::None, &[before], &[after]);
    }
}

/// An anomaly that shows on one key, with the steps that prove it.
#[derive(Clone, Copy)]
pub(super) enum KeyAnomaly {
    GarbageRead {
        read: StepIndex,
        value: i64,
    },
    DuplicateElements {
        read: StepIndex,
        value: i64,
    },
    /// Two reads that differ at this position.
    ContradictoryReads {
        reads: [StepIndex; 2],
        position: usize,
    },
    /// A read has the second append of a transaction without the first before it.
    AppendsOutOfOrder {
        read: StepIndex,
        appends: [StepIndex; 2],
    },
    AbortedRead {
        read: StepIndex,
        write: StepIndex,
    },
    IntermediateRead {
        read: StepIndex,
        write: StepIndex,
        next_write: StepIndex,
    },
    DirtyUpdate {
        read: StepIndex,
        failed: StepIndex,
        committed: StepIndex,
    },
    FutureRead {
        read: StepIndex,
        write: StepIndex,
    },
    /// The read and the write of each of two transactions.
    LostUpdate([[StepIndex; 2]; 2]),
    Internal {
        earlier: StepIndex,
        read: StepIndex,
    },
}

impl KeyAnomaly {
    pub fn kind(self) -> AnomalyKind {
        match self {
            Self::GarbageRead { .. } => AnomalyKind::GarbageRead,
            Self::DuplicateElements { .. } => AnomalyKind::DuplicateElements,
            Self::ContradictoryReads { .. } | Self::AppendsOutOfOrder { .. } => AnomalyKind::IncompatibleOrder,
            Self::AbortedRead { .. } => AnomalyKind::AbortedRead,
            Self::IntermediateRead { .. } => AnomalyKind::IntermediateRead,
            Self::DirtyUpdate { .. } => AnomalyKind::DirtyUpdate,
            Self::FutureRead { .. } => AnomalyKind::FutureRead,
            Self::LostUpdate(_) => AnomalyKind::LostUpdate,
            Self::Internal { .. } => AnomalyKind::Internal,
        }
    }
}

/// A write, with its own transaction's writes to the same key just before and after it.
#[derive(Clone, Copy)]
pub(super) struct IndexedWrite {
    pub step: StepIndex,
    pub previous: Option<StepIndex>,
    pub next: Option<StepIndex>,
    pub has_failed: bool,
}

/// Two writes of one value to one key, which make it impossible to tell whose write a read saw.
pub(super) struct RepeatedWrite(pub [StepIndex; 2]);

/// The steps on one key, in the order of their transactions and then in each transaction's own.
pub(super) struct KeySteps<'a> {
    pub history: &'a TransactionHistory,
    pub steps: &'a [StepIndex],
    pub writes: FxHashMap<i64, IndexedWrite>,
}

impl<'a> KeySteps<'a> {
    pub fn new(history: &'a TransactionHistory, steps: &'a [StepIndex]) -> Result<Self, RepeatedWrite> {
        let mut key = Self { history, steps, writes: FxHashMap::default() };
        key.writes.reserve(steps.iter().filter(|&&step| history.is_write(step)).count());
        for own_steps in key.by_transaction() {
            let mut own_writes = own_steps.iter().copied().filter(|&step| history.is_write(step)).peekable();
            let mut previous = None;
            while let Some(step) = own_writes.next() {
                let has_failed = history.span_of(step).outcome == HistoryOutcome::Failed;
                let write = IndexedWrite { step, previous, next: own_writes.peek().copied(), has_failed };
                if let Some(other) = key.writes.insert(history.values(step)[0], write) {
                    return Err(RepeatedWrite([other.step, step]));
                }
                previous = Some(step);
            }
        }
        Ok(key)
    }

    /// The steps of each transaction in turn.
    pub fn by_transaction(&self) -> impl Iterator<Item = &'a [StepIndex]> + use<'a> {
        let history = self.history;
        self.steps.chunk_by(move |&one, &next| history.owner(one) == history.owner(next))
    }

    pub fn reads(&self) -> impl Iterator<Item = StepIndex> {
        self.steps.iter().copied().filter(|&step| !self.history.is_write(step))
    }

    /// The write that made the version that a read saw.
    pub fn write_seen_by(&self, read: StepIndex) -> Option<IndexedWrite> {
        self.writes.get(self.history.values(read).last()?).copied()
    }

    /// Each transaction's first read with its last write, if it read the key before it wrote to it.
    pub fn read_modify_writes(&self) -> impl Iterator<Item = [StepIndex; 2]> {
        self.by_transaction().filter(|own_steps| !self.history.is_write(own_steps[0])).filter_map(|own_steps| {
            Some([own_steps[0], *own_steps.iter().rfind(|&&step| self.history.is_write(step))?])
        })
    }

    /// Reports the write-read dependency of each read, and the reads of versions that a transaction wrote over.
    pub fn check_observed_writes(&self, sink: &mut impl KeyFindingsSink) {
        for read in self.reads() {
            let Some(write) = self.write_seen_by(read) else { continue };
            if write.has_failed || self.history.owner(write.step) == self.history.owner(read) {
                continue;
            }
            sink.dependency(DependencyKind::WriteRead, write.step, read);
            if let Some(next_write) = write.next {
                sink.anomaly(KeyAnomaly::IntermediateRead { read, write: write.step, next_write });
            }
        }
    }

    pub fn check_lost_updates(&self, sink: &mut impl KeyFindingsSink) {
        let mut first_updates = FxHashMap::default();
        for update in self.read_modify_writes() {
            let version = self.history.values(update[0]);
            let first = *first_updates.entry((version.len(), version.last())).or_insert(update);
            if first != update && self.history.values(first[0]) == version {
                sink.anomaly(KeyAnomaly::LostUpdate([first, update]));
            }
        }
    }
}
