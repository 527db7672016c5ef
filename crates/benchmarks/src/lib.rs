//! The standard experiments. Each is a folder beside this file's, which `faultload init` copies.

#![forbid(unsafe_code)]

mod ecu;
mod fail_silent;
mod fft_tmr;
mod programs;
mod satellite;

pub use programs::{COMMAND, run};

pub const EXPERIMENT: &str = "experiment.toml";

pub struct Benchmark {
    pub name: &'static str,
    pub summary: &'static str,
    /// Names and contents.
    pub files: &'static [(&'static str, &'static str)],
}

pub const ALL: [Benchmark; 9] = [
    Benchmark {
        name: "etcd",
        summary: "Cuts off the leader of three etcd members, and checks reads for linearizability",
        files: &[(EXPERIMENT, include_str!("../etcd/experiment.toml"))],
    },
    Benchmark {
        name: "redis-sentinel",
        summary: "Cuts off a Redis master from its replicas and sentinels, and counts lost writes",
        files: &[(EXPERIMENT, include_str!("../redis-sentinel/experiment.toml"))],
    },
    Benchmark {
        name: "fail-silent",
        summary: "Pin faults in six routines, with and without software checks",
        files: &[(EXPERIMENT, include_str!("../fail-silent/experiment.toml"))],
    },
    Benchmark {
        name: "fft-tmr",
        summary: "Memory and message faults in one replica of an FFT service, alone and one of three",
        files: &[(EXPERIMENT, include_str!("../fft-tmr/experiment.toml"))],
    },
    Benchmark {
        name: "satellite",
        summary: "Operating-system stress on an attitude controller: deadlines, jitter and pointing error",
        files: &[(EXPERIMENT, include_str!("../satellite/experiment.toml"))],
    },
    Benchmark {
        name: "ecu",
        summary: "Memory, parameter and sensor faults in a diesel control unit, as a loop and as threads",
        files: &[(EXPERIMENT, include_str!("../ecu/experiment.toml"))],
    },
    Benchmark {
        name: "oltp",
        summary: "Operator and disk faults under order entry, on PostgreSQL and on MariaDB",
        files: &[(EXPERIMENT, include_str!("../oltp/experiment.toml"))],
    },
    Benchmark {
        name: "virtual-server",
        summary: "Hardware faults in a web cluster with two directors, and how far they spread",
        files: &[(EXPERIMENT, include_str!("../virtual-server/experiment.toml"))],
    },
    Benchmark {
        name: "dht",
        summary: "Lookups in a 150-node overlay under mass failure and churn, on OpenDHT and on libtorrent",
        files: &[
            (EXPERIMENT, include_str!("../dht/experiment.toml")),
            ("gateway.py", include_str!("../dht/gateway.py")),
        ],
    },
];
