//! Checks a grow-only set for lost writes, by comparing what clients added with a final read.

use rustc_hash::FxHashSet;

/// One attempt by a client to add a member to a set.
#[derive(Clone, Copy, Debug)]
pub struct SetInsertOperation {
    pub member: i64,
    /// Whether the service said that it had stored the member, even if it said so after the client's timeout.
    pub acknowledged: bool,
}

/// Finds the lost writes: the index of each acknowledged insertion whose member the final read lacks.
pub fn find_lost_writes(insertions: &[SetInsertOperation], final_members: &[i64]) -> Vec<usize> {
    let present: FxHashSet<_> = final_members.iter().copied().collect();
    let is_lost = |insertion: &SetInsertOperation| insertion.acknowledged && !present.contains(&insertion.member);
    (0..insertions.len()).filter(|&index| is_lost(&insertions[index])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insertions() -> [SetInsertOperation; 4] {
        [(10, true), (11, false), (12, true), (13, false)]
            .map(|(member, acknowledged)| SetInsertOperation { member, acknowledged })
    }

    #[test]
    fn an_acknowledged_member_that_is_missing_is_lost() {
        assert_eq!(find_lost_writes(&insertions(), &[10, 11, 13]), [2]);
        assert_eq!(find_lost_writes(&insertions(), &[]), [0, 2]);
    }

    #[test]
    fn an_unacknowledged_member_may_be_present_or_not() {
        for final_members in [&[12, 10][..], &[10, 11, 12], &[10, 11, 12, 13]] {
            assert!(find_lost_writes(&insertions(), final_members).is_empty());
        }
    }
}
