//! Exact mode: runs a program under dynamic binary translation, which counts its instructions, so that
//! every fault can be repeated.
//!
//! [`profile`] measures the golden run, and [`injector`] takes each fault to its outcome within a [`budget`].
//! [`checkpoints`], [`sync_points`] and [`fast_forward`] let it skip the parts of a run that a fault cannot affect.
//! [`propagation`] and [`debugger`] serve `faultload replay`. [`schedule`] is the model that reorders threads.

mod budget;
mod checkpoints;
mod deadlock;
mod debugger;
mod endless_loop;
mod fast_forward;
mod first_run;
mod injector;
mod judging;
mod memory_budget;
mod profile;
mod propagation;
mod schedule;
mod sync_points;
mod thread_settings;

use super::engine::InjectionEngine;
use super::protocol::WorkerInjectionResult;
use crate::plan::InjectionRequest;
use anyhow::Result;
use injector::ExactModeInjector;
pub(super) use profile::prepare;

impl InjectionEngine for ExactModeInjector {
    fn inject(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        if self.context.model_context.spec.shortcuts {
            self.inject_by_fork(request)
        } else {
            self.inject_in_fresh_run(request)
        }
    }

    fn replay(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        let mut report = self.inject_in_fresh_run(request)?;
        if report.row.outcome != results::InjectionOutcome::NotInjected && !self.binds_address {
            report.divergences = propagation::find_divergences(self, request)?;
        }
        Ok(report)
    }

    fn debug(&mut self, request: &InjectionRequest) -> Result<()> {
        debugger::serve(self, request)
    }
}
