//! The standard experiments. Each is a folder beside this file's, which `faultload init` copies.

#![forbid(unsafe_code)]

pub struct Benchmark {
    pub name: &'static str,
    pub summary: &'static str,
    /// Each program that it runs, with the Debian package that has it.
    pub needs: &'static [(&'static str, &'static str)],
    pub experiment: &'static str,
}

pub const ALL: [Benchmark; 2] = [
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
];
