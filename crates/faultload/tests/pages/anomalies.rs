//! The append, bank, counter, queue and compare-and-set checks on made-up runs: their verdicts, their exported
//! histories, and the drawing of a cycle.

use crate::looks::{MARKUP, browser};
use crate::support::{TestEnvironment, assert_contains_all};
use OperationAction::{Cas, Dequeue, Enqueue, Increment, ReadBalances, ReadCounter, Transfer};
use OperationOutcome::{Failed, Unknown};
use results::ResultsFile;
use results::service::*;

/// An operation that starts at a whole second and takes half a second. From 10 s on, it is in the final phase.
fn at(second: u8, outcome: OperationOutcome, action: OperationAction, data: OperationData) -> ServiceEventRecord {
    let (sent_s, detail) = (f64::from(second), (outcome != OperationOutcome::Ok).then(|| MARKUP.into()));
    if second >= 10 {
        let (ended_s, node) = (sent_s + 0.5, "db-1".into());
        return ServiceEventRecord::FinalOperation(FinalOperationRecord {
            sent_s,
            ended_s,
            node,
            outcome,
            action,
            data,
            detail,
        });
    }
    let (start_s, sent_s, node) = (sent_s, Some(sent_s), Some(MARKUP.into()));
    ServiceEventRecord::Operation(WorkloadOperationRow {
        start_s,
        sent_s,
        latency_ms: 500.0,
        node,
        outcome,
        mode: None,
        action,
        data,
        detail,
    })
}

fn ok(second: u8, action: OperationAction) -> ServiceEventRecord {
    at(second, OperationOutcome::Ok, action, OperationData::None)
}

fn txn(second: u8, triples: &str) -> ServiceEventRecord {
    let action = OperationAction::Transaction { number: second.into(), writes: triples.contains("append") };
    let steps = serde_json::from_str(&format!("[{}]", triples.replace('\'', "\""))).unwrap();
    at(second, OperationOutcome::Ok, action, OperationData::Steps(steps))
}

fn balances(second: u8, one: i64, other: i64) -> ServiceEventRecord {
    at(second, OperationOutcome::Ok, ReadBalances, OperationData::Balances(vec![(0, Some(one)), (1, Some(other))]))
}

fn dequeue(second: u8, messages: &[i64]) -> ServiceEventRecord {
    at(second, OperationOutcome::Ok, Dequeue { key: 0, limit: 5 }, OperationData::Messages(messages.into()))
}

/// Writes `run.db`. Without parameters, the check is that of registers.
fn record(
    env: &TestEnvironment,
    parameters: Option<HistoryCheckParameters>,
    operations: Vec<ServiceEventRecord>,
) -> ResultsFile {
    let check = Some(match parameters {
        Some(HistoryCheckParameters::Append { .. }) => ConsistencyCheckKind::Append,
        Some(HistoryCheckParameters::Bank { .. }) => ConsistencyCheckKind::Bank,
        Some(HistoryCheckParameters::Counter { .. }) => ConsistencyCheckKind::Counter,
        Some(HistoryCheckParameters::Queue { .. }) => ConsistencyCheckKind::Queue,
        None => ConsistencyCheckKind::Register,
    });
    let mut file = ResultsFile::create_for_service(&env.path("run.db"), &[], &[], true).unwrap();
    let (vars, nodes) = ("{}".into(), vec![("db-1", "db", None, String::new())]);
    let metadata = ServiceRunMetadata {
        variant: "default",
        name: "store",
        seed: 1,
        experiment: "",
        vars,
        duration_s: 10.0,
        check,
        nodes,
    };
    file.add_service(&metadata).unwrap();
    let node = FinalNodeRecord {
        node: "db-1".into(),
        status: FinalNodeStatus::Answered,
        is_target: true,
        may_hold_data: true,
        down_s: None,
        read_s: Some(11.0),
        data: NodeWorkloadData::None,
        detail: None,
    };
    let ending = [
        ServiceEventRecord::MeasurementStart(0.0),
        ServiceEventRecord::MeasuredSeconds(10.0),
        ServiceEventRecord::FinalState(FinalStateRecord { nodes: vec![node], ..Default::default() }),
        ServiceEventRecord::Finished,
    ];
    for record in parameters.map(ServiceEventRecord::CheckParameters).into_iter().chain(operations).chain(ending) {
        file.record(record).unwrap();
    }
    file.commit().unwrap();
    file.compute_measures().unwrap();
    file
}

/// A write skew, a stale read, and the final read of both keys.
fn skewed_transactions() -> Vec<ServiceEventRecord> {
    vec![
        txn(0, "['r', 1, []], ['append', 2, 1], ['append', 3, 1]"),
        txn(0, "['r', 2, null], ['append', 1, 1]"),
        txn(2, "['append', 3, 2]"),
        txn(3, "['append', 4, 1]"),
        txn(3, "['r', 4, [1]], ['r', 3, [1]]"),
        txn(10, "['r', 1, [1]], ['r', 2, [1]], ['r', 3, [1, 2]], ['r', 4, [1]]"),
    ]
}

#[test]
fn a_run_and_its_exported_history_get_their_verdicts() {
    let append = |consistency| Some(HistoryCheckParameters::Append { consistency });
    let (snapshot, serial) = (append(ConsistencyLevel::SnapshotIsolation), append(ConsistencyLevel::Serializable));
    let bank = Some(HistoryCheckParameters::Bank { accounts: vec![0, 1], total: 10, negative_balances: false });
    let counter = Some(HistoryCheckParameters::Counter { initial: 0 });
    let queue = Some(HistoryCheckParameters::Queue { ordered: true, redelivers: false });
    let transfer = || ok(1, Transfer { from: 0, to: 1, amount: 1 });
    let count = |second, count| ok(second, ReadCounter(Some(count)));
    let enqueue = |second: u8| ok(second, Enqueue { key: 0, value: second.into() });
    let cas = |second: u8, from, swapped| ok(second, Cas { key: 0, from, to: second.into(), swapped });
    let read = |value| ok(10, OperationAction::Read { key: 0, value: Some(value) });
    let increment = |second, outcome| at(second, outcome, Increment(1), OperationData::None);
    let env = TestEnvironment::new();
    for (parameters, operations, expected, exported_status) in [
        (&snapshot, skewed_transactions(), "pass", 1),
        (&serial, skewed_transactions(), "fail anomalies[G2-item (1)]", 1),
        (&serial, vec![txn(1, "['append', 1, 5]"), txn(10, "['r', 1, [5]]")], "pass", 0),
        (&serial, vec![txn(1, "['append', 1, 5]"), txn(10, "['r', 1, []]")], "fail lost_writes[5 in key 1]", 1),
        (&serial, vec![txn(1, "['append', 1, 5]"), txn(10, "['r', 2, []]")], "inconclusive", 0),
        (&serial, vec![txn(1, "['r', 1, []]"), txn(10, "['r', 1, []]")], "inconclusive", 0),
        (&bank, vec![balances(0, 5, 5), transfer(), balances(10, 4, 6)], "pass", 0),
        (&bank, vec![balances(0, 5, 5), transfer(), balances(1, 4, 5)], "fail anomalies[wrong-total (1)]", 1),
        (&bank, vec![transfer()], "inconclusive", 0),
        (&counter, vec![ok(0, Increment(1)), increment(1, Unknown), count(2, 1), count(10, 2)], "pass", 0),
        (
            &counter,
            vec![ok(0, Increment(1)), increment(1, Failed), count(10, 2)],
            "fail anomalies[count-too-high (1)]",
            1,
        ),
        (&counter, vec![ok(0, Increment(1)), count(1, 1), count(10, 0)], "fail lost_writes[]", 1),
        (&queue, vec![enqueue(1), enqueue(2), dequeue(3, &[1]), dequeue(10, &[2])], "pass", 0),
        (&queue, vec![enqueue(1), enqueue(2), dequeue(3, &[1])], "inconclusive", 3),
        (
            &queue,
            vec![enqueue(1), enqueue(2), enqueue(3), dequeue(4, &[2, 1, 2]), dequeue(10, &[])],
            "fail lost_writes[3] duplicated_values[2] reordered_messages[1]",
            1,
        ),
        (&None, vec![cas(1, None, true), cas(2, None, false), cas(3, Some(1), true), read(3)], "pass", 0),
        (
            &None,
            vec![cas(1, None, true), cas(2, None, true), read(2)],
            "fail linearizable[cas nothing to 1,cas nothing to 2]",
            1,
        ),
    ] {
        let file = record(&env, parameters.clone(), operations);
        let sql = "SELECT verdict FROM summary UNION ALL
            SELECT * FROM (SELECT measure || replace(sample, '\"', '') FROM safety_violations ORDER BY measure != 'lost_writes')";
        assert_eq!(file.rows::<String>(sql).unwrap().join(" "), expected);
        drop(file);
        env.write("history.edn", &env.run("faultload export run.db").assert_success().stdout);
        env.run("faultload judge history.edn").assert_exit_code(exported_status);
    }
}

#[test]
fn a_cycle_is_drawn_in_the_report_and_put_into_words_in_the_other_formats() {
    let env = TestEnvironment::new();
    let parameters = HistoryCheckParameters::Append { consistency: ConsistencyLevel::StrictSerializable };
    let file = record(&env, Some(parameters), skewed_transactions());
    assert_eq!(
        file.row::<String>("SELECT strongest_level FROM summary").unwrap(),
        "snapshot-isolation, strong-read-committed"
    );
    drop(file);
    for format in ["md", "junit", "json"] {
        let report = env.run(&format!("faultload report run.db --format {format}")).assert_success().stdout.clone();
        assert_contains_all(&report, &["G-single-realtime", "T1 read key 1 without T2"]);
    }
    let Some(browser) = browser() else { return };
    browser.open_report(&env, "run.db");
    browser.assert_stays_text(&[".transaction small"]);
    assert_eq!(browser.text(".dependency b"), "read-write\nread-write\nread-write\nreal-time");
    assert_contains_all(&browser.text(".transaction .evidence"), &["read key 1 as []", "append 2 to key 3"]);
    browser.assert_looks_right("anomalies");
}
