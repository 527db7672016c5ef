//! Whether a fault has left no trace.

use super::{Run, Sharing};
use anyhow::Result;
use linux::PAGE;
use linux::maps::{self, Mapping, PageMap};
use std::ops::Range;

impl Run {
    pub fn has_made_no_call(&self) -> bool {
        self.sharing == Sharing::Everything
    }

    /// Whether two forks of one pilot, neither of which has made a system call, will do the same from here on.
    pub fn has_same_state_as(&self, twin: &Self) -> Result<bool> {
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
        Ok(mappings == maps::of(other.pid())? && self.has_same_memory_as(twin, &mappings, &[])?)
    }

    /// Whether the two hold the same bytes in these mappings, apart from those that are `excused`.
    pub fn has_same_memory_as(&self, twin: &Self, mappings: &[Mapping], excused: &[Range<u64>]) -> Result<bool> {
        let (one, other) = (&self.tracee, &twin.tracee);
        let (page_maps, mut pages) = ([PageMap::of(one.pid())?, PageMap::of(other.pid())?], [[0; PAGE as usize]; 2]);
        let was_poked = |map: &Mapping| self.evidence.poked.iter().any(|poked| map.range.contains(&poked.start));
        // A page that neither has written to is still the pilot's.
        for mapping in mappings.iter().filter(|map| map.writable || was_poked(map)) {
            let states = page_maps[0].states(&mapping.range)?.into_iter().zip(page_maps[1].states(&mapping.range)?);
            for (address, (first, second)) in mapping.range.clone().step_by(PAGE as usize).zip(states) {
                if !first.may_be_own_copy() && !second.may_be_own_copy() {
                    continue;
                }
                let is_readable = one.read(address, &mut pages[0]).and(other.read(address, &mut pages[1])).is_ok();
                let is_excused = |byte: usize| excused.iter().any(|range| range.contains(&(address + byte as u64)));
                let differs = |byte: usize| pages[0][byte] != pages[1][byte] && !is_excused(byte);
                if !is_readable || (pages[0] != pages[1] && (0..PAGE as usize).any(differs)) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
