//! Resource limits on a kernel that has only version 2 of cgroups, and disk faults for an ordinary user, in a QEMU
//! guest.

use crate::limits::{BUSY_COMMAND, FATAL_MEMORY_FAULTS, LARGE_NODES};
use crate::support::{TestEnvironment, assert_contains_all, guest};

/// The script that the guest runs. It runs experiments as root in the root cgroup, and then as a user in a cgroup that
/// has been delegated as systemd would.
const TEST: &str = r#"
show() { faultload query $1.db "SELECT '$1: ' || ($2)" --format csv | tail -n 1; }
faultload run /cpu.toml --out cpu.db >/dev/null
show cpu "SELECT iif(avg(value) < 0.22, 'within its limit', avg(value)) FROM samples WHERE sensor = 'cpu' AND time_s > 1.5"
show cpu "SELECT 'quota ' || max(value) FROM samples WHERE sensor = 'quota'"
show cpu "SELECT iif(evidence GLOB '*rose by [1-9]*', 'throttled', evidence) FROM faults"
echo 'user:x:1000:1000::/tmp:/bin/sh' > /etc/passwd; chmod 666 /dev/fuse
cd /sys/fs/cgroup; echo "root has [$(cat cgroup.subtree_control)] $(find . -mindepth 1 -type d | wc -l)"
echo '+cpu +memory +pids' > cgroup.subtree_control; mkdir scope; chown -R 1000 scope; cd /tmp
as_user() { exec sh -c 'echo $$ > /sys/fs/cgroup/scope/cgroup.procs; exec su user -c "exec $0"' "$1"; }
for name in 0 1 2 disk; do
    (as_user "faultload run /$name.toml --out $name.db") >/dev/null
    show $name "SELECT evidence || ', ' || (SELECT group_concat(ifnull(memory, 0) > 20e6, ' ') FROM nodes) FROM faults"
done
(as_user 'faultload run /long.toml') & until [ -n "$(cat /sys/fs/cgroup/scope/*/a-1/cgroup.procs)" ]; do sleep 0.2; done 2>/dev/null
kill -9 $!; while [ -n "$(pidof faultload cgroup-janitor)" ]; do sleep 0.2; done
cd /sys/fs/cgroup/scope; echo "scope has [$(cat cgroup.subtree_control)] $(find . -mindepth 1 -type d | wc -l)"
"#;

/// A sensor for the share of a core that the node `a-1` may use. It may get less on a busy machine.
const QUOTA_SENSOR: &str =
    "[sensors.quota]\nevery = '1s'\ntimeout = '1m'\ncommand = \"awk '{ print $1 / $2 }' /sys/fs/cgroup/*/a-1/cpu.max\"";

#[test]
fn limits_work_alike_on_version_2_and_leave_nothing() {
    if guest::skip_if_unavailable() {
        return;
    }
    let env = TestEnvironment::new();
    env.run("mkdir root").assert_success();
    env.write("root/test", TEST);
    let cpu =
        format!("sample_every = '1s'\n[nodes.a]\n{BUSY_COMMAND}[[faults]]\nkind = 'cpu'\ntarget = 'a'\nlimit = '20%'");
    env.write("root/cpu.toml", format!("duration = '5s'\n{cpu}\n{QUOTA_SENSOR}"));
    env.write("root/long.toml", format!("duration = '5m'\n{cpu}"));
    for (index, fault) in FATAL_MEMORY_FAULTS.iter().enumerate() {
        env.write(
            &format!("root/{index}.toml"),
            format!("duration = '4s'{LARGE_NODES}[[faults]]\ntarget = 'a-1'\n{fault}"),
        );
    }
    let disk = "[nodes.a]\ncommand = 'echo 1 > kept; sync; echo 2345 > lost; echo up; sleep 99'\nready.log = 'up'";
    env.write("root/disk.toml", format!("duration = '1s'\n{disk}\n[[faults]]\ntarget = 'a'\nkind = 'power-loss'"));
    let console = guest::boot(&env, "");
    assert_contains_all(
        &console,
        &[
            "cpu: within its limit",
            "cpu: quota 0.2",
            "cpu: throttled",
            "root has [] 0",
            "dropped 5 unsynced bytes in 1 files, most in lost, and 1 directory entries",
            "scope has [] 0",
        ],
    );
    // The node's second process may be killed too before the memory is free.
    assert_eq!(
        console.replace("rose by 2", "rose by 1").matches("oom_kill rose by 1, 0 1").count(),
        FATAL_MEMORY_FAULTS.len(),
        "{console}"
    );
}
