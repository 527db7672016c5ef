//! Namespaces for a test's servers: a network that leads nowhere, and processes that all end with the test.

use crate::support::{BackgroundCommand, FinishedCommand, TestEnvironment, wait_until};
use std::fs;

/// The start of the script that runs in the namespaces. It adds an interface, because some servers need an address
/// other than the loopback's, and defines `await`, which repeats a command until it succeeds.
const START: &str = "set -e; PATH=$PATH:/usr/sbin; hostname servers; ip link set lo up
ip link add out type veth peer in; ip address add 10.99.0.1/24 dev out; ip link set out up; ip link set in up
mkdir -p ../servers; cd ../servers
await() { until \"$@\" >/dev/null 2>&1; do sleep 0.1; done; }";

/// A test's servers, running in network, process and mount namespaces of their own.
pub struct IsolatedServers<'a> {
    env: &'a TestEnvironment,
    /// The `unshare` process that holds the namespaces. Killing it ends every process in them.
    init_process: BackgroundCommand,
}

impl<'a> IsolatedServers<'a> {
    /// Creates the namespaces and runs `script` in them, in the directory `../servers`. The script must start the
    /// servers in the background, and end when they are ready.
    pub fn start(env: &'a TestEnvironment, script: &str) -> Self {
        env.write(
            "../servers.sh",
            format!("exec >../servers.log 2>&1; {START}\n{script}\ntouch ready; exec sleep 3600"),
        );
        let init_process = env.spawn("unshare --net --uts --pid --mount-proc --kill-child sh ../servers.sh");
        let mut servers = Self { env, init_process };
        wait_until("the servers are ready", || {
            assert!(servers.init_process.is_alive(), "the servers did not start");
            env.path("../servers/ready").exists()
        });
        servers
    }

    /// Returns a shell command line that runs `command` in the namespaces.
    pub fn inside(&self, command: &str) -> String {
        let namespace = |name| format!("/proc/{}/ns/{name}", self.init_process.id());
        let [net, uts, mount, pid] = ["net", "uts", "mnt", "pid_for_children"].map(namespace);
        format!("nsenter --net={net} --uts={uts} --mount={mount} --pid={pid} --wdns=\"$PWD\" {command}")
    }

    pub fn run(&self, command: &str) -> FinishedCommand {
        self.env.run(&self.inside(command))
    }
}

impl Drop for IsolatedServers<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.env.path("../servers.log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the servers' log ends:\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
