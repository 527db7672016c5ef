//! The steps that one file system may still lose at a crash point, and the sets of them that it can lose together.

use super::order::PersistenceOrder;
use super::state::Omission;
use super::steps::{Change, StepIndex, StepList};
use std::ops::Range;

/// The steps that a state lacks.
#[derive(Default)]
pub struct MissingSteps {
    /// All of them, in order.
    pub steps: Vec<StepIndex>,
    /// Those that no other missing step accounts for, in order.
    pub causes: Vec<StepIndex>,
}

/// A position in a trace, with the steps before it that no sync has saved. Moving it forward is cheap.
pub struct PendingSteps {
    pub order: PersistenceOrder,
    crash_point: usize,
    steps: Vec<StepIndex>,
    /// A flag for each step of the trace. All are false between calls.
    is_missing: Vec<bool>,
    /// For each step of the trace, the first journaled step that is it or needs it, or `StepIndex::MAX`.
    first_journaled_dependent: Vec<StepIndex>,
}

impl PendingSteps {
    pub fn new(order: PersistenceOrder, list: &StepList) -> Self {
        let mut first_journaled_dependent = vec![StepIndex::MAX; list.changes.len()];
        for step in (0..list.changes.len() as StepIndex).rev() {
            if order.step(step).is_journaled {
                first_journaled_dependent[step as usize] = step;
            }
            let dependent = first_journaled_dependent[step as usize];
            for &required in order.requirements(step) {
                let first = &mut first_journaled_dependent[required as usize];
                *first = dependent.min(*first);
            }
        }
        let is_missing = vec![false; list.changes.len()];
        Self { order, crash_point: 0, steps: Vec::new(), is_missing, first_journaled_dependent }
    }

    pub fn move_to(&mut self, list: &StepList, crash_point: usize) {
        if crash_point < self.crash_point {
            self.crash_point = 0;
            self.steps.clear();
        }
        if crash_point > self.crash_point {
            self.steps.extend(list.count_before(self.crash_point)..list.count_before(crash_point));
            self.steps.retain(|&step| !self.order.step(step).is_durable_at(crash_point));
            self.crash_point = crash_point;
        }
    }

    /// Returns the steps that are lost with an omission.
    pub fn missing(&mut self, list: &StepList, omission: &Omission) -> MissingSteps {
        match omission {
            Omission::Steps(ranges) => {
                let first = ranges.first().map_or(StepIndex::MAX, |range| range.start);
                self.close(first, |_, step| {
                    ranges
                        .get(ranges.partition_point(|range| range.end <= step))
                        .is_some_and(|range| range.start <= step)
                })
            }
            Omission::AllWrites => {
                let end = list.count_before(self.crash_point);
                self.close(0, |pending, step| {
                    matches!(list.change(step), Change::Data { .. } | Change::Grow { .. })
                        && pending.first_journaled_dependent[step as usize] >= end
                })
            }
            Omission::Everything => self.close(0, |_, _| true),
        }
    }

    /// Whether this file system can lose exactly these steps, which are in order.
    pub fn can_lose(&mut self, steps: &[StepIndex]) -> bool {
        let Some(&first) = steps.first() else { return true };
        let mut rest = steps.iter().peekable();
        let is_chosen = |_: &Self, step| {
            while rest.next_if(|&&chosen| chosen < step).is_some() {}
            rest.peek() == Some(&&step)
        };
        self.close(first, is_chosen).steps == steps
    }

    /// Returns the pending steps from `first` on that are chosen, or that need one that is. A tied step goes with the
    /// one before it, whether it is chosen or not.
    fn close(&mut self, first: StepIndex, mut is_chosen: impl FnMut(&Self, StepIndex) -> bool) -> MissingSteps {
        let mut missing = MissingSteps::default();
        let mut lacks_journaled_step = false;
        for position in self.steps.partition_point(|&step| step < first)..self.steps.len() {
            let step = self.steps[position];
            let order = self.order.step(step);
            let is_implied = (lacks_journaled_step && order.follows_journal)
                || self.order.requirements(step).iter().any(|&required| self.is_missing[required as usize]);
            let is_cause = !is_implied && !order.is_tied && is_chosen(self, step);
            if is_implied || is_cause {
                lacks_journaled_step |= order.is_journaled;
                self.is_missing[step as usize] = true;
                missing.steps.push(step);
                missing.causes.extend(is_cause.then_some(step));
            }
        }
        missing.steps.iter().for_each(|&step| self.is_missing[step as usize] = false);
        missing
    }

    /// Returns the single losses that begin with a step: its whole operation if that has more steps, and the step.
    fn single_losses_from(&self, list: &StepList, step: StepIndex) -> impl Iterator<Item = Range<StepIndex>> + use<> {
        let operation = list.of_operation(list.operation_of(step));
        let whole = (operation.start == step && operation.len() > 1).then_some(operation);
        whole.into_iter().chain((!self.order.step(step).is_tied).then_some(step..step + 1))
    }

    /// Returns the ways to lose one pending step or one operation, in order.
    pub fn single_losses(&self, list: &StepList) -> Vec<Range<StepIndex>> {
        self.steps.iter().flat_map(|&step| self.single_losses_from(list, step)).collect()
    }

    /// Counts the single losses at each crash point.
    pub fn count_single_losses(&self, list: &StepList) -> Vec<u64> {
        let mut saved = vec![0; list.operation_count() + 1];
        let mut counts = vec![0];
        for operation in 0..list.operation_count() {
            let mut count = counts[operation] - saved[operation + 1];
            for step in list.of_operation(operation) {
                let losses = self.single_losses_from(list, step).count() as u64;
                count += losses;
                if let Some(crash_point) = self.order.step(step).durable_from() {
                    saved[crash_point] += losses;
                }
            }
            counts.push(count);
        }
        counts
    }

    /// Returns the omission that comes after the one with these missing steps, in a depth-first walk that starts from
    /// [`Omission::NOTHING`] and meets each possible set once. It varies the latest steps first.
    pub fn next_combination(&self, missing: &MissingSteps) -> Option<Omission> {
        let can_be_lost =
            |step: &&StepIndex| !self.order.step(**step).is_tied && missing.steps.binary_search(step).is_err();
        let &last_kept = self.steps.iter().rev().find(can_be_lost)?;
        let earlier = missing.causes.iter().copied().take_while(|&cause| cause < last_kept);
        Some(Omission::of_steps(earlier.chain([last_kept])))
    }
}
