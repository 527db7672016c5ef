//! Fragments of experiment files that several tests use, and ways to run an experiment.

use crate::support::{FinishedCommand, TestEnvironment, TestResultsFile, postgres_bin_dir, skip_without};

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

/// A workload of 200 requests a second to the group `web`. More keys may be appended.
pub const HTTP: &str = "\n[workload]\nkind = 'http'\ntarget = 'web'\nrate = 200\n";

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
}

impl TestResultsFile<'_> {
    /// Returns the lines that a node has logged, joined by spaces.
    pub fn log_of(&self, node: &str) -> String {
        self.query_column(&format!("SELECT line FROM logs WHERE node = '{node}' ORDER BY id"))
    }

    pub fn notes(&self) -> String {
        self.query_column("SELECT note FROM notes")
    }
}
