//! The part of a history that bears on some required operations, as a list of events.

use crate::history::steps::{INITIAL, Step, Steps, ValueId};
use rustc_hash::FxHashMap;

/// Stands for every value that nothing in the window expects.
const UNSEEN: ValueId = ValueId::MAX;
/// Each round is sound by itself, and follows chains of cas one link further.
const TRIMMING_ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub struct Member {
    pub step: Step,
    pub required: bool,
    /// In the whole history.
    pub index: usize,
}

pub struct Window {
    /// In order of deadline, up to the last required one and then beyond. A place in this list is a `Rank`.
    pub members: Vec<Member>,
    pub by_invocation: Vec<Rank>,
    /// The rank after the last required member's.
    pub end: Rank,
    /// What the register may hold at the start.
    pub values: Vec<ValueId>,
}

pub type Rank = usize;

impl Window {
    pub fn new(steps: &Steps, required: &[usize]) -> Self {
        let start = required.iter().map(|&index| steps.all[index].invoked).min().unwrap_or(0);
        let end = required.iter().map(|&index| steps.all[index].deadline).max().unwrap_or(0);
        let mut is_required = vec![false; steps.all.len()];
        required.iter().for_each(|&index| is_required[index] = true);
        let (mut members, mut written) = (Vec::new(), vec![false; steps.values]);
        written[INITIAL] = true;
        for (index, &step) in steps.all.iter().enumerate() {
            if step.deadline < start {
                step.writes.inspect(|&value| written[value] = true);
            } else if is_required[index] || (step.writes.is_some() && step.invoked <= end) {
                members.push(Member { step, required: is_required[index], index });
            }
        }
        (0..TRIMMING_ROUNDS).for_each(|_| trim(&mut members));

        let expected = last_expected(&members);
        let seen = |value| if expected.contains_key(&value) { value } else { UNSEEN };
        members.iter_mut().for_each(|member| member.step.writes = member.step.writes.map(seen));
        members.sort_by_key(|member| (member.step.deadline, !member.required));
        let mut by_invocation = Vec::from_iter(0..members.len());
        by_invocation.sort_by_key(|&rank| members[rank].step.invoked);
        let mut values: Vec<_> = expected.keys().copied().filter(|&value| written[value]).collect();
        values.sort_unstable();
        values.push(UNSEEN);
        let end = members.iter().rposition(|member| member.required).map_or(0, |last| last + 1);
        Self { members, by_invocation, end, values }
    }
}

fn last_expected(members: &[Member]) -> FxHashMap<ValueId, u64> {
    let mut times = FxHashMap::default();
    for Member { step, .. } in members {
        if let Some(value) = step.expects {
            let time = times.entry(value).or_insert(0);
            *time = step.deadline.max(*time);
        }
    }
    times
}

/// An optional operation is of no use once nothing can expect its value.
fn trim(members: &mut Vec<Member>) {
    let expected = last_expected(members);
    members.retain_mut(|Member { step, required, .. }| {
        if *required {
            return true;
        }
        let Some(&last_use) = step.writes.and_then(|value| expected.get(&value)) else { return false };
        step.deadline = step.deadline.min(last_use);
        step.invoked <= step.deadline
    });
}
