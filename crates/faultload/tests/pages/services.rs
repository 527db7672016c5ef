//! Reports on service experiments. The record is made up, so that the right picture is known.

use crate::browser::{ENTER, HOME, RIGHT};
use crate::looks::{MARKUP, browser};
use crate::support::{TestEnvironment, assert_contains_all};
use results::ResultsFile;
use results::service::{
    ConsistencyCheck, ExperimentMetadata, ExperimentRecord, FailureMode, FaultRecord, OperationAction,
    OperationOutcome, OperationRecord,
};

/// Ten seconds of writes and reads on two nodes. The one with a strange name is killed from 4 s to 6 s, and if
/// `forgets`, one read after that is stale.
pub fn record(file: &mut ResultsFile, variant: &str, forgets: bool) {
    let names = ["db-1", MARKUP];
    let nodes = names.iter().map(|&name| (name, "db", None, String::new())).collect();
    let (check, vars) = (Some(ConsistencyCheck::Register), "{}".into());
    let description = ExperimentMetadata {
        variant,
        name: "store",
        seed: 5,
        experiment: MARKUP,
        vars,
        duration_s: 10.0,
        check,
        nodes,
    };
    file.add_service(&description).unwrap();
    let (mut records, mut latest) = (
        vec![
            ExperimentRecord::MeasurementStart(0.0),
            ExperimentRecord::MeasuredSeconds(10.0),
            ExperimentRecord::Finished,
        ],
        None,
    );
    for number in 0..2000 {
        let (start_s, node) = (number as f64 / 200.0, names[number as usize / 2 % 2]);
        let is_ok = node != MARKUP || !(4.0..6.0).contains(&start_s);
        let action = match number % 2 {
            0 => OperationAction::Write { key: 0, value: number },
            _ => OperationAction::Read { key: 0, value: if forgets && number == 1403 { Some(798) } else { latest } },
        };
        latest = if is_ok && number % 2 == 0 { Some(number) } else { latest };
        let (outcome, mode) =
            if is_ok { (OperationOutcome::Ok, None) } else { (OperationOutcome::Failed, Some(FailureMode::Error)) };
        let (sent_s, node, detail) = (Some(start_s), Some(node.into()), mode.map(|_| MARKUP.into()));
        records.push(ExperimentRecord::Operation(OperationRecord {
            start_s,
            sent_s,
            latency_ms: 2.0,
            node,
            outcome,
            mode,
            action,
            detail,
        }));
    }
    for (time_s, node) in (0..100).map(|tenth| f64::from(tenth) / 10.0).flat_map(|time| names.map(|node| (time, node)))
    {
        let is_up = node != MARKUP || !(4.0..6.0).contains(&time_s);
        let values = [("up", Some(f64::from(is_up))), ("depth", is_up.then_some(time_s))];
        records.extend(values.map(|(name, value)| ExperimentRecord::Sample {
            time_s,
            node: node.into(),
            sensor: name.into(),
            value,
        }));
        records.extend(is_up.then(|| ExperimentRecord::Log {
            time_s,
            node: node.into(),
            line: format!("at {time_s} {MARKUP}"),
        }));
    }
    records.push(ExperimentRecord::Fault(FaultRecord {
        id: 1,
        hit: 0,
        name: None,
        kind: "kill".into(),
        corrective: false,
        node: MARKUP.into(),
        start_s: 4.0,
        end_s: Some(6.0),
        applied: true,
        evidence: Some(MARKUP.into()),
        undo: None,
    }));
    records.into_iter().try_for_each(|record| file.record(record)).unwrap();
    file.commit().and_then(|()| file.compute_measures()).unwrap();
}

pub fn store(env: &TestEnvironment, name: &str, variants: &[(&str, bool)]) {
    let mut file = ResultsFile::create_for_service(&env.path(name), &["depth"], &[], false).unwrap();
    variants.iter().for_each(|&(variant, forgets)| record(&mut file, variant, forgets));
}

#[test]
fn a_service_has_one_timeline_its_phases_and_the_proof_of_a_violation() {
    let Some(browser) = browser() else { return };
    let env = TestEnvironment::new();
    store(&env, "stale.db", &[("default", true)]);
    browser.open_report(&env, "stale.db");
    assert_contains_all(&browser.text("h1"), &["store was not linearizable, served 90.0% of 2,000 operations"]);
    browser.assert_stays_text(&[".log span", "td", "tbody th", "details code"]);
    assert_contains_all(&browser.text(".lanes .name"), &["db-1", &MARKUP[..40]]);

    // In thousandths of the width.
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

    store(&env, "sound.db", &[("default", false)]);
    browser.open_report(&env, "sound.db stale.db");
    assert_contains_all(&browser.text("h1"), &["In 2 runs of store, “stale.db” was not linearizable"]);
    assert_eq!(browser.value("[$$('.multiples figure').length, $$('.proof').length].join()"), "2,1");
    browser.assert_looks_right("compared");
}
