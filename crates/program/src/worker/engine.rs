//! The interface through which a worker drives exact mode or timed mode.

use super::protocol::{GoldenProfile, InjectionReport};
use crate::plan::{CampaignPlan, InjectionRequest};
use anyhow::Result;

/// One of the two modes.
pub trait InjectionEngine {
    fn inject(&mut self, request: &InjectionRequest) -> Result<InjectionReport>;
    fn replay(&mut self, request: &InjectionRequest) -> Result<InjectionReport>;
    fn debug(&mut self, request: &InjectionRequest) -> Result<()>;
}

pub type PreparedEngine = (Box<dyn InjectionEngine>, GoldenProfile, CampaignPlan);
