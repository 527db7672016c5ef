//! The standard experiments. Each is a folder beside this file's, which `faultload init` copies.

#![forbid(unsafe_code)]

mod ecu;
mod fail_silent;
mod fft_tmr;
mod programs;
mod satellite;

pub use programs::{COMMAND, run};

pub struct Benchmark {
    pub name: &'static str,
    pub summary: &'static str,
    /// Each program that it runs, with the Debian package that has it.
    pub needs: &'static [(&'static str, &'static str)],
    pub experiment: &'static str,
}

pub const ALL: [Benchmark; 6] = [
    Benchmark {
        name: "etcd",
        summary: "Cuts off the leader of three etcd members, and checks reads for linearizability",
        needs: &[("etcd", "etcd-server")],
        experiment: include_str!("../etcd/experiment.toml"),
    },
    Benchmark {
        name: "redis-sentinel",
        summary: "Cuts off a Redis master from its replicas and sentinels, and counts lost writes",
        needs: &[("redis-server", "redis-server"), ("redis-sentinel", "redis-sentinel")],
        experiment: include_str!("../redis-sentinel/experiment.toml"),
    },
    Benchmark {
        name: "fail-silent",
        summary: "Pin faults in six routines, with and without software checks",
        needs: &[],
        experiment: include_str!("../fail-silent/experiment.toml"),
    },
    Benchmark {
        name: "fft-tmr",
        summary: "Memory and message faults in one replica of an FFT service, alone and one of three",
        needs: &[],
        experiment: include_str!("../fft-tmr/experiment.toml"),
    },
    Benchmark {
        name: "satellite",
        summary: "Operating-system stress on an attitude controller: deadlines, jitter and pointing error",
        needs: &[],
        experiment: include_str!("../satellite/experiment.toml"),
    },
    Benchmark {
        name: "ecu",
        summary: "Memory, parameter and sensor faults in a diesel control unit, as a loop and as threads",
        needs: &[],
        experiment: include_str!("../ecu/experiment.toml"),
    },
];
