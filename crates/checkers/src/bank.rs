//! Checks a bank: transfers move money between accounts, so every read of all accounts must show the same total.

use crate::anomaly::{AnomalyExample, AnomalyTally};
use crate::anomaly_kind::AnomalyKind;
use crate::timed::HistoryLabels;
use rustc_hash::FxHashSet;

/// The most accounts of a read that an example shows.
const MAX_SHOWN_ACCOUNTS: usize = 12;

/// What every read of a bank must show.
pub struct BankRules {
    pub accounts: Vec<i64>,
    pub total: i128,
    pub allows_negative_balances: bool,
}

/// A read of all accounts that succeeded.
pub struct BankRead {
    pub id: usize,
    /// Each account with its balance.
    pub balances: Vec<(i64, Option<i64>)>,
}

impl BankRead {
    pub fn total(&self) -> i128 {
        self.balances.iter().filter_map(|&(_, balance)| balance).map(i128::from).sum()
    }

    fn describe(&self, labels: &dyn HistoryLabels) -> String {
        let describe = |&(account, balance): &(i64, Option<i64>)| {
            format!("{}: {}", labels.scalar(account), balance.map_or("nil".into(), |balance| balance.to_string()))
        };
        let shown: Vec<_> = self.balances.iter().take(MAX_SHOWN_ACCOUNTS).map(describe).collect();
        format!("read {{{}{}}}", shown.join(", "), if shown.len() < self.balances.len() { ", …" } else { "" })
    }
}

/// Counts each read that breaks a rule, under the first rule that it breaks.
pub fn check_bank(reads: &[BankRead], rules: &BankRules, labels: &dyn HistoryLabels) -> AnomalyTally {
    let mut anomalies = AnomalyTally::default();
    for read in reads {
        if let Some((kind, conclusion)) = find_flaw(read, rules, labels) {
            anomalies
                .add(kind, 1, || AnomalyExample::of_operations(labels, [(read.id, read.describe(labels))], conclusion));
        }
    }
    anomalies
}

fn find_flaw(read: &BankRead, rules: &BankRules, labels: &dyn HistoryLabels) -> Option<(AnomalyKind, String)> {
    let mut unread: FxHashSet<_> = rules.accounts.iter().copied().collect();
    if let Some(&(account, _)) = read.balances.iter().find(|(account, _)| !unread.remove(account)) {
        return Some((AnomalyKind::UnexpectedAccount, format!("Account {} is one too many.", labels.scalar(account))));
    }
    if read.balances.iter().any(|(_, balance)| balance.is_none()) || !unread.is_empty() && read.total() != rules.total {
        let empty = read.balances.iter().filter(|(_, balance)| balance.is_none()).map(|&(account, _)| account);
        let account = labels.scalar(empty.chain(unread).min()?);
        return Some((AnomalyKind::MissingBalance, format!("Account {account} has no balance.")));
    }
    if read.total() != rules.total {
        return Some((
            AnomalyKind::WrongTotal,
            format!("These add up to {}, and not to {}.", read.total(), rules.total),
        ));
    }
    let overdrawn = read.balances.iter().find(|(_, balance)| balance.is_some_and(i64::is_negative));
    let &(account, _) = overdrawn.filter(|_| !rules.allows_negative_balances)?;
    Some((AnomalyKind::NegativeBalance, format!("The balance of account {} is below zero.", labels.scalar(account))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timed::NumberLabels;

    #[test]
    fn each_broken_rule_has_its_name() {
        let judge = |balances: &[(i64, Option<i64>)], allows_negative_balances| {
            let rules = BankRules { accounts: vec![0, 1], total: 10, allows_negative_balances };
            check_bank(&[BankRead { id: 0, balances: balances.into() }], &rules, &NumberLabels).summary()
        };
        assert_eq!(judge(&[(1, Some(3)), (0, Some(7))], false), "");
        assert_eq!(judge(&[(0, Some(10))], false), "", "some banks delete an empty account");
        assert_eq!(judge(&[(0, Some(7)), (1, Some(4))], false), "wrong-total:1");
        assert_eq!(judge(&[(0, Some(i64::MAX)), (1, Some(i64::MAX))], false), "wrong-total:1");
        assert_eq!(judge(&[(0, Some(7))], false), "missing-balance:1");
        assert_eq!(judge(&[(0, Some(10)), (1, None)], false), "missing-balance:1");
        assert_eq!(judge(&[(0, Some(7)), (2, Some(3))], false), "unexpected-account:1");
        assert_eq!(judge(&[(0, Some(5)), (0, Some(5))], false), "unexpected-account:1");
        assert_eq!(judge(&[(0, Some(11)), (1, Some(-1))], false), "negative-balance:1");
        assert_eq!(judge(&[(0, Some(11)), (1, Some(-1))], true), "");
    }
}
