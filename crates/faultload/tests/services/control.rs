//! The control API, which injects faults into a running experiment and answers queries about it.

use crate::experiments::{HTTP, NGINX, idle, web};
use crate::support::{
    BackgroundCommand, FinishedCommand, TestEnvironment, assert_contains_all, skip_without, wait_until,
};
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::MetadataExt;

/// An experiment that runs in the background, and a client for its control API.
struct ControlledRun<'a> {
    env: &'a TestEnvironment,
    run: BackgroundCommand,
    url: String,
    authorization: String,
}

impl<'a> ControlledRun<'a> {
    /// Starts the experiment, and waits until its measured time has begun.
    fn start(env: &'a TestEnvironment, text: &str) -> Self {
        env.write("experiment.toml", text);
        let mut run = env.spawn("faultload run experiment.toml --control control.json --out ../results/run.db");
        wait_until("the file is there", || env.path("control.json").exists() || !run.is_alive());
        assert!(run.is_alive(), "{:#?}", run.wait());
        let address: Value = serde_json::from_slice(&fs::read(env.path("control.json")).unwrap()).unwrap();
        let [url, token] = ["url", "token"].map(|key| address[key].as_str().unwrap().to_owned());
        let api = Self { env, run, url, authorization: format!("Authorization: Bearer {token}") };
        wait_until("it measures", || api.call("GET /status", Value::Null)["state"] == "measuring");
        api
    }

    /// Sends a request, given as a method and a path, and returns the response's status and body.
    fn send(&self, request: &str, headers: &[&str], body: Value) -> (u16, String) {
        let ((method, path), mut curl) = (request.split_once(' ').unwrap(), self.env.command("curl"));
        curl.args(["-sS", "-w", "%{http_code}", "-X", method, "-d", &body.to_string(), &format!("{}{path}", self.url)]);
        let output = curl.args(headers.iter().flat_map(|header| ["-H", header])).output().unwrap();
        let mut answer = FinishedCommand::from_output(request, output).assert_success().stdout;
        (answer.split_off(answer.len() - 3).parse().unwrap(), answer)
    }

    /// Sends an authorised request that must succeed, and returns the response's JSON.
    #[track_caller]
    fn call(&self, request: &str, body: Value) -> Value {
        let (status, answer) = self.send(request, &[&self.authorization], body);
        assert_eq!(status, 200, "{request}: {answer}");
        serde_json::from_str(&answer).unwrap()
    }

    /// Waits until an operation that starts after this call satisfies an SQL condition.
    fn wait_for_operation(&self, condition: &str) {
        let now = self.call("GET /status", Value::Null)["time_s"].take();
        let sql = format!("SELECT count(*) AS n FROM operations WHERE start_s > {now} AND {condition}");
        wait_until(condition, || self.call("POST /query", json!({ "sql": sql }))[0]["n"] != 0);
    }
}

#[test]
fn an_ordinary_user_starts_and_lifts_faults_from_outside() {
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let mut env = TestEnvironment::new();
    env.drop_root();
    let api = ControlledRun::start(&env, &format!("duration = '10m'\n{}{HTTP}timeout = '200ms'", web(1)));
    assert_eq!(env.path("control.json").metadata().unwrap().mode() & 0o777, 0o600);
    for fault in [
        json!({ "kind": "message", "target": "web", "action": "error", "code": 500, "match": { "path": "/" } }),
        json!({ "kind": "partition", "target": "web", "peers": ["workload"], "for": "1h" }),
        json!({ "kind": "kill", "target": { "group": "web", "pick": 1 } }),
    ] {
        let added = api.call("POST /faults", fault);
        assert_eq!((&added["state"], &added["hits"][0]["node"]), (&json!("fired"), &json!("web-1")));
        api.wait_for_operation("outcome != 'ok'");
        let lifted = api.call(&format!("DELETE /faults/{}", added["number"]), Value::Null);
        assert!(lifted["state"] == "over" && lifted["hits"][0]["end_s"].is_f64(), "{lifted}");
        api.wait_for_operation("outcome = 'ok'");
    }
    let when = json!({ "kind": "pause", "target": "web", "when": "SELECT count(*) > 3 FROM faults" });
    assert_eq!(api.call("POST /faults", when)["state"], "waiting");
    api.call("POST /faults", json!({ "kind": "rate", "factor": 0.5 }));
    wait_until("it is paused", || api.call("GET /status", Value::Null)["nodes"][0]["paused"] == true);
    assert_eq!(api.call("GET /faults", Value::Null).as_array().unwrap().len(), 5);

    let kinds = || env.results("../results/run.db").query_column("SELECT kind FROM faults WHERE applied ORDER BY id");
    wait_until("all are in the results", || kinds().ends_with("pause"));
    api.run.signal_and_wait("INT").assert_exit_code(130);
    assert_eq!(kinds(), "message partition kill rate pause");
    assert!(!env.path("control.json").exists());
}

#[test]
fn the_api_refuses_bad_tokens_web_pages_and_faults_that_could_not_work() {
    if skip_without("curl") {
        return;
    }
    let env = TestEnvironment::new();
    let fault = "[[faults]]\nkind = 'pause'\nname = 'nap'\ntarget = 'a'\nat = '5m'";
    let api = ControlledRun::start(&env, &format!("duration = '10m'\n{}{fault}", idle("a", 1)));
    let (authorized, kill) = (&*api.authorization, json!({ "kind": "kill", "target": "a" }));
    for (headers, status) in [
        (&[][..], 401),
        (&["Authorization: Bearer wrong"], 401),
        (&[authorized, "Origin: http://page.example"], 403),
        (&[authorized, "Host: page.example"], 403),
    ] {
        assert_eq!(api.send("POST /faults", headers, kill.clone()).0, status, "{headers:?}");
    }
    let endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r";
    let message = json!({ "kind": "message", "target": "a", "port": 80, "protocol": "http", "action": "drop" });
    for (request, body, status, reason) in [
        ("POST /faults", json!({ "kind": "kil" }), 400, "kill"),
        ("POST /faults", json!({ "kind": "kill", "target": "b" }), 400, "no node, group or site b"),
        ("POST /faults", json!({ "kind": "kill", "target": "a", "loss": "1%" }), 400, "has no use for loss"),
        ("POST /faults", json!({ "kind": "kill", "target": "a", "name": "nap" }), 400, "has this name too"),
        ("POST /faults", json!({ "kind": "read-only", "target": "a" }), 400, "a-1 was not set up"),
        ("POST /faults", message, 400, "port 80 of a-1 has no proxy"),
        ("DELETE /faults/1", Value::Null, 409, "as the file says"),
        ("DELETE /faults/2", Value::Null, 404, "no such fault"),
        ("POST /query", json!({ "sql": "DELETE FROM fault" }), 400, "must be a SELECT"),
        ("POST /query", json!({ "sql": endless }), 400, "takes over"),
    ] {
        let answer = api.send(request, &[authorized], body);
        assert!(answer.0 == status && answer.1.contains(reason), "{reason}: {answer:?}");
    }
    assert_eq!(api.call("POST /query", json!({ "sql": "SELECT count(*) AS n FROM faults" })), json!([{ "n": 0 }]));
    for taken in ["control.json", "experiment.toml"] {
        let refusal = env.run(&format!("faultload run experiment.toml --control {taken}")).assert_exit_code(2);
        assert_contains_all(&refusal.stderr, &["is there already"]);
    }
}

#[test]
fn a_fault_from_outside_is_taken_back_at_the_end_and_the_run_is_inconclusive_if_it_hit_nothing() {
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let env = TestEnvironment::new();
    let api = ControlledRun::start(&env, &format!("duration = '8s'\n{}{HTTP}", web(1)));
    api.call("POST /faults", json!({ "kind": "message", "target": "web", "action": "drop", "nth": 1_000_000 }));
    let nowhere = json!({ "kind": "kill", "target": { "where": "cpu > 1000" } });
    let (status, answer) = api.send("POST /faults", &[&api.authorization], nowhere);
    assert!(status == 422 && answer.contains("matched no node"), "{answer}");
    assert_contains_all(
        &api.run.wait().assert_exit_code(3).stderr,
        &["Fault 1 from outside (message) showed no evidence"],
    );
}
