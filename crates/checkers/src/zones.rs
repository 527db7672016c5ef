//! Gibbons and Korach's test, in O(n log n), for histories in which each value that is seen has one writer.
//!
//! A write and the reads of its value must be adjacent in any order that explains them. So must a cas from that value,
//! the reads of its result, and so on. Each such chain has to be in order, and no two chains may each precede the other.

use super::limits::{BudgetExhausted, CheckerBudget};
use super::normalized::{INITIAL_VALUE, NormalizedHistory, NormalizedOperation, ValueId};
use super::{LinearizabilityChecker, OrderFeasibility};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct GibbonsKorachChecker<'a> {
    steps: &'a NormalizedHistory,
    writers: Vec<Option<usize>>,
    limits: CheckerBudget,
}

/// Of a group of operations.
#[derive(Clone, Copy)]
struct LinearizationInterval {
    first_deadline: u64,
    last_invoked: u64,
}

impl LinearizationInterval {
    const EMPTY: Self = Self { first_deadline: u64::MAX, last_invoked: 0 };

    fn from_operation(step: &NormalizedOperation) -> Self {
        Self { first_deadline: step.deadline, last_invoked: step.invoked }
    }

    fn join(self, other: Self) -> Self {
        Self {
            first_deadline: self.first_deadline.min(other.first_deadline),
            last_invoked: self.last_invoked.max(other.last_invoked),
        }
    }

    /// Whether one of these operations precedes one of the others.
    fn precedes(self, other: Self) -> bool {
        self.first_deadline < other.last_invoked
    }

    /// `None` if the others cannot all come after these.
    fn followed_by(self, others: Self) -> Option<Self> {
        (!others.precedes(self)).then(|| self.join(others))
    }
}

/// The operations that must have taken effect.
#[derive(Default)]
struct WriteReadChains {
    writes: Vec<NormalizedOperation>,
    reads: FxHashMap<ValueId, LinearizationInterval>,
    cas_from: FxHashMap<ValueId, NormalizedOperation>,
}

impl WriteReadChains {
    /// Takes the rest of a chain, from the point at which `zone` has left `value`. `None` if it is out of order.
    fn follow(&mut self, mut zone: LinearizationInterval, mut value: ValueId) -> Option<LinearizationInterval> {
        loop {
            zone = zone.followed_by(self.reads.remove(&value).unwrap_or(LinearizationInterval::EMPTY))?;
            let Some(cas) = self.cas_from.remove(&value) else { return Some(zone) };
            (zone, value) = (zone.followed_by(LinearizationInterval::from_operation(&cas))?, cas.writes?);
        }
    }

    /// The zones of the initial value's chain and of the others. `None` if one is out of order, or is a ring.
    fn zones(mut self) -> Option<(LinearizationInterval, Vec<LinearizationInterval>)> {
        let initial = self.follow(LinearizationInterval::EMPTY, INITIAL_VALUE)?;
        let writes = std::mem::take(&mut self.writes);
        let others = writes
            .iter()
            .map(|write| self.follow(LinearizationInterval::from_operation(write), write.writes?))
            .collect::<Option<_>>()?;
        self.cas_from.is_empty().then_some((initial, others))
    }
}

impl<'a> GibbonsKorachChecker<'a> {
    /// `None` if some operation could have got its value from two places.
    pub fn new(history: &'a NormalizedHistory, check_budget: CheckerBudget) -> Option<Self> {
        let (mut writers, mut repeated) = (vec![None; history.value_count], vec![false; history.value_count]);
        for (index, step) in history.operations.iter().enumerate() {
            if let Some(value) = step.writes {
                repeated[value] = writers[value].replace(index).is_some() || value == INITIAL_VALUE;
            }
        }
        let ambiguous = history.operations.iter().any(|step| step.expects.is_some_and(|value| repeated[value]));
        (!ambiguous).then_some(Self { steps: history, writers, limits: check_budget })
    }

    /// `None` if a value comes from nowhere, or is replaced twice.
    fn chains(&self, required: &[usize]) -> Option<WriteReadChains> {
        let (mut chains, mut waiting, mut taken) =
            (WriteReadChains::default(), required.to_vec(), FxHashSet::default());
        while let Some(index) = waiting.pop() {
            let step = self.steps.operations[index];
            if step.writes.is_some() && !taken.insert(index) {
                continue;
            }
            let Some(value) = step.expects else {
                chains.writes.push(step);
                continue;
            };
            if value != INITIAL_VALUE {
                waiting.push(self.writers[value]?);
            }
            if step.writes.is_none() {
                let reads = chains.reads.entry(value).or_insert(LinearizationInterval::EMPTY);
                *reads = reads.join(LinearizationInterval::from_operation(&step));
            } else if chains.cas_from.insert(value, step).is_some() {
                return None;
            }
        }
        Some(chains)
    }

    fn is_possible(&self, required: &[usize]) -> bool {
        let Some((initial, zones)) = self.chains(required).and_then(WriteReadChains::zones) else { return false };
        if zones.iter().any(|zone| zone.precedes(initial)) {
            return false;
        }
        // A forward zone holds the register from its first deadline to its last invocation. The others need an instant.
        let (mut forward, backward): (Vec<_>, Vec<_>) = zones.into_iter().partition(|zone| zone.precedes(*zone));
        forward.sort_unstable_by_key(|zone| zone.first_deadline);
        let is_covered = |zone: &LinearizationInterval| {
            let earlier = &forward[..forward.partition_point(|other| other.precedes(*zone))];
            earlier.last().is_some_and(|other| zone.precedes(*other))
        };
        !forward.windows(2).any(|pair| pair[1].precedes(pair[0])) && !backward.iter().any(is_covered)
    }
}

impl LinearizabilityChecker for GibbonsKorachChecker<'_> {
    /// The shortest prefix that fails.
    fn find_conflict(&mut self) -> Result<Option<Vec<usize>>, BudgetExhausted> {
        let completed = &self.steps.completed;
        if self.is_possible(completed) {
            return Ok(None);
        }
        let (mut possible, mut impossible) = (0, completed.len());
        while impossible - possible > 1 && self.limits.check_time().is_ok() {
            let middle = possible.midpoint(impossible);
            *(if self.is_possible(&completed[..middle]) { &mut possible } else { &mut impossible }) = middle;
        }
        Ok(Some(completed[..impossible].to_vec()))
    }

    fn check_required(&self, required: &[usize]) -> Result<OrderFeasibility, BudgetExhausted> {
        self.limits.check_time()?;
        Ok(if self.is_possible(required) { OrderFeasibility::Possible } else { OrderFeasibility::Impossible })
    }
}
