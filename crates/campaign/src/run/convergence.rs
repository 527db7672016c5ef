//! Whether a fault has left no trace.

use super::{Run, Sharing};
use anyhow::Result;
use linux::PAGE;
use linux::maps::{self, PageMap};

impl Run {
    pub fn has_made_no_call(&self) -> bool {
        self.sharing == Sharing::Everything
    }

    /// Whether two forks of one pilot, neither of which has made a system call, will do the same from here on.
    /// `poked` is where one was changed from outside, which can be in a page that the program cannot write to.
    pub fn has_same_state_as(&self, twin: &Self, poked: Option<u64>) -> Result<bool> {
        let (one, other) = (&self.tracee, &twin.tracee);
        if one.registers.visible() != other.registers.visible()
            || (self.instructions(), self.stops) != (twin.instructions(), twin.stops)
            || !self.kernel.shows_same_time_as(&twin.kernel)
            || one.signal_mask()? != other.signal_mask()?
            || one.vector_state()? != other.vector_state()?
        {
            return Ok(false);
        }
        let mappings = maps::of(one.pid())?;
        if mappings != maps::of(other.pid())? {
            return Ok(false);
        }
        let (page_maps, mut pages) = ([PageMap::of(one.pid())?, PageMap::of(other.pid())?], [[0; PAGE as usize]; 2]);
        // A page that neither has written to is still the pilot's.
        for mapping in mappings.iter().filter(|map| map.writable || poked.is_some_and(|at| map.range.contains(&at))) {
            let states = page_maps[0].states(&mapping.range)?.into_iter().zip(page_maps[1].states(&mapping.range)?);
            for (address, (first, second)) in mapping.range.clone().step_by(PAGE as usize).zip(states) {
                if (first.may_be_own_copy() || second.may_be_own_copy())
                    && (one.read(address, &mut pages[0]).and(other.read(address, &mut pages[1])).is_err()
                        || pages[0] != pages[1])
                {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
