//! Checks a grow-only set, by comparing what clients added with a final read from each replica.

use rustc_hash::{FxHashMap, FxHashSet};
use std::hash::Hash;

/// What the service told a client that tried to add a member to a set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SetInsertOutcome {
    /// The service said that it had stored the member, even if it said so after the client's timeout.
    Acknowledged,
    /// The member is known not to have been added.
    Failed,
    /// The member may or may not have been added.
    Unknown,
}

/// One attempt by a client to add a member to a set. No two attempts have the same member.
#[derive(Clone, Copy, Debug)]
pub struct SetInsertOperation<M> {
    pub member: M,
    pub outcome: SetInsertOutcome,
}

/// Everything in which the final reads of a set differ from what was added, or from each other.
#[derive(Debug, PartialEq)]
pub struct SetCheckResult<'a, M> {
    /// The index of each acknowledged insertion whose member no read has.
    pub missing: Vec<usize>,
    /// The index of each failed insertion whose member a read has.
    pub failed_but_present: Vec<usize>,
    /// The members that a read has and nobody tried to add, in order.
    pub unexpected: Vec<&'a M>,
    /// The members that one read has more than once, in order.
    pub duplicated: Vec<&'a M>,
    /// The members that some reads have and others lack, in order.
    pub disputed: Vec<&'a M>,
    /// The number of distinct members in each read.
    pub read_sizes: Vec<usize>,
    /// The number of distinct members in all reads together.
    pub union_size: usize,
}

/// Compares the insertions into a set with its final reads, of which there is one for each replica.
pub fn check_set<'a, M: Hash + Ord>(
    insertions: &[SetInsertOperation<M>],
    final_reads: &'a [Vec<M>],
) -> SetCheckResult<'a, M> {
    let mut holder_counts = FxHashMap::<&M, usize>::default();
    let mut duplicated = Vec::new();
    let mut read_sizes = Vec::new();
    for read in final_reads {
        let mut seen = FxHashSet::default();
        for member in read {
            if seen.insert(member) { *holder_counts.entry(member).or_default() += 1 } else { duplicated.push(member) }
        }
        read_sizes.push(seen.len());
    }
    let insertions_where = |outcome, is_present| {
        let matches = |insertion: &SetInsertOperation<M>| {
            insertion.outcome == outcome && holder_counts.contains_key(&insertion.member) == is_present
        };
        (0..insertions.len()).filter(|&index| matches(&insertions[index])).collect()
    };
    let attempted: FxHashSet<_> = insertions.iter().map(|insertion| &insertion.member).collect();
    let present = || holder_counts.keys().copied();
    SetCheckResult {
        missing: insertions_where(SetInsertOutcome::Acknowledged, false),
        failed_but_present: insertions_where(SetInsertOutcome::Failed, true),
        unexpected: sorted_distinct(present().filter(|member| !attempted.contains(member))),
        duplicated: sorted_distinct(duplicated),
        disputed: sorted_distinct(present().filter(|member| holder_counts[member] < final_reads.len())),
        read_sizes,
        union_size: holder_counts.len(),
    }
}

fn sorted_distinct<M: Ord>(members: impl IntoIterator<Item = M>) -> Vec<M> {
    let mut members = Vec::from_iter(members);
    members.sort_unstable();
    members.dedup();
    members
}

#[cfg(test)]
mod tests {
    use super::SetInsertOutcome::{Acknowledged, Failed, Unknown};
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    #[test]
    fn each_anomaly_is_told_from_the_others() {
        let insertions = [(10, Acknowledged), (11, Unknown), (12, Acknowledged), (13, Failed), (14, Failed)]
            .map(|(member, outcome)| SetInsertOperation { member, outcome });
        let reads = [vec![10, 13, 99, 10], vec![13, 10, 11]];
        let expected = SetCheckResult {
            missing: vec![2],
            failed_but_present: vec![3],
            unexpected: vec![&99],
            duplicated: vec![&10],
            disputed: vec![&11, &99],
            read_sizes: vec![3, 3],
            union_size: 4,
        };
        assert_eq!(check_set(&insertions, &reads), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_result_is_that_of_counting_each_member_in_each_read(
            outcomes in vec(select(&[Acknowledged, Failed, Unknown][..]), 0..6),
            reads in vec(vec(0..8usize, 0..8), 1..4),
        ) {
            let insertions: Vec<_> =
                outcomes.iter().enumerate().map(|(member, &outcome)| SetInsertOperation { member, outcome }).collect();
            let result = check_set(&insertions, &reads);
            for member in 0..8 {
                let copies: Vec<_> = reads.iter().map(|read| read.iter().filter(|&&m| m == member).count()).collect();
                let (outcome, is_present) = (outcomes.get(member), copies.iter().any(|&count| count > 0));
                prop_assert_eq!(result.missing.contains(&member), outcome == Some(&Acknowledged) && !is_present);
                prop_assert_eq!(result.failed_but_present.contains(&member), outcome == Some(&Failed) && is_present);
                prop_assert_eq!(result.unexpected.contains(&&member), outcome.is_none() && is_present);
                prop_assert_eq!(result.duplicated.contains(&&member), copies.iter().any(|&count| count > 1));
                prop_assert_eq!(result.disputed.contains(&&member), is_present && copies.contains(&0));
            }
        }
    }
}
