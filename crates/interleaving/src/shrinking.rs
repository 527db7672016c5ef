//! Shrinks a failing schedule to few forced switches, by delta debugging on its turns.

use crate::ThreadTurn;

/// Counts the turns that end although their thread could go on.
pub fn forced_switches(turns: &[ThreadTurn]) -> usize {
    turns.iter().filter(|turn| turn.until.is_some()).count()
}

struct ScheduleShrinker<F> {
    replay: F,
    runs_left: u32,
    /// The best script so far.
    script: Vec<ThreadTurn>,
    /// The turns that its run really has.
    actual: Vec<ThreadTurn>,
}

/// Shrinks the turns of a failing run, in at most `max_runs` runs. `replay` runs a script, and returns the run's turns
/// if it fails in the same way.
pub fn shrink<E>(
    turns: &[ThreadTurn],
    max_runs: u32,
    replay: impl FnMut(&[ThreadTurn]) -> Result<Option<Vec<ThreadTurn>>, E>,
) -> Result<Vec<ThreadTurn>, E> {
    let mut shrinker = ScheduleShrinker { replay, runs_left: max_runs, script: turns.into(), actual: turns.into() };
    loop {
        let before = forced_switches(&shrinker.actual);
        shrinker.remove_turns()?;
        shrinker.lengthen_turns()?;
        // The turns that the script has left to the default order may have to change before more can be removed.
        shrinker.script = shrinker.actual.clone();
        shrinker.lengthen_turns()?;
        if forced_switches(&shrinker.actual) == before || shrinker.runs_left == 0 {
            shrinker.remove_turns()?;
            return Ok(shrinker.script);
        }
    }
}

impl<E, F: FnMut(&[ThreadTurn]) -> Result<Option<Vec<ThreadTurn>>, E>> ScheduleShrinker<F> {
    /// Takes a script as the best if it still fails, without more forced switches. Returns whether it has.
    fn try_script(&mut self, script: Vec<ThreadTurn>) -> Result<bool, E> {
        let Some(runs_left) = self.runs_left.checked_sub(1) else { return Ok(false) };
        self.runs_left = runs_left;
        let actual = (self.replay)(&script)?;
        let Some(actual) = actual.filter(|actual| forced_switches(actual) <= forced_switches(&self.actual)) else {
            return Ok(false);
        };
        (self.script, self.actual) = (script, actual);
        Ok(true)
    }

    /// Removes ever shorter stretches of turns, from the last to the first. A thread then does their work in a later turn.
    fn remove_turns(&mut self) -> Result<(), E> {
        let mut length = self.script.len();
        while length > 0 && self.runs_left > 0 {
            let mut end = self.script.len();
            while end > 0 && self.runs_left > 0 {
                let start = end.saturating_sub(length);
                self.try_script([&self.script[..start], &self.script[end..]].concat())?;
                end = start;
            }
            length = if length == 1 { 0 } else { length.div_ceil(2).min(self.script.len()) };
        }
        Ok(())
    }

    /// Lets each turn that ends in a forced switch go on to its natural end, or else do the work of its thread's next.
    fn lengthen_turns(&mut self) -> Result<(), E> {
        let mut index = 0;
        while let Some(&turn) = self.script.get(index).filter(|_| self.runs_left > 0) {
            let mut has_merged = false;
            if turn.until.is_some() {
                let (mut unlimited, mut merged) = (self.script.clone(), self.script.clone());
                unlimited[index].until = None;
                let next = (index + 1..merged.len()).find(|&later| merged[later].decision == turn.decision);
                if !self.try_script(unlimited)?
                    && let Some(next) = next
                {
                    merged[index] = merged.remove(next);
                    has_merged = self.try_script(merged)?;
                }
            }
            index += usize::from(!has_merged);
        }
        Ok(())
    }
}
