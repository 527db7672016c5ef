//! How workloads judge answers: bodies that vary, errors that leave the outcome open, and the workload's own queue.

use crate::experiments::{HTTP, LONG_TIMEOUT, NGINX, postgres, redis, web, when_succeeded};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Returns nginx with server-side includes, which serves this page.
fn web_with_page(page: &str) -> String {
    let page = page.replace('"', "\\\"");
    web(1).replace("echo hello >", &format!("echo '{page}' >")).replace("listen 80;", "listen 80; ssi on;")
}

#[test]
fn a_page_with_a_clock_and_a_request_id_is_still_checked() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let server = web_with_page(r#"<p><!--# echo var="date_gmt" --></p> <!--# echo var="request_id" --> balance 100"#);
    let variants = "variants = { same.vars.NEW = '100', lower.vars.NEW = '0', higher.vars.NEW = '700' }";
    let fault = "[[faults]]\nkind = 'command'\ntarget = 'web'\ncommand = 'sed -i s/100/$NEW/ index.html'";
    let (run, results) =
        env.attempt(3.0, &format!("{variants}{server}{HTTP}{LONG_TIMEOUT}{fault}\n{}", when_succeeded(5)));
    assert_contains_all(&run.stdout, &["checked apart from what varies by itself"]);
    results.assert_each("summary", "(wrong > 0) = (variant != 'same') AND (verdict = 'pass') = (variant = 'same')");
    results.assert_each("operations WHERE outcome = 'wrong'", "detail LIKE 'line 1 %`100`%'");
}

#[test]
fn a_page_of_which_nothing_can_be_learnt_is_inconclusive() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let (run, _) =
        env.attempt(0.3, &format!("{}{HTTP}{LONG_TIMEOUT}", web_with_page(r#"<!--# echo var="request_id" -->"#)));
    assert_contains_all(&run.assert_exit_code(3).stdout, &["could not be learnt", "mask"]);
}

/// Returns a fault that replaces the replies to half of the matching writes by errors, after the server has made them.
fn error_after_write(target: &str, pattern: &str) -> String {
    format!(
        "[[faults]]\nkind = 'message'\ntarget = '{target}'\naction = 'error'\ndirection = 'out'\nshare = '50%'
        match = {{ {pattern} }}\n"
    )
}

#[test]
fn an_error_of_redis_is_definite_only_if_it_is_a_known_refusal() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let variants = "variants = { ERR.vars.CODE = 'ERR', READONLY.vars.CODE = 'READONLY' }";
    let workload = format!("[workload]\nkind = 'redis'\ntarget = 'redis'\n{LONG_TIMEOUT}");
    let fault = error_after_write("redis", "command = 'SADD'");
    let (_, results) = env.attempt(1.5, &format!("{variants}{}{workload}{fault}code = '$CODE'", redis("")));
    results.assert_each("summary", "iif(variant = 'ERR', unknown > 0 AND failed = 0, failed > 0 AND unknown = 0)");
}

#[test]
fn an_ambiguous_commit_of_postgres_is_no_violation() {
    let Some(server) = postgres("") else { return };
    let env = TestEnvironment::new();
    let workload =
        format!("[workload]\nkind = 'postgres'\ntarget = 'db'\ncheck = 'register'\nrate = 40\n{LONG_TIMEOUT}");
    let results =
        env.experiment(3.0, &format!("{server}{workload}{}", error_after_write("db", "statement = 'INSERT *'")));
    results.assert_each("summary", "linearizable AND unknown > 0 AND failed = 0");
}

#[test]
fn the_queue_behind_a_slow_client_does_not_count_against_the_service() {
    let env = TestEnvironment::new();
    // One client that takes 0.1 s cannot send 100 operations within two seconds, however fast the machine is.
    let text = r#"
        [nodes.server]
        command = "exec sleep 999"
        [workload]
        kind = "command"
        target = "server"
        check = "none"
        connections = 1
        timeout = "3s"
        command = '''while read -r request; do sleep 0.1; echo '{"type": "ok"}'; done'''
    "#;
    let (run, results) = env.attempt(1.0, text);
    assert_contains_all(&run.assert_success().stdout, &["own connections were all busy"]);
    results.assert_each("summary", "ok = operations AND unsent > 50 AND NOT kept_up AND max_ms > 1000");
}
