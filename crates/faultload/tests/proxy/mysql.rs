//! Rules on MySQL's protocol, between MariaDB and two clients: its own, and a library that prepares its statements.

use crate::harness::{Proxy, Transport, free_address, start_server};
use crate::support::{
    BackgroundCommand, FinishedCommand, TestEnvironment, assert_contains_all, skip_without, wait_until,
};
use mysql_async::prelude::Queryable;
use serde_json::json;

const MARIADBD: &str = "/usr/sbin/mariadbd";

/// A MariaDB server behind a proxy, with an empty table `t` of integers.
struct Database {
    _server: BackgroundCommand,
    proxy: Proxy,
    transport: Transport,
    env: TestEnvironment,
}

impl Database {
    fn start(transport: Transport) -> Option<Self> {
        let (env, address) = (TestEnvironment::new(), free_address());
        if skip_without(MARIADBD) || skip_without("mariadb") {
            return None;
        }
        env.run("mkdir -p data/test").assert_success();
        transport.create_certificates(&env);
        let tls = transport.if_tls("--ssl-cert=$PWD/server.pem --ssl-key=$PWD/server.key --require-secure-transport");
        let line = format!(
            "{MARIADBD} --no-defaults --user=$(id -un) --datadir=$PWD/data --socket=$PWD/socket --skip-grant-tables \
            --skip-name-resolve --innodb-log-file-size=8M --innodb-use-native-aio=0 --innodb-flush-log-at-trx-commit=0 \
            --max-allowed-packet=64M {tls} --bind-address={} --port={}",
            address.ip(),
            address.port()
        );
        let database = Self {
            _server: start_server(&env, &line, address),
            proxy: Proxy::start_over(transport, &env, "mysql", address),
            transport,
            env,
        };
        wait_until("it takes statements", || database.client("", "CREATE TABLE t (n int);").stdout.is_empty());
        Some(database)
    }

    /// Runs the statements on one connection. The codes of errors are included in the command's stdout.
    fn client(&self, options: &str, statements: &str) -> FinishedCommand {
        self.env.write("input.sql", statements.replace("; ", ";\n"));
        let tls = self.transport.if_tls("--ssl-ca=authority.pem --ssl-verify-server-cert");
        self.env.run(&format!(
            "mariadb --no-defaults -h 127.0.0.1 -P {} -BNfnc --skip-reconnect --local-infile --max-allowed-packet=64M \
            {tls} {options} test < input.sql 2>&1 | sed '/^-----/,/^-----/d; /^$/d; s/ at line.*//'",
            self.proxy.port()
        ))
    }

    /// Removes the proxy's rules, empties the table, and returns how many rows it had.
    fn take_count(&self) -> u64 {
        self.proxy.api.call("POST /reset", json!({}));
        self.client("", "SELECT count(*) FROM t; DELETE FROM t;").stdout.trim().parse().unwrap()
    }
}

fn check_command_line_client(database: &Database) {
    let (insert, count, proxy) = ("INSERT INTO t VALUES (4);", "SELECT count(*) FROM t;", &database.proxy);
    let alone = format!("{insert} {count}");
    let in_transaction = format!("BEGIN; INSERT t VALUES (1); {insert} COMMIT; {count}");
    database.env.run("seq 9000 > numbers").assert_success();
    let load = "LOAD DATA LOCAL INFILE 'numbers' INTO TABLE t;";
    for (mut rule, statements, expected) in [
        (json!({ "action": "error" }), &*alone, "ERROR 1213 (40001)\n0\n"),
        (json!({ "action": "error", "direction": "out" }), &alone, "ERROR 1105 (HY000)\n1\n"),
        // A deadlock undoes the whole transaction, and a lock's timeout only the statement.
        (json!({ "action": "error" }), &in_transaction, "ERROR 1213 (40001)\n0\n"),
        (json!({ "action": "error", "code": 1205 }), &in_transaction, "ERROR 1205 (HY000)\n1\n"),
        (json!({ "action": "duplicate" }), &alone, "2\n"),
        (json!({ "action": "bogus", "text": insert }), &alone, "2\n"),
        (json!({ "action": "bogus", "direction": "out" }), "INSERT INTO t VALUES (4) RETURNING n;", ""),
        (json!({ "action": "delay", "delay": "50ms" }), &format!("{load} {alone}"), "9001\n"),
        (
            json!({ "action": "corrupt", "direction": "out" }),
            "INSERT INTO t VALUES (4) RETURNING n, NULL;",
            "5\tNULL\n",
        ),
        (json!({ "action": "lose-reply", "close": true }), insert, "ERROR 2013 (HY000)\n"),
    ] {
        rule["match"] = json!({ "statement": "insert into t *" });
        assert_eq!(proxy.run_with_rule(rule.clone(), 1, || database.client("", statements).stdout), expected, "{rule}");
        database.take_count();
    }
    let seen =
        |rule, hits, statements: &str| proxy.run_with_rule(rule, hits, || database.client("", statements).stdout);
    let fail_commit = json!({ "action": "error", "code": 1180, "match": { "statement": "commit" } });
    assert_eq!(seen(fail_commit, 1, &format!("BEGIN; {insert} /* a */ COMMIT; {count}")), "ERROR 1180 (HY000)\n0\n");
    assert_eq!(seen(json!({ "action": "duplicate", "match": { "statement": "LOAD *" } }), 0, load), "");
    assert_eq!((proxy.rule_counter("missed"), database.take_count()), (1, 9000));

    // The first reply has several results, one of which has a row of more than one packet.
    let long = "DELIMITER //\nSELECT 1;SELECT repeat('a', 17000000);DO 1//\nSELECT 7//";
    let fail_first = json!({ "action": "error", "direction": "out", "match": { "statement": "SELECT 1*" } });
    assert_eq!(seen(fail_first, 1, long), "ERROR 1105 (HY000)\n7\n");
}

async fn check_prepared_statements(database: &Database) {
    let (proxy, insert) = (&database.proxy, "INSERT INTO t VALUES (?)");
    let options = mysql_async::OptsBuilder::default().ip_or_hostname("127.0.0.1").tcp_port(proxy.port());
    let mut connection = mysql_async::Conn::new(options.db_name(Some("test")).prefer_socket(false)).await.unwrap();
    proxy.set_rule(json!({ "action": "error", "share": 0.3, "match": { "statement": insert } }));
    let mut failures = 0;
    for number in 0..100 {
        let outcome = connection.exec_drop(insert, (number,)).await;
        failures += u64::from(matches!(outcome, Err(mysql_async::Error::Server(error)) if error.code == 1213));
    }
    assert!(failures > 10);
    assert_eq!((proxy.rule_counter("hits"), database.take_count()), (failures, 100 - failures));
    for direction in ["in", "out"] {
        proxy.set_rule(json!({ "action": "corrupt", "direction": direction }));
        let row: Option<(i64, String, Option<i64>)> =
            connection.exec_first("SELECT ?, ?, ?", (1, "b", None::<i64>)).await.unwrap();
        assert_eq!(row, Some((1, "c".into(), None)), "{direction}");
    }
    assert_eq!(proxy.traffic("unparsed_bytes"), 0);
}

#[test]
fn mariadbs_clients_see_each_action_on_one_connection() {
    let Some(database) = Database::start(Transport::Plain) else { return };
    check_command_line_client(&database);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(check_prepared_statements(&database));

    database.proxy.set_rule(json!({ "action": "error" }));
    assert_eq!(database.client("--compress", "SELECT 1;").stdout, "1\n");
    assert_eq!(database.proxy.traffic("unparsed_connections"), 1);
    let refusal = database.proxy.api.send("POST /proxies/p/rules", "", r#"{"name":"a","action":"error","code":2013}"#);
    assert_contains_all(&refusal.1, &["a server's error"]);
}

#[test]
fn mariadbs_client_sees_each_action_over_tls() {
    if let Some(database) = Database::start(Transport::Tls) {
        check_command_line_client(&database);
    }
}
