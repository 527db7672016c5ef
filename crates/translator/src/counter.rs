//! The instruction counter: one word in the tracee, to which the cost of a whole trace is added before the trace is
//! entered.
//!
//! Its low 24 bits count fault sites, and the others count instructions. Each field starts just far enough below
//! overflow that its top byte becomes zero when the limit is passed. `jrcxz` can test for that without changing the
//! flags.

use crate::stop::TranslatorStopCondition;

const SITE_BITS: u32 = 24;
const SITE_MASK: u64 = (1 << SITE_BITS) - 1;
/// The offsets of the counter's bytes of which one becomes zero when a limit is passed.
pub const GUARD_BYTES: [u64; 2] = [2, 7];
/// The most fault sites that a process may pass before it returns to the tracer. The limit keeps the field's top byte
/// nonzero at the start.
const MAX_SITES: u64 = SITE_MASK - (1 << 16);
/// The most instructions that a process may execute before it returns to the tracer.
const MAX_INSTRUCTIONS: u64 = 1 << 25;

/// How far a process has run, as the numbers of instructions and of fault sites that it has executed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InstructionAndSiteCounts {
    pub instructions: u64,
    /// The number of executed instructions that the [`FaultSiteFilter`](crate::FaultSiteFilter) selects.
    pub sites: u64,
}

/// What a trace adds to the instruction counter: its number of instructions, and which of them are fault sites.
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceInstructionCounts {
    pub length: u8,
    site_mask: u64,
}

impl TraceInstructionCounts {
    pub const MAX_LENGTH: u8 = 64;

    /// Appends one instruction to the trace.
    pub fn push(&mut self, is_site: bool) {
        self.site_mask |= u64::from(is_site) << self.length;
        self.length += 1;
    }

    /// Returns what the instructions after the first `done` add to the counter.
    pub fn remaining_after(self, done: u8) -> u64 {
        let sites = self.site_mask.checked_shr(done.into()).unwrap_or(0).count_ones();
        u64::from(self.length - done) << SITE_BITS | u64::from(sites)
    }

    pub fn total(self) -> u64 {
        self.remaining_after(0)
    }

    /// Returns how many of the trace's instructions may be executed before `until` is reached, if the trace is entered
    /// at `count`.
    pub fn allowed_length(self, count: InstructionAndSiteCounts, until: TranslatorStopCondition) -> u8 {
        let sites_left = until.site.saturating_sub(count.sites).min(self.length.into());
        let by_site = (0..self.length).filter(|index| self.site_mask >> index & 1 == 1).nth(sites_left as usize);
        (until.instructions - count.instructions).min(by_site.unwrap_or(self.length).into()) as u8
    }
}

/// The starting value that the instruction counter was given for one run in the code cache, and the count that this
/// value stands for.
#[derive(Clone, Copy)]
pub struct InstructionCounterBaseline {
    value: u64,
    count: InstructionAndSiteCounts,
}

impl InstructionCounterBaseline {
    pub fn new(count: InstructionAndSiteCounts, until: TranslatorStopCondition) -> Self {
        let instructions = (until.instructions - count.instructions).min(MAX_INSTRUCTIONS);
        let sites = until.site.saturating_sub(count.sites).min(MAX_SITES);
        Self { value: !(instructions << SITE_BITS | sites), count }
    }

    /// Describes a counter that translated code has set to `value` at `count`.
    pub fn with_value(value: u64, count: InstructionAndSiteCounts) -> Self {
        Self { value, count }
    }

    /// Returns the count at which the counter had its starting value.
    pub fn start(self) -> InstructionAndSiteCounts {
        self.count
    }

    /// Returns the counter's starting value with the cost of the first trace added.
    pub fn charged(self, cost: u64) -> u64 {
        self.value.wrapping_add(cost)
    }

    /// Converts a later value of the counter into the process's total count.
    pub fn read(self, counter: u64) -> InstructionAndSiteCounts {
        let added = counter.wrapping_sub(self.value);
        InstructionAndSiteCounts {
            instructions: self.count.instructions + (added >> SITE_BITS),
            sites: self.count.sites + (added & SITE_MASK),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn weights(sites: &[bool]) -> TraceInstructionCounts {
        let mut weights = TraceInstructionCounts::default();
        for &is_site in sites {
            weights.push(is_site);
        }
        weights
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_guard_byte_is_zero_exactly_when_a_trace_would_pass_the_stop(
            sites in prop::collection::vec(any::<bool>(), 1..=64),
            instructions in 0u64..100,
            site in 0u64..60,
        ) {
            let trace = weights(&sites);
            let until = TranslatorStopCondition { instructions, site, ..TranslatorStopCondition::END };
            let counter = InstructionCounterBaseline::new(InstructionAndSiteCounts::default(), until).charged(trace.total()).to_le_bytes();
            let expired = GUARD_BYTES.iter().any(|&byte| counter[byte as usize] == 0);
            prop_assert_eq!(expired, trace.allowed_length(InstructionAndSiteCounts::default(), until) < trace.length);
        }

        #[test]
        fn giving_back_the_rest_of_a_trace_leaves_what_was_executed(
            sites in prop::collection::vec(any::<bool>(), 1..=64),
            share in 0.0..=1.0f64,
            start in 0u64..1 << 50,
        ) {
            let done = (sites.len() as f64 * share) as usize;
            let trace = weights(&sites);
            let baseline = InstructionCounterBaseline::new(InstructionAndSiteCounts { instructions: start, sites: start / 2 }, TranslatorStopCondition::END);
            let count = baseline.read(baseline.charged(trace.total()).wrapping_sub(trace.remaining_after(done as u8)));
            let passed = sites[..done].iter().filter(|&&site| site).count() as u64;
            prop_assert_eq!(count, InstructionAndSiteCounts { instructions: start + done as u64, sites: start / 2 + passed });
        }
    }
}
