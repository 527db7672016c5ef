//! Runs each job at its usual size and at ten times that size. Neither time nor memory should grow more than tenfold.

use crate::services::WEB;
use crate::subjects::{self, SubjectProgram};
use crate::tools::{ResourceUsage, tool};
use anyhow::{Result, ensure};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const REDIS: &str = "[nodes.s]\ncommand = \"exec redis-server --protected-mode no --save ''\"\nready.port = 6379\n";
const POSTGRES: &str = r#"[nodes.s]
user = "postgres"
setup = "/usr/lib/postgresql/*/bin/initdb --no-sync -A trust data; echo host all all all trust >> data/pg_hba.conf"
command = "exec /usr/lib/postgresql/*/bin/postgres -D data -h '*' -k /tmp -F"
ready.command = "pg_isready -h /tmp"
"#;
const ETCD: &str = "[nodes.s]\nready.port = 2379
command = 'exec etcd --listen-client-urls http://0.0.0.0:2379 --advertise-client-urls http://s:2379'\n";
const CLIENT: &str = r#"check = 'none'
command = '''while read -r line; do echo '{"type": "ok"}'; done'''
"#;
/// A fault that makes the workload's traffic pass through the proxy's codec.
const MESSAGE_FAULT: &str =
    "\n[[faults]]\nkind = 'message'\ntarget = 's'\naction = 'delay'\ndelay = '1ms'\nshare = '1%'\n";

/// The benchmark that checks how faultload's time and memory grow with the size of a job.
struct ScalingBenchmark<'a> {
    directory: &'a Path,
    /// If given, only the jobs whose names contain this are run.
    only: Option<&'a str>,
}

pub fn run(only: Option<&str>, directory: &Path) -> Result<()> {
    println!("\n| job | usual | seconds | the tool's own | MB | at ten times the size | the tool's own | MB |");
    println!("|---|---|---|---|---|---|---|---|");
    let scale = ScalingBenchmark { directory, only };
    scale.campaigns()?;
    scale.workloads()?;
    scale.foreign_clients()?;
    scale.overlay()?;
    scale.other_commands()?;
    scale.results()
}

impl ScalingBenchmark<'_> {
    /// Measures one job at both sizes, and prints its row. `arguments` prepares the job for a multiple of the usual
    /// size, and returns faultload's arguments.
    fn job(&self, name: &str, usual: &str, arguments: impl Fn(u32) -> Result<Vec<String>>) -> Result<()> {
        if self.only.is_none_or(|only| name.contains(only)) {
            let cells = |size| {
                let ResourceUsage { seconds, own_seconds, peak_memory } =
                    ResourceUsage::of(tool(self.directory).args(arguments(size)?))?;
                anyhow::Ok(format!("{seconds:.2} | {own_seconds:.2} | {peak_memory:.0}"))
            };
            println!("| {name} | {usual} | {} | {} |", cells(1)?, cells(10)?);
        }
        Ok(())
    }

    fn inject(&self, options: &str, usual: &str, command: impl Fn(u32) -> Result<Vec<String>>) -> Result<()> {
        let start = words(&format!("inject --overwrite --out campaign.db -j 1 --model {options} --"));
        self.job(&format!("`inject --model {options}`"), usual, |size| Ok([start.clone(), command(size)?].concat()))
    }

    fn campaigns(&self) -> Result<()> {
        let bzip2 =
            |usual: Duration| move |size| Ok(SubjectProgram::new("bzip2", usual * size, self.directory)?.command);
        let models = ["reg", "mem", "code", "bus", "syscall", "param", "call", "mutate --in libbz2", "reg --timed"];
        for model in models.into_iter().chain(["reg --persistence intermittent", "reg --persistence permanent"]) {
            self.inject(&format!("{model} -n 100"), "bzip2, 10 ms", bzip2(Duration::from_millis(10)))?;
        }
        self.inject("resource", "bzip2, 10 ms", bzip2(Duration::from_millis(10)))?;
        self.inject("reg -n 20", "bzip2, 1 s", bzip2(Duration::from_secs(1)))?;
        for model in ["reg", "mem"] {
            self.inject(&format!("{model} -n 200"), "100 MB resident", |size| {
                subjects::compile("table", self.directory)?;
                Ok(words(&format!("./table {}", 100 * size)))
            })?;
        }
        Ok(())
    }

    fn experiment(&self, text: &str, out: &str) -> Result<Vec<String>> {
        fs::write(self.directory.join("scale.toml"), text)?;
        Ok(words(&format!("run scale.toml --overwrite --out {out}")))
    }

    fn workloads(&self) -> Result<()> {
        let web = WEB.replace("nodes.web", "nodes.s");
        let loaded = |server: &str, kind: &str, rate: u32, more: &str| {
            let workload = format!("[workload]\nkind = '{kind}'\ntarget = 's'\nrate = {rate}\n");
            self.experiment(&format!("duration = '4s'\n{server}{workload}{more}"), "workload.db")
        };
        for (name, server, kind, rate, more) in [
            ("", &*web, "http", 1000, ""),
            (" through its codec", &web, "http", 1000, MESSAGE_FAULT),
            ("", REDIS, "redis", 1000, ""),
            (", `register`", REDIS, "redis", 1000, "check = 'register'"),
            (" through its codec", REDIS, "redis", 1000, MESSAGE_FAULT),
            ("", POSTGRES, "postgres", 200, ""),
            (" through its codec", POSTGRES, "postgres", 200, MESSAGE_FAULT),
            ("", POSTGRES, "tpcc", 20, "scale = '2%'"),
            ("", ETCD, "etcd", 100, ""),
            ("", REDIS, "command", 1000, CLIENT),
        ] {
            let usual = format!("{rate} a second for 4 s");
            self.job(&format!("`run`, `{kind}`{name}"), &usual, |size| loaded(server, kind, rate * size, more))?;
        }
        Ok(())
    }

    /// Measures the proxy's codecs for the protocols that no built-in workload speaks, with other programs as the
    /// clients.
    fn foreign_clients(&self) -> Result<()> {
        let through = |protocol: &str, port: u16, server: &str, client: &str| {
            let client = format!("[nodes.c]\nafter = 's'\ncommand = '''{client}'''");
            let text =
                format!("duration = '4s'\n{server}{client}{MESSAGE_FAULT}port = {port}\nprotocol = '{protocol}'");
            self.experiment(&text, "workload.db")
        };
        let h2load = |rate: u32| format!("exec h2load -c 10 -m 9 --rps {} -D 99", rate / 10);
        self.job("`run`, h2load through the HTTP/2 codec", "2,000 a second for 4 s", |size| {
            let server = WEB.replace("nodes.web", "nodes.s").replace("listen 80", "listen 80 http2");
            through("http2", 80, &server, &format!("{} http://s/", h2load(2000 * size)))
        })?;
        self.job("`run`, h2load and etcd through the gRPC codec", "500 a second for 4 s", |size| {
            let call = "-d get -H 'content-type: application/grpc' http://s:2379/etcdserverpb.KV/Range";
            through("grpc", 2379, ETCD, &format!(r"printf '\0\0\0\0\3\12\1a' > get; {} {call}", h2load(500 * size)))
        })?;
        self.job("`run`, omniORB through the GIOP codec", "500 a second for 4 s", |size| {
            let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
            let build = "PATH=/usr/bin:$PATH; omniidl -bcxx \"$0/counter.idl\"
                c++ -I. \"$0/counter.cc\" counterSK.cc -lomniORB4 -lomnithread -o counter";
            let built = Command::new("sh").args(["-ec", build, sources]).current_dir(self.directory).status()?;
            ensure!(built.success(), "cannot compile the omniORB program");
            let server =
                "[nodes.s]\ncommand = 'exec $EXPERIMENT_DIR/counter -ORBendPoint giop:tcp::2809'\nready.port = 2809\n";
            let calls = format!("$EXPERIMENT_DIR/counter corbaloc::1.2@s/counter $(yes add | head -n {})", 500 * size);
            through("giop", 2809, server, &format!("while :; do {calls} >/dev/null & sleep 1; done"))
        })
    }

    fn overlay(&self) -> Result<()> {
        self.job("`run`, `dht` on OpenDHT", "25 nodes for 8 s", |size| {
            if !self.directory.join("dht").exists() {
                tool(self.directory).args(["init", "dht"]).status()?;
            }
            let times = "--set=SETTLE=5 --set=TIME=8s --set=KILL=4s --set=CHURN=0s";
            Ok(words(&format!("run dht --variant=opendht --overwrite --out=dht.db --set=NODES={} {times}", 25 * size)))
        })
    }

    fn other_commands(&self) -> Result<()> {
        let prepare = |arguments: Vec<String>| ResourceUsage::of(tool(self.directory).args(arguments)).map(drop);
        self.job("`merge`", "two shards of 5,000 faults", |size| {
            for shard in [1, 2] {
                let options = format!("-n {} --shard {shard}/2 --overwrite --out shard-{shard}.db", 10_000 * size);
                prepare(words(&format!("inject {options} -- expr 6 + 7")))?;
            }
            Ok(words(&format!("merge shard-1.db shard-2.db --out merged-{size}.db")))
        })?;
        self.job("`replay`", "bzip2, 100 ms", |size| {
            let subject = SubjectProgram::new("bzip2", Duration::from_millis(100) * size, self.directory)?;
            prepare([words("inject -n 1 --model mem --overwrite --out campaign.db --"), subject.command].concat())?;
            Ok(words("replay campaign.db 1"))
        })?;
        self.job("`validate`", "50 nodes and 500 faults", |size| {
            let nodes = format!("duration = '1h'\n[nodes.n]\ncount = {}\ncommand = 'sleep 1h'\n", 50 * size);
            let fault = |time| format!("[[faults]]\nkind = 'pause'\ntarget = 'n'\nat = '{time}ms'\nfor = '1ms'\n");
            fs::write(self.directory.join("scale.toml"), nodes + &(0..500 * size).map(fault).collect::<String>())?;
            Ok(words("validate scale.toml"))
        })
    }

    /// Measures the commands that read results files. To save time, an experiment stands in for one that is a hundred
    /// times as long with a hundredth of its rates.
    fn results(&self) -> Result<()> {
        let experiment = |size: u32, out: &str| {
            let faults =
                "[[faults]]\nkind = 'pause'\ntarget = { group = 'web', pick = 1 }\nevery = '600ms'\nfor = '50ms'";
            let workload = "count = 3\n[workload]\nkind = 'http'\ntarget = 'web'\nrate = 20000\nconnections = 50";
            self.experiment(
                &format!("duration = '{}ms'\nsample_every = '10ms'{WEB}{workload}\n{faults}", 3600 * size),
                out,
            )
        };
        let campaign =
            |size: u32, out: &str| Ok(words(&format!("inject -n {} --out {out} -- expr 6 + 7", 10_000 * size)));
        /// A function that returns the arguments for a run of a given size that writes a given results file.
        type PrepareRun<'a> = &'a dyn Fn(u32, &str) -> Result<Vec<String>>;
        let kinds: [(&str, &str, &str, PrepareRun); 2] = [
            ("campaign", "10,000 faults", "injections", &campaign),
            ("experiment", "6 minutes at 200 a second", "operations", &experiment),
        ];
        for (kind, usual, view, make) in kinds {
            let file = |size: u32| {
                let name = format!("{kind}-{size}.db");
                if !self.directory.join(&name).exists() {
                    ResourceUsage::of(tool(self.directory).args(make(size, &name)?))?;
                }
                anyhow::Ok(name)
            };
            for format in ["table", "csv", "json"] {
                self.job(&format!("`query --format {format}`, all `{view}`"), usual, |size| {
                    Ok(["query", &file(size)?, &format!("SELECT * FROM {view}"), "--format", format]
                        .map(String::from)
                        .into())
                })?;
            }
            for format in ["html", "md", "json", "junit"] {
                self.job(&format!("`report --format {format}`, {kind}"), usual, |size| {
                    Ok(words(&format!("report {} --format {format} --out report-{kind}-{size}.{format}", file(size)?)))
                })?;
            }
            self.job(&format!("`compare`, {kind}"), usual, |size| {
                fs::copy(self.directory.join(file(size)?), self.directory.join("other.db"))?;
                Ok(words(&format!("compare {} other.db", file(size)?)))
            })?;
        }
        Ok(())
    }
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}
