//! Tests both linearizability algorithms and their counterexamples against a brute-force search of every order.

use crate::limits::CheckerBudget;
use crate::linearizability::find_counterexample;
use crate::normalized::NormalizedHistory;
use crate::search::LinearizationSearch;
use crate::zones::GibbonsKorachChecker;
use crate::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::collections::HashSet;
use std::time::Duration;

const AMPLE_BUDGET: Duration = Duration::from_secs(600);

/// Whether some legal order includes all of `required`, and any of the other operations.
fn has_order(operations: &[RegisterOperation], required: &[usize], initial: RegisterValue) -> bool {
    let mut waiting = vec![(0u32, initial)];
    let mut seen = HashSet::new();
    while let Some((placed, value)) = waiting.pop() {
        let is_placed = |index: usize| placed >> index & 1 == 1;
        if required.iter().all(|&index| is_placed(index)) {
            return true;
        }
        let now = (0..operations.len()).filter(|&index| is_placed(index)).map(|index| operations[index].invoked).max();
        for (index, operation) in operations.iter().enumerate() {
            let after = match operation.action {
                HistoryRegisterAction::Read(seen) => (seen == value).then_some(value),
                HistoryRegisterAction::Write(written) => Some(written),
                HistoryRegisterAction::Cas { from, to } => (from == value).then_some(to),
            };
            let is_late = operation.completed.is_some_and(|completed| Some(completed) < now);
            let next = after.filter(|_| !is_placed(index) && !is_late).map(|after| (placed | 1 << index, after));
            waiting.extend(next.filter(|&next| seen.insert(next)));
        }
    }
    false
}

fn is_linearizable(operations: &[RegisterOperation], initial: RegisterValue) -> bool {
    let completed = (0..operations.len()).filter(|&index| operations[index].completed.is_some());
    has_order(operations, &Vec::from_iter(completed), initial)
}

/// Turns each compare-and-set that ended before all of `core` into a plain write, as docs/histories.md describes.
fn with_earlier_cas_as_writes(operations: &[RegisterOperation], core: &[usize]) -> Vec<RegisterOperation> {
    let start = core.iter().map(|&index| operations[index].invoked).min();
    let plain = |operation: &RegisterOperation| match operation.action {
        HistoryRegisterAction::Cas { from, to }
            if from != to && operation.completed.is_some_and(|end| Some(end) < start) =>
        {
            RegisterOperation { action: HistoryRegisterAction::Write(to), ..*operation }
        }
        _ => *operation,
    };
    operations.iter().map(plain).collect()
}

fn assert_matches_brute_force(
    operations: &[RegisterOperation],
    initial: RegisterValue,
    found: Option<LinearizabilityCounterexample>,
) {
    assert_eq!(found.is_none(), is_linearizable(operations, initial));
    let Some(LinearizabilityCounterexample { operations: shown, core, minimal }) = found else { return };
    let core = Vec::from_iter(core);
    assert!(minimal && core.iter().all(|index| shown.contains(index) && operations[*index].completed.is_some()));
    assert!(shown.is_sorted_by_key(|&index| operations[index].invoked));
    assert!(!has_order(operations, &core, initial), "the history does not imply {core:?}");
    assert!(!is_linearizable(&Vec::from_iter(shown.iter().map(|&index| operations[index])), initial));
    for &spare in &core {
        let fewer = Vec::from_iter(core.iter().copied().filter(|&index| index != spare));
        assert!(
            has_order(&with_earlier_cas_as_writes(operations, &fewer), &fewer, initial),
            "{core:?} does not need {spare}"
        );
    }
    let written = |index: usize| match operations[index].action {
        HistoryRegisterAction::Write(value) => Some(value),
        HistoryRegisterAction::Cas { from, to } if from != to => Some(to),
        _ => None,
    };
    for &index in &core {
        if let HistoryRegisterAction::Read(value) | HistoryRegisterAction::Cas { from: value, .. } =
            operations[index].action
        {
            let has_writer = (0..operations.len()).any(|index| written(index) == Some(value));
            assert!(value == initial || !has_writer || shown.iter().any(|&index| written(index) == Some(value)));
        }
    }
}

/// Generates histories of a register that starts empty, in which a share `lies` of the observed values is made up.
/// Times often tie.
fn histories(unique: bool, longest: usize, lies: f64) -> impl Strategy<Value = Vec<RegisterOperation>> {
    let operation = (0..3u8, 0..4i64, 0..6u64, 0..6u64, 0..10u8, prop::option::weighted(lies, 0..longest as i64));
    (prop::collection::vec(operation, 0..=longest), 1..4u64).prop_map(move |(draws, pace)| {
        let mut register = None;
        let mut operations = Vec::new();
        for (index, (kind, value, before, after, luck, lie)) in draws.into_iter().enumerate() {
            let named = |value: i64| Some(if unique { value } else { value % 4 }).filter(|&value| value != 0);
            let (seen, to) = (lie.map_or(register, named), named(if unique { index as i64 + 1 } else { value }));
            let action = [
                HistoryRegisterAction::Read(seen),
                HistoryRegisterAction::Write(to),
                HistoryRegisterAction::Cas { from: seen, to },
            ][usize::from(kind)];
            if kind != 0 && luck != 0 {
                register = to;
            }
            let now = 6 + pace * index as u64;
            let completed = (kind == 0 || luck > 1).then_some(now + after);
            operations.push(RegisterOperation { invoked: now - before, completed, action });
        }
        operations
    })
}

/// Returns the operations of the counterexample, or `None` if the history is linearizable.
fn shown_operations(operations: &[RegisterOperation], initial: RegisterValue) -> Option<Vec<usize>> {
    find_violation(operations, initial, AMPLE_BUDGET).unwrap().map(|counterexample| counterexample.operations)
}

fn check_by_search(operations: &[RegisterOperation], initial: RegisterValue) -> Option<LinearizabilityCounterexample> {
    let history = NormalizedHistory::new(operations, initial);
    find_counterexample(&history, LinearizationSearch::new(&history, CheckerBudget::new(AMPLE_BUDGET))).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: ProptestConfig::default().cases.max(5000),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_search_agrees_with_trying_every_order(operations in histories(false, 12, 0.15), initial in prop::option::weighted(0.2, 1..3i64)) {
        assert_matches_brute_force(&operations, initial, check_by_search(&operations, initial));
        assert_matches_brute_force(&operations, initial, find_violation(&operations, initial, AMPLE_BUDGET).unwrap());
    }

    #[test]
    fn both_algorithms_agree_with_trying_every_order_on_unique_values(operations in histories(true, 12, 0.15)) {
        let history = NormalizedHistory::new(&operations, None);
        let zones = GibbonsKorachChecker::new(&history, CheckerBudget::new(AMPLE_BUDGET)).expect("the values are unique");
        assert_matches_brute_force(&operations, None, find_counterexample(&history, zones).unwrap());
        assert_matches_brute_force(&operations, None, check_by_search(&operations, None));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// These histories are long enough for the search to get stuck and go back.
    #[test]
    fn the_algorithms_agree_on_long_histories(operations in histories(true, 300, 0.005)) {
        let by_zones = find_violation(&operations, None, AMPLE_BUDGET).unwrap();
        prop_assert_eq!(check_by_search(&operations, None).is_some(), by_zones.is_some());
    }

    #[test]
    fn a_long_history_of_a_real_register_is_linearizable(operations in histories(false, 300, f64::MIN_POSITIVE)) {
        prop_assert_eq!(shown_operations(&operations, None), None);
    }
}

fn sequential_history(actions: impl IntoIterator<Item = HistoryRegisterAction>) -> Vec<RegisterOperation> {
    let operation = |(action, turn): (HistoryRegisterAction, u64)| RegisterOperation {
        invoked: 2 * turn,
        completed: Some(2 * turn + 1),
        action,
    };
    actions.into_iter().zip(0..).map(operation).collect()
}

#[test]
fn a_stale_read_is_shown_with_its_write_and_the_one_that_replaced_it() {
    for values in [3, i64::MAX] {
        let rounds = (0..500).flat_map(|round| {
            [HistoryRegisterAction::Write, HistoryRegisterAction::Read].map(|action| action(Some(round % values)))
        });
        let operations = sequential_history(rounds.chain([HistoryRegisterAction::Read(Some(498 % values))]));
        assert_eq!(shown_operations(&operations, None), Some(vec![996, 998, 1000]));
    }
}

#[test]
fn a_long_chain_of_cas_stays_out_of_the_counterexample() {
    let chain = (0..1000).map(|value| HistoryRegisterAction::Cas { from: Some(value), to: Some(value + 1) });
    let operations = sequential_history(chain.chain([HistoryRegisterAction::Read(Some(999))]));
    assert_eq!(shown_operations(&operations, Some(0)), Some(vec![998, 999, 1000]));
}

#[test]
fn each_unknown_write_takes_effect_at_most_once() {
    let flips = |count| {
        sequential_history(
            (0..count).flat_map(|_| [HistoryRegisterAction::Write(Some(0)), HistoryRegisterAction::Read(Some(1))]),
        )
    };
    let unknown =
        vec![RegisterOperation { invoked: 0, completed: None, action: HistoryRegisterAction::Write(Some(1)) }; 70];
    assert_eq!(shown_operations(&[flips(70), unknown.clone()].concat(), None), None);
    assert!(shown_operations(&[flips(71), unknown].concat(), None).is_some());
}

#[test]
fn no_time_gives_no_verdict() {
    let history = sequential_history([HistoryRegisterAction::Read(None)]);
    for budget in
        [LinearizabilityTimeLimit::PerRegister(Duration::ZERO), LinearizabilityTimeLimit::Total(Duration::ZERO)]
    {
        let findings = check_registers([("a", &history[..]), ("b", &history[..])], None, budget);
        assert_eq!(findings.undecided, [("a", ExceededCheckerLimit::Time), ("b", ExceededCheckerLimit::Time)]);
        assert_eq!(findings.is_linearizable(), None);
    }
}

#[test]
fn the_first_register_with_a_violation_is_named_and_correct_ones_pass() {
    let correct = sequential_history([HistoryRegisterAction::Write(Some(1)), HistoryRegisterAction::Read(Some(1))]);
    let stale = sequential_history([HistoryRegisterAction::Write(Some(1)), HistoryRegisterAction::Read(None)]);
    for budget in [LinearizabilityTimeLimit::PerRegister(AMPLE_BUDGET), LinearizabilityTimeLimit::Total(AMPLE_BUDGET)] {
        let check =
            |histories: &[&[RegisterOperation]]| check_registers(histories.iter().copied().enumerate(), None, budget);
        assert_eq!(check(&[]).is_linearizable(), Some(true));
        assert_eq!(check(&[&correct, &correct]).is_linearizable(), Some(true));
        let findings = check(&[&correct, &stale, &stale]);
        assert_eq!(findings.is_linearizable(), Some(false));
        let (key, counterexample) = findings.violation.unwrap();
        assert_eq!((key, counterexample.operations), (1, vec![0, 1]));
    }
}
