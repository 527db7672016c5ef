//! Checks registers for linearizability, choosing the algorithm for each and sharing the time between them.

use crate::algorithm::LinearizabilityChecker;
use crate::counterexample::LinearizabilityCounterexample;
use crate::history::{RegisterOperation, RegisterValue};
use crate::limits::{CheckerBudget, ExceededCheckerLimit};
use crate::normalized::NormalizedHistory;
use crate::search::LinearizationSearch;
use crate::zones::GibbonsKorachChecker;
use std::time::{Duration, Instant};

/// How long a linearizability check of several registers may take.
#[derive(Clone, Copy)]
pub enum LinearizabilityTimeLimit {
    /// Each register may take this long.
    PerRegister(Duration),
    /// All registers together may take this long. Each gets an equal share before a hard one gets what is left.
    Total(Duration),
}

/// The result of checking several registers for linearizability, each of which is identified by a key of type `K`.
#[derive(Debug)]
pub struct MultiRegisterCheckResult<K> {
    /// The first register that was found not to be linearizable, at which the check stopped.
    pub violation: Option<(K, LinearizabilityCounterexample)>,
    /// The registers on which the check ran out of time or memory, in the order in which it gave up.
    pub undecided: Vec<(K, ExceededCheckerLimit)>,
}

impl<K> MultiRegisterCheckResult<K> {
    /// Whether all registers are linearizable. It is `None` if no violation was found but some register is undecided.
    pub fn is_linearizable(&self) -> Option<bool> {
        match (&self.violation, self.undecided.is_empty()) {
            (Some(_), _) => Some(false),
            (None, true) => Some(true),
            (None, false) => None,
        }
    }
}

/// Checks the histories of independent registers that all start as `initial`, and stops at the first violation.
pub fn check_registers<'a, K>(
    registers: impl IntoIterator<Item = (K, &'a [RegisterOperation])>,
    initial: RegisterValue,
    budget: LinearizabilityTimeLimit,
) -> MultiRegisterCheckResult<K> {
    let start = Instant::now();
    let mut waiting = Vec::from_iter(registers);
    let mut undecided = Vec::new();
    let register_count = waiting.len() as u32;
    // The second pass takes the registers that ran out of their share of a total budget in the first.
    for share_count in [register_count, 1] {
        for (key, operations) in std::mem::take(&mut waiting) {
            let (time, may_retry) = match budget {
                LinearizabilityTimeLimit::PerRegister(time) => (time, false),
                LinearizabilityTimeLimit::Total(time) => {
                    (time.saturating_sub(start.elapsed()).min(time / share_count), share_count > 1)
                }
            };
            match find_violation(operations, initial, time) {
                Ok(None) => {}
                Ok(Some(counterexample)) => {
                    return MultiRegisterCheckResult { violation: Some((key, counterexample)), undecided };
                }
                Err(ExceededCheckerLimit::Time) if may_retry => waiting.push((key, operations)),
                Err(exhausted) => undecided.push((key, exhausted)),
            }
        }
    }
    MultiRegisterCheckResult { violation: None, undecided }
}

/// Checks the history of one register. Returns a counterexample, or `None` if the history is linearizable.
pub fn find_violation(
    operations: &[RegisterOperation],
    initial: RegisterValue,
    time: Duration,
) -> Result<Option<LinearizabilityCounterexample>, ExceededCheckerLimit> {
    let budget = CheckerBudget::new(time);
    let history = NormalizedHistory::new(operations, initial);
    budget.check_time()?;
    match GibbonsKorachChecker::new(&history, budget) {
        Some(checker) => find_counterexample(&history, checker),
        None => find_counterexample(&history, LinearizationSearch::new(&history, budget)),
    }
}

pub(crate) fn find_counterexample(
    history: &NormalizedHistory,
    mut checker: impl LinearizabilityChecker,
) -> Result<Option<LinearizabilityCounterexample>, ExceededCheckerLimit> {
    Ok(checker.find_conflict()?.map(|suspects| LinearizabilityCounterexample::shrink(history, suspects, &checker)))
}
