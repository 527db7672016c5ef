//! Fragments of experiment files that several tests use, and ways to run an experiment.
//!
//! A busy machine can delay any step of a run, so tests do not count on planned times. They fire faults by events
//! (`after`, `on_log`, `when`), compare with the times that the run recorded, and end the run with
//! [`TestEnvironment::experiment_until`] once what they look for has happened. A test of what a run does at its end
//! needs a fixed duration, and makes that generous.

use crate::support::{
    EVENT_TIMEOUT, FinishedCommand, TestEnvironment, TestResultsFile, postgres_bin_dir, skip_without,
};
use std::thread;
use std::time::{Duration, Instant};

pub const NGINX: &str = "/usr/sbin/nginx";

/// Returns the group `web`: nginx servers that serve the files in their directories on port 80.
pub fn web(count: usize) -> String {
    format!(
        r#"
        [nodes.web]
        count = {count}
        setup = ["echo hello > index.html", """
        echo "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}} http {{ access_log off;" > nginx.conf
        for kind in client_body proxy fastcgi uwsgi scgi; do echo "${{kind}}_temp_path $kind;"; done >> nginx.conf
        echo "server {{ listen 80; root $NODE_DIR; }} }}" >> nginx.conf
        """]
        command = "exec {NGINX} -e stderr -p . -c nginx.conf"
        ready = {{ port = 80 }}
        "#
    )
}

/// Returns a group of nodes that do nothing.
pub fn idle(group: &str, count: usize) -> String {
    format!("\n[nodes.{group}]\ncount = {count}\ncommand = 'exec sleep 999'\n")
}

/// Returns the group `redis`: one Redis server, started with these options.
pub fn redis(options: &str) -> String {
    format!(
        "\n[nodes.redis]\ncommand = \"exec redis-server --protected-mode no --save '' {options}\"
        ready = {{ command = 'redis-cli ping | grep PONG' }}\n"
    )
}

/// Returns the group `db`: one PostgreSQL server, started with these options. Returns `None` if PostgreSQL is missing,
/// in which case the test is skipped and should return.
pub fn postgres(options: &str) -> Option<String> {
    let programs = postgres_bin_dir();
    (!skip_without(&format!("{programs}/initdb"))).then(|| {
        format!(
            r#"
            [nodes.db]
            user = "postgres"
            setup = ["{programs}/initdb -A trust -U postgres data", "echo host all all all trust >> data/pg_hba.conf"]
            command = "exec {programs}/postgres -D data -h '*' {options}"
            ready = {{ command = "{programs}/pg_isready" }}
            "#
        )
    })
}

/// Returns the group `db`: one MariaDB server, started with these options, or `None` if the test is skipped.
pub fn mariadb(options: &str) -> Option<String> {
    let common = "--no-defaults --datadir=$NODE_DIR/data --innodb-log-file-size=8M --innodb-use-native-aio=0";
    (!skip_without("/usr/sbin/mariadbd")).then(|| {
        format!(
            r#"
            [nodes.db]
            user = "nobody"
            setup = "mkdir -p data/test"
            command = "exec /usr/sbin/mariadbd {common} --socket=/tmp/socket --skip-grant-tables --skip-name-resolve {options}"
            ready = {{ log = "ready for connections" }}
            "#
        )
    })
}

/// Returns the first block of code in this language under a heading of the manual's page on workloads.
pub fn example_in_manual(heading: &str, language: &str) -> String {
    let page = include_str!("../../../../docs/workloads.md");
    let (_, section) = page.split_once(&format!("## {heading}\n")).unwrap();
    let (_, block) = section.split_once(&format!("```{language}\n")).unwrap();
    format!("\n{}", block.split_once("```").unwrap().0)
}

/// Returns a brief `kill`, which fires once more than so many operations have succeeded.
pub fn crash(target: &str, successes: u32) -> String {
    format!("\n[[faults]]\nkind = 'kill'\ntarget = '{target}'\nfor = '100ms'\n{}", when_succeeded(successes))
}

/// A workload of 200 requests a second to the group `web`. More keys may be appended.
pub const HTTP: &str = "\n[workload]\nkind = 'http'\ntarget = 'web'\nrate = 200\n";

/// A key for a workload in whose test no operation should time out, however busy the machine is.
pub const LONG_TIMEOUT: &str = "timeout = '30s'\n";

/// A key for a workload whose service is meant to lose writes, so that the test does not wait long for them.
pub const SHORT_SETTLE: &str = "settle = '1s'\n";

/// A fault that does nothing, and fires as soon as the fault named `main` has been applied. A fault's own `start_s` is
/// taken before it is applied, so only [`APPLIED_S`] is a time at which it is surely in force. Being corrective, the
/// marker has no part in the run's measures.
pub const APPLIED_MARKER: &str =
    "\n[[faults]]\nkind = 'command'\nname = 'marker'\ncommand = 'true'\non_fault = 'main'\ncorrective = true\n";

/// SQL for the time at which [`APPLIED_MARKER`] fired.
pub const APPLIED_S: &str = "(SELECT start_s FROM faults WHERE name = 'marker')";

/// SQL for the latest time at which a fault began or ended.
pub const LAST_FAULT_S: &str = "(SELECT max(ifnull(end_s, start_s)) FROM faults)";

/// SQL for the time at which a row of `operations` got its answer.
pub const ANSWERED_S: &str = "(start_s + latency_ms / 1000)";

/// Returns a trigger that fires once more than `count` operations have succeeded since the latest fault, if any.
pub fn when_succeeded(count: u32) -> String {
    format!(
        "when = \"SELECT count(*) > {count} FROM operations WHERE outcome = 'ok' AND sent_s > ifnull({LAST_FAULT_S}, 0)\""
    )
}

/// How often a running experiment's results are read. Each time starts a process, which takes processor time from it.
const POLL_INTERVAL: Duration = Duration::from_millis(150);

impl TestEnvironment {
    /// Runs an experiment for this many seconds, and returns the command and its results, whether or not it passed.
    pub fn attempt(&self, seconds: f64, text: &str) -> (FinishedCommand, TestResultsFile<'_>) {
        self.write("experiment.toml", format!("duration = '{seconds}s'\n{text}"));
        let run = self.run("faultload run experiment.toml --out ../results/run.db --overwrite");
        (run, self.results("../results/run.db"))
    }

    /// Runs an experiment for this many seconds, asserts that it passed, and returns its results.
    #[track_caller]
    pub fn experiment(&self, seconds: f64, text: &str) -> TestResultsFile<'_> {
        let (run, results) = self.attempt(seconds, text);
        run.assert_success();
        results
    }

    /// Runs an experiment until each of `events` has happened, in turn, and for at least `min_seconds`, which gives
    /// what must not happen the time to show. Then interrupts it, asserts that nothing has failed the run, and returns
    /// its results.
    ///
    /// An event is a view with a `WHERE` or `HAVING` clause, and has happened when that selects a row. An interrupted
    /// run neither reads the service's final state nor collects the evidence of faults that are still in force.
    #[track_caller]
    pub fn experiment_until(&self, min_seconds: f64, text: &str, events: &[&str]) -> TestResultsFile<'_> {
        let results = self.results(&format!("../results/{}", self.next_results_name()));
        self.write("experiment.toml", format!("duration = '10m'\n{text}"));
        let mut run = self.spawn(&format!("faultload run experiment.toml --out {}", results.file));
        let is_long_enough = format!("about WHERE seconds >= {min_seconds}");
        let no_fault_is_half_applied = "about WHERE NOT EXISTS (SELECT 1 FROM faults WHERE evidence ISNULL)";
        for event in events.iter().chain(&[&*is_long_enough, no_fault_is_half_applied]) {
            let start = Instant::now();
            while let Err(answer) = results.check_event(event) {
                assert!(run.is_alive(), "the run ended before it had {event}: {:#?}", run.wait());
                assert!(
                    start.elapsed() < EVENT_TIMEOUT,
                    "gave up waiting for {event}: {answer}\n{}",
                    results.describe()
                );
                thread::sleep(POLL_INTERVAL);
            }
        }
        run.signal_and_wait("INT").assert_exit_code(130);
        assert_eq!(results.query_column("SELECT note FROM notes WHERE fails"), "");
        results
    }
}

impl TestResultsFile<'_> {
    /// Succeeds if `event` selects a row, and otherwise returns what `faultload query` printed. That may be an error,
    /// since the file does not exist until the run has created it.
    fn check_event(&self, event: &str) -> Result<(), String> {
        let answer = self.try_query(&format!("SELECT count(*) AS n FROM {event}"));
        if answer.status == Some(0) && answer.json()[0]["n"].as_u64() > Some(0) {
            Ok(())
        } else {
            Err(answer.stdout + &answer.stderr)
        }
    }

    /// Describes how far a run has come, for a failure message.
    fn describe(&self) -> String {
        let views = ["faults", "nodes", "notes", "logs ORDER BY id DESC LIMIT 10"];
        views.map(|view| self.try_query(&format!("SELECT * FROM {view}")).stdout).concat()
    }

    /// Returns the lines that a node has logged, joined by spaces.
    pub fn log_of(&self, node: &str) -> String {
        self.query_column(&format!("SELECT line FROM logs WHERE node = '{node}' ORDER BY id"))
    }

    pub fn notes(&self) -> String {
        self.query_column("SELECT note FROM notes")
    }
}
