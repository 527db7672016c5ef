//! Measures the rate that the `append` workload sustains on PostgreSQL, against pgbench on the same statements.

use crate::services::{experiment, probe};
use anyhow::{Context, Result};
use std::fmt::Write;
use std::path::Path;

const CONNECTIONS: u32 = 8;
const DEFAULT_LISTS: u32 = 4;
const MAX_STEPS: u32 = 4;
const SECONDS: u32 = 5;
const SERVER: &str = r#"
[nodes.db]
user = "postgres"
setup = """ln -s "$(ls -dv /usr/lib/postgresql/*/bin | tail -n 1)" bin
bin/initdb --no-sync -A trust -U postgres data && echo 'host all all all trust' >> data/pg_hba.conf"""
command = "exec bin/postgres -D data -h '*' -k /tmp"
ready = { command = "bin/pg_isready -h /tmp" }
"#;

/// A script for pgbench with this many steps, of which those with a bit in `appends` append. As in the workload, so many
/// `lists` are in use at a time, each gets about 16 values, and appends go in the order of their keys.
fn pgbench_script(steps: u32, appends: u32, lists: u32) -> Result<String> {
    // `n` counts a client's transactions, of which each makes 1.25 appends. With few lists, the clients' counts would
    // drift apart, and they would never wait for each other. So they then take `n` from the server's transaction ids,
    // of which 77 are used for every 100 transactions.
    let (count, ending) = match lists {
        DEFAULT_LISTS => (":n", format!(" RETURNING txid_current() * 100 / 77 / {CONNECTIONS} AS n \\gset")),
        _ => (":n + 1", ";".into()),
    };
    let mut variables = format!(
        "\\set n {count}\n\\set first :n * {CONNECTIONS} * 5 / 4 / (16 * {lists}) * {lists}\n\\set last :first\n"
    );
    let mut statements = String::new();
    for step in 0..steps {
        let key = format!(":first + random(0, {lists} - 1)");
        if appends >> step & 1 == 1 {
            writeln!(variables, "\\set last greatest(:last, {key})\n\\set k{step} :last")?;
            writeln!(
                statements,
                "INSERT INTO list VALUES (:k{step}, :n) ON CONFLICT (key) DO UPDATE \
                SET value = concat(list.value, ',', :n){ending}"
            )?;
        } else {
            writeln!(variables, "\\set k{step} {key}")?;
            writeln!(statements, "SELECT value FROM list WHERE key = :k{step};")?;
        }
    }
    // The workload, too, sends BEGIN in one message with the first statement.
    Ok(format!("{variables}BEGIN \\; {statements}COMMIT;\n"))
}

/// The transactions that pgbench commits in a second, from a node of its own.
fn pgbench_rate(lists: u32, directory: &Path) -> Result<f64> {
    let mut command =
        String::from("psql -qh db -U postgres -c 'CREATE TABLE list (key bigint PRIMARY KEY, value text)'\n");
    let mut files = String::new();
    for steps in 1..=MAX_STEPS {
        for appends in 0..1 << steps {
            let name = format!("{steps}-{appends}.sql");
            writeln!(command, "cat > {name} <<\"END\"\n{}END", pgbench_script(steps, appends, lists)?)?;
            // Each number of steps is equally likely.
            write!(files, " -f {name}@{}", 1 << (MAX_STEPS - steps))?;
        }
    }
    write!(
        command,
        "pgbench -h db -U postgres -n -D n=0 -c {CONNECTIONS} -T {SECONDS}{files} postgres | sed -n 's/^tps = \\([0-9.]*\\).*/\\1/p'"
    )?;
    Ok(*probe(&command, "after = 'db'", SERVER, directory)?.first().context("pgbench gave no rate")?)
}

pub fn run(directory: &Path) -> Result<()> {
    [DEFAULT_LISTS, 1000].into_iter().try_for_each(|lists| compare(lists, directory))
}

fn compare(lists: u32, directory: &Path) -> Result<()> {
    let peer = pgbench_rate(lists, directory)?;
    println!(
        "\nThe append workload on PostgreSQL with {CONNECTIONS} connections and {lists} lists, where pgbench does {peer:.0} a second.\n"
    );
    println!(
        "| rate asked, times pgbench | committed, times pgbench | p50, ms | kept up | seconds for a run of {SECONDS} |"
    );
    println!("|---|---|---|---|---|");
    for share in [0.8, 0.9, 1.0] {
        let workload = format!(
            "[workload]\nkind = 'postgres'\ntarget = 'db'\ncheck = 'append'\nkeys = {lists}\nconnections = {CONNECTIONS}\nrate = {}",
            share * peer
        );
        let (results, seconds) = experiment(&format!("duration = '{SECONDS}s'{SERVER}{workload}"), directory)?;
        // Operations that were still waiting when the time was up do not count.
        let summary = results.query(&format!(
            "SELECT (SELECT count(*) FROM operations WHERE outcome = 'ok' AND start_s + latency_ms / 1000 <= {SECONDS}) AS ok,
                p50_ms, iif(kept_up, 'yes', 'no') AS kept_up FROM summary"
        ))?;
        let rate = summary.number(0, "ok").unwrap_or(0.0) / f64::from(SECONDS);
        let (latency, kept_up) = (summary.number(0, "p50_ms").unwrap_or(f64::NAN), summary.text(0, "kept_up"));
        println!("| {share} | {:.2} | {latency:.1} | {} | {seconds:.1} |", rate / peer, kept_up.unwrap_or_default());
    }
    Ok(())
}
