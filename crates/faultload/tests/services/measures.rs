//! Measures agree with what can be worked out on paper.

use crate::experiments::{HTTP, NGINX, web};
use crate::support::{Lab, assert_mentions, lacks};

#[test]
fn one_of_two_servers_down_for_half_the_time_loses_a_quarter() {
    if lacks(NGINX) {
        return;
    }
    let lab = Lab::new();
    let kill = "[[faults]]\nkind = 'kill'\ntarget = 'web-1'\nat = '1s'\nfor = '3s'";
    let (run, results) = lab.attempt(6.0, &format!("expect = 'availability >= 0.9'{}{HTTP}{kill}", web(2)));
    assert_mentions(&run.exited(1).stderr, &["availability >= 0.9"]);
    results.assert_each("summary", "operations = 1200 AND abs(availability - 0.75) < 0.03 AND wrong = 0");
    results.assert_each("summary", "downtime_s < 0.5 AND recovery_s BETWEEN 2.9 AND 3.7");
    results.assert_each("summary", "lost_writes ISNULL AND linearizable ISNULL");
    results.assert_each("phases", "abs(availability - iif(phase = 'during', 0.5, 1)) < 0.07");
    results.assert_each("operations WHERE outcome != 'ok'", "node = 'web-1' AND mode = 'error'");
}

#[test]
fn a_pause_shows_in_the_percentiles_because_latency_counts_from_when_a_request_was_due() {
    if lacks(NGINX) {
        return;
    }
    let lab = Lab::new();
    let pause = "timeout = '3s'\nconnections = 2\n[[faults]]\nkind = 'pause'\ntarget = 'web'\nat = '1s'\nfor = '1s'";
    let results = lab.experiment(4.0, &format!("{}{HTTP}{pause}", web(1)));
    results.assert_each("summary", "availability = 1 AND p50_ms < 200 AND p90_ms > 500 AND p99_ms > 900");
    results.assert_each("phases WHERE phase = 'during'", "p50_ms BETWEEN 400 AND 900");
}

#[test]
fn a_timeout_is_unknown_and_late_if_its_answer_comes_afterwards() {
    if lacks(NGINX) {
        return;
    }
    let lab = Lab::new();
    let pause = "timeout = '300ms'\n[[faults]]\nkind = 'pause'\ntarget = 'web'\nat = '0.5s'\nfor = '1.5s'";
    let results = lab.experiment(3.0, &format!("{}{HTTP}{pause}", web(1)));
    results.assert_each("summary", "failed = 0 AND late > 50 AND no_answer > 50 AND unknown = late + no_answer");
    results.assert_each("faults", "abs(downtime_s - 1.2) < 0.3 AND abs(recovery_s - 1.2) < 0.4");
}

#[test]
fn a_service_that_stays_down_has_no_recovery_time_and_that_fails_an_expectation() {
    if lacks(NGINX) {
        return;
    }
    let lab = Lab::new();
    let kill = "[[faults]]\nkind = 'kill'\ntarget = 'web'\nat = '1s'";
    let (run, results) = lab.attempt(2.0, &format!("expect = 'recovery_s < 60'{}{HTTP}{kill}", web(1)));
    run.exited(1);
    results.assert_each("faults", "abs(downtime_s - 1) < 0.2 AND recovery_s ISNULL AND end_s ISNULL");
}
