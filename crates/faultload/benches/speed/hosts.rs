//! Measures the control traffic and the delay of a trigger across hosts, which are network namespaces with an sshd
//! each. It needs root.

use anyhow::{Context, Result, ensure};
use results::ResultsFile;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

const SIZES: [usize; 3] = [3, 10, 30];
const SECONDS: f64 = 20.0;
const IDLE: &str = "command = 'exec sleep 999'\n";
const READS_CPU: &str =
    "[[faults]]\nkind = 'kill'\ntarget = 'a'\noptional = true\nwhen = 'SELECT avg(cpu) > 99 FROM nodes'";
/// Nodes that count ticks, and a fault whose condition becomes true when the last node reaches the next even number.
const COUNTING: &str = "command = 'while sleep 0.617; do echo tick; done'\n[sensors.tick]\nlog = 'tick'
[[faults]]\nkind = 'command'\ntarget = 'a-1'\ncommand = 'true'\ntimes = 999\nwhen = 'SELECT min(tick) % 2 = 0 FROM nodes'";
/// The script that runs an experiment and counts the traffic. With no workload, everything on the controller's
/// interface is control traffic.
const SCRIPT: &str = r#"ip link set lo up; sh "$0" "$1" 2> sshd.log
"$2" run experiment.toml --out results.db > /dev/null & run=$!
until "$2" query results.db 'SELECT 776 + 1 FROM about WHERE seconds > 1' 2> /dev/null | grep -q 777; do kill -0 $run; sleep 0.5; done
count() { awk -v now="$(date +%s.%N)" '/switch:/ { print now, $2 + $10, $3 + $11 }' /proc/net/dev; }
count; sleep 15; count
for pid in $(pgrep -x 'ssh|nats-server'); do cat /proc/$pid/status; done | awk '/^RssAnon/ { sum += $2 } END { print sum }'
wait $run"#;

/// Runs an experiment on several hosts. Returns its results, with the bytes per second and packets per second on the
/// wire, and the private memory of ssh and nats-server in KiB.
fn experiment(hosts: usize, nodes: usize, rest: &str, directory: &Path) -> Result<(ResultsFile, [f64; 3])> {
    let run_directory = tempfile::tempdir_in(directory)?.keep();
    let tool = env!("CARGO_BIN_EXE_faultload");
    let names: String = (1..=hosts).map(|number| format!("h{number} ")).collect();
    let table = format!("[hosts]\nssh = '{names}'\nssh_options = ['-F', 'config']\nprogram = '{tool}'");
    fs::write(
        run_directory.join("experiment.toml"),
        format!("duration = '{SECONDS}s'\n{table}\n[nodes.a]\ncount = {nodes}\n{rest}"),
    )?;
    let mut command = Command::new("unshare");
    command.args(["--net", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", SCRIPT]);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/hosts.sh")).args([&hosts.to_string(), tool]);
    let output = command.current_dir(&run_directory).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the experiment failed; are sshd and nats-server installed, and are you root?");
    let counts: Vec<f64> = String::from_utf8_lossy(&output.stdout).split_whitespace().flat_map(str::parse).collect();
    let &[start, bytes, packets, end, more_bytes, more_packets, memory] = &counts[..] else {
        anyhow::bail!("it counted {counts:?}")
    };
    let [bytes, packets] = [more_bytes - bytes, more_packets - packets].map(|count| count / (end - start));
    Ok((ResultsFile::open(&run_directory.join("results.db"))?, [bytes, packets, memory]))
}

fn numbers(results: &ResultsFile, sql: &str) -> Result<Vec<f64>> {
    let table = results.query(sql)?;
    table.columns.iter().map(|column| table.number(0, column).with_context(|| format!("{column} is NULL"))).collect()
}

pub fn run(directory: &Path) -> Result<()> {
    println!("\nControl traffic a second, both ways together.\n");
    println!(
        "| rule | hosts | nodes | messages a host | their bytes | bytes on the wire a host | packets | kB on the wire in all | MiB of ssh and NATS |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    let cases =
        [("none", 1, ""), ("reads `cpu`", 1, READS_CPU)].into_iter().flat_map(|case| SIZES.map(|hosts| (case, hosts)));
    for ((name, nodes_per_host, rule), hosts) in cases.chain([(("reads `cpu`", 10, READS_CPU), 3)]) {
        let (results, [bytes, packets, memory]) =
            experiment(hosts, nodes_per_host * hosts, &format!("{IDLE}{rule}"), directory)?;
        let totals = numbers(&results, "SELECT avg(control_messages), avg(control_bytes) FROM hosts")?;
        let messages = totals[0] / SECONDS;
        let content = totals[1] / SECONDS;
        let count = hosts as f64;
        println!(
            "| {name} | {hosts} | {} | {messages:.1} | {content:.0} | {:.0} | {:.1} | {:.1} | {:.0} |",
            nodes_per_host * hosts,
            bytes / count,
            packets / count,
            bytes / 1e3,
            memory / 1024.0
        );
    }
    println!("\nFrom a condition over all nodes until its fault fires, and until its host has answered.\n");
    println!("| hosts | firings | fired, mean | fired, worst | answered, worst |\n|---|---|---|---|---|");
    for hosts in SIZES {
        let sql = format!(
            "WITH met AS (SELECT max(time_s) AS time_s FROM samples WHERE sensor = 'tick' AND value % 2 = 0 GROUP BY value HAVING count(*) = {hosts})
            SELECT count(*), 1e3 * avg(start_s - met), 1e3 * max(start_s - met), 1e3 * max(end_s - met)
            FROM (SELECT *, (SELECT max(time_s) FROM met WHERE time_s < start_s + 0.05) AS met FROM faults) WHERE met > 0"
        );
        let figures = numbers(&experiment(hosts, hosts, COUNTING, directory)?.0, &sql)?;
        println!("| {hosts} | {} | {:.0} ms | {:.0} ms | {:.0} ms |", figures[0], figures[1], figures[2], figures[3]);
    }
    Ok(())
}
