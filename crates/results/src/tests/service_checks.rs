//! The checks of a workload on handwritten histories. Operations are a second apart, so none overlap.

use super::*;
use FinalNodeStatus::{Answered, Crashed, Killed, Left, Unreadable, Unresponsive};
use OperationAction::{Add, Read, Write};
use OperationOutcome::{Failed, Ok, Unknown};
use StoredWorkloadValue::{Number, Text};

type Step = (OperationAction, OperationOutcome, Option<OperationFailureMode>);

/// Makes a run whose steps go to the nodes `a` and `b` in turn.
fn run(
    check: ConsistencyCheckKind,
    steps: &[Step],
    ending: impl IntoIterator<Item = ServiceEventRecord>,
) -> TempResultsFile {
    let record = |(&(action, outcome, mode), second): (&Step, u8)| {
        let mut record = operation(second.into(), action, outcome, mode);
        if let ServiceEventRecord::Operation(row) = &mut record {
            row.node = Some(["a", "b"][usize::from(second % 2)].into());
        }
        record
    };
    TempResultsFile::service(Some(check), steps.iter().zip(0..).map(record).chain(ending))
}

/// Makes a target that was not read. If it is down, it went down at 2.5 s.
fn unread(name: &str, status: FinalNodeStatus) -> FinalNodeRecord {
    FinalNodeRecord {
        node: name.into(),
        status,
        is_target: true,
        may_hold_data: status != Left,
        down_s: matches!(status, Killed | Crashed | Left).then_some(2.5),
        read_s: None,
        data: NodeWorkloadData::None,
        detail: None,
    }
}

fn holding(name: &str, data: NodeWorkloadData) -> FinalNodeRecord {
    FinalNodeRecord { read_s: Some(11.0), data, ..unread(name, Answered) }
}

fn set(name: &str, members: &[i64]) -> FinalNodeRecord {
    holding(name, NodeWorkloadData::Set(members.iter().copied().map(Number).collect()))
}

fn ending(replicated: Option<bool>, nodes: impl Into<Vec<FinalNodeRecord>>) -> [ServiceEventRecord; 2] {
    let state = FinalStateRecord { nodes: nodes.into(), replicated, ..FinalStateRecord::default() };
    [ServiceEventRecord::FinalState(state), ServiceEventRecord::Finished]
}

/// Lists the measure and the sample of each violation, followed by `inconclusive` if a note says so.
fn findings(test: &TempResultsFile) -> String {
    let sql = "SELECT measure || replace(sample, '\"', '') FROM safety_violations
        UNION ALL SELECT DISTINCT effect FROM notes WHERE effect = 'inconclusive'";
    test.file.rows::<String>(sql).unwrap().join(" ")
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
    let final_read = final_members.map(|members| ending(None, [set("a", members)]));
    let test = run(ConsistencyCheckKind::Set, steps, final_read.into_iter().flatten());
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

#[test]
fn each_anomaly_of_a_set_has_its_column_its_values_and_its_time() {
    let members = vec![Number(2), Number(2), Number(3), Number(5), Number(9), Text("x".into())];
    let test = run(ConsistencyCheckKind::Set, &ADDS, ending(None, [holding("a", NodeWorkloadData::Set(members))]));
    let sql = "SELECT lost_writes, unexpected_values, duplicated_values, failed_writes_present FROM summary";
    assert_eq!(test.file.row::<(u32, u32, u32, u32)>(sql).unwrap(), (1, 2, 1, 1));
    assert_eq!(
        findings(&test),
        r"lost_writes[1] unexpected_values[9,\x\] duplicated_values[2] failed_writes_present[5]"
    );
    assert_eq!(test.file.rows::<f64>("SELECT first_s FROM safety_violations").unwrap(), [0.0, 11.0, 1.0, 4.0]);
    assert_eq!(test.file.row::<String>("SELECT group_concat(value) FROM final_reads").unwrap(), "2,2,3,5,9,x");
}

/// Judges a set to which `a` added 1, 3 and 5, and `b` added 2 and 4. The last two came after 2.5 s.
fn judge_set(replicated: Option<bool>, nodes: [FinalNodeRecord; 2]) -> String {
    let steps = [1, 2, 3, 4, 5].map(|member| (Add(member), Ok, None));
    findings(&run(ConsistencyCheckKind::Set, &steps, ending(replicated, nodes)))
}

#[test]
fn replicas_must_agree_unless_the_nodes_do_not_replicate() {
    let shards = || [set("a", &[1, 3, 5]), set("b", &[2, 4])];
    assert_eq!(judge_set(None, shards()), "diverged_replicas[1,2,3,4,5]");
    assert_eq!(judge_set(Some(false), shards()), "");
    assert_eq!(judge_set(Some(false), [set("a", &[1, 5]), set("b", &[2, 4])]), "lost_writes[3]");
    assert_eq!(judge_set(None, [set("a", &[1, 2, 3, 4, 5]), set("b", &[1, 2, 3, 4, 5])]), "");
}

#[test]
fn a_write_that_a_dead_node_may_have_is_lost_only_if_the_service_replicates_and_went_on_without_it() {
    let survivor = |members| [set("a", members), unread("b", Killed)];
    assert_eq!(judge_set(None, survivor(&[1, 2, 3, 4, 5])), "");
    assert_eq!(judge_set(None, survivor(&[1, 2, 4, 5])), "lost_writes[3]");
    assert_eq!(judge_set(Some(false), survivor(&[1, 3, 4, 5])), "inconclusive");
    assert_eq!(judge_set(Some(true), survivor(&[1, 3, 4, 5])), "lost_writes[2]");
    // Nothing that `b` took has reached `a`, but `b` was down when 4 was sent.
    assert_eq!(judge_set(None, survivor(&[1, 3, 5])), "lost_writes[4] inconclusive");
    assert_eq!(judge_set(Some(false), [set("a", &[1, 3, 4, 5]), unread("b", Left)]), "lost_writes[2]");
}

#[test]
fn a_replica_that_cannot_be_read_does_not_excuse_what_the_others_lack() {
    let nodes = |status| [set("a", &[3, 4, 5]), unread("b", status)];
    assert_eq!(judge_set(None, nodes(Unreadable)), "lost_writes[1,2] inconclusive");
    assert_eq!(judge_set(Some(false), nodes(Unreadable)), "inconclusive");
    assert_eq!(judge_set(None, nodes(Unresponsive)), "unresponsive_nodes[b] inconclusive");

    let last_write = ServiceEventRecord::FinalOperation(FinalOperationRecord {
        sent_s: 10.9,
        ended_s: 11.0,
        node: "b".into(),
        outcome: Ok,
        action: Add(1000),
        data: Default::default(),
        detail: None,
    });
    let records = [last_write].into_iter().chain(ending(None, [set("a", &[1, 2]), unread("b", Unreadable)]));
    assert_eq!(findings(&run(ConsistencyCheckKind::Set, &ADDS[..2], records)), "inconclusive");
}

#[test]
fn a_target_that_does_not_answer_is_a_violation_only_if_every_fault_was_lifted() {
    let whole = || set("a", &[1, 2, 3, 4, 5]);
    assert_eq!(judge_set(None, [whole(), unread("b", Unresponsive)]), "unresponsive_nodes[b]");
    assert_eq!(judge_set(None, [whole(), unread("b", Unreadable)]), "inconclusive");
    assert_eq!(judge_set(None, [whole(), unread("b", Crashed)]), "");
    assert_eq!(judge_set(None, [unread("a", Crashed), unread("b", Crashed)]), "unresponsive_nodes[a,b]");
    assert_eq!(judge_set(None, [unread("a", Unresponsive), unread("b", Killed)]), "inconclusive");
    assert_eq!(judge_set(None, [unread("a", Killed), unread("b", Killed)]), "inconclusive");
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
fn a_read_of_a_failed_write_or_of_a_value_that_nobody_wrote_is_named() {
    let judge = |initial, seen| {
        let steps = [write(0, 1, Failed), write(1, 2, Ok), read(0, Some(seen))];
        let ending = [ServiceEventRecord::InitialRegisters(initial), ServiceEventRecord::Finished];
        findings(&run(ConsistencyCheckKind::Register, &steps, ending))
    };
    assert_eq!(judge(vec![], 1), "failed_writes_present[1] linearizable[read 1]");
    assert_eq!(judge(vec![], 2), "unexpected_values[2] linearizable[read 2]");
    assert_eq!(judge(vec![(0, 2)], 2), "");
}

#[test]
fn final_reads_of_registers_join_the_history_and_must_agree() {
    let judge = |value, on_replica: i64| {
        let (sent_s, ended_s, action) = (11.0, 11.1, Read { key: 0, value });
        let read = FinalOperationRecord {
            sent_s,
            ended_s,
            node: "a".into(),
            outcome: Ok,
            action,
            data: Default::default(),
            detail: None,
        };
        let nodes = [("a", value), ("b", Some(on_replica))]
            .map(|(name, value)| holding(name, NodeWorkloadData::Registers(vec![(0, value.map(Number))])));
        let records = [ServiceEventRecord::FinalOperation(read)].into_iter().chain(ending(None, nodes));
        let test = run(ConsistencyCheckKind::Register, &[write(0, 1, Ok), write(0, 2, Ok)], records);
        (findings(&test), test.file.rows::<i64>("SELECT id FROM counterexample ORDER BY sent_s").unwrap())
    };
    assert_eq!(judge(Some(2), 2), ("".into(), vec![]));
    assert_eq!(judge(Some(2), 1), ("diverged_replicas[register 0]".into(), vec![]));
    assert_eq!(judge(Some(1), 1), ("linearizable[write 1,write 2,read 1]".into(), vec![1, 2, -1]));
}

#[test]
fn linearizable_is_null_without_a_read_or_for_a_run_that_was_cut_short() {
    let no_read = run(ConsistencyCheckKind::Register, &[write(0, 1, Ok)], [ServiceEventRecord::Finished]);
    let cut_short = run(ConsistencyCheckKind::Register, &[read(0, Some(1))], []);
    for test in [&no_read, &cut_short] {
        assert_eq!(test.file.row::<Option<bool>>("SELECT linearizable FROM summary").unwrap(), None);
    }
    assert_eq!(findings(&no_read), "inconclusive");
}

#[test]
fn a_check_without_an_acknowledged_write_is_inconclusive() {
    let registers = [write(0, 1, Failed), read(0, None)];
    assert_eq!(
        findings(&run(ConsistencyCheckKind::Register, &registers, [ServiceEventRecord::Finished])),
        "inconclusive"
    );
    assert_eq!(findings(&run(ConsistencyCheckKind::Set, &ADDS[3..], ending(None, [set("a", &[])]))), "inconclusive");
}

#[test]
fn each_of_several_workloads_is_checked_by_itself_and_the_run_has_the_totals() {
    let mut test = TempResultsFile::service(None, []);
    let kept = [set("a", &[1, 2, 3])];
    for (name, nodes) in [("keeps", kept), ("loses", [set("a", &[1])])] {
        test.file.add_named_workload(name, "redis", Some(ConsistencyCheckKind::Set)).unwrap();
        let adds = (1..=3).map(|value| operation(value as f64, Add(value), Ok, None));
        for record in adds.chain(ending(None, nodes)) {
            test.file.record_of_workload(Some(name), record).unwrap();
        }
    }
    test.file.commit().unwrap();
    test.file.compute_measures().unwrap();
    let sql = "SELECT workload, operations, lost_writes FROM workloads UNION ALL SELECT verdict, operations, lost_writes FROM summary";
    let rows: Vec<(String, u32, u32)> = test.file.rows(sql).unwrap();
    assert_eq!(rows, [("keeps".into(), 3, 0), ("loses".into(), 3, 2), ("fail".into(), 6, 2)]);
}
