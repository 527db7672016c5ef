//! A run's measures, such as availability and recovery time, agree with what can be calculated from its faults.

use crate::experiments::{HTTP, LAST_FAULT_S, LONG_TIMEOUT, NGINX, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn one_of_two_servers_down_for_half_the_time_loses_a_quarter() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let kill = "[[faults]]\nkind = 'kill'\ntarget = 'web-1'\nat = '1s'\nfor = '3s'";
    let (run, results) =
        env.attempt(6.0, &format!("expect = 'availability >= 0.9'{}{HTTP}{LONG_TIMEOUT}{kill}", web(2)));
    assert_contains_all(&run.assert_exit_code(1).stderr, &["availability >= 0.9"]);
    // The server is out from the kill until its first answer after the restart, which is 3 s on an idle machine.
    let killed_s = results.query_number("SELECT start_s FROM faults");
    let back_s = results.query_number(&format!(
        "SELECT min(start_s) FROM operations WHERE node = 'web-1' AND outcome = 'ok' AND sent_s > {killed_s} + 3"
    ));
    let outage_s = back_s - killed_s;
    results.assert_each(
        "summary",
        &format!("operations = 1200 AND abs(availability - (1 - {outage_s} / 6.0 / 2)) < 0.03 AND wrong = 0"),
    );
    results.assert_each(
        "summary",
        &format!("downtime_s < 0.5 AND recovery_s >= 2.9 AND abs(recovery_s - {outage_s}) < 0.2"),
    );
    results.assert_each("summary", "lost_writes ISNULL AND linearizable ISNULL");
    let share_out = format!("max(0, min(end_s, {back_s}) - max(start_s, {killed_s})) / (end_s - start_s)");
    results.assert_each("phases", &format!("abs(availability - (1 - {share_out} / 2)) < 0.07"));
    results.assert_each("phases WHERE phase = 'during'", "abs(availability - 0.5) < 0.07 AND end_s - start_s >= 3");
    results.assert_each("operations WHERE outcome != 'ok'", "node = 'web-1' AND mode = 'error'");
}

#[test]
fn a_pause_shows_in_the_percentiles_because_latency_counts_from_when_a_request_was_due() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let pause = "timeout = '30s'\nconnections = 2\n[[faults]]\nkind = 'pause'\ntarget = 'web'\nat = '1s'\nfor = '1s'";
    let results = env.experiment(4.0, &format!("{}{HTTP}{pause}", web(1)));
    results.assert_each("summary", "availability = 1 AND p50_ms < 200 AND p90_ms > 500 AND p99_ms > 900");
    results.assert_each("phases WHERE phase = 'during'", "p50_ms BETWEEN 400 AND 900 * (end_s - start_s)");
}

#[test]
fn a_timeout_is_unknown_and_late_if_its_answer_comes_afterwards() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let pause = "timeout = '300ms'\n[[faults]]\nkind = 'pause'\ntarget = 'web'\nat = '0.5s'\nfor = '1.5s'";
    let results = env.experiment(3.0, &format!("{}{HTTP}{pause}", web(1)));
    results.assert_each("summary", "failed = 0 AND late > 50 AND no_answer > 50 AND unknown = late + no_answer");
    // Requests that are due in the last 300 ms of the pause get their answers in time.
    let outage_s = "(end_s - start_s - 0.3)";
    results
        .assert_each("faults", &format!("abs(downtime_s - {outage_s}) < 0.3 AND abs(recovery_s - {outage_s}) < 0.4"));
}

#[test]
fn a_service_that_stays_down_has_no_recovery_time_and_that_fails_an_expectation() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let kill = "[[faults]]\nkind = 'kill'\ntarget = 'web'\nat = '1s'";
    let (run, results) = env.attempt(2.0, &format!("expect = 'recovery_s < 60'{}{HTTP}{kill}", web(1)));
    run.assert_exit_code(1);
    results.assert_each("faults", "abs(downtime_s - (2 - start_s)) < 0.2 AND recovery_s ISNULL AND end_s ISNULL");
}

#[test]
fn an_outage_is_attributed_whole_to_its_own_fault_and_not_to_an_earlier_one() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let faults = "[[faults]]\nkind = 'command'\nname = 'before'\ncommand = 'true'\ntarget = 'web'\nat = '0.2s'
        [[faults]]\nkind = 'kill'\nname = 'crash'\ntarget = 'web'\nafter = 'before'\nwait = '0.8s'\nfor = '0.1s'
        [[faults]]\nkind = 'command'\ncommand = 'true'\ntarget = 'web'\nafter = 'crash'\nwait = '0.6s'";
    let slow_start = web(1).replace("exec /usr", "test -e old && sleep 1.2; touch old; exec /usr");
    let recovered = format!("operations WHERE outcome = 'ok' AND start_s > {LAST_FAULT_S} HAVING count(*) > 200");
    let results = env.experiment_until(
        0.0,
        &format!("{slow_start}{HTTP}{LONG_TIMEOUT}{faults}"),
        &["faults WHERE id = 3", &recovered],
    );
    results.assert_each("faults WHERE id < 3", "iif(id = 1, downtime_s = 0, downtime_s > 1.25 AND recovery_s > 1.25)");
}

#[test]
fn a_path_that_gives_404_is_refused_unless_that_status_is_expected() {
    if skip_without(NGINX) {
        return;
    }
    let (env, text) = (TestEnvironment::new(), format!("{}{HTTP}path = '/helth'", web(1)));
    assert_contains_all(&env.attempt(0.2, &text).0.assert_exit_code(2).stderr, &["/helth gives status 404"]);
    env.experiment(0.2, &format!("{text}\nstatus = 404")).assert_each("summary", "availability = 1");
}

#[test]
fn repeats_give_intervals_and_the_gate_catches_a_version_that_is_worse() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let rest =
        "[network]\ndelay = '$DELAY'\n[measures]\nslow = 'SELECT count(*) FROM operations WHERE latency_ms > 50'";
    env.write("experiment.toml", format!("duration = '0.3s'\nvars.DELAY = '1ms'{}{HTTP}{rest}", web(1)));
    assert_contains_all(
        &env.run("faultload run . --repeat 3 --out old.db").assert_success().stdout,
        &["95% intervals", "slow"],
    );
    env.run("faultload run . --repeat 3 --out new.db --set DELAY=60ms").assert_success();
    env.results("new.db").assert_each("summary", "slow = 60");
    assert_contains_all(
        &env.run("faultload compare old.db new.db --gate").assert_exit_code(1).stderr,
        &["new.db is worse in p50_ms"],
    );
    env.run("faultload compare new.db old.db --gate").assert_success();
}
