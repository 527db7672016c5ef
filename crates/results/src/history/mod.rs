//! Whether the history of one register is linearizable. See docs/histories.md.

mod counterexample;
pub mod jepsen;
mod limits;
mod search;
mod steps;
#[cfg(test)]
mod tests;
mod zones;

pub use counterexample::Counterexample;
pub use limits::Exhausted;

use limits::Limits;
use search::Search;
use std::time::Duration;
use steps::Steps;
use zones::Zones;

/// `None`: the register is empty.
pub type Value = Option<i64>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Read(Value),
    Write(Value),
    Cas { from: Value, to: Value },
}

/// Operations that are known to have failed, and reads without an answer, are not passed in.
/// One precedes another only if it completed strictly before the other was invoked.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub invoked: u64,
    /// `None`: the outcome is unknown, and it may take effect at any later time or never.
    pub completed: Option<u64>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Linearizable,
    /// A counterexample: indices into the input, in order of invocation.
    Violated(Vec<usize>),
    /// The budget or the memory bound was passed.
    Unknown,
}

pub fn check_register(operations: &[Operation], initial: Value, budget: Duration) -> Verdict {
    match find_violation(operations, initial, budget) {
        Ok(None) => Verdict::Linearizable,
        Ok(Some(counterexample)) => Verdict::Violated(counterexample.operations),
        Err(_) => Verdict::Unknown,
    }
}

/// As [`check_register`], with each operation's part in the counterexample, or the reason for having no verdict.
pub fn find_violation(
    operations: &[Operation],
    initial: Value,
    budget: Duration,
) -> Result<Option<Counterexample>, Exhausted> {
    let (limits, steps) = (Limits::new(budget), Steps::new(operations, initial));
    limits.check_time()?;
    match Zones::new(&steps, limits) {
        Some(zones) => explain(&steps, zones),
        None => explain(&steps, Search::new(&steps, limits)),
    }
}

fn explain(steps: &Steps, mut checker: impl Checker) -> Result<Option<Counterexample>, Exhausted> {
    Ok(checker.suspects()?.map(|suspects| Counterexample::shrink(steps, suspects, &checker)))
}

/// Both algorithms can check a history in which only some completed operations are *required*. Each of the others
/// may take effect within its interval or not at all, so a violation there is one in the real history too.
trait Checker {
    /// Operations that cannot all be required, in order of completion. `None` if the history is linearizable.
    fn suspects(&mut self) -> Result<Option<Vec<usize>>, Exhausted>;

    fn require(&self, required: &[usize]) -> Result<Finding, Exhausted>;
}

#[derive(Clone, Copy, PartialEq)]
enum Finding {
    Possible,
    Impossible,
    Undecided,
}
