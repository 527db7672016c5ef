//! What the tests of external nodes share: a Docker image made from this machine's busybox, and ways to start a run and
//! to see whether it has left a trace.

use crate::support::{TestEnvironment, skip_without, skip_without_docker, skip_without_root, wait_until};
use std::ops::Deref;

/// A container's command that serves `hello` on port 80, and ends on `SIGTERM`.
pub const SERVER: &str = "trap exit TERM; echo up; httpd -f -h /www & wait";
/// The CGI script in the image's `/front`, which forwards each request to the host `api`.
const FORWARD_TO_API: &str = r#"#!/bin/sh
answer=$(wget -qO- api) && printf '\r\n%s' "$answer" || printf 'Status: 502 No\r\n\r\n'"#;

/// A test environment with a Docker image of its own. Dropping it removes the image, its containers and its networks.
pub struct DockerEnvironment {
    env: TestEnvironment,
    /// The name of the image and of the Compose project, and the prefix of the names of other containers and networks.
    pub name: String,
}

impl Deref for DockerEnvironment {
    type Target = TestEnvironment;

    fn deref(&self) -> &TestEnvironment {
        &self.env
    }
}

impl DockerEnvironment {
    /// Builds the image. Returns `None` if Docker cannot be used, in which case the test is skipped and should return.
    pub fn new() -> Option<Self> {
        if skip_without_root() || skip_without_docker() || skip_without("busybox") {
            return None;
        }
        let env = TestEnvironment::new();

        let name = env.root().file_name()?.to_str()?.to_lowercase();
        env.write("index.cgi", FORWARD_TO_API);
        env.run(&format!(
            "install -D index.cgi image/front/cgi-bin/index.cgi && mkdir image/bin image/www image/target &&
            ln -s /target image/link &&
            cp $(command -v busybox) image/bin && echo hello > image/www/index.html &&
            for name in sh httpd wget sleep sort head cat mkdir; do ln -s busybox image/bin/$name; done &&
            tar -C image -c . | docker import - {name}"
        ))
        .assert_success();
        env.write(".env", format!("COMPOSE_PROJECT_NAME={name}\nIMAGE={name}\n"));
        Some(Self { env, name })
    }

    pub fn compose(&self, words: &str) {
        let tool =
            if self.run("docker compose version").status == Some(0) { "docker compose" } else { "docker-compose" };
        self.run(&format!("{tool} {words}")).assert_success();
    }

    /// Starts a container that runs a shell script, and returns its name.
    pub fn container(&self, role: &str, options: &str, script: &str) -> String {
        let (image, name) = (&self.name, format!("{}-{role}", self.name));
        self.run(&format!("docker run -d --name {name} {options} {image} sh -c '{script}'")).assert_success();
        name
    }

    /// Creates a network with no route to the outside, and returns its name.
    pub fn network(&self, options: &str) -> String {
        self.run(&format!("docker network create --internal {options} {}-net", self.name)).assert_success();
        format!("{}-net", self.name)
    }

    /// Returns the value of a `docker inspect` template, which is given without its outer braces.
    pub fn inspect(&self, container: &str, template: &str) -> String {
        self.run(&format!("docker inspect -f '{{{{{template}}}}}' {container}")).assert_success().stdout.trim().into()
    }

    /// Returns the ids of all containers that were made from the image.
    pub fn containers(&self) -> Vec<String> {
        let listed = self.run(&format!("docker ps -aq --filter ancestor={}", self.name)).stdout;
        listed.lines().map(String::from).collect()
    }
}

impl Drop for DockerEnvironment {
    fn drop(&mut self) {
        let (name, containers) = (&self.name, self.containers().join(" "));
        self.run(&format!(
            "docker rm -f {containers}; docker network rm $(docker network ls -q --filter name={name}); docker rmi {name}"
        ));
    }
}

/// Describes everything about a process that a fault could change: its cgroups, its limits, whether it is stopped, and
/// its network if it has one of its own.
pub fn process_state(env: &TestEnvironment, pid: &str) -> String {
    let script = format!(
        r#"cd /proc/{pid} || exit; cat cgroup oom_score_adj
        [ ns/net -ef /proc/self/ns/net ] || {{ cut -sd : -f 1 net/dev; cut -f 1-3 net/route; }}
        grep 'open files' limits; grep -c '^State:.T' status
        while IFS=: read -r _ controllers group; do for file in memory.limit_in_bytes memory.swappiness cpu.cfs_quota_us \
            cpu.cfs_period_us memory.max memory.swap.max cpu.max pids.max; do
            cat "/sys/fs/cgroup/$controllers$group/$file" 2>/dev/null; done; done < cgroup; true"#
    );
    env.run(&script).stdout
}

/// Starts a run in the background, and waits until its `faults` view has `hits` applied rows.
pub fn start_run(env: &TestEnvironment, text: &str, hits: usize) -> crate::support::BackgroundCommand {
    env.write("experiment.toml", text);
    env.run("rm -f ../results/run.db").assert_success();
    let mut run = env.spawn("faultload run experiment.toml --out ../results/run.db");
    let count = format!("faultload query ../results/run.db 'SELECT sum(applied) = {hits} FROM faults' --format csv");
    wait_until("the faults are in force", || !run.is_alive() || env.run(&count).stdout.contains("\n1"));
    if !run.is_alive() {
        panic!("{:#?}", run.wait());
    }
    run
}

/// Returns whether the undo journal has no entry left.
pub fn has_empty_journal(env: &TestEnvironment) -> bool {
    env.run("find \"$FAULTLOAD_STATE_DIR\" -name '*.json'").stdout.is_empty()
}

/// Returns a `[[faults]]` table. `keys` holds its other keys, separated by `; `.
pub fn fault(kind: &str, target: &str, keys: &str) -> String {
    format!("\n[[faults]]\nkind = '{kind}'\ntarget = '{target}'\n{}\n", keys.replace("; ", "\n"))
}
