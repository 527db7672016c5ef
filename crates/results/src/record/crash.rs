//! The calls that a row of the models `kill` and `power-loss` keeps, so that a report can draw its crash state.

use serde::{Deserialize, Serialize};

/// The names that the `file_systems` column can list. None is a part of another.
pub const FILE_SYSTEM_NAMES: [&str; 4] = ["ext4", "xfs", "btrfs", "posix"];

/// What has become of one call in a crash state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallPersistence {
    OnDisk,
    /// Only a part of the call's effect is on the disk.
    Torn,
    Lost,
    /// The call has returned, and is one that changes no file: a sync, a print or the exit.
    Returned,
    /// The crash came before the call.
    NotMade,
}

/// One call of the recorded run, as a crash state has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CrashStateCall {
    /// The call's position among those of the run, from 1.
    pub number: usize,
    /// The call with its files, as in `write(sum.new)`.
    pub call: String,
    pub place: Option<String>,
    pub persistence: CallPersistence,
    /// Whether the finding names this call.
    pub is_blamed: bool,
}
