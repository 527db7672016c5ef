//! Measures the emulated links, start-up, disks and workload of service experiments, against comparable tools in the
//! same run.

use crate::tools::{is_tool, memory, quantile, tool, tool_seconds};
use anyhow::{Context, Result, ensure};
use results::ResultsFile;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The number of seconds that Mininet 2.3 takes to bring 150 hosts up and down on two cores.
const MININET: f64 = 10.9;
const NODES: usize = 150;
/// A script that prints the bits per second that reach the host `b`, and then the median round trip in milliseconds.
const PROBE: &str = "timeout 60 iperf3 -c $b -t 4 -J | jq .end.sum_received.bits_per_second
    ping -c 501 -i 0.005 $b | sed -n 's/.*time=\\(.*\\) ms/\\1/p' | sort -n | sed -n 251p";
pub const WEB: &str = r#"
[nodes.web]
setup = """echo 'daemon off; master_process off; pid nginx.pid; error_log stderr; events {} http { access_log off;
  keepalive_requests 1000000; server { listen 80; return 200 hello; } }' > nginx.conf"""
command = "exec /usr/sbin/nginx -e stderr -p . -c nginx.conf"
ready = { port = 80 }
"#;

/// Runs an experiment, and returns its results with the seconds from start to exit.
pub fn experiment(text: &str, directory: &Path) -> Result<(ResultsFile, f64)> {
    let (file, out) = (directory.join("experiment.toml"), directory.join("experiment.db"));
    std::fs::write(&file, text)?;
    let mut command = tool(directory);
    let start = Instant::now();
    command.arg("run").arg(file).args(["--overwrite", "--out"]).arg(&out);
    ensure!(command.status()?.success(), "the experiment failed");
    let seconds = start.elapsed().as_secs_f64();
    Ok((ResultsFile::open(&out)?, seconds))
}

/// Runs `command` on a node of an experiment, and returns the numbers that it prints, one per line. `keys` are further
/// settings of that node, and `others` is the rest of the experiment file.
pub fn probe(command: &str, keys: &str, others: &str, directory: &Path) -> Result<Vec<f64>> {
    let node = format!("[nodes.probe]\ncommand = '''{command}\necho done; sleep 99'''\nready.log = '^done'\n{keys}");
    let (results, _) = experiment(&format!("duration = '100ms'\n{node}\n{others}"), directory)?;
    let lines = results.query("SELECT line FROM logs WHERE node = 'probe-1' ORDER BY id")?;
    Ok((0..lines.rows.len()).filter_map(|row| lines.text(row, "line")?.trim().parse().ok()).collect())
}

/// Runs a script in its own namespaces, where it may use `ip netns`, and returns the numbers that it prints.
fn confined(script: &str) -> Result<Vec<f64>> {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec"]);
    let output = command.arg(format!("mount -t tmpfs tmpfs /run\n{script}")).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the peer failed; is it installed, and are you root?");
    Ok(String::from_utf8_lossy(&output.stdout).lines().flat_map(str::parse).collect())
}

pub fn links(directory: &Path) -> Result<()> {
    let server = "[nodes.b]\ncommand = 'iperf3 -s --forceflush'\nready.log = 'listening'\n[network]\ndelay = '1ms'";
    let wirefilter = format!(
        "dpipe vde_plug tap://near = wirefilter -d 1 = vde_plug tap://far >&2 & sleep 1
        ip netns add b; buffers='sysctl -qw net.ipv4.tcp_wmem=4096\\ 16384\\ 16777216 net.ipv4.tcp_rmem=4096\\ 131072\\ 33554432'
        sh -c \"$buffers\"; ip netns exec b sh -c \"$buffers\"; ip link set far netns b; b=10.0.0.2
        ip addr add 10.0.0.1/24 dev near; ip link set near up; ip -n b addr add $b/24 dev far; ip -n b link set far up
        ip netns exec b iperf3 -s -D; sleep 0.5; {PROBE}"
    );
    let round = |_| {
        let both = [probe(&format!("b=b; {PROBE}"), "after = 'b'", server, directory)?, confined(&wirefilter)?];
        ensure!(both.iter().all(|figures| figures.len() == 2), "the probes gave {both:?}");
        Ok(both)
    };
    let rounds = (0..5).map(round).collect::<Result<Vec<_>>>()?;
    let at =
        |share, link: usize, figure: usize| quantile(rounds.iter().map(|round| round[link][figure]).collect(), share);
    println!("\nA link of 1 ms each way, as the median of five turns.\n");
    println!("| link | Gbit/s | times wirefilter | round-trip error, p50 |\n|---|---|---|---|");
    for (link, name) in ["faultload", "vde wirefilter"].into_iter().enumerate() {
        let [least, rate, most] = [0.0, 0.5, 0.99].map(|share| at(share, link, 0) / 1e9);
        let (times, error) = (1e9 * rate / at(0.5, 1, 0), at(0.5, link, 1) - 2.0);
        println!("| {name} | {rate:.2} ({least:.2} to {most:.2}) | {times:.1} | {error:.2} ms |");
    }
    Ok(())
}

pub fn start_up(directory: &Path) -> Result<()> {
    let start = Instant::now();
    confined(&format!(
        "each() {{ seq {NODES} | sed \"s|.*|$1|\"; }}
        ip link add hub up type bridge
        each 'netns add h&\\nlink add v& up master hub type veth peer eth0 netns h&' | ip -batch -
        for i in $(seq {NODES}); do printf 'addr add 10.0.0.%s/24 dev eth0\\nlink set eth0 up\\n' $i | ip -n h$i -batch -; done
        each 'netns del h&' | ip -batch -"
    ))?;
    let baseline = start.elapsed().as_secs_f64();
    println!("\n{NODES} idle nodes up and down; `ip -batch` takes {baseline:.2} s for their interfaces alone.\n");
    println!("| network | seconds | times `ip -batch` | share of Mininet's {MININET} s |\n|---|---|---|---|");
    for (name, network) in [("bridge", ""), ("emulated", "[network]\ndelay = '1ms'")] {
        let text = format!("duration = '1ms'\n[nodes.n]\ncount = {NODES}\ncommand = 'exec sleep 99'\n{network}");
        let (_, seconds) = experiment(&text, directory)?;
        println!("| {name} | {seconds:.2} | {:.2} | {:.2} |", seconds / baseline, seconds / MININET);
    }
    Ok(())
}

pub fn disks(directory: &Path) -> Result<()> {
    let redis = |sync, clients: u32| {
        format!(
            "redis-server --save '' --appendonly yes --appendfsync {sync} --daemonize yes >/dev/null; sleep 0.5
            redis-benchmark -t set -c {clients} -n {} -d 100 --csv | sed -n 2p | cut -d '\"' -f 4",
            30_000 + 2400 * clients
        )
    };
    let postgres = |clients| {
        format!(
            "PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH; {{ initdb data; pg_ctl -D data -o '-k /tmp' -l log start
            pgbench -h /tmp -i -s 4; }} >/dev/null 2>&1; pgbench -h /tmp -N -c {clients} -T 4 | sed -n 's/^tps = \\([0-9.]*\\).*/\\1/p'"
        )
    };
    let timed = |work: &str| format!("s=$(date +%s%N); {work}; echo $((1000000000000 / ($(date +%s%N) - s)))");
    let etcd = "etcd 2>/dev/null & until etcdctl put a 1 >/dev/null 2>&1; do :; done
        echo '{\"key\": \"YQ==\", \"value\": \"YQ==\"}' > put
        h2load --h1 -D 3 -d put http://localhost:2379/v3/kv/put | sed -n 's/^status codes: \\([0-9]*\\).*/\\1/p'";
    let dd = |options| timed(&format!("dd if=/dev/zero of=f {options} status=none"));
    let sqlite = timed("(echo 'CREATE TABLE t (n);'; seq -f 'INSERT INTO t VALUES (%g);' 3000) | sqlite3 db");
    println!("\nWrite throughput with `power-loss` armed, as a share of that without. Each is the best of three.\n");
    println!("| writer | share | times that on the disk of {} |\n|---|---|---|", directory.display());
    for (name, command, is_server) in [
        ("Redis, 50 clients, `appendfsync no`", redis("no", 50), true),
        ("Redis, 50 clients, `appendfsync always`", redis("always", 50), true),
        ("Redis, 1 client, `appendfsync always`", redis("always", 1), true),
        ("pgbench, 8 clients", postgres(8), true),
        ("pgbench, 1 client", postgres(1), true),
        ("etcd, 1 client", etcd.into(), true),
        ("dd, 256 MiB in 4 KiB writes, then fsync", dd("bs=4k count=65536 conv=fsync"), false),
        ("sqlite3, a transaction a row", sqlite, false),
        ("dd, 4 KiB writes, each synced", dd("bs=4k count=20000 oflag=dsync"), false),
    ] {
        let mut best = [0f64; 2];
        for (kind, index) in [("kill", 0), ("power-loss", 1)].repeat(3) {
            let fault = format!("[[faults]]\nkind = '{kind}'\ntarget = 'probe'");
            best[index] =
                best[index].max(*probe(&command, "user = 'postgres'", &fault, directory)?.first().context("no rate")?);
        }
        let on_disk = || {
            let scratch = tempfile::tempdir_in(directory)?;
            let output = Command::new("sh").args(["-c", &command]).current_dir(&scratch).output()?;
            anyhow::Ok(format!("{:.1}", best[1] / String::from_utf8(output.stdout)?.trim().parse::<f64>()?))
        };
        println!("| {name} | {:.2} | {} |", best[1] / best[0], if is_server { String::new() } else { on_disk()? });
    }
    Ok(())
}

pub fn overlay(directory: &Path) -> Result<()> {
    const WINDOW: Duration = Duration::from_secs(8);
    let tool = || tool(directory);
    tool().args(["init", "dht"]).status()?;
    println!("\nThe tool's own use while `dht` runs on OpenDHT.\n\n| nodes | cores | MB |\n|---|---|---|");
    for nodes in [150, 250] {
        let out = directory.join(format!("dht-{nodes}.db"));
        let settings = [format!("NODES={nodes}"), "TIME=10s".into(), "KILL=9.5s".into(), "CHURN=0s".into()];
        let mut run = tool()
            .args(["run", "dht", "--variant=opendht", "--out"])
            .arg(&out)
            .args(settings.map(|setting| format!("--set={setting}")))
            .spawn()?;
        let has_begun = || {
            ResultsFile::open(&out)
                .and_then(|file| file.query("SELECT 1 FROM about WHERE seconds > 0"))
                .is_ok_and(|table| !table.rows.is_empty())
        };
        while !has_begun() {
            ensure!(run.try_wait()?.is_none(), "the experiment failed");
            std::thread::sleep(Duration::from_millis(200));
        }
        let pid = run.id().to_string();
        let before = tool_seconds(&pid);
        std::thread::sleep(WINDOW);
        println!(
            "| {nodes} | {:.2} | {:.0} |",
            (tool_seconds(&pid) - before) / WINDOW.as_secs_f64(),
            memory(&pid, is_tool)
        );
        run.wait()?;
    }
    Ok(())
}

pub fn workload(directory: &Path) -> Result<()> {
    let wrk = "wrk -t 1 -c 50 -d 4 http://web/ | sed -n 's|Requests/sec:||p'";
    let peer = *probe(wrk, "after = 'web'", WEB, directory)?.first().context("wrk gave no rate")?;
    println!("\nThe http workload on nginx with 50 connections, where wrk does {peer:.0} a second.\n");
    println!(
        "| rate asked, times wrk | recorded ok, times wrk | kept up | seconds for a run of 4 |\n|---|---|---|---|"
    );
    for share in [0.25, 0.55, 0.75, 1.0] {
        let workload = format!("[workload]\nkind = 'http'\ntarget = 'web'\nconnections = 50\nrate = {}", share * peer);
        let (results, seconds) = experiment(&format!("duration = '4s'{WEB}{workload}"), directory)?;
        let summary = results.query("SELECT throughput, iif(kept_up, 'yes', 'no') AS kept_up FROM summary")?;
        let (rate, kept_up) = (summary.number(0, "throughput"), summary.text(0, "kept_up"));
        println!("| {share} | {:.2} | {} | {seconds:.1} |", rate.unwrap_or(0.0) / peer, kept_up.unwrap_or_default());
    }
    Ok(())
}
