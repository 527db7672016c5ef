//! Whether the history of one register is linearizable. See docs/histories.md.

#![forbid(unsafe_code)]

mod counterexample;
pub mod jepsen;
mod limits;
mod normalized;
mod search;
#[cfg(test)]
mod tests;
mod zones;

pub use counterexample::Counterexample;
pub use limits::BudgetExhausted;

use limits::CheckerBudget;
use normalized::NormalizedHistory;
use search::LinearizationSearch;
use std::time::Duration;
use zones::GibbonsKorachChecker;

/// `None`: the register is empty.
pub type RegisterValue = Option<i64>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RegisterAction {
    Read(RegisterValue),
    Write(RegisterValue),
    Cas { from: RegisterValue, to: RegisterValue },
}

/// Operations that are known to have failed, and reads without an answer, are not passed in.
/// One precedes another only if it completed strictly before the other was invoked.
#[derive(Clone, Copy, Debug)]
pub struct RegisterOperation {
    pub invoked: u64,
    /// `None`: the outcome is unknown, and it may take effect at any later time or never.
    pub completed: Option<u64>,
    pub action: RegisterAction,
}

#[derive(Clone, Debug, PartialEq)]
pub enum LinearizabilityResult {
    Linearizable,
    /// A counterexample: indices into the input, in order of invocation.
    Violated(Vec<usize>),
    /// The budget or the memory bound was passed.
    Unknown,
}

pub fn check_register(
    operations: &[RegisterOperation],
    initial: RegisterValue,
    budget: Duration,
) -> LinearizabilityResult {
    match find_violation(operations, initial, budget) {
        Ok(None) => LinearizabilityResult::Linearizable,
        Ok(Some(counterexample)) => LinearizabilityResult::Violated(counterexample.operations),
        Err(_) => LinearizabilityResult::Unknown,
    }
}

/// As [`check_register`], with each operation's part in the counterexample, or the reason for having no verdict.
pub fn find_violation(
    operations: &[RegisterOperation],
    initial: RegisterValue,
    budget: Duration,
) -> Result<Option<Counterexample>, BudgetExhausted> {
    let (check_budget, history) = (CheckerBudget::new(budget), NormalizedHistory::new(operations, initial));
    check_budget.check_time()?;
    match GibbonsKorachChecker::new(&history, check_budget) {
        Some(zones) => find_counterexample(&history, zones),
        None => find_counterexample(&history, LinearizationSearch::new(&history, check_budget)),
    }
}

fn find_counterexample(
    history: &NormalizedHistory,
    mut checker: impl LinearizabilityChecker,
) -> Result<Option<Counterexample>, BudgetExhausted> {
    Ok(checker.find_conflict()?.map(|suspects| Counterexample::shrink(history, suspects, &checker)))
}

/// Both algorithms can check a history in which only some completed operations are *required*. Each of the others
/// may take effect within its interval or not at all, so a violation there is one in the real history too.
trait LinearizabilityChecker {
    /// Operations that cannot all be required, in order of completion. `None` if the history is linearizable.
    fn find_conflict(&mut self) -> Result<Option<Vec<usize>>, BudgetExhausted>;

    fn check_required(&self, required: &[usize]) -> Result<OrderFeasibility, BudgetExhausted>;
}

#[derive(Clone, Copy, PartialEq)]
enum OrderFeasibility {
    Possible,
    Impossible,
    Undecided,
}
