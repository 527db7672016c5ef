//! Rules on PostgreSQL's protocol, between a real server and the clients psql and pgbench.

use crate::harness::{Proxy, Transport, connect, exchange, free_address, start_server};
use crate::support::{
    BackgroundCommand, FinishedCommand, TestEnvironment, assert_contains_all, postgres_bin_dir, skip_without,
    wait_until,
};
use serde_json::json;

/// A PostgreSQL server behind a proxy, with an empty table `t` of integers.
struct Database {
    server: Option<BackgroundCommand>,
    proxy: Proxy,
    transport: Transport,
    env: TestEnvironment,
}

impl Database {
    fn start(transport: Transport) -> Option<Self> {
        let (mut env, address, programs) = (TestEnvironment::new(), free_address(), postgres_bin_dir());
        if skip_without(&format!("{programs}/initdb")) {
            return None;
        }
        env.drop_root();
        env.run(&format!("{programs}/initdb -N -A trust -U postgres data")).assert_success();
        transport.create_certificates(&env);
        let tls = transport.if_tls("-l -c ssl_cert_file=../server.pem -c ssl_key_file=../server.key");
        let line = format!("{programs}/postgres -F -D data -k '' {tls} -h {} -p {}", address.ip(), address.port());
        let server = Some(start_server(&env, &line, address));
        let database = Self { server, proxy: Proxy::start_over(transport, &env, "postgres", address), transport, env };
        wait_until("it takes statements", || database.psql(&["CREATE TABLE t (n int)"]).status == Some(0));
        Some(database)
    }

    fn client(&self, program: &str, words: &str) -> FinishedCommand {
        let (programs, port) = (postgres_bin_dir(), self.proxy.port());
        let tls = self.transport.if_tls("PGSSLMODE=verify-full PGSSLROOTCERT=authority.pem");
        self.env
            .run(&format!("{tls} PGDATABASE=postgres {programs}/{program} -h 127.0.0.1 -p {port} -U postgres {words}"))
    }

    /// Runs the statements on one connection. Errors are included in the command's stdout.
    fn psql(&self, statements: &[&str]) -> FinishedCommand {
        let options: Vec<_> = statements.iter().map(|statement| format!("-c \"{statement}\"")).collect();
        self.client("psql", &format!("-XAtq -v VERBOSITY=sqlstate {} 2>&1", options.join(" ")))
    }

    /// Removes the proxy's rules, empties the table, and returns how many rows it had.
    fn take_count(&self) -> u64 {
        self.proxy.api.call("POST /reset", json!({}));
        self.psql(&["SELECT count(*) FROM t", "TRUNCATE t"]).stdout.trim().parse().unwrap()
    }
}

/// Shuts the server down, since a killed one would leave its shared memory behind.
impl Drop for Database {
    fn drop(&mut self) {
        if let Some(server) = self.server.take() {
            server.signal_and_wait("QUIT");
        }
    }
}

#[test]
fn psql_sees_each_action_on_one_connection() {
    check_psql(Transport::Plain);
}

#[test]
fn psql_sees_each_action_over_tls() {
    check_psql(Transport::Tls);
}

fn check_psql(transport: Transport) {
    let Some(database) = Database::start(transport) else { return };
    let (insert, count) = ("INSERT INTO t VALUES (4);", "SELECT count(*) FROM t");
    for (mut rule, statements, expected) in [
        (json!({ "action": "error" }), &[insert, count][..], "ERROR:  40001\n0\n"),
        (json!({ "action": "error", "direction": "out", "code": "57014" }), &[insert, count], "ERROR:  57014\n1\n"),
        // The transaction is aborted on the server too.
        (json!({ "action": "error" }), &["BEGIN", insert, count, "END", count], "ERROR:  40001\nERROR:  25P02\n0\n"),
        (json!({ "action": "duplicate" }), &[insert, count], "2\n"),
        (json!({ "action": "bogus", "text": insert }), &[insert, count], "2\n"),
        (json!({ "action": "delay", "delay": "50ms" }), &["\\copy t FROM PROGRAM 'seq 9000'", insert, count], "9001\n"),
        (json!({ "action": "corrupt", "direction": "out" }), &["INSERT INTO t VALUES (4) RETURNING n"], "5\n"),
    ] {
        rule["match"] = json!({ "statement": "insert into t *" });
        assert_eq!(
            database.proxy.run_with_rule(rule.clone(), 1, || database.psql(statements).stdout),
            expected,
            "{rule}"
        );
        database.take_count();
    }
    for (pattern, commit) in
        [("commit", "COMMIT"), ("commit", "-- a\n/* b */ COMMIT; -- c"), ("*app=x*", "/* app=x */ COMMIT")]
    {
        let rule = json!({ "action": "error", "match": { "statement": pattern } });
        let seen = database.proxy.run_with_rule(rule, 1, || database.psql(&["BEGIN", insert, commit, count]).stdout);
        assert_eq!(seen, "ERROR:  40001\n0\n", "a commit that fails ends its transaction");
    }
    let copies = ["\\copy t FROM PROGRAM 'seq 2'", "COPY t TO STDOUT"];
    let seen = database.proxy.run_with_rule(json!({ "action": "duplicate" }), 1, || database.psql(&copies).stdout);
    assert_eq!((&*seen, database.proxy.rule_counter("missed"), database.take_count()), ("1\n2\n", 1, 2));
    let seen = |rule| database.proxy.run_with_rule(rule, 1, || database.psql(&[insert]).stdout);
    assert_contains_all(&seen(json!({ "action": "bogus", "direction": "out" })), &["Asynchronous notification"]);
    assert_contains_all(&seen(json!({ "action": "lose-reply", "close": true })), &["connection to server was lost"]);
    assert_eq!(database.take_count(), 2);
    let has_tls = database.psql(&["SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"]).stdout == "t\n";
    assert_eq!(has_tls, transport == Transport::Tls);
    assert_eq!(database.client("psql", "-XAtc 'SELECT 1' sslmode=disable").stdout, "1\n");
}

#[test]
fn pgbench_counts_exactly_the_injected_failures_in_the_extended_protocol() {
    let Some(database) = Database::start(Transport::Plain) else { return };
    let (proxy, work) = (&database.proxy, "BEGIN;\nINSERT INTO t VALUES (:n);\nSELECT 1;\nEND;\n");
    database.env.write("plain.sql", format!("\\set n 1\n{work}"));
    database.env.write("piped.sql", format!("\\set n 1\n\\startpipeline\n{work}\\endpipeline\n"));
    for options in ["extended -f plain.sql", "prepared -f plain.sql", "extended -f piped.sql", "prepared -f piped.sql"]
    {
        let run = |action, direction, statement| {
            let matching = json!({ "statement": statement });
            let mut rule = json!({ "action": action, "direction": direction, "match": matching, "share": 0.2 });
            if (action, direction) == ("error", "out") {
                // pgbench counts a serialization failure, but gives up at the default error of an unknown outcome.
                rule["code"] = json!("40001");
            }
            proxy.set_rule(rule);
            let report = database.client("pgbench", &format!("-n -c 2 -t 100 -M {options}")).assert_success().stdout;
            let failed = report.lines().find_map(|line| line.strip_prefix("number of failed transactions: "));
            let (failed, hits) =
                (failed.unwrap().split(' ').next().unwrap().parse::<u64>().unwrap(), proxy.rule_counter("hits"));
            assert!(proxy.rule_counter("matched") == 200 && hits > 20, "{options} {action}");
            (hits, failed, database.take_count())
        };
        let (hits, failed, rows) = run("error", "in", "SELECT 1");
        assert_eq!((failed, rows), (hits, 200 - hits), "{options}");
        let (hits, failed, rows) = run("error", "in", "END");
        assert_eq!((failed, rows), (hits, 200 - hits), "{options}");
        let (_, failed, rows) = run("bogus", "in", "INSERT *");
        assert_eq!((failed, rows), (0, 200), "{options}");
        let (hits, failed, rows) = run("error", "out", "END");
        assert_eq!((failed, rows), (hits, 200), "{options}");
        let (hits, failed, rows) = run("duplicate", "in", "INSERT *");
        assert_eq!((failed, rows), (0, 200 + hits), "{options}");
    }
    let batch = "\\startpipeline\nINSERT INTO t VALUES (1);\nSELECT 1;\nSELECT 1 / 0;\n\\endpipeline\n";
    database.env.write("batch.sql", batch);
    proxy.set_rule(json!({ "action": "bogus", "match": { "statement": "SELECT 1" } }));
    assert_contains_all(&database.client("pgbench", "-n -t 1 -M extended -f batch.sql").stderr, &["division by zero"]);
    assert_eq!((proxy.rule_counter("hits"), database.take_count()), (1, 0), "a batch fails as a whole");
    assert_eq!(proxy.traffic("unparsed_bytes"), 0);
}

/// The Python driver pg8000 sends its requests in this way.
#[test]
fn a_request_whose_bind_is_flushed_before_its_execute_can_be_doubled_or_preceded() {
    let Some(database) = Database::start(Transport::Plain) else { return };
    let message =
        |kind: &str, body: &str| [kind.as_bytes(), &(4 + body.len() as u32).to_be_bytes(), body.as_bytes()].concat();
    let session = [
        ("", "\0\x03\0\0user\0postgres\0\0"),
        ("P", "\0INSERT INTO t VALUES (1)\0\0\0"),
        ("B", "\0\0\0\0\0\0\0\0"),
        ("H", ""),
        ("E", "\0\0\0\0\0"),
        ("H", ""),
        ("S", ""),
        ("X", ""),
    ];
    let session = session.map(|(kind, body)| message(kind, body)).concat();
    for (action, rows) in [("duplicate", 2), ("bogus", 1)] {
        let talk = || exchange(connect(database.proxy.address), &session).unwrap();
        let answer = database.proxy.run_with_rule(json!({ "action": action }), 1, talk);
        let expected = [message("1", ""), message("2", ""), message("C", "INSERT 0 1\0"), message("Z", "I")].concat();
        assert!(answer.ends_with(&expected), "{action}: {}", answer.escape_ascii());
        assert_eq!(database.take_count(), rows);
    }
}
