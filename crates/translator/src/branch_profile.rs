//! Learns which way each conditional branch usually goes, so that later traces follow the path that is really taken.
//!
//! The counts come from the run whose accesses are tracked. They decide only where traces end, and never what a
//! process does.

use rustc_hash::FxHashMap;

/// The bit that sets the counter of a branch's expected direction apart from that of the branch. No address has it.
const EXPECTED_DIRECTION: u64 = 1 << 63;

/// For each branch, how many more times it has gone against the static expectation than with it.
#[derive(Default)]
pub struct BranchProfile(FxHashMap<u64, i64>);

impl BranchProfile {
    /// Returns the key of the counter for the passes on which a branch goes as statically expected.
    pub fn expected_direction_key(branch: u64) -> u64 {
        branch | EXPECTED_DIRECTION
    }

    /// Learns from counters, given by their keys, and returns those that count the passes of a branch.
    pub fn learn(&mut self, mut counts: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
        for &(key, count) in &counts {
            let weight = if key & EXPECTED_DIRECTION == 0 { 1 } else { -2 };
            *self.0.entry(key & !EXPECTED_DIRECTION).or_default() += weight * count as i64;
        }
        counts.retain(|(key, _)| key & EXPECTED_DIRECTION == 0);
        counts
    }

    pub fn defies_expectation(&self, branch: u64) -> bool {
        self.0.get(&branch).is_some_and(|&excess| excess > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_defies_the_expectation_if_it_does_so_on_most_passes() {
        let mut profile = BranchProfile::default();
        let expected = BranchProfile::expected_direction_key;
        assert_eq!(profile.learn(vec![(1, 10), (expected(1), 4), (2, 10), (expected(2), 5)]), [(1, 10), (2, 10)]);
        assert_eq!([1, 2, 3].map(|branch| profile.defies_expectation(branch)), [true, false, false]);
    }
}
