//! Finds the calls that are to blame for a bad crash state.
//!
//! A state may lack several operations, and its crash may come long after the harm was done. So the search drops the losses
//! that make no difference, and then looks for the earliest crash that shows the same problem.

use crate::judge::{CrashHarm, CrashProblem, CrashStateJudge, digest_of};
use crate::states::RecordedRunStates;
use anyhow::Result;
use disk::{CrashState, DiskOperation, DiskTree, FileId, LostOperation};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The most groups into which the causes of a state are divided, in order to drop one group at a time.
const MAX_CAUSE_GROUPS: usize = 8;

/// The reason why a crash state is bad. Operations are given by their indices.
#[derive(Clone, Copy)]
pub enum CrashBlame {
    /// The files are bad from the operation `opens` until the operation `closes`, even if nothing is lost.
    NotAtomic { opens: usize, closes: usize },
    /// The files are bad if only a part of an operation reaches the disk.
    Torn(LostOperation),
    /// The files are bad if the operation `later` reaches the disk and the earlier one does not.
    Reordered { lost: LostOperation, later: usize },
    /// The program has acknowledged a change, by printing or by exiting, that is not yet on the disk.
    Acknowledged { lost: LostOperation, acknowledgement: usize },
    /// The operation has made a lock file.
    Locked(usize),
}

impl CrashBlame {
    /// The operation whose place is that of the finding.
    pub fn culprit(self) -> usize {
        match self {
            Self::NotAtomic { opens: index, .. } | Self::Reordered { later: index, .. } | Self::Locked(index) => index,
            Self::Torn(lost) | Self::Acknowledged { lost, .. } => lost.index,
        }
    }

    /// The operations that the explanation names.
    pub fn operations(self) -> [usize; 2] {
        match self {
            Self::NotAtomic { opens, closes } => [opens, closes],
            Self::Reordered { lost, later } | Self::Acknowledged { lost, acknowledgement: later } => {
                [lost.index, later]
            }
            Self::Torn(_) | Self::Locked(_) => [self.culprit(); 2],
        }
    }
}

/// Returns a distance from 1 to `farthest` at which `has_changed` is true and was false just before, preferring a near one.
/// It is taken to be false at 0 and true at `farthest`.
fn nearest_change(farthest: usize, mut has_changed: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    let (mut same, mut changed) = (0, 1);
    while changed < farthest && !has_changed(changed)? {
        (same, changed) = (changed, 2 * changed);
    }
    changed = changed.min(farthest);
    while changed - same > 1 {
        let middle = same.midpoint(changed);
        if has_changed(middle)? { changed = middle } else { same = middle }
    }
    Ok(changed)
}

type CrashProblems = Rc<[CrashProblem]>;

/// Judges the states of a run, and remembers the verdicts that the search for blame asks for again and again.
pub struct CrashBlameSearch<'a> {
    pub states: RecordedRunStates<'a>,
    pub judge: CrashStateJudge<'a>,
    by_prefix: FxHashMap<usize, CrashProblems>,
    by_state: FxHashMap<CrashState, CrashProblems>,
    /// The verdicts of a command of the user's, by the digest of the files and the number of prints.
    by_files: FxHashMap<(u128, usize), CrashProblems>,
    /// The indices of the prints.
    prints: Vec<usize>,
    /// The index of the first operation on each file.
    pub first_operations: FxHashMap<FileId, usize>,
}

impl<'a> CrashBlameSearch<'a> {
    pub fn new(states: RecordedRunStates<'a>, judge: CrashStateJudge<'a>) -> Self {
        let prints =
            (0..states.run.end()).filter(|&index| *states.run.operation(index) == DiskOperation::Print).collect();
        Self {
            first_operations: states.run.first_operations(),
            states,
            judge,
            by_prefix: FxHashMap::default(),
            by_state: FxHashMap::default(),
            by_files: FxHashMap::default(),
            prints,
        }
    }

    /// Lists what is wrong with the files that a crash at a point leaves, the worst first.
    pub fn problems_of(&mut self, tree: &DiskTree, point: usize) -> Result<CrashProblems> {
        if !self.judge.runs_command() {
            return Ok(self.judge.judge(&mut self.states, tree, point)?.into());
        }
        let key = (digest_of(tree.entries.iter()), self.prints.partition_point(|&print| print < point));
        if !self.by_files.contains_key(&key) {
            self.by_files.insert(key, self.judge.judge(&mut self.states, tree, point)?.into());
        }
        Ok(self.by_files[&key].clone())
    }

    /// Whether a problem is there after so many operations, with nothing lost.
    fn is_in_prefix(&mut self, problem: &CrashProblem, point: usize) -> Result<bool> {
        if !self.by_prefix.contains_key(&point) {
            let tree = self.states.model.tree_after(point)?;
            let problems = self.problems_of(&tree, point)?;
            self.by_prefix.insert(point, problems);
        }
        Ok(self.by_prefix[&point].iter().any(|other| other.is_like(problem)))
    }

    fn is_in_state(&mut self, problem: &CrashProblem, state: &CrashState) -> Result<bool> {
        if !self.by_state.contains_key(state) {
            let tree = self.states.model.tree(state)?;
            let problems = self.problems_of(&tree, state.crash_point)?;
            self.by_state.insert(state.clone(), problems);
        }
        Ok(self.by_state[state].iter().any(|other| other.is_like(problem)))
    }

    /// Picks the problem that a state's row reports. Damage that the state is the first to show comes before worse damage
    /// that was there already, since that would hide it in every row.
    pub fn choose<'p>(&mut self, state: &CrashState, problems: &'p [CrashProblem]) -> Result<Option<&'p CrashProblem>> {
        if problems.get(1).is_some_and(|second| second.harm.is_damage()) {
            let earlier = if state.is_prefix() { state.crash_point.saturating_sub(1) } else { state.crash_point };
            for problem in problems.iter().filter(|problem| problem.harm.is_damage()) {
                if !self.is_in_prefix(problem, earlier)? {
                    return Ok(Some(problem));
                }
            }
        }
        Ok(problems.first())
    }

    fn causes(&mut self, state: &CrashState) -> Vec<LostOperation> {
        self.states.model.losses(state).into_iter().filter(|lost| lost.is_cause).collect()
    }

    /// Returns a state with the same problem, from which losses that make no difference have been dropped.
    fn simplify(&mut self, problem: &CrashProblem, mut state: CrashState) -> Result<CrashState> {
        let causes = self.causes(&state);
        if causes.len() < 2 {
            return Ok(state);
        }
        let group_size = causes.len().div_ceil(MAX_CAUSE_GROUPS);
        let mut is_simpler = false;
        for group in causes.chunks(group_size).rev() {
            let without = self.states.model.without_causes(&state, group[0].index..=group[group.len() - 1].index);
            if !without.is_prefix() && self.is_in_state(problem, &without)? {
                (state, is_simpler) = (without, true);
            }
        }
        let is_shorter = is_simpler && self.causes(&state).len() < causes.len();
        if group_size > 1 && is_shorter { self.simplify(problem, state) } else { Ok(state) }
    }

    /// Finds the operations between which the prefixes around `point` have a problem.
    fn blame_prefix(&mut self, problem: &CrashProblem, point: usize) -> Result<CrashBlame> {
        let end = self.states.run.end();
        let opens = point - nearest_change(point, |distance| Ok(!self.is_in_prefix(problem, point - distance)?))?;
        let length = nearest_change(end - point, |distance| Ok(!self.is_in_prefix(problem, point + distance)?))?;
        Ok(CrashBlame::NotAtomic { opens: opens.min(end - 1), closes: (point + length).saturating_sub(1) })
    }

    /// Returns the last operation of a state that has reached the disk after the `lost` one. A sync is passed over, since
    /// it only takes earlier operations there.
    fn overtaking_operation(&mut self, state: &CrashState, lost: usize) -> usize {
        let losses = self.states.model.losses(state);
        let has_arrived = |index: &usize| {
            !matches!(self.states.run.operation(*index), DiskOperation::Sync(_))
                && losses.iter().all(|other| other.index != *index)
        };
        (lost + 1..state.crash_point).rfind(has_arrived).unwrap_or(state.crash_point - 1)
    }

    pub fn blame(&mut self, state: &CrashState, tree: &DiskTree, problem: &CrashProblem) -> Result<CrashBlame> {
        if problem.harm == CrashHarm::StaleLock
            && let Some(lock) = tree.get(&problem.subject)
            && let Some(&made) = self.first_operations.get(&lock.file)
        {
            return Ok(CrashBlame::Locked(made));
        }
        let is_acknowledged = problem.harm == CrashHarm::NotDurable;
        if state.is_prefix() || (!is_acknowledged && self.is_in_prefix(problem, state.crash_point)?) {
            return self.blame_prefix(problem, state.crash_point);
        }
        let simple = self.simplify(problem, state.clone())?;
        let Some(first) = self.causes(&simple).first().map(|lost| lost.index) else {
            return self.blame_prefix(problem, state.crash_point);
        };
        let point = match is_acknowledged {
            true => state.crash_point,
            false if self.is_in_prefix(problem, first)? => return self.blame_prefix(problem, first),
            false => {
                first
                    + nearest_change(state.crash_point - first, |distance| {
                        let earlier = self.states.model.cut_earlier(&simple, first + distance);
                        self.is_in_state(problem, &earlier)
                    })?
            }
        };
        if !is_acknowledged && self.is_in_prefix(problem, point)? {
            return self.blame_prefix(problem, point);
        }
        let earliest = self.states.model.cut_earlier(&simple, point);
        let causes = self.causes(&earliest);
        let Some(&lost) = causes.first() else { return self.blame_prefix(problem, point) };
        let last_print = self.prints[..self.prints.partition_point(|&print| print < point)].last().copied();
        Ok(match last_print {
            Some(acknowledgement) if is_acknowledged || acknowledgement + 1 == point => {
                CrashBlame::Acknowledged { lost, acknowledgement }
            }
            _ if lost.index + 1 == point => CrashBlame::Torn(lost),
            _ => CrashBlame::Reordered { lost, later: self.overtaking_operation(&earliest, lost.index) },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_change_is_found_without_looking_at_either_end() {
        for farthest in 1..40 {
            for change in 1..=farthest {
                let found = nearest_change(farthest, |distance| {
                    assert!((1..farthest).contains(&distance));
                    Ok(distance >= change)
                });
                assert_eq!(found.unwrap(), change);
            }
        }
    }
}
