//! Timed mode: a fresh native run for each fault, struck at a seeded moment or in a call that is known by its number.

mod moments;
mod shortage;
mod strikes;
mod survey;

use super::Engine;
use super::bench::Bench;
use super::protocol::Report;
use crate::crowd::{Allowance, Crowd, Usage};
use crate::kernel::Date;
use crate::models::{Blow, Label};
use crate::plan::Order;
use anyhow::{Result, bail};
use moments::Moments;
use results::{Outcome, Route};
use std::time::{Duration, Instant};
use strikes::Strike;
pub(super) use survey::prepare;

/// How often a fault is tried when the run keeps ending before it. On a busy machine a moment is easily missed.
const ATTEMPTS_AT_CALL: u32 = 4;
const ATTEMPTS_AT_MOMENT: u32 = 10;

struct Injector {
    bench: Bench,
    golden: Usage,
    /// The same when it stops at its system calls, as a run does whose fault is in one.
    traced: Usage,
    date_moves: bool,
    cgroup: Option<sandbox::cgroup::Cgroup>,
}

fn date(moves: bool) -> Date {
    if moves { Date::Moving { since: Instant::now() } } else { Date::Still }
}

impl Engine for Injector {
    fn inject(&mut self, order: &Order) -> Result<Report> {
        if let Some(Blow::Shortage(shortage)) = order.shot.as_ref().map(|shot| &shot.blow) {
            return self.run_short(order, *shortage);
        }
        let (bench, mut moments, mut attempts) = (&self.bench, Moments::new(order.moment, self.golden.wall_time), 0);
        let (usual, most) =
            if order.shot.is_some() { (&self.traced, ATTEMPTS_AT_CALL) } else { (&self.golden, ATTEMPTS_AT_MOMENT) };
        while attempts < most {
            let mut strike = Strike::new(bench, order, &mut moments)?;
            let mut crowd = Crowd::start(&bench.launcher, date(self.date_moves), None, &strike)?;
            strike.files = Some(crowd.files.clone());
            let mut allowance = Allowance::beyond(usual, strike.delay());
            if let Some(timeout) = bench.tools.spec.timeout {
                (allowance.own_time, allowance.wall_time) = (Duration::MAX, timeout + usual.wall_time);
            }
            let ending = crowd.finish(&allowance, &mut strike)?;
            let (files, casualty, length) = (crowd.files.clone(), crowd.casualty.take(), crowd.usage.wall_time);
            drop(crowd);
            let Some((mut report, at_fault)) = strike.struck else {
                if !std::mem::take(&mut moments.is_past) {
                    attempts += 1;
                    moments.length = length.min(moments.length) * 3 / 4;
                }
                continue;
            };
            if !report.row.no_effect {
                bench.judge(&mut report, ending, &files, at_fault.as_ref().unwrap_or(&bench.judge.golden.files))?;
            }
            if let Some(casualty) = casualty.filter(|_| report.row.outcome != Outcome::NotInjected) {
                report.row.ending = Some(format!("{ending}, after {casualty}"));
            }
            report.row.route = Route::Timed;
            return Ok(report);
        }
        let unmet = || Label { fault: "no thread was caught where a fault could hit it".into(), ..Label::default() };
        let mut report = bench.blank_report(order, order.shot.clone().map_or_else(unmet, |shot| shot.label));
        report.row.route = Route::Timed;
        Ok(report)
    }

    fn replay(&mut self, order: &Order) -> Result<Report> {
        self.inject(order)
    }

    fn debug(&mut self, _: &Order) -> Result<()> {
        bail!("--gdb needs the instruction clock")
    }
}
