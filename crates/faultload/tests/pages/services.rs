//! Reports on service experiments. The recorded run is made up, so that the right charts are known in advance.

use crate::browser::{ENTER, HOME, RIGHT};
use crate::looks::{MARKUP, browser};
use crate::support::{TestEnvironment, assert_contains_all};
use results::ResultsFile;
use results::service::{
    ConsistencyCheckKind, OperationAction, OperationFailureMode, OperationOutcome, ServiceEventRecord,
    ServiceFaultRecord, ServiceRunMetadata, WorkloadOperationRow,
};
use std::ops::Range;

const NODES: [&str; 2] = ["db-1", MARKUP];
/// The time during which the node whose name is [`MARKUP`] is down.
const OUTAGE_S: Range<f64> = 4.0..6.0;
/// The number of the operation that reads a stale value, and that value.
const STALE_READ: i64 = 1403;
const STALE_VALUE: i64 = 798;

fn is_up(node: &str, time_s: f64) -> bool {
    node != MARKUP || !OUTAGE_S.contains(&time_s)
}

/// Makes up 200 operations a second, which alternately write and read one register. Those on a dead node fail.
fn operations(has_stale_read: bool) -> Vec<ServiceEventRecord> {
    let mut records = Vec::new();
    let mut latest_write = None;
    for number in 0..2000 {
        let start_s = number as f64 / 200.0;
        let node = NODES[number as usize / 2 % 2];
        let is_ok = is_up(node, start_s);
        let action = if number % 2 == 0 {
            if is_ok {
                latest_write = Some(number);
            }
            OperationAction::Write { key: 0, value: number }
        } else if has_stale_read && number == STALE_READ {
            OperationAction::Read { key: 0, value: Some(STALE_VALUE) }
        } else {
            OperationAction::Read { key: 0, value: latest_write }
        };
        records.push(ServiceEventRecord::Operation(WorkloadOperationRow {
            start_s,
            sent_s: Some(start_s),
            latency_ms: 2.0,
            node: Some(node.into()),
            outcome: if is_ok { OperationOutcome::Ok } else { OperationOutcome::Failed },
            mode: (!is_ok).then_some(OperationFailureMode::Error),
            action,
            data: Default::default(),
            detail: (!is_ok).then(|| MARKUP.into()),
        }));
    }
    records
}

/// Makes up ten samples of two sensors a second on each node, and a log line with each sample of a live node.
fn samples_and_logs() -> Vec<ServiceEventRecord> {
    let mut records = Vec::new();
    for time_s in (0..100).map(|tenth| f64::from(tenth) / 10.0) {
        for node in NODES {
            let is_up = is_up(node, time_s);
            for (sensor, value) in [("up", Some(f64::from(is_up))), ("depth", is_up.then_some(time_s))] {
                records.push(ServiceEventRecord::Sample { time_s, node: node.into(), sensor: sensor.into(), value });
            }
            if is_up {
                records.push(ServiceEventRecord::Log {
                    time_s,
                    node: node.into(),
                    line: format!("at {time_s} {MARKUP}"),
                });
            }
        }
    }
    records
}

/// Records a made-up run of ten seconds on two nodes, one of which is killed for two seconds.
fn record(file: &mut ResultsFile, variant: &str, has_stale_read: bool) {
    let metadata = ServiceRunMetadata {
        variant,
        name: "store",
        seed: 5,
        experiment: MARKUP,
        vars: "{}".into(),
        duration_s: 10.0,
        check: Some(ConsistencyCheckKind::Register),
        nodes: NODES.iter().map(|&name| (name, "db", None, String::new())).collect(),
    };
    file.add_service(&metadata).unwrap();
    let mut records = vec![
        ServiceEventRecord::MeasurementStart(0.0),
        ServiceEventRecord::MeasuredSeconds(10.0),
        ServiceEventRecord::Finished,
    ];
    records.extend(operations(has_stale_read));
    records.extend(samples_and_logs());
    records.push(ServiceEventRecord::Fault(ServiceFaultRecord {
        id: 1,
        hit: 0,
        name: None,
        kind: "kill".into(),
        corrective: false,
        required: true,
        node: MARKUP.into(),
        start_s: OUTAGE_S.start,
        end_s: Some(OUTAGE_S.end),
        applied: true,
        evidence: Some(MARKUP.into()),
        undo: None,
    }));
    for record in records {
        file.record(record).unwrap();
    }
    file.commit().unwrap();
    file.compute_measures().unwrap();
}

/// Writes a results file with a made-up run for each variant, given by its name and whether it has a stale read.
pub fn write_service_results(env: &TestEnvironment, name: &str, variants: &[(&str, bool)]) {
    let mut file = ResultsFile::create_for_service(&env.path(name), &["depth"], &[], false).unwrap();
    for &(variant, has_stale_read) in variants {
        record(&mut file, variant, has_stale_read);
    }
}

#[test]
fn a_service_has_one_timeline_its_phases_and_the_proof_of_a_violation() {
    let Some(browser) = browser() else { return };
    let env = TestEnvironment::new();
    write_service_results(&env, "stale.db", &[("default", true)]);
    browser.open_report(&env, "stale.db");
    assert_contains_all(&browser.text("h1"), &["store was not linearizable, served 90.0% of 2,000 operations"]);
    browser.assert_stays_text(&[".log span", "td", "tbody th", "details code"]);
    assert_contains_all(&browser.text(".lanes .name"), &["db-1", &MARKUP[..40]]);

    // A shape's extent is its left edge and its width, in thousandths of the chart's width.
    let extent =
        |shape: &str| browser.value(&format!("[$('{shape}').getBBox()].flatMap((it) => [it.x, it.width]).join()"));
    assert_eq!(extent(".backdrop .window"), "400,200");
    assert_eq!(extent(".timeline .track.low .failed"), "400,200");
    let phases =
        browser.value("$$('[aria-label=Phases] tbody tr').map((it) => it.innerText.trim().replace(/\\s+/g, ' '))");
    assert_contains_all(&phases.to_string(), &["before 100.0% 200", "during 50.0% 100", "after 100.0% 200"]);
    let proof = browser.text(".operation b");
    assert!(
        proof.starts_with("write 798\nwrite ") && proof.ends_with("read gave 798") && proof.lines().count() == 3,
        "{proof}"
    );

    browser.tab_to(".timeline");
    browser.press(HOME);
    assert_eq!(browser.text(".throughput output"), "200 ok a second");
    browser.press(&RIGHT.repeat(50));
    assert_contains_all(&browser.text("output"), &["5.00 s to 5.10 s", "100 ok a second", "100 failed", "db-1: 5"]);
    browser.press(ENTER);
    let top = "$$('.log li').find((it) => it.offsetTop >= $('.log .scroller').scrollTop - 1).textContent";
    assert_contains_all(browser.value(top).as_str().unwrap(), &["5.000 db-1"]);
    browser.assert_looks_right("service");
    browser.tab_to("[data-filter]");
    browser.press("at 7.3");
    assert_eq!(browser.value("$$('.log li').filter((it) => it.checkVisibility()).length"), 2);

    write_service_results(&env, "sound.db", &[("default", false)]);
    browser.open_report(&env, "sound.db stale.db");
    assert_contains_all(&browser.text("h1"), &["In 2 runs of store, “stale.db” was not linearizable"]);
    assert_eq!(browser.value("[$$('.multiples figure').length, $$('.proof').length].join()"), "2,1");
    browser.assert_looks_right("compared");
}
