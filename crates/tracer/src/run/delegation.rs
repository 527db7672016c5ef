//! Lets a translated run answer simple calls and switch between spinning threads by itself, and brings the scheduler up
//! to date afterwards. The run behaves exactly as if the tracer had done both.

use super::scheduling::{PAUSES_PER_SLICE, TIME_PER_YIELD};
use super::{ExactModeRun, SavedThreadContext};
use anyhow::Result;
use scheduler::{EVENTS_WITHIN_ANY_SLICE, INSTRUCTIONS_WITHIN_ANY_SLICE, TaskId};
use std::fs::File;
use std::io::Seek;
use std::mem;
use translator::{
    InlineCallAllowance, InlineSwitchPlan, MAX_INLINE_SWITCHES, MAX_INLINE_WRITE, Translator, TranslatorStopCondition,
    TranslatorStopReason,
};

impl ExactModeRun {
    /// Whether the process may now answer calls and switch threads by itself. A fault may want to see any call, and the
    /// budget of a run with spare stops changes at each.
    pub fn is_delegating(&self) -> bool {
        self.may_delegate
            && self.fault.is_none()
            && self.kernel.traced_calls.len() == 1
            && self.spare_stops_while_sleeping == 0
    }

    /// Runs the current thread under the translator until `slice`. Later turns end before `limit` instructions.
    pub(super) fn run_translator(
        &mut self,
        translator: &mut Translator,
        slice: TranslatorStopCondition,
        limit: u64,
    ) -> Result<TranslatorStopReason> {
        if !self.is_delegating() {
            return translator.run(&mut self.tracee, &mut self.translator_state, slice);
        }
        let stops_left = self.max_stops.saturating_sub(self.stops);
        let (clock, clock_step) = self.kernel.monotonic_clock();
        let events = self.kernel.tasks.uneventful_events().min(stops_left);
        let may_wake = !self.kernel.tasks.has_futex_waiters();
        let writable_descriptor =
            self.just_written.take().filter(|&file| self.has_room(file, events * MAX_INLINE_WRITE));
        let calls = InlineCallAllowance { events, may_wake, clock, clock_step, writable_descriptor };
        let max_turns = ((stops_left - events) / (EVENTS_WITHIN_ANY_SLICE + 1))
            .min(limit.saturating_sub(slice.instructions) / INSTRUCTIONS_WITHIN_ANY_SLICE);
        let (turns, signal_mask) = self.foresee_turns(MAX_INLINE_SWITCHES.min(max_turns as usize))?;
        let mut threads = vec![self.kernel.tasks.current_thread_id()];
        let number_of = |thread| {
            threads.iter().position(|&known| known == thread).unwrap_or_else(|| {
                threads.push(thread);
                threads.len() - 1
            })
        };
        let turns: Vec<_> = turns.into_iter().map(number_of).collect();
        let plan = (!turns.is_empty()).then(|| InlineSwitchPlan {
            waiting: threads[1..].iter().map(|id| (&self.contexts[id].registers, &self.contexts[id].vectors)).collect(),
            turns,
            instructions: INSTRUCTIONS_WITHIN_ANY_SLICE,
            events: EVENTS_WITHIN_ANY_SLICE,
            pauses: PAUSES_PER_SLICE,
        });
        let (reason, work) =
            translator.run_delegating(&mut self.tracee, &mut self.translator_state, slice, calls, plan)?;
        for _ in 0..work.switches {
            self.slice_end = work.switched_at + self.kernel.tasks.take_foreseen_turn(signal_mask).1;
        }
        for (number, registers, vectors) in work.switched_out {
            self.contexts.insert(threads[number], SavedThreadContext { registers, vectors }.into());
        }
        self.contexts.remove(&self.kernel.tasks.current_thread_id());
        self.kernel.tasks.count_uneventful_events(work.events_in_turn);
        self.kernel.charge_time(work.time + work.switches as u64 * TIME_PER_YIELD);
        self.stops += work.events + work.switches as u64;
        self.has_just_spun = reason == TranslatorStopReason::Spinning;
        Ok(reason)
    }

    /// Whether a descriptor is of a regular file that takes so many more bytes within the limit on file size.
    fn has_room(&self, descriptor: u32, bytes: u64) -> bool {
        let limits = &self.kernel.limits;
        let limit = limits.caps.file_size.min(limits.reported[libc::RLIMIT_FSIZE as usize][0]);
        let end = || {
            let mut file = File::from(linux::process::duplicate_descriptor(self.tracee.pid(), descriptor as i32).ok()?);
            let size = file.metadata().ok().filter(|metadata| metadata.is_file())?.len();
            size.max(file.stream_position().ok()?).checked_add(bytes)
        };
        end().is_some_and(|end| end < limit)
    }

    /// Lists up to `count` threads that get the next turns if all of them spin, and returns their signal mask. A plan
    /// costs more than a stop, so there is one only if the previous thread has spun.
    fn foresee_turns(&mut self, count: usize) -> Result<(Vec<TaskId>, u64)> {
        if !mem::take(&mut self.has_just_spun)
            || self.policy != scheduler::SchedulingPolicy::Preemptive
            || self.main_end.is_some()
        {
            return Ok(Default::default());
        }
        let signal_mask = self.tracee.signal_mask()?;
        Ok(match self.kernel.tasks.foresee_turns(count, signal_mask) {
            Some(turns) if !self.tracee.has_pending_signal()? => (turns, signal_mask),
            _ => Default::default(),
        })
    }
}
