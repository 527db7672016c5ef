//! Compares the checker with a search over every execution, and tests the name of each anomaly.

use super::*;
use crate::anomaly_kind::{AnomalyKind, DependencyCycleClass};
use crate::level::{ConsistencyLevel, IsolationLevel};
use crate::timed::tests::seeded;
use crate::timed::{NumberLabels, OperationSpan};
use TransactionDataModel::{ListAppend, Register};
use proptest::prelude::*;

const KEYS: usize = 3;

#[derive(Clone, Debug)]
enum TestStep {
    Write(usize, i64),
    Read(usize, Vec<i64>),
}

#[derive(Clone, Debug)]
struct TestTransaction {
    span: OperationSpan,
    process: i64,
    steps: Vec<TestStep>,
}

type DatabaseState = [Vec<i64>; KEYS];

fn check(model: TransactionDataModel, transactions: &[TestTransaction]) -> Result<AnomalyTally> {
    let mut history = TransactionHistory::new(model);
    for transaction in transactions {
        history.begin(transaction.span, Some(transaction.process));
        for step in &transaction.steps {
            match step {
                TestStep::Write(key, value) => history.write(*key as i64, *value),
                TestStep::Read(key, elements) => history.read(*key as i64, elements),
            }
        }
    }
    check_transactions(&history, &NumberLabels)
}

/// Reads transactions such as `wx1 ry12`, which writes 1 to x and reads y as [1 2]. Those that `|` separates overlap,
/// and those after a `;` begin later. `!` marks a failure, `?` an unknown outcome, and `@` one shared process.
fn parse(text: &str) -> Vec<TestTransaction> {
    let step = |word: &str| {
        let key = usize::from(word.as_bytes()[1] - b'x');
        let values: Vec<_> = word[2..].bytes().map(|digit| i64::from(digit - b'0')).collect();
        if word.starts_with('w') { TestStep::Write(key, values[0]) } else { TestStep::Read(key, values) }
    };
    let mut transactions = Vec::new();
    for (group, time) in text.split(';').zip(0..) {
        for words in group.split('|') {
            let marks = [('!', HistoryOutcome::Failed), ('?', HistoryOutcome::Unknown)];
            let outcome = marks.iter().find(|(mark, _)| words.contains(*mark)).map_or(HistoryOutcome::Ok, |it| it.1);
            transactions.push(TestTransaction {
                span: OperationSpan { invoked: time, completed: time, outcome },
                process: if words.contains('@') { -1 } else { transactions.len() as i64 },
                steps: words.split_whitespace().filter(|word| word.len() > 1).map(step).collect(),
            });
        }
    }
    transactions
}

#[test]
fn each_anomaly_has_its_name_and_leaves_its_strongest_level() {
    for (model, history, anomalies, strongest) in [
        (ListAppend, "wx1; rx1 wx2 rx12; wx3 ?; rx12", "", "strict-serializable"),
        (ListAppend, "wx1 wy1 | wx2 wy2 | rx12 ry21", "G0:1", ""),
        (ListAppend, "wx1 !; rx1", "G1a:1", "strong-read-uncommitted"),
        (ListAppend, "wx1 !; wx2; rx12", "G1a:1 dirty-update:1", "strong-read-uncommitted"),
        (ListAppend, "wx1 wx2 | rx1", "G1b:1 G-single:1", "strong-read-uncommitted"),
        (ListAppend, "wx1 ry1 | wy1 rx1", "G1c:1", "strong-read-uncommitted"),
        (ListAppend, "wx1 wy1 | rx ry1", "G-single:1", "strong-read-committed"),
        (ListAppend, "wx1 wy1 ? | rx ry1", "G-single:1", "strong-read-committed"),
        (ListAppend, "wx1 | rx1 ry | wy1 | ry1 rx", "G-nonadjacent:1", "strong-read-committed"),
        (ListAppend, "rx wy1 | ry wx1", "G2-item:1", "strong-snapshot-isolation"),
        (ListAppend, "rx wx1 | rx wx2", "G2-item:1 lost-update:1", "strong-read-committed"),
        (ListAppend, "wx1; rx", "G-single-realtime:1", "strong-session-serializable strong-read-committed"),
        (ListAppend, "wx1 @; rx @", "G-single-process:1", "serializable strong-read-committed"),
        (ListAppend, "rx1; wx1", "G1c-realtime:1", "strong-session-serializable strong-read-uncommitted"),
        (ListAppend, "wx1; wx2; rx21", "G0-realtime:1", "strong-session-serializable"),
        (ListAppend, "wx1 @; wx2 @; rx21", "G0-process:1", "serializable"),
        (ListAppend, "wx1 | wx2 | rx1 | rx2", "incompatible-order:1", "strong-read-uncommitted"),
        (ListAppend, "wx1 wx2; rx21", "incompatible-order:1 G1b:1", "strong-read-uncommitted"),
        (ListAppend, "wx1; rx11", "duplicate-elements:1", ""),
        (ListAppend, "rx7", "garbage-read:1", ""),
        (ListAppend, "rx1 wx1", "future-read:1", "strong-read-uncommitted"),
        (ListAppend, "wx1 rx", "internal:1", "strong-read-committed"),
        (Register, "wx1 | wx2; rx1; rx1 wx3; rx3", "", "strict-serializable"),
        (Register, "wx1; wx2; rx1", "G-single-realtime:1", "strong-session-serializable strong-read-committed"),
        (
            Register,
            "wx1 | wx2; rx1 @; rx2 @; rx1 @",
            "G-single-process:1 G-nonadjacent-process:1",
            "serializable strong-read-committed",
        ),
        (Register, "wx1; rx1 wx2 | rx1 wx3", "G2-item:1 lost-update:1", "strong-read-committed"),
        (Register, "wx1 !; rx1 ry7", "garbage-read:1 G1a:1", ""),
        (Register, "wx1 wx2 | rx1", "G1b:1", "strong-read-uncommitted"),
    ] {
        let found = check(model, &parse(history)).unwrap();
        let levels = Vec::from_iter(found.strongest_levels(true).into_iter().map(ConsistencyLevel::name)).join(" ");
        assert_eq!((found.summary().as_str(), levels.as_str()), (anomalies, strongest), "{history}");
    }
    assert!(check(ListAppend, &parse("wx1; wx1")).unwrap_err().to_string().contains("append 1 to key 0 (#0; #1)"));
}

#[test]
fn the_shortest_cycle_is_the_one_that_is_explained() {
    let history = "wx1 | rx1 wx2 | rx12 wy1 | ry1 rx | wz1 wy2 | rz ry12";
    let found = check(ListAppend, &parse(history)).unwrap();
    let expected = [
        "T1 (#5): read key 2 as [], read key 1 as [1 2]",
        "T2 (#4): append 1 to key 2, append 2 to key 1",
        "T1 comes before T2, as T1 read key 2 without T2's 1 (read-write).",
        "T2 comes before T1, as T1 saw T2's 2 in key 1 (write-read).",
        "So T1 would have to come before itself.",
    ];
    assert_eq!(found.summary(), "G-single:2");
    assert_eq!(found.iter().next().unwrap().example.lines(), expected);
}

#[test]
fn many_readers_and_unread_writers_of_one_key_make_no_false_cycle() {
    let readers_and_writers = "rx | rx | rx | rx | rx | wx1 | wx2 | wx3 | wx4 wy1 | wx5 | rx wx6";
    assert_eq!(check(ListAppend, &parse(readers_and_writers)).unwrap().summary(), "");
    assert_eq!(
        check(ListAppend, &parse(&format!("{readers_and_writers} | rx ry1"))).unwrap().summary(),
        "G-single:1 G2-item:1"
    );
}

#[test]
fn one_long_cycle_is_found_among_many_milder_ones() {
    let length = 5000;
    let mut history = TransactionHistory::new(ListAppend);
    let span = OperationSpan { invoked: 0, completed: 0, outcome: HistoryOutcome::Ok };
    for index in 0..length {
        // Each transaction reads the one before it, except that the last one misses the first.
        history.begin(span, None);
        history.write(index, 1);
        history.read(index - 1, if index > 0 { &[1] } else { &[] });
        history.read(if index == length - 1 { -2 } else { -3 }, &[]);
        history.write(if index == 0 { -2 } else { -4 }, index);
        // A second transaction makes a write skew with it.
        history.read(length + index, &[]);
        history.begin(span, None);
        history.read(index, &[]);
        history.write(length + index, 1);
    }
    let found = check_transactions(&history, &NumberLabels).unwrap();
    let kind = AnomalyKind::Cycle(TransactionOrdering::None, DependencyCycleClass::GSingle);
    assert_eq!(found.iter().find(|anomaly| anomaly.kind == kind).unwrap().example.cycle.len(), length as usize);
}

fn apply(model: TransactionDataModel, state: &mut DatabaseState, key: usize, value: i64) {
    if model == Register {
        state[key].clear();
    }
    state[key].push(value);
}

fn written_keys(transaction: &TestTransaction) -> impl Iterator<Item = (usize, i64)> {
    transaction
        .steps
        .iter()
        .filter_map(|step| if let TestStep::Write(key, value) = *step { Some((key, value)) } else { None })
}

/// Decides a level by trying every order of commits, and every snapshot. It knows nothing of dependency graphs.
struct ExecutionSearch<'a> {
    model: TransactionDataModel,
    transactions: &'a [TestTransaction],
    level: ConsistencyLevel,
    committed: Vec<usize>,
    /// The state before any commit, and after each.
    states: Vec<DatabaseState>,
}

impl ExecutionSearch<'_> {
    fn must_follow(&self, earlier: usize, later: usize) -> bool {
        let (first, second) = (&self.transactions[earlier], &self.transactions[later]);
        let in_session = first.span.is_ok() && first.process == second.process && earlier < later;
        match self.level.ordering() {
            TransactionOrdering::None => false,
            TransactionOrdering::Process => in_session,
            TransactionOrdering::Realtime => in_session || first.span.precedes(&second.span),
        }
    }

    fn reads_match(&self, transaction: &TestTransaction, snapshot: usize) -> bool {
        let mut state = self.states[snapshot].clone();
        transaction.steps.iter().all(|step| match step {
            TestStep::Write(key, value) => {
                apply(self.model, &mut state, *key, *value);
                true
            }
            TestStep::Read(key, elements) => !transaction.span.is_ok() || state[*key] == *elements,
        })
    }

    fn can_commit(&self, index: usize) -> bool {
        let transaction = &self.transactions[index];
        let latest = self.committed.len();
        let conflicts = |other: usize| {
            written_keys(&self.transactions[other]).any(|(key, _)| written_keys(transaction).any(|own| own.0 == key))
        };
        let is_snapshot = |snapshot: usize| {
            self.committed[snapshot..].iter().all(|&other| !conflicts(other) && !self.must_follow(other, index))
                && self.reads_match(transaction, snapshot)
        };
        let earliest = if self.level.isolation() == IsolationLevel::SnapshotIsolation { 0 } else { latest };
        transaction.span.outcome != HistoryOutcome::Failed
            && !self.committed.contains(&index)
            && (0..self.transactions.len())
                .all(|other| !self.must_follow(other, index) || self.committed.contains(&other))
            && (earliest..=latest).any(is_snapshot)
    }

    fn succeeds(&mut self) -> bool {
        let all = 0..self.transactions.len();
        if all.clone().all(|index| !self.transactions[index].span.is_ok() || self.committed.contains(&index)) {
            return true;
        }
        for index in all {
            if self.can_commit(index) {
                let mut state = self.states[self.committed.len()].clone();
                written_keys(&self.transactions[index])
                    .for_each(|(key, value)| apply(self.model, &mut state, key, value));
                self.committed.push(index);
                self.states.push(state);
                if self.succeeds() {
                    return true;
                }
                self.committed.pop();
                self.states.pop();
            }
        }
        false
    }
}

/// The random choices for one step: its key, whether it writes, and what goes wrong if it reads.
type StepPlan = (usize, bool, u8);

/// The random choices for one transaction: its start, its length, its outcome, the age of its snapshot, and its steps.
type TransactionPlan = (u64, u64, u8, usize, Vec<StepPlan>);

fn plans() -> impl Strategy<Value = Vec<TransactionPlan>> {
    let steps = prop::collection::vec((0..KEYS, any::<bool>(), 0..60u8), 1..4);
    prop::collection::vec((0..6u64, 0..6u64, 0..12u8, 0..3usize, steps), 2..6)
}

/// Runs the transactions on a database with stale snapshots and rarer bugs. With `shows_versions`, the history shows
/// the order of all versions: lists are read at the end, and registers are read before they are written.
fn simulate(model: TransactionDataModel, plans: &[TransactionPlan], shows_versions: bool) -> Vec<TestTransaction> {
    let mut states = vec![DatabaseState::default()];
    let mut transactions = Vec::new();
    let mut values = 1..;
    for (&(start, length, fate, age, ref step_plans), position) in plans.iter().zip(0..) {
        let mut next_state = states[states.len() - 1].clone();
        let mut view = states[states.len().saturating_sub(1 + age)].clone();
        let mut steps = Vec::new();
        for &(key, writes, bug) in step_plans {
            if !writes || shows_versions && model == Register {
                let mut elements = if bug < 4 { next_state[key].clone() } else { view[key].clone() };
                match bug {
                    4 => elements.reverse(),
                    5 => elements.clear(),
                    6 => elements = vec![1 + position as i64],
                    _ => {}
                }
                steps.push(TestStep::Read(key, elements));
            }
            if writes {
                let value = values.next().unwrap();
                [&mut view, &mut next_state].into_iter().for_each(|state| apply(model, state, key, value));
                steps.push(TestStep::Write(key, value));
            }
        }
        let outcome = match fate {
            0 | 1 => HistoryOutcome::Failed,
            2 | 3 if !(shows_versions && model == Register) => HistoryOutcome::Unknown,
            _ => HistoryOutcome::Ok,
        };
        if fate != 0 && (fate, outcome) != (2, HistoryOutcome::Unknown) {
            states.push(next_state);
        }
        let span = OperationSpan { invoked: position + start, completed: position + start + length, outcome };
        transactions.push(TestTransaction { span, process: 0, steps });
    }
    transactions.sort_by_key(|transaction| transaction.span.invoked);
    for index in 0..transactions.len() {
        let (earlier, span) = (&transactions[..index], transactions[index].span);
        let is_free = |process: &i64| earlier.iter().all(|it| it.process != *process || it.span.precedes(&span));
        transactions[index].process = (0..).skip(index % 2).find(is_free).unwrap();
    }
    if shows_versions && model == ListAppend {
        let steps =
            states.pop().unwrap().into_iter().enumerate().map(|(key, list)| TestStep::Read(key, list)).collect();
        let span = OperationSpan { invoked: 99, completed: 99, outcome: HistoryOutcome::Ok };
        transactions.push(TestTransaction { span, process: 99, steps });
    }
    transactions
}

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases.max(2000), ..seeded() })]

    #[test]
    fn transactions_satisfy_a_level_if_some_execution_at_that_level_explains_them(
        plans in plans(),
        model in prop::sample::select(&[ListAppend, Register][..]),
        shows_versions: bool,
    ) {
        let transactions = simulate(model, &plans, shows_versions);
        let found = check(model, &transactions).unwrap();
        for level in ConsistencyLevel::ALL.into_iter().filter(|level| level.isolation() > IsolationLevel::ReadCommitted) {
            let states = vec![DatabaseState::default()];
            let holds = ExecutionSearch { model, transactions: &transactions, level, committed: Vec::new(), states }.succeeds();
            let is_exact = shows_versions || model == ListAppend && level.isolation() != IsolationLevel::SnapshotIsolation;
            if holds || is_exact {
                prop_assert_eq!(found.satisfies(level), holds, "{} {} {:?}", level, found.summary(), transactions);
            }
        }
    }
}
