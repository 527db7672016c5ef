//! The name of a crash state, and the account of what it lacks.

use super::steps::{Change, StepIndex, StepList};
use crate::rules::{FileSystem, FileSystemSet};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The unsynced steps that are chosen to be lost. The steps that need them are lost too.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Omission {
    /// The steps in these ranges, which are in order.
    Steps(Vec<Range<StepIndex>>),
    /// All writes, as far as no change of metadata needs them.
    AllWrites,
    Everything,
}

impl Omission {
    pub const NOTHING: Self = Self::Steps(Vec::new());

    /// Makes the omission of some steps, which are in order.
    pub fn of_steps(steps: impl Iterator<Item = StepIndex>) -> Self {
        Self::Steps(steps.map(|step| step..step + 1).collect())
    }
}

/// A state that a crash can leave, named by how it comes about. It is valid only for the trace that it was made from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CrashState {
    /// The number of operations that had been made.
    pub crash_point: usize,
    /// The number of prints among those operations.
    pub prints: usize,
    /// The file systems on which a crash after that many prints was found to leave these files.
    pub file_systems: FileSystemSet,
    pub(super) omission: Omission,
    /// The file system whose rules say what else is lost with the omission.
    pub(super) rules_of: FileSystem,
    /// Whether appended bytes that were lost read as garbage, and not as zeros.
    pub(super) shows_garbage: bool,
}

impl CrashState {
    /// Whether all operations before the crash point are on the disk, as they are after a kill.
    pub fn is_prefix(&self) -> bool {
        self.omission == Omission::NOTHING
    }
}

/// How much of an operation is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Loss {
    Whole,
    /// Only some of its sectors arrived, or only the start of an append.
    Torn,
    /// The size of an append arrived, but not all its bytes. Those read as zeros or as garbage.
    Data,
}

/// An operation before the crash point that is not wholly on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LostOperation {
    /// Its index in the trace.
    pub index: usize,
    pub loss: Loss,
    /// False if it is lost only because it cannot arrive before another lost operation.
    pub is_cause: bool,
}

/// Says how much of an operation is lost, or returns `None` if its missing steps make no difference.
pub fn loss_of(steps: &StepList, operation: usize, is_missing: impl Fn(StepIndex) -> bool) -> Option<Loss> {
    let (mut shows_any, mut lacks_appended_bytes, mut lacks_other) = (false, false, false);
    let mut has_shrunk = false;
    for step in steps.of_operation(operation) {
        match (steps.change(step), is_missing(step)) {
            // A truncation that arrived has cleared the rest of its last block itself.
            (Change::Data { .. }, true) if has_shrunk => {}
            (Change::Data { overwritten: 0, .. }, true) => lacks_appended_bytes = true,
            // These bytes show only if their size does.
            (Change::Data { overwritten: 0, .. }, false) => {}
            (_, true) => lacks_other = true,
            (change, false) => {
                shows_any = true;
                has_shrunk |= matches!(change, Change::Resize { shrinks: true, .. });
            }
        }
    }
    match (shows_any, lacks_other, lacks_appended_bytes) {
        (_, false, false) => None,
        (false, ..) => Some(Loss::Whole),
        (true, true, _) => Some(Loss::Torn),
        (true, false, true) => Some(Loss::Data),
    }
}
