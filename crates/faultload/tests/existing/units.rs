//! Experiments on the units of a real systemd, with version 2 of cgroups. systemd runs in a QEMU guest, as the first
//! process of a namespace.

use crate::harness::fault;
use crate::support::{TestEnvironment, assert_contains_all, guest, skip_without};

/// A shell script that copies this machine's systemd into the guest's files.
const BUILD: &str = r#"set -e
mkdir -p root/etc/systemd/system root/bin root/var; cp /etc/os-release root/etc
for program in /lib/systemd/systemd /lib/systemd/systemd-journald /lib/systemd/systemd-executor /bin/systemctl /bin/journalctl; do
    [ -e $program ] || continue
    cp --parents -L $program $(ldd $program | grep -o ' /[^ ]*') root
done
echo root:x:0:0::/:/bin/sh > root/etc/passwd; echo 0123456789abcdef0123456789abcdef > root/etc/machine-id
echo 'container=test unshare -pf --mount-proc /lib/systemd/systemd --unit=test.service --show-status=no; cat /tmp/out' > root/test"#;

/// The guest's unit files. `test` runs [`SCRIPT`], `web` records each SIGTERM in `/tmp/asked`, `front` requires `web`,
/// and `echo` is started by its socket.
const UNITS: [(&str, &str); 7] = [
    (
        "test.service",
        "Wants=front.service echo.socket echo.service\nAfter=front.service echo.service\n[Service]\nType=oneshot
        ExecStart=/bin/sh -c 'sh /script > /tmp/out 2>&1; systemctl --force exit'\nStandardOutput=null",
    ),
    (
        "web.service",
        "Requires=systemd-journald.service\nAfter=systemd-journald.service\n[Service]\nRestart=always\nMemoryMax=200M
        ExecStart=/bin/sh -c 'trap \"echo asked >> /tmp/asked; exit\" TERM; echo up; httpd -f -h /etc & wait'",
    ),
    ("front.service", "Requires=web.service\nAfter=web.service\n[Service]\nExecStart=/bin/sleep 999"),
    ("echo.socket", "[Socket]\nListenStream=127.0.0.1:7"),
    ("echo.service", "[Service]\nExecStart=/bin/sleep 999"),
    (
        "systemd-journald.socket",
        "[Socket]\nListenStream=/run/systemd/journal/stdout\nListenDatagram=/run/systemd/journal/socket",
    ),
    (
        "systemd-journald.service",
        "Requires=systemd-journald.socket\n[Service]\nType=notify\nStandardOutput=null
        ExecStart=/lib/systemd/systemd-journald",
    ),
];

/// The shell script that runs the experiments in the guest, and prints what the test then looks for.
const SCRIPT: &str = r#"cd /tmp; group=/sys/fs/cgroup/system.slice/web.service
front=$(systemctl show -p MainPID front)
faultload run /ends.toml --out ends.db; echo "ends: $(systemctl is-active web), asked $(wc -l < asked)"
faultload query ends.db "SELECT evidence FROM faults UNION ALL SELECT 'log: ' || group_concat(line) || '.' FROM logs WHERE line = 'up'"
[ $front = $(systemctl show -p MainPID front) ] && echo 'front is untouched' || systemctl show -p MainPID,ActiveState,NRestarts front web
faultload run /oom.toml; faultload run /cpu.toml
systemctl set-property --runtime web.service CPUWeight=100
faultload run /cpu.toml & until [ $(cat $group/memory.max) = 104857600 ] && grep -q ^10000 $group/cpu.max; do sleep 0.2; done
kill -9 $!; while pidof undo-watchdog > /dev/null; do sleep 0.2; done
echo killed: $(systemctl is-active web) $(cat $group/memory.max $group/cpu.max)
faultload run /socket.toml; echo "socket: exit $?""#;

#[test]
fn a_unit_is_killed_stopped_and_limited_and_one_that_requires_it_is_untouched() {
    if guest::skip_if_unavailable() || skip_without("/lib/systemd/systemd") {
        return;
    }
    let env = TestEnvironment::new();
    env.write("build", BUILD);
    env.run("sh build").assert_success();
    for (name, text) in UNITS {
        env.write(&format!("root/etc/systemd/system/{name}"), format!("[Unit]\nDefaultDependencies=no\n{text}\n"));
    }
    env.write("root/script", SCRIPT);
    let web = "sample_every = '1s'\n[nodes.web]\nunit = 'web'\nready = { port = 80, log = 'up' }";
    let ends = [
        fault("kill", "web", "name = 'kill'; for = '4s'"),
        fault(
            "stop",
            "web",
            "name = 'stop'; after = 'kill'; when = \"SELECT count(*) = 2 FROM logs WHERE line = 'up'\"; for = '1s'",
        ),
    ];
    env.write("root/ends.toml", format!("duration = '18s'\n{web}{}", ends.concat()));
    env.write("root/oom.toml", format!("duration = '8s'\n{web}{}", fault("oom", "web", "")));
    let limits = fault("cpu", "web", "limit = '50%'") + &fault("memory", "web", "limit = '100MiB'");
    env.write("root/cpu.toml", format!("duration = '1h'\n{web}{limits}"));
    let call = fault("command", "echo", "on_fault = 'kill'; command = 'nc -w 1 127.0.0.1 7 || true'");
    let kill = fault("kill", "echo", "name = 'kill'; for = '4s'");
    env.write("root/socket.toml", format!("duration = '8s'\n[nodes.echo]\nunit = 'echo'{kill}{call}"));
    let console = guest::boot(&env, "");
    assert_contains_all(
        &console,
        &[
            "ends: active, asked 1",
            "2 processes killed; started",
            "oom_kill rose by",
            "log: up,up,up.",
            "systemctl set-property --runtime web.service CPUWeight=100",
            "killed: active 209715200 max 100000",
            "front is untouched",
            "did not last on echo-1: something else started it",
            "socket: exit 1",
        ],
    );
}
