//! Passwords and tokens reach the service, and neither the results, the reports nor the terminal.

use crate::experiments::{LONG_TIMEOUT, redis};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Asserts that no file in the directory `out` holds any of the texts.
fn assert_nowhere(env: &TestEnvironment, texts: &[&str]) {
    for text in texts {
        let found = env.run(&format!("grep -rlaF -e '{text}' out"));
        assert_eq!(found.assert_exit_code(1).stdout, "", "{text}");
    }
}

#[test]
fn no_secret_is_stored_or_shown_however_it_was_given() {
    let env = TestEnvironment::new();
    let text = r#"
        duration = "0.2s"
        expect = "(SELECT count(*) FROM logs WHERE line LIKE 'set $PASSWORD') = 1"
        vars = { API_TOKEN = "declared-8f3k", URL = "amqp://app:in-a-url-77@queue/" }
        [nodes.a]
        setup = """
            echo set $PASSWORD; echo $API_TOKEN $URL $DEPLOY_SECRET; printf %s $PASSWORD | base64
            DB_PASSWORD=inline-41xq; echo $DB_PASSWORD"""
        command = "exec sleep 999"
        [workload]
        kind = "command"
        target = "a"
        check = "none"
        timeout = "30s"
        command = """
            read -r request; echo '{"type": "ok"}'
            while read -r request; do printf '{"type": "fail", "error": "bad %s"}\\n' $PASSWORD; done"""
        [[faults]]
        kind = "command"
        target = "a"
        command = "echo $API_TOKEN"
    "#;
    env.write("experiment.toml", text);
    env.run("mkdir out").assert_success();
    env.run("DEPLOY_SECRET=inherited-5z faultload run experiment.toml --set PASSWORD=swordfish --out out/run.db >out/terminal 2>&1");
    for format in ["html", "md", "json", "xml"] {
        env.run(&format!("faultload report out/run.db --out out/report.{format} && test -s out/report.{format}"))
            .assert_success();
    }
    assert_nowhere(&env, &["swordfish", "c3dvcmRmaXNo", "declared-8f3k", "in-a-url-77", "inherited-5z", "inline-41xq"]);
    let results = env.results("out/run.db");
    assert_eq!(
        results.query_column("SELECT DISTINCT detail FROM operations WHERE outcome = 'failed'"),
        "bad [redacted]"
    );
    assert_eq!(results.query_column("SELECT held FROM expectation"), "1");
    results.assert_each("faults", "evidence LIKE '%[redacted]%'");
    results
        .assert_each("about", "vars ->> 'URL' = 'amqp://app:[redacted]@queue/' AND experiment LIKE '%exec sleep 999%'");
}

#[test]
fn a_run_that_stops_does_not_quote_a_secret() {
    let env = TestEnvironment::new();
    let workload = "[workload]\nkind = 'http'\ntarget = 'a'\nheaders = { Authorization = 'Bearer abc.DEF-123' }";
    env.write(
        "stops.toml",
        format!("duration = '1s'\n[nodes.a]\nsetup = 'echo abc.DEF-123; false'\ncommand = 'true'\n{workload}"),
    );
    env.write("invalid.toml", "duration = '$TOKEN'\nvars.TOKEN = 'abc.DEF-123'\nnodes.a.command = 'true'");
    env.run("mkdir out").assert_success();
    for file in ["stops", "invalid"] {
        let run = env.run(&format!("faultload run {file}.toml --out out/{file}.db")).assert_exit_code(2);
        assert!(run.stderr.contains("[redacted]") && !run.stderr.contains("DEF-123"), "{}", run.stderr);
    }
    assert_nowhere(&env, &["DEF-123"]);
}

#[test]
fn a_password_comes_from_the_environment_and_a_common_one_garbles_nothing() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let server = redis("--requirepass redis").replace("redis-cli ping", "redis-cli -a redis ping");
    let workload = format!("[workload]\nkind = 'redis'\ntarget = 'redis'\n{LONG_TIMEOUT}password = '$REDIS_LOGIN'");
    env.write("experiment.toml", format!("duration = '0.2s'{server}{workload}"));
    env.assert_rejected("faultload run experiment.toml", &["line 9", "$REDIS_LOGIN is not set", "--set"]);
    env.run("REDIS_LOGIN=redis faultload run experiment.toml --out run.db").assert_success();
    let results = env.results("run.db");
    results.assert_each("operations", "outcome = 'ok' AND node = 'redis-1'");
    let stored = results.query_column("SELECT experiment FROM about");
    assert_contains_all(
        &stored,
        &["[nodes.redis]", "exec redis-server", "--requirepass [redacted]", "-a [redacted] ping"],
    );
}

#[test]
fn variables_of_the_environment_work_in_every_key_that_no_shell_runs() {
    let env = TestEnvironment::new();
    let text = "duration = '$LENGTH'\nvars = { GREETING = 'hello $WHO', PRICE = '5$US' }
        [nodes.a]\nsetup = 'echo $GREETING $PRICE $UNSET.'\ncommand = 'exec sleep 999'\n[sensors]\nany.log = 'x$|$y'";
    env.write("experiment.toml", text);
    env.run("LENGTH=100ms WHO=you faultload run experiment.toml --out run.db").assert_success();
    env.results("run.db").assert_each("logs, about", "line = 'hello you 5$US .' AND duration_s = 0.1");
    env.write("experiment.toml", text.replace("hello $WHO", "${WHO}"));
    env.assert_rejected("LENGTH=1s faultload validate experiment.toml", &["line 2", "$WHO is not set"]);
}
