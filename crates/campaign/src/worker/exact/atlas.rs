//! The golden run in stretches: what each touches, which system calls it makes, and the process as it was at its start.

use super::landmarks::{self, Branches, Landmarks};
use super::room::Room;
use crate::kernel::Footprint;
use crate::run::{Ending, Launcher, Progress, Run, Unforkable};
use anyhow::Result;
use clock::{Clock, Touched, Until};
use std::fs;

const MOST_STRETCHES: u64 = 64;
/// In instructions. To leap over fewer would cost more than to execute them.
const SHORTEST: u64 = 1 << 20;

#[derive(Default)]
pub struct Atlas {
    /// Of the whole run, and of each stretch but the last.
    pub instructions: u64,
    pub stretch_length: u64,
    pub stretches: Vec<Stretch>,
    pub calls: Vec<GoldenCall>,
    pub landmarks: Landmarks,
}

pub struct Stretch {
    /// The instructions and the calls that come before it.
    pub start: u64,
    pub first_call: usize,
    /// Missing where the process cannot be forked, or the copy would take too much memory.
    pub state: Option<Run>,
    pub touched: Touched,
}

pub struct GoldenCall {
    pub instructions: u64,
    /// `None` matches no call.
    pub digest: Option<[u8; 16]>,
}

/// Through such a file, any call can touch any memory.
fn has_own_memory_open(run: &Run) -> Result<bool> {
    let mut open = fs::read_dir(format!("/proc/{}/fd", run.tracee.pid()))?.flatten();
    Ok(open.any(|entry| fs::read_link(entry.path()).is_ok_and(|name| name.ends_with("mem"))))
}

impl Atlas {
    pub fn suits(instructions: u64) -> bool {
        instructions >= 4 * SHORTEST
    }

    /// `None` unless the run could be followed, and came out as the golden one.
    pub fn draw(launcher: &Launcher, clock: &mut Clock, golden: (Ending, u64), room: Room) -> Result<Option<Self>> {
        if !clock.note_touches()? {
            return Ok(None);
        }
        let stretch_length = golden.1.div_ceil(MOST_STRETCHES).max(SHORTEST);
        let (mut atlas, mut branches) =
            (Self { instructions: golden.1, stretch_length, ..Self::default() }, Vec::new());
        let ended = atlas.follow(launcher, clock, &mut branches, room);
        clock.stop_noting_touches();
        if ended.as_ref().is_err_and(|error| error.is::<Unforkable>()) || ended? != Some(golden) {
            return Ok(None);
        }
        atlas.landmarks = Landmarks::record(&mut launcher.start(clock, None)?, clock, landmarks::choose(&branches))?;
        Ok(Some(atlas))
    }

    /// Gives the ending, and the instructions up to it.
    fn follow(
        &mut self,
        launcher: &Launcher,
        clock: &mut Clock,
        branches: &mut Vec<Branches>,
        mut room: Room,
    ) -> Result<Option<(Ending, u64)>> {
        let (mut run, length) = (launcher.start(clock, None)?, self.stretch_length);
        let mut state = None;
        while run.instructions() <= self.instructions {
            let (start, first_call, surprises) = (run.instructions(), self.calls.len(), (run.signals, run.images));
            let (mut memory, mut is_known) = (Vec::new(), true);
            let progress = loop {
                match run.advance(clock, Until { next_call: true, ..Until::instructions(start + length) })? {
                    Progress::BeforeCall => {}
                    other => break other,
                }
                let (footprint, before) = (Footprint::of_next_call(&run.tracee), run.tracee.registers);
                let digest = footprint.as_ref().map(|footprint| footprint.digest);
                self.calls.push(GoldenCall { instructions: run.instructions(), digest });
                is_known &= digest.is_some();
                memory.extend(footprint.unwrap_or_default().memory);
                if let ended @ Progress::Ended(_) = run.pass(clock)? {
                    break ended;
                }
                let result = run.tracee.registers.rax;
                match before.rax as i64 {
                    libc::SYS_mremap => memory.push(result..result.saturating_add(before.rdx)),
                    libc::SYS_open | libc::SYS_openat if has_own_memory_open(&run)? => return Ok(None),
                    _ => {}
                }
            };
            let (mut touched, passed) = clock.take_touches()?;
            branches.push(passed);
            memory.dedup();
            memory.into_iter().for_each(|range| touched.add(range));
            if !is_known || surprises != (run.signals, run.images) || !room.admits_touches(&touched) {
                touched.add_all();
            }
            self.stretches.push(Stretch { start, first_call, state: state.take(), touched });
            if let Progress::Ended(ending) = progress {
                return Ok(Some((ending, run.instructions())));
            }
            if room.admits_state(&run, 64 * run.instructions() / self.instructions + 1)? {
                state = run.leave_copy()?;
                state.iter_mut().try_for_each(|state| Clock::remove_shadow(&mut state.tracee))?;
            }
        }
        Ok(None)
    }

    /// The index of the stretch that has the instruction after so many.
    pub fn stretch_at(&self, instructions: u64) -> usize {
        self.stretches.partition_point(|stretch| stretch.start <= instructions) - 1
    }

    /// The first stretch from `from` on that touches one of these words.
    pub fn first_to_touch(&self, from: usize, words: &[(u64, u64)]) -> Option<usize> {
        let touches = |index: &usize| words.iter().any(|&(at, _)| self.stretches[*index].touched.has_word_at(at));
        (from..self.stretches.len()).find(touches)
    }
}
