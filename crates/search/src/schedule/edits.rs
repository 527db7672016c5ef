//! Small changes to a schedule: those that make it smaller or plainer, and those that may make it fail more often.

use super::catalogue::FaultFamily;
use super::{FaultAction, Moment, NodeEvent, Schedule, SearchSpace, Step, Target, Trigger};
use results::service::DiskOperationKind;
use std::collections::BTreeSet;

/// A stretch of a run that is no longer than this is not shortened, in milliseconds.
const MIN_GAP_MS: u32 = 600;
/// A schedule is not given more faults than this just so that it fails more often.
const MAX_REPEATED_FAULTS: usize = 3;

/// One simplification of a schedule. Several of them can be applied together.
#[derive(Clone, Debug, PartialEq)]
pub enum Simplification {
    Action(usize, FaultAction),
    Target(usize, Target),
    /// The step fires at a fixed time, in place of an event.
    FixedTime(usize),
    /// The stretch of the run between these two times is left out.
    Cut {
        from_ms: u32,
        to_ms: u32,
    },
}

impl Schedule {
    /// Returns the schedule without one step. A step that followed it takes over its trigger and its target.
    pub fn without(&self, index: usize) -> Self {
        let mut steps = self.0.clone();
        let removed = steps.remove(index);
        if let Some(next) = steps.get_mut(index).filter(|next| next.trigger == Trigger::Follows) {
            next.trigger = removed.trigger;
            if let Trigger::Moment { wait_ms, .. } = &mut next.trigger {
                *wait_ms += next.start_ms - removed.start_ms;
            }
            if next.target == Target::Cause {
                next.target = removed.target;
            }
        }
        Self(steps)
    }

    /// Returns the schedule with only the steps whose index passes the test.
    pub fn keeping(&self, is_kept: impl Fn(usize) -> bool) -> Self {
        (0..self.0.len()).rev().filter(|&index| !is_kept(index)).fold(self.clone(), |rest, index| rest.without(index))
    }

    /// Lists the schedules with one step only, and those with one step fewer.
    pub fn with_fewer_steps(&self) -> Vec<Self> {
        let indices = (0..self.0.len()).filter(|_| self.0.len() > 1);
        let singles = indices.clone().map(|kept| self.keeping(|index| index == kept));
        // A second crash often only reveals what the first has done, as a power loss does after a kill.
        let is_crash = |index: usize| self.0[index].action.fault.is_crash();
        let merged =
            indices.clone().skip(1).filter(|&index| is_crash(index - 1) && is_crash(index)).map(|index| {
                self.with_step(index - 1, |step| step.action = self.0[index].action.clone()).without(index)
            });
        let mut found: Vec<_> = singles.chain(indices.map(|index| self.without(index))).chain(merged).collect();
        found.sort_by_key(|schedule| schedule.0.len());
        found
    }

    fn with_step(&self, index: usize, change: impl FnOnce(&mut Step)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.0[index]);
        changed
    }

    /// Moves every time of the schedule by a function that keeps their order.
    fn retime(&mut self, new_time: impl Fn(u32) -> u32) {
        for step in &mut self.0 {
            let end_ms = new_time(step.end_ms());
            step.start_ms = new_time(step.start_ms);
            step.length_ms = end_ms - step.start_ms;
            if let Trigger::Moment { from_ms, wait_ms, .. } = &mut step.trigger {
                *from_ms = new_time(*from_ms);
                *wait_ms = (*wait_ms).min(step.start_ms - *from_ms);
            }
        }
    }

    /// Returns the schedule with these simplifications, of which the first wins if two are about the same thing.
    pub fn simplified(&self, simplifications: &[Simplification]) -> Self {
        let mut result = self.clone();
        let mut cuts = Vec::new();
        for simplification in simplifications.iter().rev() {
            match simplification {
                Simplification::Action(index, action) => result.0[*index].action = action.clone(),
                Simplification::Target(index, target) => result.0[*index].target = *target,
                Simplification::FixedTime(index) => {
                    let step = &mut result.0[*index];
                    step.trigger = Trigger::Time;
                    if step.target == Target::Cause {
                        step.target = Target::Node(0);
                    }
                }
                Simplification::Cut { from_ms, to_ms } => {
                    cuts.retain(|&(_, other_end)| other_end != *to_ms);
                    cuts.push((*from_ms, *to_ms));
                }
            }
        }
        result.retime(|time| time - cuts.iter().map(|&(from, to)| time.clamp(from, to) - from).sum::<u32>());
        result
    }

    /// Lists the ways to make the schedule plainer: a more common fault, fewer targets, no event, and a shorter run.
    /// Where several change the same property, the largest change comes first.
    pub fn simplifications(&self, space: &SearchSpace) -> Vec<Simplification> {
        let mut found = Vec::new();
        let mut times = BTreeSet::from([0]);
        for (index, step) in self.0.iter().enumerate() {
            let group = &space.groups[step.group];
            let most_common = match step.action.fault.family {
                FaultFamily::Crash | FaultFamily::PowerLoss => "kill",
                _ => step.action.fault.name,
            };
            let plainer = [most_common, step.action.fault.name].into_iter().filter_map(|name| group.action_named(name));
            found.extend(plainer.map(|action| Simplification::Action(index, action.clone())));
            let hit = space.hit_count(self, index);
            if hit > 1 {
                let fewer =
                    [Target::Leader, Target::Node(0), Target::Pick(group.nodes.len() / 2 + 1), Target::Pick(hit - 1)];
                let is_fewer = |target: &Target| !matches!(target, Target::Pick(count) if *count >= hit);
                found.extend(fewer.into_iter().filter(is_fewer).map(|target| Simplification::Target(index, target)));
            }
            if let Trigger::Moment { from_ms, .. } = step.trigger {
                found.push(Simplification::FixedTime(index));
                times.insert(from_ms);
            }
            times.extend([step.start_ms, step.end_ms()]);
        }
        for (&start, &to_ms) in times.iter().zip(times.iter().skip(1)).filter(|(start, end)| *end - *start > MIN_GAP_MS)
        {
            let gap = to_ms - start;
            let kept_lengths = [MIN_GAP_MS / 2, gap / 2 / 100 * 100].into_iter().collect::<BTreeSet<_>>();
            found.extend(kept_lengths.into_iter().map(|kept| Simplification::Cut { from_ms: start + kept, to_ms }));
        }
        found
    }

    /// Lists schedules that are like this one, and may fail more reliably. The most promising come first.
    pub fn variations(&self, space: &SearchSpace) -> Vec<Self> {
        let (mut promising, mut found) = (Vec::new(), Vec::new());
        // The faults with the most weight are the likeliest to be those that matter.
        let mut by_weight: Vec<_> = self.0.iter().enumerate().rev().collect();
        by_weight.sort_by(|(_, one), (_, other)| other.action.fault.weight.total_cmp(&one.action.fault.weight));
        for (index, step) in by_weight {
            if step.action.fault.is_crash() {
                // A crash loses the most when a sync has been held up for a while.
                let moment = Moment { group: step.group, event: NodeEvent::Disk(DiskOperationKind::Sync, None) };
                let aimed = self.with_step(index, |step| {
                    step.trigger =
                        Trigger::Moment { moment, from_ms: self.earliest_ms(index), wait_ms: 100, operations_later: 0 };
                    step.start_ms += 500;
                });
                // A crash that only sometimes does harm may need none of the other faults, but several chances.
                let alone = aimed.keeping(|kept| kept == index).repeated(MAX_REPEATED_FAULTS);
                promising.extend([aimed, alone]);
            }
            if let Trigger::Moment { wait_ms, .. } = step.trigger {
                // A fault on chosen nodes only sometimes includes the one that is at the moment.
                promising.push(self.with_step(index, |step| step.target = Target::Cause));
                for new_wait in [0, 2 * wait_ms + 50] {
                    found.push(self.with_step(index, |step| {
                        step.start_ms += new_wait;
                        if let Trigger::Moment { wait_ms, .. } = &mut step.trigger {
                            *wait_ms = new_wait;
                        }
                    }));
                }
                // The event may often come too late for the run.
                found.push(self.with_step(index, |step| step.start_ms += step.start_ms / 2));
            }
            let targets = [Target::Leader, Target::All, Target::Node(0)];
            let has_choice = space.groups[step.group].nodes.len() > 1;
            found.extend(
                targets
                    .into_iter()
                    .filter(|_| has_choice)
                    .map(|target| self.with_step(index, |step| step.target = target)),
            );
            let others = space.groups[step.group].actions.iter().filter(|action| action.fault == step.action.fault);
            found.extend(others.take(2).map(|action| self.with_step(index, |step| step.action = action.clone())));
        }
        for factor in [2, 4] {
            let mut slower = self.clone();
            slower.retime(|time| factor * time);
            for step in &mut slower.0 {
                step.length_ms = step.length_ms.min(space.max_length_ms);
            }
            promising.push(slower);
        }
        if (1..=MAX_REPEATED_FAULTS / 2).contains(&self.0.len()) {
            found.push(self.repeated(MAX_REPEATED_FAULTS / self.0.len()));
        }
        [promising, found].concat()
    }

    /// Returns the schedule several times in a row.
    fn repeated(&self, times: usize) -> Self {
        let copy = |number: usize| {
            let mut later = self.clone();
            later.retime(|time| time + number as u32 * self.duration_ms());
            later.0
        };
        Self((0..times).flat_map(copy).collect())
    }
}
