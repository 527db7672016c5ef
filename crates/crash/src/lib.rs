//! Crash consistency of programs: the models `kill` and `power-loss`.
//!
//! The program runs once, and a [`FileCallRecorder`] turns what it does to files into a [`RecordedRun`]. The `disk` crate
//! lists the states in which a crash could leave those files. A [`CrashStateExplorer`] judges each state, finds the calls
//! that are to blame for a bad one, and describes it in a row. The program does not run again for any state.

#![forbid(unsafe_code)]

mod blame;
mod describe;
mod explorer;
mod judge;
mod materialize;
mod plan;
mod recorded_run;
mod recorder;
mod self_check;
mod states;
mod written_data;

pub use explorer::{CrashStateExplorer, JudgedCrashState};
pub use plan::CrashPlan;
pub use recorded_run::RecordedRun;
pub use recorder::FileCallRecorder;
pub use written_data::RecordedDataReader;
