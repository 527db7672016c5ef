//! The harm that a run did before it stopped: `leaked` and `damaged`.

use super::{OutcomeJudge, RunOutputs};
use anyhow::Result;
use sandbox::PathState;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

impl OutcomeJudge {
    /// Whether wrong bytes were put out. `at_fault` has what had been written before anything was wrong.
    pub(super) fn has_leaked(&self, actual: &RunOutputs, at_fault: &RunOutputs) -> Result<bool> {
        let golden = &self.golden;
        if !self.comparator.is_prefix_of(&actual.stdout(), &golden.stdout())?
            && has_unexpected_byte(&actual.stdout(), &[&golden.stdout(), &at_fault.stdout()], false)?
        {
            return Ok(true);
        }
        for (path, change) in &actual.changes {
            let (right, old) = (golden.final_entry(path, &change.before).content(), change.before.content());
            // A file that neither was there nor is to be there is a leftover.
            let Some(content) = change.after.content().filter(|_| right.or(old).is_some()) else { continue };
            let known: Vec<_> =
                [right, old, at_fault.final_entry(path, &change.before).content()].into_iter().flatten().collect();
            if !right.map_or(Ok(false), |right| self.comparator.is_prefix_of(content, right))?
                && has_unexpected_byte(content, &known, true)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether something that the user had is lost.
    pub(super) fn has_damaged(&self, actual: &RunOutputs) -> Result<bool> {
        for (path, change) in actual.changes.iter().filter(|(_, change)| change.before.content().is_some()) {
            let holds = |wanted| self.has_same_content(&change.after, wanted);
            let is_lost = !holds(&change.before)? && !holds(self.golden.final_entry(path, &change.before))?;
            if is_lost && !(self.golden.changes.contains_key(path) && self.is_replaced(path, actual)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What replaces a file is all that the golden run had begun to write when it last touched that file. If that is
    /// nothing, and it writes no file later either, it is stdout.
    fn is_replaced(&self, lost: &Path, actual: &RunOutputs) -> Result<bool> {
        let touches = |path: &Path| path.ancestors().find_map(|name| self.modification_spans.get(name)).cloned();
        let deadline = touches(lost).map_or(usize::MAX, |touches| *touches.end());
        let mut written = self.golden.changes.iter().filter(|(_, change)| change.after.content().is_some()).peekable();
        if written.peek().is_none() {
            return Ok(self.comparator.difference(&actual.stdout(), &self.golden.stdout())?.is_none());
        }
        for (path, change) in
            written.filter(|(path, _)| touches(path).is_none_or(|touches| *touches.start() <= deadline))
        {
            if !self.has_same_content(actual.final_entry(path, &change.before), &change.after)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whatever their modes, which hold no data.
    fn has_same_content(&self, actual: &PathState, wanted: &PathState) -> Result<bool> {
        let Some((actual, wanted)) = actual.content().zip(wanted.content()) else { return Ok(false) };
        Ok(self.comparator.difference(actual, wanted)?.is_none())
    }
}

/// Whether `actual` has a byte that none of the `known` files has in that place. A file that was given its size in
/// advance may end in zeros.
fn has_unexpected_byte(actual: &Path, known: &[&Path], may_end_in_zeros: bool) -> io::Result<bool> {
    const CHUNK: u64 = 64 << 10;
    let next = |file: &File| {
        let mut chunk = Vec::with_capacity(CHUNK as usize);
        file.take(CHUNK).read_to_end(&mut chunk).map(|_| chunk)
    };
    let (actual, known) = (File::open(actual)?, known.iter().map(File::open).collect::<io::Result<Vec<_>>>()?);
    let mut only_zeros_left = false;
    loop {
        let (chunk, others) = (next(&actual)?, known.iter().map(next).collect::<io::Result<Vec<_>>>()?);
        if chunk.is_empty() {
            return Ok(false);
        }
        if !only_zeros_left && others.contains(&chunk) {
            continue;
        }
        for (index, &byte) in chunk.iter().enumerate() {
            only_zeros_left |= !others.iter().any(|other| other.get(index) == Some(&byte));
            if only_zeros_left && (byte != 0 || !may_end_in_zeros) {
                return Ok(true);
            }
        }
    }
}
