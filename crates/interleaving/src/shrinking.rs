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
    shrinker.cut_end()?;
    loop {
        let before = forced_switches(&shrinker.actual);
        shrinker.edit_stretches(|stretch| stretch.iter().map(|turn| ThreadTurn::unlimited(turn.decision)).collect())?;
        shrinker.edit_stretches(|_| Vec::new())?;
        // The turns that the script has left to the default order may have to change before more can be removed.
        let shortest = std::mem::replace(&mut shrinker.script, shrinker.actual.clone());
        let before_merging = forced_switches(&shrinker.actual);
        shrinker.merge_turns()?;
        shrinker.swap_roles()?;
        let after = forced_switches(&shrinker.actual);
        if after == before_merging && (after == before || after <= 1) {
            return Ok(shortest);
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

    /// Finds by bisection how early the script can end.
    fn cut_end(&mut self) -> Result<(), E> {
        let mut too_short = 0;
        while self.script.len() > too_short + 1 {
            let length = too_short.midpoint(self.script.len());
            if !self.try_script(self.script[..length].into())? {
                too_short = length;
            }
        }
        Ok(())
    }

    /// Replaces ever shorter stretches of turns, from the last to the first, with what `edit` makes of them.
    fn edit_stretches(&mut self, edit: impl Fn(&[ThreadTurn]) -> Vec<ThreadTurn>) -> Result<(), E> {
        let mut length = self.script.len();
        while length > 0 && self.runs_left > 0 {
            let mut end = self.script.len();
            while end > 0 && self.runs_left > 0 {
                let start = end.saturating_sub(length);
                let edited = edit(&self.script[start..end]);
                if edited != self.script[start..end] {
                    self.try_script([&self.script[..start], &edited, &self.script[end..]].concat())?;
                }
                end = start;
            }
            length = if length == 1 { 0 } else { length.div_ceil(2).min(self.script.len()) };
        }
        Ok(())
    }

    /// Has each turn that ends in a forced switch do the work of its thread's next turn too, or else leave its own to that.
    fn merge_turns(&mut self) -> Result<(), E> {
        let mut index = 0;
        while let Some(&turn) = self.script.get(index).filter(|_| self.runs_left > 0) {
            let next = (index + 1..self.script.len()).find(|&later| self.script[later].decision == turn.decision);
            let mut has_merged = false;
            if let Some(next) = next.filter(|_| turn.until.is_some()) {
                let (mut earlier, mut later) = (self.script.clone(), self.script.clone());
                earlier[index] = earlier.remove(next);
                later.remove(index);
                has_merged = self.try_script(earlier)? || self.try_script(later)?;
            }
            index += usize::from(!has_merged);
        }
        Ok(())
    }

    /// Threads often run the same code. A thread that is stopped only so that the next one can be stopped elsewhere may
    /// then stop there itself.
    fn swap_roles(&mut self) -> Result<(), E> {
        for index in 1..self.script.len() {
            if self.script[index - 1].until.is_some() && self.script[index].until.is_some() {
                let mut swapped = self.script.clone();
                swapped[index - 1].until = swapped[index].until.take();
                self.try_script(swapped)?;
            }
        }
        Ok(())
    }
}
