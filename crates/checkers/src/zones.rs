//! Gibbons and Korach's O(n log n) linearizability test, for histories in which each observed value has one writer.
//!
//! A write and the reads of its value must be adjacent in any order that explains them. So must a compare-and-set from
//! that value, the reads of its result, and so on. Each such chain has to be in order, and no two chains may each
//! precede the other. The span of time that a chain occupies is called its zone.

use crate::algorithm::{LinearizabilityChecker, OrderFeasibility};
use crate::limits::{CheckerBudget, ExceededCheckerLimit};
use crate::normalized::{INITIAL_VALUE, NormalizedHistory, NormalizedRegisterOperation, ValueId};
use rustc_hash::{FxHashMap, FxHashSet};

/// The fast linearizability checker, for histories in which no observed value is written twice.
pub struct GibbonsKorachChecker<'a> {
    history: &'a NormalizedHistory,
    /// The index of the operation that writes each value.
    writers: Vec<Option<usize>>,
    budget: CheckerBudget,
}

/// The zone of a group of operations: the earliest completion and the latest invocation among them.
#[derive(Clone, Copy)]
struct OperationGroupZone {
    first_deadline: u64,
    last_invoked: u64,
}

impl OperationGroupZone {
    const EMPTY: Self = Self { first_deadline: u64::MAX, last_invoked: 0 };

    fn from_operation(operation: &NormalizedRegisterOperation) -> Self {
        Self { first_deadline: operation.deadline, last_invoked: operation.invoked }
    }

    fn join(self, other: Self) -> Self {
        Self {
            first_deadline: self.first_deadline.min(other.first_deadline),
            last_invoked: self.last_invoked.max(other.last_invoked),
        }
    }

    /// Whether some operation of this group completed before some operation of the other was invoked.
    fn precedes(self, other: Self) -> bool {
        self.first_deadline < other.last_invoked
    }

    /// Joins two groups in this order. Returns `None` if the `others` cannot all come after this group.
    fn followed_by(self, others: Self) -> Option<Self> {
        (!others.precedes(self)).then(|| self.join(others))
    }
}

/// The operations that must have taken effect, indexed so that each write's chain of observers can be followed.
#[derive(Default)]
struct RegisterWriteChainIndex {
    writes: Vec<NormalizedRegisterOperation>,
    reads: FxHashMap<ValueId, OperationGroupZone>,
    cas_from: FxHashMap<ValueId, NormalizedRegisterOperation>,
}

impl RegisterWriteChainIndex {
    /// Removes the rest of a chain whose start has left `value` in the register, and extends `zone` over it.
    /// Returns `None` if the chain is out of order.
    fn follow(&mut self, mut zone: OperationGroupZone, mut value: ValueId) -> Option<OperationGroupZone> {
        loop {
            zone = zone.followed_by(self.reads.remove(&value).unwrap_or(OperationGroupZone::EMPTY))?;
            let Some(cas) = self.cas_from.remove(&value) else { return Some(zone) };
            zone = zone.followed_by(OperationGroupZone::from_operation(&cas))?;
            value = cas.writes?;
        }
    }

    /// Returns the zone of the initial value's chain, and those of the other chains. It is `None` if a chain is out of
    /// order or forms a cycle.
    fn zones(mut self) -> Option<(OperationGroupZone, Vec<OperationGroupZone>)> {
        let initial = self.follow(OperationGroupZone::EMPTY, INITIAL_VALUE)?;
        let writes = std::mem::take(&mut self.writes);
        let others = writes
            .iter()
            .map(|write| self.follow(OperationGroupZone::from_operation(write), write.writes?))
            .collect::<Option<_>>()?;
        self.cas_from.is_empty().then_some((initial, others))
    }
}

impl<'a> GibbonsKorachChecker<'a> {
    /// Makes the checker, unless some operation could have got its value from two writers.
    pub fn new(history: &'a NormalizedHistory, budget: CheckerBudget) -> Option<Self> {
        let mut writers = vec![None; history.value_count];
        let mut repeated = vec![false; history.value_count];
        for (index, operation) in history.operations.iter().enumerate() {
            if let Some(value) = operation.writes {
                repeated[value] = writers[value].replace(index).is_some() || value == INITIAL_VALUE;
            }
        }
        let ambiguous =
            history.operations.iter().any(|operation| operation.expects.is_some_and(|value| repeated[value]));
        (!ambiguous).then_some(Self { history, writers, budget })
    }

    /// Collects the required operations and the writers that they depend on. Returns `None` if a value has no writer,
    /// or if two compare-and-sets replace the same value.
    fn chains(&self, required: &[usize]) -> Option<RegisterWriteChainIndex> {
        let mut chains = RegisterWriteChainIndex::default();
        let mut waiting = required.to_vec();
        let mut taken = FxHashSet::default();
        while let Some(index) = waiting.pop() {
            let operation = self.history.operations[index];
            if operation.writes.is_some() && !taken.insert(index) {
                continue;
            }
            let Some(value) = operation.expects else {
                chains.writes.push(operation);
                continue;
            };
            if value != INITIAL_VALUE {
                waiting.push(self.writers[value]?);
            }
            if operation.writes.is_none() {
                let reads = chains.reads.entry(value).or_insert(OperationGroupZone::EMPTY);
                *reads = reads.join(OperationGroupZone::from_operation(&operation));
            } else if chains.cas_from.insert(value, operation).is_some() {
                return None;
            }
        }
        Some(chains)
    }

    fn is_possible(&self, required: &[usize]) -> bool {
        let Some((initial, zones)) = self.chains(required).and_then(RegisterWriteChainIndex::zones) else {
            return false;
        };
        if zones.iter().any(|zone| zone.precedes(initial)) {
            return false;
        }
        // A forward zone holds the register from its first deadline to its last invocation. The others need an instant.
        let (mut forward, backward): (Vec<_>, Vec<_>) = zones.into_iter().partition(|zone| zone.precedes(*zone));
        forward.sort_unstable_by_key(|zone| zone.first_deadline);
        let is_covered = |zone: &OperationGroupZone| {
            let earlier = &forward[..forward.partition_point(|other| other.precedes(*zone))];
            earlier.last().is_some_and(|other| zone.precedes(*other))
        };
        !forward.windows(2).any(|pair| pair[1].precedes(pair[0])) && !backward.iter().any(is_covered)
    }
}

impl LinearizabilityChecker for GibbonsKorachChecker<'_> {
    /// Bisects for the shortest prefix of the completed operations that has no legal order.
    fn find_conflict(&mut self) -> Result<Option<Vec<usize>>, ExceededCheckerLimit> {
        let completed = &self.history.completed;
        if self.is_possible(completed) {
            return Ok(None);
        }
        let (mut possible, mut impossible) = (0, completed.len());
        while impossible - possible > 1 && self.budget.check_time().is_ok() {
            let middle = possible.midpoint(impossible);
            if self.is_possible(&completed[..middle]) {
                possible = middle;
            } else {
                impossible = middle;
            }
        }
        Ok(Some(completed[..impossible].to_vec()))
    }

    fn check_required(&self, required: &[usize]) -> Result<OrderFeasibility, ExceededCheckerLimit> {
        self.budget.check_time()?;
        Ok(if self.is_possible(required) { OrderFeasibility::Possible } else { OrderFeasibility::Impossible })
    }
}
