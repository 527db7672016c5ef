//! The database clients over TLS, and what they say about a certificate that they must refuse. Also the faults
//! that reach into TLS.

use crate::experiments::{NGINX, mariadb, postgres, web, when_succeeded};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

const FILES: [&str; 2] = ["$EXPERIMENT_DIR/server.pem", "$EXPERIMENT_DIR/server.key"];

/// The end of a workload's table, and a fault that has to decrypt the workload's traffic.
const FAILED_INSERTS: &str = "timeout = '30s'\n[[faults]]\nkind = 'message'\ntarget = 'db'\naction = 'error'\nfirst = 3
    match = { statement = 'INSERT *' }";

fn with_certificates() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.create_certificate("ca", "authority", "");
    env.create_certificate("server", "db-1", "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE");
    env.create_certificate("other", "db-1", "");
    env
}

fn workload(kind: &str, tls: &str) -> String {
    format!("\n[workload]\nkind = '{kind}'\ntarget = 'db'\ntls = {tls}\n")
}

#[test]
fn redis_is_reached_only_with_the_right_authority_and_name() {
    if skip_without("redis-server") {
        return;
    }
    let (env, [certificate, key]) = (with_certificates(), FILES);
    let server = format!(
        "[nodes.db]\nready.port = 6379\ncommand = '''exec redis-server --protected-mode no --port 0 --tls-port 6379 \\
        --tls-cert-file {certificate} --tls-key-file {key} --tls-ca-cert-file $EXPERIMENT_DIR/other.pem'''"
    );
    let attempt = |keys| {
        let tls = format!("{{ {keys}, certificate = 'other.pem', key = 'other.key' }}");
        env.attempt(0.3, &(server.clone() + &workload("redis", &tls))).0
    };
    attempt("authority = 'ca.pem'").assert_success();
    attempt("authority = 'server.pem'").assert_success();
    attempt("verify = false").assert_success();
    for (keys, advice) in [
        ("verify = true", "tls.authority"),
        ("authority = 'other.pem'", "tls.authority"),
        ("authority = 'ca.pem', server_name = 'elsewhere'", "tls.server_name"),
        ("authority = 'absent.pem'", "absent.pem"),
    ] {
        assert_contains_all(&attempt(keys).assert_exit_code(2).stderr, &[advice]);
    }
}

#[test]
fn postgres_negotiates_tls_through_a_message_fault() {
    let (env, [certificate, key]) = (with_certificates(), FILES);
    let Some(server) = postgres(&format!("-c ssl=on -c ssl_cert_file={certificate} -c ssl_key_file=$NODE_DIR/key"))
    else {
        return;
    };
    let server = server.replace("\"echo host all", &format!("\"install -m 600 {key} key; echo hostssl all"));
    let results = env.experiment(1.5, &(server + &workload("postgres", "{ authority = 'ca.pem' }") + FAILED_INSERTS));
    results.assert_each("summary", "operations - ok = 3 AND lost_writes = 0");
}

#[test]
fn mariadb_negotiates_tls_and_its_certificate_is_verified() {
    let (env, [certificate, key]) = (with_certificates(), FILES);
    let Some(server) = mariadb(&format!("--ssl-cert={certificate} --ssl-key={key} --require-secure-transport")) else {
        return;
    };
    let results =
        env.experiment(1.5, &(server.clone() + &workload("mysql", "{ authority = 'ca.pem' }") + FAILED_INSERTS));
    results.assert_each("summary", "operations - ok = 3 AND lost_writes = 0");
    let (run, _) = env.attempt(0.5, &(server + &workload("mysql", "{ authority = 'other.pem' }")));
    assert_contains_all(&run.assert_exit_code(2).stderr, &["tls.authority"]);
}

/// Returns the group `db`: an nginx server that speaks HTTPS.
fn https_server() -> String {
    let [certificate, key] = FILES;
    let listen = format!("listen 443 ssl; ssl_certificate {certificate}; ssl_certificate_key {key};");
    web(1).replace("nodes.web", "nodes.db").replace("listen 80;", &listen).replace("port = 80", "port = 443")
}

#[test]
fn nodes_trust_the_runs_authority_and_see_each_fault_of_tls_for_as_long_as_it_lasts() {
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let mut env = with_certificates();
    env.drop_root();
    let mut text = https_server() + "[nodes.client]\ncommand = 'while sleep 0.05; do curl -sS https://db-1/; done'\n";
    let steps = [
        ("kind = 'tls'\nproblem = 'expired'\ntls.upstream.authority = 'ca.pem'", "certificate has expired"),
        ("kind = 'tls'\nproblem = 'wrong-name'", "no alternative certificate subject name"),
        ("kind = 'tls'\nproblem = 'unknown-authority'", "unable to get local issuer"),
        ("kind = 'message'\nprotocol = 'http'\naction = 'error'\ntext = 'from the rule'", "from the rule"),
    ];
    let mut trigger = "on_log = 'hello'\nlog_nodes = 'client'".to_owned();
    for (index, (keys, _)) in steps.iter().enumerate() {
        text += &format!("[[faults]]\nname = 'f{index}'\ntarget = 'db'\nport = 443\nfor = '3s'\n{keys}\n{trigger}\n");
        trigger = format!("after = 'f{index}'");
    }
    let is_served_again = "logs WHERE line = 'hello' AND time_s > (SELECT end_s FROM faults WHERE name = 'f3')";
    let results = env.experiment_until(0.0, &text, &[is_served_again]);
    assert_contains_all(&results.log_of("client-1"), &steps.map(|(_, seen)| seen));
    results.assert_each("faults", "applied");
}

#[test]
fn a_fault_of_tls_needs_new_handshakes_and_a_server_that_can_be_verified() {
    if skip_without(NGINX) {
        return;
    }
    let env = with_certificates();
    let attempt = |keys: &str| {
        let workload = workload("http", "{ authority = 'ca.pem' }") + "connections = 1\ntimeout = '30s'\n";
        let fault = format!(
            "[[faults]]\nkind = 'tls'\ntarget = 'db'\nproblem = 'stall'\ndelay = '300ms'\n{}\n{keys}",
            when_succeeded(0)
        );
        env.attempt(1.5, &format!("{}{workload}{fault}", https_server()))
    };
    let (run, results) = attempt("close = true");
    run.assert_success();
    results.assert_each("faults", "applied AND (SELECT max(latency_ms) FROM operations) >= 300");
    assert_contains_all(&attempt("").0.stdout, &["add close = true"]);
    let refused = attempt("tls.upstream.authority = 'other.pem'").0.assert_exit_code(2);
    assert_contains_all(&refused.stderr, &["port 443 of db-1", "tls.upstream.authority"]);
    let (run, _) = attempt("tls = false");
    assert_contains_all(&run.assert_exit_code(2).stderr, &["does not decrypt TLS"]);
}

#[test]
fn only_the_workload_is_given_the_workloads_certificate() {
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let env = with_certificates();
    let identify = "listen 443 ssl; ssl_verify_client on; ssl_client_certificate $EXPERIMENT_DIR/other.pem;";
    let text = https_server().replace("listen 443 ssl;", identify)
        + "[nodes.client]\ncommand = 'while sleep 0.05; do curl -sS https://db-1/; done'\nready.log = 'No required|hello'"
        + &workload("http", "{ authority = 'ca.pem', certificate = 'other.pem', key = 'other.key' }")
        + "timeout = '30s'\n[[faults]]\nkind = 'message'\ntarget = 'db'\naction = 'delay'\ndelay = '1ms'";
    let results = env.experiment(0.5, &text);
    results.assert_each("summary", "ok > 0 AND ok = operations");
    let seen = results.log_of("client-1");
    assert!(seen.contains("No required SSL certificate") && !seen.contains("hello"), "{seen}");
}
