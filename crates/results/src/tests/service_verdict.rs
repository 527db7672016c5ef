//! The verdict on a service experiment: what fails it, what makes it inconclusive, and what the user can take over.

use super::measures::{fault, records};
use super::*;
use ServiceEventRecord::{Fault, Finished};
use ServiceVerdict::{Fail, Inconclusive, Pass};

/// Judges a run, and checks that `summary.verdict` and a later reader agree.
fn judge(test: &TempResultsFile, conditions: &[&str]) -> ServiceVerdict {
    let verdict = test.file.judge(&Vec::from_iter(conditions.iter().map(|&condition| condition.into()))).unwrap();
    let reopened = ResultsFile::open(&test.path).unwrap();
    assert_eq!(reopened.verdict(DEFAULT_VARIANT).unwrap(), verdict);
    assert_eq!(reopened.row::<String>("SELECT verdict FROM summary").unwrap(), verdict.service_verdict().name());
    verdict.service_verdict()
}

fn finished(records: impl IntoIterator<Item = ServiceEventRecord>) -> TempResultsFile {
    TempResultsFile::service(None, records.into_iter().chain([Finished]))
}

fn note(effect: NoteEffect) -> ServiceEventRecord {
    ServiceEventRecord::Note { text: "why".into(), effect }
}

fn violation(measure: SafetyMeasure) -> ServiceEventRecord {
    ServiceEventRecord::SafetyViolation(SafetyViolation::new(measure, 1))
}

fn answer(outcome: OperationOutcome) -> ServiceEventRecord {
    operation(1.0, OperationAction::Request(0), outcome, None)
}

#[test]
fn each_safety_violation_fails_a_run_unless_just_that_measure_is_allowed() {
    for measure in SafetyMeasure::ALL {
        let test = finished([violation(measure)]);
        let others: Vec<_> = SafetyMeasure::ALL.into_iter().filter(|other| *other != measure).collect();
        for (allowed, expected) in [(&[][..], Fail), (&others, Fail), (&[measure], Pass)] {
            test.file.record_verdict_rules(&ServiceVerdictRules { allowed, requires_faults: false }).unwrap();
            assert_eq!(judge(&test, &[]), expected, "{measure:?}");
        }
        assert_eq!(test.file.verdict(DEFAULT_VARIANT).unwrap().service.violations.len(), 1);
        assert_eq!(test.file.row::<String>("SELECT allowed_by FROM safety_violations").unwrap(), "allow");
    }
}

#[test]
fn an_expectation_takes_over_only_the_measures_that_it_reads() {
    let test = finished([answer(OperationOutcome::Ok), answer(OperationOutcome::Wrong)]);
    for (condition, expected) in [
        ("wrong = 1", Pass),
        ("summary.\"WRONG\" < 5", Pass),
        ("wrong_rate <= 0.5", Pass),
        ("wrong = 0", Fail),
        ("ok = 1", Fail),
        ("ok = 1 -- wrong is fine", Fail),
        ("(SELECT count(*) FROM operations WHERE outcome = 'wrong') = 1", Fail),
        ("NOT EXISTS (SELECT wrong FROM phases)", Fail),
        ("EXISTS (SELECT * FROM summary)", Fail),
    ] {
        assert_eq!(judge(&test, &[condition]), expected, "{condition}");
    }
    let test = finished([
        answer(OperationOutcome::Wrong),
        ServiceEventRecord::Violations(SafetyViolation::new(SafetyMeasure::Violations, 2)),
    ]);
    assert_eq!([judge(&test, &["wrong = 1"]), judge(&test, &["wrong = 1", "violations = 2"])], [Fail, Pass]);
    let wrong_only_in_the_final_phase = finished([answer(OperationOutcome::Ok), violation(SafetyMeasure::Wrong)]);
    assert_eq!(judge(&wrong_only_in_the_final_phase, &["wrong = 0"]), Fail);
}

#[test]
fn what_could_not_be_checked_is_inconclusive_and_a_failure_outweighs_it() {
    assert_eq!(judge(&finished([note(NoteEffect::None), answer(OperationOutcome::Ok)]), &[]), Pass);
    assert_eq!(judge(&finished([note(NoteEffect::Inconclusive)]), &["operations = 0"]), Inconclusive);
    assert_eq!(judge(&finished([answer(OperationOutcome::Failed)]), &["wrong = 0"]), Inconclusive);
    assert_eq!(judge(&finished([]), &["lost_writes = 0"]), Inconclusive);
    assert_eq!(judge(&finished([]), &["lost_writes = 0", "operations > 0"]), Fail);
    assert_eq!(judge(&finished([note(NoteEffect::Inconclusive), violation(SafetyMeasure::Wrong)]), &[]), Fail);
    let unread = [operation(1.0, OperationAction::Add(1), OperationOutcome::Ok, None), Finished];
    assert_eq!(judge(&TempResultsFile::service(Some(ConsistencyCheckKind::Set), unread), &[]), Inconclusive);
}

#[test]
fn an_unfinished_run_is_inconclusive_unless_it_has_violated_safety() {
    assert_eq!(judge(&TempResultsFile::service(None, [answer(OperationOutcome::Ok)]), &[]), Inconclusive);
    let test = TempResultsFile::service(None, [answer(OperationOutcome::Wrong)]);
    assert_eq!([judge(&test, &[]), judge(&test, &["wrong < 5"])], [Fail, Inconclusive]);
}

#[test]
fn a_run_that_applied_none_of_its_required_faults_is_inconclusive() {
    let optional = || Fault(ServiceFaultRecord { required: false, ..fault(1, 1.0, None) });
    let repair = Fault(ServiceFaultRecord { corrective: true, ..fault(2, 1.0, None) });
    let missed = || note(NoteEffect::FaultFailed);
    for (records, requires_faults, expected) in [
        (vec![], false, Pass),
        (vec![], true, Inconclusive),
        (vec![missed()], false, Inconclusive),
        (vec![missed(), optional(), repair], true, Inconclusive),
        (vec![optional(), Fault(fault(2, 2.0, None))], true, Pass),
        (vec![missed(), Fault(fault(2, 2.0, None))], true, Fail),
    ] {
        let test = finished(records);
        test.file.record_verdict_rules(&ServiceVerdictRules { allowed: &[], requires_faults }).unwrap();
        assert_eq!(judge(&test, &[]), expected);
    }
}

#[test]
fn an_expectation_sees_the_verdict_that_the_run_has_without_it() {
    let test = finished([]);
    assert_eq!([judge(&test, &["verdict = 'fail'"]), judge(&test, &["verdict = 'pass'"])], [Fail, Pass]);
}

fn recovery(test: &TempResultsFile) -> (Option<f64>, RecoveryStatus) {
    test.file.row("SELECT recovery_s, recovery_status FROM summary").unwrap()
}

#[test]
fn a_recovery_that_the_run_did_not_see_fails_only_a_bound_that_it_had_exceeded() {
    let test = TempResultsFile::service(None, records(&[(7.0, 10.0)], &[fault(1, 7.0, Some(10.0))]));
    assert_eq!(recovery(&test), (None, RecoveryStatus::NotObserved));
    assert_eq!(judge(&test, &[]), Pass);
    for condition in ["recovery_s < 5", "recovery_s BETWEEN 4 AND 5"] {
        assert_eq!(judge(&test, &[condition]), Inconclusive, "{condition}");
    }
    assert_eq!(judge(&test, &["recovery_s < 2"]), Fail);
}

#[test]
fn a_service_that_stays_unresponsive_never_recovered() {
    let mut records = records(&[(7.0, 10.0)], &[fault(1, 7.0, Some(8.0))]);
    records.push(violation(SafetyMeasure::UnresponsiveNodes));
    let test = TempResultsFile::service(None, records);
    let allowed = &[SafetyMeasure::UnresponsiveNodes];
    test.file.record_verdict_rules(&ServiceVerdictRules { allowed, requires_faults: true }).unwrap();
    assert_eq!(recovery(&test), (None, RecoveryStatus::Never));
    assert_eq!([judge(&test, &[]), judge(&test, &["recovery_s < 60"])], [Pass, Fail]);
}

#[test]
fn a_fault_just_before_the_end_does_not_hide_the_recoveries_that_were_seen() {
    let faults = [fault(1, 2.0, Some(3.0)), fault(2, 9.5, Some(10.0))];
    let test = TempResultsFile::service(None, records(&[(2.0, 3.0), (9.5, 10.0)], &faults));
    assert_eq!(recovery(&test), (Some(1.0), RecoveryStatus::Recovered));
    let statuses: Vec<RecoveryStatus> = test.file.rows("SELECT recovery_status FROM faults").unwrap();
    assert_eq!(statuses, [RecoveryStatus::Recovered, RecoveryStatus::NotObserved]);
}
