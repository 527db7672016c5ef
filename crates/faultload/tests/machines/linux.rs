//! A campaign on Debian's kernel, with busybox as its only program.

use crate::support::{TestEnvironment, guest, target_path};

/// Builds the guest. Its init script prints symbols for four chosen bytes of the kernel. Each run then writes to the
/// disk, reads that back together with older blocks, and calls `uname` twice. When init exits the kernel panics, but
/// that comes after the `end` pattern and does not count.
const BUILD: &str = r#"set -e
mkdir -p root/bin root/proc root/dev root/modules; cp "$(command -v busybox)" root/bin/
find "$GUEST/" -name 'virtio*.ko*' | grep -E 'virtio(|_ring|_blk|_pci.*)\.ko' | xargs cp -t root/modules
cat > root/init <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin; mount -t proc proc /proc; mount -t devtmpfs dev /dev
# Which of the first two needs the other depends on the release.
for name in virtio virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk; do insmod /modules/$name.ko*; done
grep -F -A 1 -e ' __do_sys_newuname' -e ' init_uts_ns' -e ' init_nsproxy' -e ' tasklist_lock' /proc/kallsyms | tee /list
byte() { at=$((0x$(grep " $2$" /list | cut -c 9-16) + $3)); printf -- '--\nffffffff%x d %s\n' $at $1; printf 'ffffffff%x d next\n' $((at + 1)); }
byte letter init_uts_ns 1; byte padding init_uts_ns 20; byte pointer init_nsproxy 15; byte lock tasklist_lock 0
echo ready; read line
echo new | dd of=/dev/vda conv=sync,fsync bs=4k 2>&1 | grep error
dd if=/dev/vda iflag=direct bs=4k count=3 status=none | md5sum; uname -s; uname -s
echo finished
END
chmod +x root/init; (cd root && find . | busybox cpio -o -H newc) > initramfs 2>/dev/null
ln -s "$GUEST"/boot/vmlinuz* kernel; seq 100000 > disk; cp disk disk.before"#;

const GUEST: &str = r#"
qemu = ["qemu-system-x86_64", "-m", "96", "-kernel", "kernel", "-initrd", "initramfs", "-append", "console=ttyS0 loglevel=5 oops=panic"]
disk = "disk"
start = "^ready"
input = "\n"
end = "^finished"
"#;

#[test]
fn panics_hangs_wrong_and_correct_results_are_told_apart_and_a_bad_block_is_reported() {
    if guest::skip_if_unavailable() {
        return;
    }
    let env = TestEnvironment::new();
    env.write("build", BUILD);
    env.run(&format!("GUEST='{}' sh build", target_path("guest").display())).assert_success();
    let keys = "model = ['mem', 'mutate', 'disk']\nin = '__do_sys_newuname'\nn = 8
        region = ['letter', 'padding', 'pointer', 'lock']";
    let results = env.machine("linux", &format!("{GUEST}{keys}"));
    results.assert_implies("fault LIKE '% of letter+%'", "outcome = 'silent' AND difference LIKE '%not \"Linux\"'");
    results.assert_implies("fault LIKE '% of padding+%'", "outcome = 'correct'");
    // A pointer with a changed top byte is not a canonical address.
    results.assert_implies("fault LIKE '% of pointer+%'", "outcome = 'crash' AND ending LIKE '%Fatal exception%'");
    // The next fork waits for the lock forever.
    results.assert_implies("fault LIKE '% of lock+%'", "outcome = 'hang'");
    results.assert_some("model = 'mutate' AND function = '__do_sys_newuname' AND outcome IN ('silent', 'crash')");
    results.assert_implies("model = 'disk'", "outcome = 'detected'");
    env.run("cmp disk disk.before").assert_success();
}
