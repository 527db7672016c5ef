//! Exact mode: one process under the instruction clock, in which every fault can be repeated.

mod atlas;
mod budget;
mod debugger;
mod injector;
mod landmarks;
mod leaps;
mod room;
mod spread;
mod survey;

use super::Engine;
use super::protocol::Report;
use crate::plan::Order;
use anyhow::Result;
use injector::Injector;
pub(super) use survey::prepare;

impl Engine for Injector {
    fn inject(&mut self, order: &Order) -> Result<Report> {
        if self.bench.tools.spec.shortcuts { self.inject_by_fork(order) } else { self.inject_plainly(order) }
    }

    fn replay(&mut self, order: &Order) -> Result<Report> {
        let mut report = self.inject_plainly(order)?;
        if report.row.outcome != results::Outcome::NotInjected && !self.binds_address {
            report.spread = spread::trace(self, order)?;
        }
        Ok(report)
    }

    fn debug(&mut self, order: &Order) -> Result<()> {
        debugger::serve(self, order)
    }
}
