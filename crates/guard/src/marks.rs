//! Events that an experiment's triggers can wait for.

use crate::log::GuardLogLine;
use std::sync::LazyLock;

/// faultload gives each node this variable. Without it, marks and requests for faults do nothing.
pub(crate) static SEED: LazyLock<Option<u64>> = LazyLock::new(|| std::env::var("FAULTLOAD_SEED").ok()?.parse().ok());

#[inline]
pub fn is_in_experiment() -> bool {
    SEED.is_some()
}

/// Fires the faults that have `on_mark = name`. It does not wait for them.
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
