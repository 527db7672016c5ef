//! The measures of a service against values worked out by hand. Each run has 16 operations a second for ten seconds,
//! so that all times are exact in binary.

use super::*;
use std::ops::Range;

pub fn fault(id: u64, start_s: f64, end_s: Option<f64>) -> ServiceFaultRecord {
    ServiceFaultRecord {
        id,
        hit: 0,
        name: None,
        kind: "kill".into(),
        corrective: false,
        required: true,
        node: "db".into(),
        start_s,
        end_s,
        applied: true,
        evidence: None,
        undo: None,
    }
}

/// Makes the records of a run in which the operations that are due during an outage fail.
pub fn records(outages: &[(f64, f64)], faults: &[ServiceFaultRecord]) -> Vec<ServiceEventRecord> {
    let record = |number: u32| {
        let (start_s, action) = (f64::from(number) / 16.0, OperationAction::Request(number.into()));
        if outages.iter().any(|&(start, end)| Range { start, end }.contains(&start_s)) {
            operation(start_s, action, OperationOutcome::Failed, Some(OperationFailureMode::Error))
        } else {
            operation(start_s, action, OperationOutcome::Ok, None)
        }
    };
    let faults = faults.iter().cloned().map(ServiceEventRecord::Fault);
    (0..160).map(record).chain(faults).chain([ServiceEventRecord::Finished]).collect()
}

fn run(outages: &[(f64, f64)], faults: &[ServiceFaultRecord]) -> TempResultsFile {
    TempResultsFile::service(None, records(outages, faults))
}

/// Reads the downtime and the recovery time from each row of a view.
fn downtime_and_recovery(test: &TempResultsFile, view: &str) -> Vec<[Option<f64>; 2]> {
    test.file.rows(&format!("SELECT downtime_s, recovery_s FROM {view}")).unwrap()
}

#[test]
fn a_fault_that_does_no_harm_leaves_every_measure_perfect() {
    let test = run(&[], &[fault(1, 2.0, Some(4.0))]);
    let sql = "SELECT availability, throughput, p50_ms, faults, downtime_s, recovery_s FROM summary";
    assert_eq!(test.file.row::<[f64; 6]>(sql).unwrap(), [1.0, 16.0, 10.0, 1.0, 0.0, 0.0]);
    assert_eq!(test.file.row::<u32>("SELECT count(*) FROM spread").unwrap(), 0);
}

#[test]
fn an_outage_that_outlasts_its_fault_is_measured_in_the_summary_and_the_phases() {
    // The 40 operations from 2.5 s to 5 s fail: 24 of the 32 during the fault, and 16 of the 96 after it.
    let test = run(&[(2.5, 5.0)], &[fault(1, 2.0, Some(4.0))]);
    let sql = "SELECT operations, ok, failed, error, availability, throughput, downtime_s, recovery_s FROM summary";
    assert_eq!(test.file.row::<[f64; 8]>(sql).unwrap(), [160.0, 120.0, 40.0, 40.0, 0.75, 12.0, 2.5, 3.0]);
    let sql = "SELECT start_s, end_s, operations, ok, error FROM phases ORDER BY start_s";
    assert_eq!(
        test.file.rows::<[f64; 5]>(sql).unwrap(),
        [[0.0, 2.0, 32.0, 32.0, 0.0], [2.0, 4.0, 32.0, 8.0, 24.0], [4.0, 10.0, 96.0, 80.0, 16.0]]
    );
    let spread: (u32, String, String, f64) = test.file.row("SELECT fault, node, sign, time_s FROM spread").unwrap();
    assert_eq!(spread, (1, "workload".into(), "error".into(), 2.51));
}

#[test]
fn each_fault_answers_for_its_own_outage_and_the_summary_has_the_worst() {
    let test = run(&[(2.0, 3.0), (6.5, 8.0)], &[fault(1, 2.0, Some(3.0)), fault(2, 6.0, Some(7.0))]);
    assert_eq!(downtime_and_recovery(&test, "faults"), [[Some(1.0), Some(1.0)], [Some(1.5), Some(2.0)]]);
    assert_eq!(downtime_and_recovery(&test, "summary"), [[Some(1.5), Some(2.0)]]);
}

#[test]
fn an_outage_that_runs_into_the_next_fault_counts_against_both() {
    let test = run(&[(2.0, 7.0)], &[fault(1, 2.0, Some(3.0)), fault(2, 5.0, Some(6.0))]);
    assert_eq!(downtime_and_recovery(&test, "faults"), [[Some(5.0), Some(5.0)], [Some(2.0), Some(2.0)]]);
}

#[test]
fn the_longest_outage_without_a_recovery_makes_the_recovery_time_null() {
    let test = run(&[(2.0, 3.0), (6.0, 10.0)], &[fault(1, 2.0, Some(3.0)), fault(2, 6.0, None)]);
    assert_eq!(downtime_and_recovery(&test, "faults"), [[Some(1.0), Some(1.0)], [Some(4.0), None]]);
    assert_eq!(downtime_and_recovery(&test, "summary"), [[Some(4.0), None]]);
}

#[test]
fn repairs_and_faults_that_were_not_applied_have_no_measures() {
    let unapplied = ServiceFaultRecord { applied: false, ..fault(1, 2.0, None) };
    let repair = ServiceFaultRecord { corrective: true, ..fault(2, 3.0, None) };
    let test = run(&[(2.0, 4.0)], &[unapplied, repair]);
    assert_eq!(downtime_and_recovery(&test, "faults"), [[None; 2]; 2]);
    assert_eq!(test.file.row::<(u32, f64)>("SELECT faults, availability FROM summary").unwrap(), (0, 0.8));
}

#[test]
fn what_follows_the_loss_of_a_remote_host_is_not_held_against_the_service() {
    let mut records = records(&[(5.0, 10.0)], &[fault(1, 2.0, Some(3.0))]);
    records.push(ServiceEventRecord::RemoteHost(RemoteHostRecord {
        name: "far".into(),
        nodes: "db".into(),
        cores: 1.0,
        memory: 1,
        delay_ms: 1.0,
        clock_offset_ms: None,
        clock_error_ms: None,
        clock_drift_ms: None,
        control_messages: None,
        control_bytes: None,
        total_bytes: 1,
        lost_s: Some(5.0),
    }));
    let test = TempResultsFile::service(None, records);
    let sql = "SELECT operations, availability, throughput, downtime_s FROM summary";
    assert_eq!(test.file.row::<[f64; 4]>(sql).unwrap(), [80.0, 1.0, 16.0, 0.0]);
    assert_eq!(test.file.verdict(DEFAULT_VARIANT).unwrap().status, VerdictStatus::Unfinished);
}
