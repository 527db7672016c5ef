//! Compares the state of a faulted run with that of a fault-free one, to find what is left of the fault.

use super::ExactModeRun;
use super::state::StateSharedWithParent;
use crate::objects;
use anyhow::Result;
use linux::PAGE_SIZE;
use linux::maps::{self, MemoryMapping, PageMap};
use scheduler::SchedulingPolicy;
use std::ops::Range;

/// The words of memory in which a faulted run differs from the golden run, each as its address and its value in the
/// faulted run.
pub type MemoryDiff = Vec<(u64, u64)>;

/// The most differing words that are tracked. A run that differs in more is unlikely to get far without touching one.
const MAX_DIFF_WORDS: usize = 2048;
const PAGES_PER_READ: usize = 32;

impl ExactModeRun {
    /// Whether this run is a fork that has made no system call since it was forked.
    pub fn has_made_no_syscall(&self) -> bool {
        self.sharing == StateSharedWithParent::Everything
    }

    /// Returns the words of data in which this run differs from `golden`, if the two differ in nothing but a few of
    /// those.
    ///
    /// Both must be forks of one run that has not advanced since, and must have made the same system calls. Only pages
    /// that one of them has a private copy of, or for which `has_touched` is true, are compared.
    pub fn memory_diff(&self, golden: &Self, has_touched: impl Fn(u64) -> bool) -> Result<Option<MemoryDiff>> {
        if !self.has_same_registers_as(golden)? {
            return Ok(None);
        }
        let mappings = maps::read(self.tracee.pid())?;
        let golden_mappings = maps::read(golden.tracee.pid())?;
        if mapping_layout(&mappings) != mapping_layout(&golden_mappings) {
            return Ok(None);
        }
        let words = self.differing_words(golden, &mappings, has_touched)?;
        Ok(words.filter(|words| {
            // A fork has private copies of its shared mappings, which a checkpoint has not.
            let is_shared = |address| self.shared_mappings.iter().any(|shared| shared.mapping.range.contains(&address));
            words.iter().all(|&(address, _)| is_data(address, &mappings) && !is_shared(address))
        }))
    }

    /// Returns the words that the fault has written, if this run is a fork of `template` that has executed nothing and
    /// has the same registers. This gives the result of [`memory_diff`](Self::memory_diff) without a search.
    pub fn poked_words(&self, template: &Self, mappings: &[MemoryMapping]) -> Result<Option<MemoryDiff>> {
        if self.instructions() != template.instructions() || !self.has_same_registers_as(template)? {
            return Ok(None);
        }
        let word = |address| {
            let mut bytes = [0; 8];
            (is_data(address, mappings) && self.tracee.peek(address, &mut bytes).ok()? == 8)
                .then(|| (address, u64::from_ne_bytes(bytes)))
        };
        Ok(self
            .effects
            .modified_ranges
            .iter()
            .flat_map(|range| (range.start & !7..range.end).step_by(8))
            .map(word)
            .collect())
    }

    /// Compares the registers of all threads, and all other state besides the current process's memory that can change
    /// without a system call. No other process may have run.
    fn has_same_registers_as(&self, golden: &Self) -> Result<bool> {
        let (one, other) = (&self.tracee, &golden.tracee);
        let slice_left = |run: &Self| {
            (run.policy == SchedulingPolicy::Preemptive)
                .then(|| (run.slice_end - run.instructions(), run.translator_state.pauses_left))
        };
        Ok(one.registers.normalized() == other.registers.normalized()
            && (self.stops, self.signals_handled) == (golden.stops, golden.signals_handled)
            && self.cpu_queries == golden.cpu_queries
            && (self.process_switches, golden.process_switches) == (0, 0)
            && slice_left(self) == slice_left(golden)
            && self.kernel.has_same_time_and_tasks_as(&golden.kernel)
            && self.contexts == golden.contexts
            && !(one.has_pending_signal()? || other.has_pending_signal()?)
            && one.signal_mask()? == other.signal_mask()?
            && one.vector_state()? == other.vector_state()?)
    }

    /// Whether two forks of one run hold the same bytes in these mappings, apart from the `excused` ranges.
    pub fn has_same_memory_as(
        &self,
        duplicate: &Self,
        mappings: &[MemoryMapping],
        excused: &[Range<u64>],
    ) -> Result<bool> {
        let is_excused =
            |&(address, _): &(u64, u64)| excused.iter().any(|range| range.start < address + 8 && address < range.end);
        Ok(self.differing_words(duplicate, mappings, |_| false)?.is_some_and(|words| words.iter().all(is_excused)))
    }

    /// Lists the words in which two forks differ. Returns `None` if there are too many, or if either cannot be read.
    fn differing_words(
        &self,
        golden: &Self,
        mappings: &[MemoryMapping],
        has_touched: impl Fn(u64) -> bool,
    ) -> Result<Option<MemoryDiff>> {
        let tracees = [&self.tracee, &golden.tracee];
        let page_maps = [PageMap::open(tracees[0].pid())?, PageMap::open(tracees[1].pid())?];
        let mut words = Vec::new();
        let mut bytes = [Vec::new(), Vec::new()];
        // Memory that is read-only now may have been written before, and a fault may have changed code.
        for mapping in mappings.iter().filter(|map| map.readable) {
            let suspects = match mapping.shared && mapping.writable {
                true => Some(mapping.range.clone().step_by(PAGE_SIZE as usize).collect()),
                false => pages_that_may_differ(&page_maps, &mapping.range, &has_touched)?,
            };
            let Some(suspects) = suspects else { return Ok(None) };
            for pages in
                suspects.chunk_by(|low, high| low + PAGE_SIZE == *high).flat_map(|row| row.chunks(PAGES_PER_READ))
            {
                for (tracee, bytes) in tracees.iter().zip(&mut bytes) {
                    bytes.resize(pages.len() * PAGE_SIZE as usize, 0);
                    // The faster `read` pins each page, for which the kernel first copies one that forks share.
                    if tracee.peek(pages[0], bytes)? < bytes.len() {
                        return Ok(None);
                    }
                }
                let [ours, theirs] = bytes.each_ref().map(|bytes| bytes.chunks(PAGE_SIZE as usize));
                for (page, (ours, theirs)) in
                    pages.iter().zip(ours.zip(theirs)).filter(|(_, (ours, theirs))| ours != theirs)
                {
                    let pairs = (*page..).step_by(8).zip(ours.as_chunks().0.iter().zip(theirs.as_chunks().0));
                    let differing = pairs.filter(|(_, (ours, theirs))| ours != theirs);
                    words.extend(differing.map(|(address, (ours, _))| (address, u64::from_ne_bytes(*ours))));
                }
                if words.len() > MAX_DIFF_WORDS {
                    return Ok(None);
                }
            }
        }
        Ok(Some(words))
    }
}

/// Lists the pages of a range in which two forks may differ, in order. Returns `None` if the range is too large to search.
fn pages_that_may_differ(
    page_maps: &[PageMap; 2],
    range: &Range<u64>,
    has_touched: impl Fn(u64) -> bool,
) -> Result<Option<Vec<u64>>> {
    let [Some(mut parts), Some(other_parts)] = page_maps.each_ref().map(|map| map.populated_parts(range)) else {
        return Ok(None);
    };
    parts.extend(other_parts);
    parts.sort_by_key(|part| part.start);
    let mut pages = Vec::new();
    let mut searched_to = range.start;
    for part in parts {
        let part = part.start.max(searched_to)..part.end.max(searched_to);
        if part.is_empty() {
            continue;
        }
        searched_to = part.end;
        let states = page_maps[0].states(&part)?.into_iter().zip(page_maps[1].states(&part)?);
        let suspects = part.step_by(PAGE_SIZE as usize).zip(states).filter(|&(page, (ours, theirs))| {
            let is_private = ours.is_private() || theirs.is_private();
            is_private && (ours.may_be_exclusive() || theirs.may_be_exclusive() || has_touched(page))
        });
        pages.extend(suspects.map(|(page, _)| page));
    }
    Ok(Some(pages))
}

/// Reduces mappings to their ranges, permissions and file offsets, for comparison. Names are left out, because a file's
/// name depends on its tree. Adjacent anonymous mappings are joined, because what a fork adds to its heap stays a
/// separate mapping.
fn mapping_layout(mappings: &[MemoryMapping]) -> Vec<(Range<u64>, [bool; 3], u64)> {
    let rights = |map: &MemoryMapping| [map.readable, map.writable, map.executable];
    let is_anonymous = |map: &MemoryMapping| !map.shared && objects::mapped_file(map).is_none();
    let joined = mappings.chunk_by(|low, high| {
        low.range.end == high.range.start && rights(low) == rights(high) && is_anonymous(low) && is_anonymous(high)
    });
    joined.map(|row| (row[0].range.start..row[row.len() - 1].range.end, rights(&row[0]), row[0].offset)).collect()
}

/// Whether an address is in private memory that is not code. Instruction fetches are not tracked as accesses, so a
/// difference in code could not be followed.
fn is_data(address: u64, mappings: &[MemoryMapping]) -> bool {
    mappings.iter().any(|mapping| mapping.range.contains(&address) && !mapping.executable && !mapping.shared)
}
