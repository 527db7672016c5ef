//! Marks: named events in a program on which an experiment can trigger faults.

use crate::log::GuardLogLine;
use std::sync::LazyLock;

/// The seed that faultload passes to each node in `FAULTLOAD_SEED`. Without it, marks and requests for faults do
/// nothing.
pub(crate) static SEED: LazyLock<Option<u64>> = LazyLock::new(|| std::env::var("FAULTLOAD_SEED").ok()?.parse().ok());

/// Returns whether the program is a node of an experiment. If not, marks and requests for faults do nothing.
#[inline]
pub fn is_in_experiment() -> bool {
    SEED.is_some()
}

/// Triggers the experiment's faults that have `on_mark = name`, and returns without waiting for them.
#[inline]
pub fn mark(name: &str) {
    if is_in_experiment() {
        emit_mark(name);
    }
}

#[cold]
fn emit_mark(name: &str) {
    GuardLogLine::new("mark", name, format_args!("")).emit();
}
