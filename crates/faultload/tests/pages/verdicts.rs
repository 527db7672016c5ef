//! Every report leads with the verdict on a service, and `compare --gate` weighs it. The recorded runs are made up, so
//! that their figures do not depend on the machine.

use crate::looks::{MARKUP, browser};
use crate::support::{TestEnvironment, assert_contains_all};
use results::ResultsFile;
use results::service::{
    MeasuredTimeWindow, NoteEffect, OperationAction, OperationFailureMode, OperationOutcome, SafetyMeasure,
    SafetyViolation, ServiceEventRecord, ServiceFaultRecord, ServiceRunMetadata, ServiceVerdictRules,
    WorkloadOperationRow,
};

/// What happens in a made-up run of ten seconds, which has twenty operations a second and one fault at two seconds.
#[derive(Clone, Copy)]
struct MadeUpRun {
    latency_ms: f64,
    outage_s: f64,
    has_wrong_answer: bool,
    loses_writes: bool,
    is_inconclusive: bool,
    allowed: &'static [SafetyMeasure],
}

const SOUND: MadeUpRun = MadeUpRun {
    latency_ms: 2.0,
    outage_s: 0.5,
    has_wrong_answer: false,
    loses_writes: false,
    is_inconclusive: false,
    allowed: &[],
};
const LOSSY: MadeUpRun = MadeUpRun { loses_writes: true, ..SOUND };
const INCONCLUSIVE: MadeUpRun = MadeUpRun { is_inconclusive: true, ..SOUND };

impl MadeUpRun {
    fn operation(&self, number: u32) -> ServiceEventRecord {
        let start_s = f64::from(number) / 20.0;
        let (outcome, mode) = if (2.0..2.0 + self.outage_s).contains(&start_s) {
            (OperationOutcome::Failed, Some(OperationFailureMode::Error))
        } else if self.has_wrong_answer && number == 0 {
            (OperationOutcome::Wrong, Some(OperationFailureMode::Wrong))
        } else {
            (OperationOutcome::Ok, None)
        };
        ServiceEventRecord::Operation(WorkloadOperationRow {
            start_s,
            sent_s: Some(start_s),
            latency_ms: self.latency_ms,
            node: Some("db-1".into()),
            outcome,
            mode,
            action: OperationAction::Request(0),
            data: Default::default(),
            detail: None,
        })
    }

    fn records(&self) -> Vec<ServiceEventRecord> {
        let mut records: Vec<_> = (0..200).map(|number| self.operation(number)).collect();
        records.push(ServiceEventRecord::Fault(ServiceFaultRecord {
            id: 1,
            hit: 0,
            name: None,
            kind: "kill".into(),
            corrective: false,
            required: true,
            node: "db-1".into(),
            start_s: 2.0,
            end_s: Some(2.4),
            applied: true,
            evidence: None,
            undo: None,
        }));
        if self.loses_writes {
            records.push(ServiceEventRecord::SafetyViolation(SafetyViolation {
                node: Some("db-1".into()),
                sample: vec!["731".into(), MARKUP.into()],
                window: MeasuredTimeWindow::spanning([1.25, 1.75]),
                ..SafetyViolation::new(SafetyMeasure::LostWrites, 17)
            }));
        }
        if self.is_inconclusive {
            records.push(ServiceEventRecord::Note { text: "It timed out.".into(), effect: NoteEffect::Inconclusive });
        }
        records.extend([ServiceEventRecord::MeasuredSeconds(10.0), ServiceEventRecord::Finished]);
        records
    }
}

/// Writes a results file in which the runs are repeats, with the seeds 1, 2 and so on.
fn write_runs(env: &TestEnvironment, name: &str, runs: &[MadeUpRun]) {
    let mut file = ResultsFile::create_for_service(&env.path(name), &[], &[], true).unwrap();
    for (run, seed) in runs.iter().zip(1..) {
        let variant = if runs.len() > 1 { format!("default#{seed}") } else { "default".into() };
        let metadata = ServiceRunMetadata {
            variant: &variant,
            name: "store",
            seed,
            experiment: "",
            vars: "{}".into(),
            duration_s: 10.0,
            check: None,
            nodes: vec![("db-1", "db", None, String::new())],
        };
        file.add_service(&metadata).unwrap();
        for record in run.records() {
            file.record(record).unwrap();
        }
        file.commit().unwrap();
        file.record_verdict_rules(&ServiceVerdictRules { allowed: run.allowed, requires_faults: true }).unwrap();
        file.compute_measures().unwrap();
    }
}

#[test]
fn every_format_leads_with_the_verdict_and_gives_the_values_and_the_window_of_a_violation() {
    let env = TestEnvironment::new();
    write_runs(&env, "lossy.db", &[LOSSY]);
    let report =
        |file: &str, format: &str| env.run(&format!("faultload report {file} --format {format}")).assert_success();
    let violation = ["db-1 lost 17 acknowledged writes", "from 1.25 s to 1.75 s", "731"];
    let markdown = report("lossy.db", "md").stdout;
    assert_contains_all(
        markdown.split("\n|").next().unwrap(),
        &[&violation[..], &["Verdict: **fail**", "[!CAUTION]"]].concat(),
    );
    assert!(!markdown.contains(MARKUP));
    let junit = report("lossy.db", "junit").stdout;
    assert_contains_all(junit.split("<testcase").nth(1).unwrap(), &[&violation[..], &["verdict", "<failure"]].concat());
    let json = &report("lossy.db", "json").json()["runs"][0];
    assert_eq!([&json["summary"]["verdict"], &json["safety_violations"][0]["sample"][0]], ["fail", "731"]);

    write_runs(&env, "unsure.db", &[INCONCLUSIVE]);
    assert_contains_all(
        report("unsure.db", "junit").stdout.split("<testcase").nth(1).unwrap(),
        &["<error", "It timed out."],
    );
    write_runs(&env, "allowed.db", &[MadeUpRun { allowed: &[SafetyMeasure::LostWrites], ..LOSSY }]);
    assert_contains_all(
        &report("allowed.db", "junit").stdout,
        &[r#"failures="0" errors="0""#, "Allowed: db-1 lost 17"],
    );
    assert_contains_all(&report("allowed.db", "md").stdout, &["Verdict: **pass**", "**Allowed**: db-1 lost 17"]);

    let Some(browser) = browser() else { return };
    browser.open_report(&env, "lossy.db");
    assert_eq!(browser.text(".finding .badge"), "failed");
    assert_contains_all(&browser.text(".finding + .verdict .violation"), &violation);
    browser.assert_stays_text(&[".violation dd code"]);
    browser.assert_looks_right("violation");
}

#[test]
fn the_summary_of_repeats_leads_with_safety_and_a_null_hides_nothing() {
    let env = TestEnvironment::new();
    let unrecovered = MadeUpRun { outage_s: 8.0, ..SOUND };
    write_runs(&env, "a.db", &[LOSSY, SOUND, LOSSY, LOSSY, INCONCLUSIVE, unrecovered, SOUND, LOSSY]);
    let text = env.run("faultload compare a.db").assert_success().stdout;
    let tally = "4 of 8 runs lost writes (seeds 1, 3, 4, 8); 1 inconclusive";
    assert_contains_all(text.split("\n\n").next().unwrap(), &["Safety", tally]);
    assert_contains_all(
        &text,
        &["0.500 (7 of 8 runs)", "In 1 of the 8 runs of default, the recovery was not observed."],
    );
    assert_contains_all(&env.run("faultload report a.db --format md").assert_success().stdout[..200], &[tally]);
}

#[test]
fn the_gate_fails_on_safety_and_on_large_regressions_and_passes_noise() {
    let env = TestEnvironment::new();
    let allowed = MadeUpRun { allowed: &[SafetyMeasure::LostWrites], ..LOSSY };
    for (old, new, status, reason) in [
        (SOUND, MadeUpRun { latency_ms: 14.0, outage_s: 1.3, ..SOUND }, 0, ""),
        (SOUND, MadeUpRun { has_wrong_answer: true, ..SOUND }, 1, "worse in wrong: gave 1 wrong answer"),
        (SOUND, MadeUpRun { latency_ms: 60.0, ..SOUND }, 1, "worse in p50_ms: 60 against 2"),
        (SOUND, MadeUpRun { outage_s: 4.0, ..SOUND }, 1, "worse in downtime_s"),
        (SOUND, allowed, 1, "worse in lost_writes"),
        (allowed, allowed, 0, ""),
        (LOSSY, LOSSY, 1, "worse in lost_writes"),
        (LOSSY, SOUND, 0, ""),
        (SOUND, INCONCLUSIVE, 3, "new.db is inconclusive"),
        (INCONCLUSIVE, SOUND, 3, "old.db is inconclusive"),
        (INCONCLUSIVE, LOSSY, 1, "worse in lost_writes"),
    ] {
        write_runs(&env, "old.db", &[old]);
        write_runs(&env, "new.db", &[new]);
        assert_contains_all(
            &env.run("faultload compare old.db new.db --gate").assert_exit_code(status).stderr,
            &[reason],
        );
    }
    // Between repeats, a significant difference is a regression only if it is large enough to matter.
    let repeats =
        |latency_ms: f64| [0.0, 0.01, 0.02].map(|noise| MadeUpRun { latency_ms: latency_ms + noise, ..SOUND });
    write_runs(&env, "old.db", &repeats(2.0));
    for (latency_ms, status) in [(2.5, 0), (8.0, 1)] {
        write_runs(&env, "new.db", &repeats(latency_ms));
        env.run("faultload compare old.db new.db --gate").assert_exit_code(status);
    }
}
