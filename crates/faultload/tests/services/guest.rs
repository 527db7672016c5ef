//! Limits on a kernel that has only version 2 of cgroups, and disks for an ordinary user, in a machine under QEMU.

use crate::limits::{BUSY, LARGE, SHORTAGES};
use crate::support::{Lab, assert_mentions, lacks, skip};
use std::path::Path;

/// Builds the machine's files in `root`, and runs `root/test` in it.
const BOOT: &str = r#"set -e
mkdir -p root/bin root/etc root/proc root/sys root/dev root/run root/tmp root/modules
cp "$(command -v busybox)" root/bin/ && strip -o root/bin/faultload ../bin/faultload
for library in $(ldd root/bin/faultload root/bin/busybox 2>&1 | grep -o '/lib[^ ]*'); do cp --parents -L "$library" root; done
find "$GUEST" -name overlay.ko* -o -name fuse.ko* -o -name veth.ko* -o -name llc.ko* -o -name stp.ko* -o -name bridge.ko* |
    xargs cp -t root/modules
touch root/etc/hosts
cat > root/init <<'END'
#!/bin/busybox sh
if [ ! -e /moved ]; then
    # The first file system is not one that a process can move out of.
    busybox mkdir /new && busybox mount -t tmpfs tmpfs /new && busybox touch /new/moved
    for name in /*; do [ $name = /new ] || busybox cp -a $name /new; done
    exec busybox switch_root /new /init
fi
/bin/busybox --install -s /bin; export PATH=/bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; mount -t cgroup2 cgroup2 /sys/fs/cgroup
for name in llc stp bridge veth overlay fuse; do insmod /modules/$name.ko*; done
chmod 1777 /tmp; cd /tmp; sh /test 2>&1 | cat; poweroff -f
END
chmod +x root/init
(cd root && find . | busybox cpio -o -H newc) > initramfs 2>/dev/null
timeout 300 qemu-system-x86_64 -m 1024 -nographic -no-reboot -nic none -kernel "$(ls "$GUEST"/boot/vmlinuz*)" \
    -initrd initramfs -append 'console=ttyS0 loglevel=0 panic=-1'"#;

/// As root in the root group, and then as a user in a group that has been delegated as systemd would.
const TEST: &str = r#"
show() { faultload query $1.db "SELECT '$1: ' || ($2)" --format csv | tail -n 1; }
faultload run /cpu.toml --out cpu.db >/dev/null
show cpu "SELECT abs(avg(value) - 0.2) < 0.02 FROM samples WHERE sensor = 'cpu' AND time_s > 1.5"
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

#[test]
fn limits_work_alike_on_version_2_and_leave_nothing() {
    let guest = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/guest");
    if lacks("qemu-system-x86_64") || lacks("busybox") {
        return;
    } else if !guest.join("boot").exists() {
        return skip("there is no kernel in target/guest; scripts/test puts one there");
    }
    let lab = Lab::new();
    lab.run("mkdir root").succeeded();
    lab.write("root/test", TEST);
    let cpu = format!("sample_every = '1s'\n[nodes.a]\n{BUSY}[[faults]]\nkind = 'cpu'\ntarget = 'a'\nlimit = '20%'");
    lab.write("root/cpu.toml", format!("duration = '5s'\n{cpu}"));
    lab.write("root/long.toml", format!("duration = '5m'\n{cpu}"));
    for (index, fault) in SHORTAGES.iter().enumerate() {
        lab.write(&format!("root/{index}.toml"), format!("duration = '4s'{LARGE}[[faults]]\ntarget = 'a-1'\n{fault}"));
    }
    let disk = "[nodes.a]\ncommand = 'echo 1 > kept; sync; echo 2345 > lost; echo up; sleep 99'\nready.log = 'up'";
    lab.write("root/disk.toml", format!("duration = '1s'\n{disk}\n[[faults]]\ntarget = 'a'\nkind = 'power-loss'"));
    lab.write("boot", BOOT);
    let console = lab.run(&format!("GUEST='{}' sh boot", guest.display())).succeeded().stdout;
    assert_mentions(
        &console,
        &["cpu: 1", "root has [] 0", "dropped 5 unsynced bytes in 1 files, most in lost", "scope has [] 0"],
    );
    // The node's second process may follow the first before the memory is free.
    assert_eq!(
        console.replace("rose by 2", "rose by 1").matches("oom_kill rose by 1, 0 1").count(),
        SHORTAGES.len(),
        "{console}"
    );
}
