//! The interface that the two linearizability algorithms share.

use crate::limits::ExceededCheckerLimit;

/// An algorithm that decides linearizability, and that can be used to shrink a counterexample.
///
/// It can check a history in which only some completed operations are *required*. Each of the others may take effect
/// within its interval or not at all, so a violation in that weaker history is a violation in the real one too.
pub trait LinearizabilityChecker {
    /// Finds operations that cannot all be required, in order of completion. `None` means a linearizable history.
    fn find_conflict(&mut self) -> Result<Option<Vec<usize>>, ExceededCheckerLimit>;

    /// Decides whether some order of the history includes all of the `required` operations.
    fn check_required(&self, required: &[usize]) -> Result<OrderFeasibility, ExceededCheckerLimit>;
}

/// Whether a set of required operations can be put in a legal sequential order.
#[derive(Clone, Copy, PartialEq)]
pub enum OrderFeasibility {
    Possible,
    Impossible,
    /// The search was too narrow to tell.
    Undecided,
}
