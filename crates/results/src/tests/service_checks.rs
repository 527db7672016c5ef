//! The set and register checks on handwritten histories. Operations are a second apart, so none overlap.

use super::*;
use OperationAction::{Add, Read, Write};
use OperationOutcome::{Failed, Ok, Unknown};

type Step = (OperationAction, OperationOutcome, Option<OperationFailureMode>);

fn run(
    check: ConsistencyCheckKind,
    steps: &[Step],
    ending: impl IntoIterator<Item = ServiceEventRecord>,
) -> TempResultsFile {
    let record = |(&(action, outcome, mode), second): (&Step, u8)| operation(second.into(), action, outcome, mode);
    TempResultsFile::service(Some(check), steps.iter().zip(0..).map(record).chain(ending))
}

const ADDS: [Step; 5] = [
    (Add(1), Ok, None),
    (Add(2), Ok, None),
    (Add(3), Unknown, Some(OperationFailureMode::Late)),
    (Add(4), Unknown, Some(OperationFailureMode::NoAnswer)),
    (Add(5), Failed, Some(OperationFailureMode::Error)),
];

/// Returns `lost_writes`, and the values of the operations that are marked as lost.
fn lost_writes(steps: &[Step], final_members: Option<&[i64]>) -> (Option<u32>, Vec<i64>) {
    let final_read = final_members.map(|members| ServiceEventRecord::FinalSetMembers(members.into()));
    let test = run(ConsistencyCheckKind::Set, steps, final_read);
    let marked = test.file.rows("SELECT value FROM operations WHERE mode = 'lost'").unwrap();
    (test.file.row("SELECT lost_writes FROM summary").unwrap(), marked)
}

#[test]
fn acknowledged_writes_that_are_missing_are_lost_even_if_the_answer_was_late() {
    assert_eq!(lost_writes(&ADDS, Some(&[1, 3, 4])), (Some(1), vec![2]));
    assert_eq!(lost_writes(&ADDS, Some(&[])), (Some(3), vec![1, 2, 3]));
}

#[test]
fn unacknowledged_writes_may_be_missing_or_present() {
    assert_eq!(lost_writes(&ADDS, Some(&[1, 2, 3])), (Some(0), vec![]));
    assert_eq!(lost_writes(&ADDS, Some(&[1, 2, 3, 4])), (Some(0), vec![]));
}

#[test]
fn lost_writes_is_null_without_a_final_read_or_a_successful_write() {
    assert_eq!(lost_writes(&ADDS, None), (None, vec![]));
    assert_eq!(lost_writes(&ADDS[3..], Some(&[])), (None, vec![]));
}

fn write(key: i64, value: i64, outcome: OperationOutcome) -> Step {
    (Write { key, value }, outcome, None)
}

fn read(key: i64, value: Option<i64>) -> Step {
    (Read { key, value }, Ok, None)
}

/// Returns `linearizable`, and the ids of the counterexample's operations.
fn linearizable(steps: &[Step]) -> (Option<bool>, Vec<i64>) {
    let test = run(ConsistencyCheckKind::Register, steps, [ServiceEventRecord::Finished]);
    let counterexample = test.file.rows("SELECT id FROM counterexample ORDER BY id").unwrap();
    (test.file.row("SELECT linearizable FROM summary").unwrap(), counterexample)
}

#[test]
fn a_stale_read_is_a_violation_and_a_fresh_one_is_not() {
    let history = |seen| [write(0, 1, Ok), write(7, 2, Ok), read(0, Some(1)), write(7, 3, Ok), read(7, Some(seen))];
    assert_eq!(linearizable(&history(3)), (Some(true), vec![]));
    assert_eq!(linearizable(&history(2)), (Some(false), vec![2, 4, 5]));
}

#[test]
fn an_unknown_write_may_take_effect_late_or_never_but_a_failed_one_may_not() {
    assert_eq!(linearizable(&[write(0, 1, Unknown), read(0, None)]).0, Some(true));
    assert_eq!(linearizable(&[write(0, 1, Unknown), read(0, None), read(0, Some(1))]).0, Some(true));
    assert_eq!(linearizable(&[write(0, 1, Failed), read(0, Some(1))]), (Some(false), vec![2]));
}

#[test]
fn a_read_without_an_answer_is_not_a_read_of_nothing() {
    let unanswered = (Read { key: 0, value: None }, Unknown, Some(OperationFailureMode::NoAnswer));
    assert_eq!(linearizable(&[write(0, 1, Ok), unanswered, read(0, Some(1))]).0, Some(true));
    assert_eq!(linearizable(&[write(0, 1, Ok), read(0, None)]).0, Some(false));
}

#[test]
fn linearizable_is_null_without_a_read_or_for_a_run_that_was_cut_short() {
    let no_read = run(ConsistencyCheckKind::Register, &[write(0, 1, Ok)], [ServiceEventRecord::Finished]);
    let cut_short = run(ConsistencyCheckKind::Register, &[read(0, Some(1))], []);
    for test in [&no_read, &cut_short] {
        assert_eq!(test.file.row::<Option<bool>>("SELECT linearizable FROM summary").unwrap(), None);
    }
    let note: String = no_read.file.row("SELECT note FROM notes").unwrap();
    assert_eq!(note, "No operation succeeded that could be checked.");
}

#[test]
fn violations_add_up_over_the_invariants() {
    let violations = |rows: [u64; 2]| {
        let invariants = vec![("balance".into(), rows[0]), ("stock".into(), rows[1])];
        let test = TempResultsFile::service(None, [ServiceEventRecord::Violations(invariants)]);
        test.file.row::<(u32, u32)>("SELECT violations, (SELECT count(*) FROM notes) FROM summary").unwrap()
    };
    assert_eq!([[0, 0], [0, 3], [2, 3]].map(violations), [(0, 0), (3, 1), (5, 2)]);
}
