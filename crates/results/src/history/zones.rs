//! Gibbons and Korach's test, in O(n log n), for histories in which each value that is seen has one writer.
//!
//! A write and the reads of its value must be adjacent in any order that explains them. So must a cas from that value,
//! the reads of its result, and so on. Each such chain has to be in order, and no two chains may each precede the other.

use super::limits::{Exhausted, Limits};
use super::steps::{INITIAL, Step, Steps, ValueId};
use super::{Checker, Finding};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Zones<'a> {
    steps: &'a Steps,
    writers: Vec<Option<usize>>,
    limits: Limits,
}

/// Of a group of operations.
#[derive(Clone, Copy)]
struct Zone {
    first_deadline: u64,
    last_invoked: u64,
}

impl Zone {
    const EMPTY: Self = Self { first_deadline: u64::MAX, last_invoked: 0 };

    fn of(step: &Step) -> Self {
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
struct Chains {
    writes: Vec<Step>,
    reads: FxHashMap<ValueId, Zone>,
    cas_from: FxHashMap<ValueId, Step>,
}

impl Chains {
    /// Takes the rest of a chain, from the point at which `zone` has left `value`. `None` if it is out of order.
    fn follow(&mut self, mut zone: Zone, mut value: ValueId) -> Option<Zone> {
        loop {
            zone = zone.followed_by(self.reads.remove(&value).unwrap_or(Zone::EMPTY))?;
            let Some(cas) = self.cas_from.remove(&value) else { return Some(zone) };
            (zone, value) = (zone.followed_by(Zone::of(&cas))?, cas.writes?);
        }
    }

    /// The zones of the initial value's chain and of the others. `None` if one is out of order, or is a ring.
    fn zones(mut self) -> Option<(Zone, Vec<Zone>)> {
        let initial = self.follow(Zone::EMPTY, INITIAL)?;
        let writes = std::mem::take(&mut self.writes);
        let others = writes.iter().map(|write| self.follow(Zone::of(write), write.writes?)).collect::<Option<_>>()?;
        self.cas_from.is_empty().then_some((initial, others))
    }
}

impl<'a> Zones<'a> {
    /// `None` if some operation could have got its value from two places.
    pub fn new(steps: &'a Steps, limits: Limits) -> Option<Self> {
        let (mut writers, mut repeated) = (vec![None; steps.values], vec![false; steps.values]);
        for (index, step) in steps.all.iter().enumerate() {
            if let Some(value) = step.writes {
                repeated[value] = writers[value].replace(index).is_some() || value == INITIAL;
            }
        }
        let ambiguous = steps.all.iter().any(|step| step.expects.is_some_and(|value| repeated[value]));
        (!ambiguous).then_some(Self { steps, writers, limits })
    }

    /// `None` if a value comes from nowhere, or is replaced twice.
    fn chains(&self, required: &[usize]) -> Option<Chains> {
        let (mut chains, mut waiting, mut taken) = (Chains::default(), required.to_vec(), FxHashSet::default());
        while let Some(index) = waiting.pop() {
            let step = self.steps.all[index];
            if step.writes.is_some() && !taken.insert(index) {
                continue;
            }
            let Some(value) = step.expects else {
                chains.writes.push(step);
                continue;
            };
            if value != INITIAL {
                waiting.push(self.writers[value]?);
            }
            if step.writes.is_none() {
                let reads = chains.reads.entry(value).or_insert(Zone::EMPTY);
                *reads = reads.join(Zone::of(&step));
            } else if chains.cas_from.insert(value, step).is_some() {
                return None;
            }
        }
        Some(chains)
    }

    fn is_possible(&self, required: &[usize]) -> bool {
        let Some((initial, zones)) = self.chains(required).and_then(Chains::zones) else { return false };
        if zones.iter().any(|zone| zone.precedes(initial)) {
            return false;
        }
        // A forward zone holds the register from its first deadline to its last invocation. The others need an instant.
        let (mut forward, backward): (Vec<_>, Vec<_>) = zones.into_iter().partition(|zone| zone.precedes(*zone));
        forward.sort_unstable_by_key(|zone| zone.first_deadline);
        let is_covered = |zone: &Zone| {
            let earlier = &forward[..forward.partition_point(|other| other.precedes(*zone))];
            earlier.last().is_some_and(|other| zone.precedes(*other))
        };
        !forward.windows(2).any(|pair| pair[1].precedes(pair[0])) && !backward.iter().any(is_covered)
    }
}

impl Checker for Zones<'_> {
    /// The shortest prefix that fails.
    fn suspects(&mut self) -> Result<Option<Vec<usize>>, Exhausted> {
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

    fn require(&self, required: &[usize]) -> Result<Finding, Exhausted> {
        self.limits.check_time()?;
        Ok(if self.is_possible(required) { Finding::Possible } else { Finding::Impossible })
    }
}
