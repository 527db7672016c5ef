//! The database clients over TLS, and what they say about a certificate that they must refuse.

use crate::experiments::{mariadb, postgres};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

const FILES: [&str; 2] = ["$EXPERIMENT_DIR/server.pem", "$EXPERIMENT_DIR/server.key"];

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
fn postgres_negotiates_tls() {
    let (env, [certificate, key]) = (with_certificates(), FILES);
    let Some(server) = postgres(&format!("-c ssl=on -c ssl_cert_file={certificate} -c ssl_key_file=$NODE_DIR/key"))
    else {
        return;
    };
    let server = server.replace("\"echo host all", &format!("\"install -m 600 {key} key; echo hostssl all"));
    let results = env.experiment(0.5, &(server + &workload("postgres", "{ authority = 'ca.pem' }")));
    results.assert_each("summary", "ok > 0 AND lost_writes = 0");
}

#[test]
fn mariadb_negotiates_tls_and_its_certificate_is_verified() {
    let (env, [certificate, key]) = (with_certificates(), FILES);
    let Some(server) = mariadb(&format!("--ssl-cert={certificate} --ssl-key={key} --require-secure-transport")) else {
        return;
    };
    let results = env.experiment(0.5, &(server.clone() + &workload("mysql", "{ authority = 'ca.pem' }")));
    results.assert_each("summary", "ok > 0 AND lost_writes = 0");
    let (run, _) = env.attempt(0.5, &(server + &workload("mysql", "{ authority = 'other.pem' }")));
    assert_contains_all(&run.assert_exit_code(2).stderr, &["tls.authority"]);
}
