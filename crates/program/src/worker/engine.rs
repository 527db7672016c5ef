//! The interface through which a worker drives exact mode or timed mode.

use super::protocol::{GoldenProfile, WorkerInjectionResult};
use crate::plan::{CampaignPlan, InjectionRequest};
use anyhow::Result;

/// A way to inject faults into a program and judge the runs: exact mode or timed mode.
pub trait InjectionEngine {
    /// Injects one fault, with any shortcut that the campaign allows.
    fn inject(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult>;
    /// Injects one fault in a run of its own. Exact mode also reports where that run diverges from the golden run.
    fn replay(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult>;
    /// Injects one fault, and lets gdb control the run.
    fn debug(&mut self, request: &InjectionRequest) -> Result<()>;
}

/// An engine that is ready to inject, with the golden profile and the plan. The plan is empty unless this worker made
/// the profile.
pub type PreparedEngine = (Box<dyn InjectionEngine>, GoldenProfile, CampaignPlan);
