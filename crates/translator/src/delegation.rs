//! Runs a process that may do some of the tracer's work by itself: [`inline_calls`](crate::inline_calls) and
//! [`inline_switches`].

use crate::inline_calls::InlineCallAllowance;
use crate::inline_switches::{self, InlineSwitchPlan};
use crate::layout;
use crate::stop::{TranslatorStopCondition, TranslatorStopReason};
use crate::translator::{Translator, TranslatorState};
use anyhow::Result;
use linux::tracee::{GeneralPurposeRegisters, Tracee, XsaveState};

/// What a process has done by itself, which the tracer has yet to account for.
pub struct DelegatedWork {
    /// The number of inline calls in all turns.
    pub events: u64,
    /// The part of those in the turn that is still going on.
    pub events_in_turn: u64,
    /// The nanoseconds by which the calls have advanced the clock.
    pub time: u64,
    /// How many of the planned turns have begun.
    pub switches: usize,
    /// The instruction count at which the last of those began.
    pub switched_at: u64,
    /// The number and the new registers of each thread that has had a turn, and is not the running one.
    pub switched_out: Vec<(usize, GeneralPurposeRegisters, XsaveState)>,
}

impl Translator {
    /// Runs a process like [`run`](Self::run), and lets it answer `calls` and follow `plan` by itself. The limits of
    /// `until` apply only up to the first switch. A plan that cannot be followed is ignored.
    pub fn run_delegating(
        &mut self,
        tracee: &mut Tracee,
        state: &mut TranslatorState,
        until: TranslatorStopCondition,
        mut calls: InlineCallAllowance,
        plan: Option<InlineSwitchPlan>,
    ) -> Result<(TranslatorStopReason, DelegatedWork)> {
        let plan = plan.filter(|plan| plan.is_feasible(&tracee.registers) && state.skipped_loop.is_none());
        inline_switches::revoke(&mut self.cache);
        if let Some(plan) = &plan {
            plan.grant(&mut self.cache);
            // A switch takes virtual time, which the stub does not add to the clock.
            calls.clock_step = 0;
            // The room in the file suffices only for the events of one turn.
            calls.writable_descriptor = None;
        }
        calls.grant(&mut self.cache);
        let reason = self.run_as_granted(tracee, state, until);
        let time = calls.revoke(&mut self.cache);
        let switches =
            inline_switches::switches_made(&self.cache).min(plan.as_ref().map_or(0, |plan| plan.turns.len()));
        inline_switches::revoke(&mut self.cache);
        let mut work = DelegatedWork {
            events: 0,
            events_in_turn: 0,
            time,
            switches,
            switched_at: self.turn_start,
            switched_out: Vec::new(),
        };
        let mut allowed_events = calls.events;
        if let Some(plan) = plan.filter(|_| switches > 0) {
            for turn in 0..switches {
                work.events += allowed_events.saturating_sub(inline_switches::events_left_after(turn, &self.cache));
                allowed_events = plan.events;
            }
            let (running, earlier) = (plan.turns[switches - 1], &plan.turns[..switches]);
            let has_run = |&thread: &usize| thread != running && (thread == 0 || earlier.contains(&thread));
            for thread in (0..=plan.waiting.len()).filter(has_run) {
                let (registers, vectors) = plan.saved_registers(thread, &self.cache);
                work.switched_out.push((thread, registers, vectors));
            }
        }
        work.events_in_turn = allowed_events.saturating_sub(self.cache.slot(layout::EVENTS_LEFT));
        work.events += work.events_in_turn;
        Ok((reason?, work))
    }
}
