//! The standard benchmarks, and the programs that some of them run. Each benchmark's files are in a directory of this
//! crate, and `faultload init` copies them.

#![forbid(unsafe_code)]

mod arguments;
mod ecu;
mod fail_silent;
mod fft_tmr;
mod programs;
mod satellite;

pub use programs::{COMMAND, run};

pub const EXPERIMENT_FILE_NAME: &str = "experiment.toml";

/// A ready-made experiment that `faultload init` can write out.
pub struct StandardBenchmark {
    pub name: &'static str,
    pub summary: &'static str,
    /// The name and the content of each of the benchmark's files.
    pub files: &'static [(&'static str, &'static str)],
}

pub const ALL: [StandardBenchmark; 12] = [
    StandardBenchmark {
        name: "etcd",
        summary: "Cuts off the leader of three etcd members, and checks reads for linearizability",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../etcd/experiment.toml"))],
    },
    StandardBenchmark {
        name: "redis-sentinel",
        summary: "Cuts off a Redis master from its replicas and sentinels, and counts lost writes",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../redis-sentinel/experiment.toml"))],
    },
    StandardBenchmark {
        name: "postgres-isolation",
        summary: "Checks transactions for anomalies at each isolation level of PostgreSQL, through a crash",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../postgres-isolation/experiment.toml"))],
    },
    StandardBenchmark {
        name: "galera",
        summary: "Partitions and kills nodes of a MariaDB Galera cluster, and checks its transactions",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../galera/experiment.toml"))],
    },
    StandardBenchmark {
        name: "jetstream",
        summary: "Kills a NATS JetStream server or cuts the power of all three, and counts lost messages",
        files: &[
            (EXPERIMENT_FILE_NAME, include_str!("../jetstream/experiment.toml")),
            ("client.py", include_str!("../jetstream/client.py")),
        ],
    },
    StandardBenchmark {
        name: "fail-silent",
        summary: "Pin faults in six routines, with and without software checks",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../fail-silent/experiment.toml"))],
    },
    StandardBenchmark {
        name: "fft-tmr",
        summary: "Memory and message faults in one replica of an FFT service, alone and one of three",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../fft-tmr/experiment.toml"))],
    },
    StandardBenchmark {
        name: "satellite",
        summary: "Operating-system stress on an attitude controller: deadlines, jitter and pointing error",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../satellite/experiment.toml"))],
    },
    StandardBenchmark {
        name: "ecu",
        summary: "Memory, parameter and sensor faults in a diesel control unit, as a loop and as threads",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../ecu/experiment.toml"))],
    },
    StandardBenchmark {
        name: "oltp",
        summary: "Operator and disk faults under order entry, on PostgreSQL and on MariaDB",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../oltp/experiment.toml"))],
    },
    StandardBenchmark {
        name: "virtual-server",
        summary: "Hardware faults in a web cluster with two directors, and how far they spread",
        files: &[(EXPERIMENT_FILE_NAME, include_str!("../virtual-server/experiment.toml"))],
    },
    StandardBenchmark {
        name: "dht",
        summary: "Lookups in a 150-node overlay under mass failure and churn, on OpenDHT and on libtorrent",
        files: &[
            (EXPERIMENT_FILE_NAME, include_str!("../dht/experiment.toml")),
            ("gateway.py", include_str!("../dht/gateway.py")),
        ],
    },
];
