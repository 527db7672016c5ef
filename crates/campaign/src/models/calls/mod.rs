//! Faults of calls: system calls that fail or get bad parameters, and functions that return an error.

mod census;
mod failures;
mod functions;
mod interference;
mod outage;
mod param;
mod signatures;
mod subject;
mod syscall;
mod tally;

pub use census::{Caller, Census, Seen};
pub use functions::{Functions, Return};
pub use interference::{Aftermath, CallFault};
pub use outage::Outage;
pub use param::Param;
pub use syscall::Syscall;

use super::{ModelName, Shot};
use crate::globs::Globs;
use crate::{Persistence, Spec};
use anyhow::{Result, bail};
use failures::Failure;

/// A model whose faults follow from the system calls of the golden run.
pub trait CallModel {
    fn faults(&self, call: &Seen) -> Vec<Shot>;
}

fn paths(spec: &Spec) -> Result<Globs> {
    Globs::new("--path", &spec.calls.paths, spec.directory.path())
}

/// Whether a call fails just once (false), from then on (true), or both.
fn lastings(spec: &Spec) -> &'static [bool] {
    match spec.persistence {
        None => &[false, true],
        Some(Persistence::Permanent) => &[true],
        Some(_) => &[false],
    }
}

/// Finds what is wrong without running anything. Only a run tells which functions there are.
pub fn check_call_options(spec: &Spec) -> Result<()> {
    let unknown = spec.calls.names.iter().find(|name| signatures::families_named(name).is_empty());
    if let Some(name) = unknown.filter(|_| !spec.has(ModelName::Call)) {
        let advice = input::suggest(name, signatures::names().map(String::from));
        let advice = advice.unwrap_or("give a system call, or io; a function needs --model call".into());
        bail!("--calls: {name} is no system call that can be faulted; {advice}");
    }
    Failure::all_named(spec)?;
    functions::values(spec)?;
    paths(spec).map(drop)
}
