//! Debian's kernel, with busybox as all of its programs.

use crate::support::{Lab, built, guest};

/// Each run writes to the disk, reads that back with what was there before, and has the kernel say its name.
const BUILD: &str = r#"set -e
mkdir -p root/bin root/proc root/dev root/modules; cp "$(command -v busybox)" root/bin/
find "$GUEST" -name 'virtio*.ko*' | grep -E 'virtio(|_ring|_blk|_pci.*)\.ko' | xargs cp -t root/modules
cat > root/init <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin; mount -t proc proc /proc; mount -t devtmpfs dev /dev
for name in virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk; do insmod /modules/$name.ko*; done
grep -F -A 1 -e ' __do_sys_newuname' -e ' _copy_to_user' -e ' init_uts_ns' /proc/kallsyms
echo ready; read line
echo new | dd of=/dev/vda conv=sync,fsync bs=4k 2>&1 | grep error
dd if=/dev/vda iflag=direct bs=4k count=3 status=none | md5sum; uname -s
echo finished; read line
END
chmod +x root/init; (cd root && find . | busybox cpio -o -H newc) > initramfs 2>/dev/null
ln -s "$GUEST"/boot/vmlinuz* kernel; seq 100000 > disk; cp disk disk.before"#;

const GUEST: &str = r#"
qemu = ["qemu-system-x86_64", "-m", "96", "-kernel", "kernel", "-initrd", "initramfs", "-append", "console=ttyS0 loglevel=5"]
disk = "disk"
start = "^ready"
input = "\n"
end = "^finished"
"#;

#[test]
fn panics_hangs_wrong_and_correct_results_are_told_apart_and_a_bad_block_is_reported() {
    if guest::is_missing() {
        return;
    }
    let lab = Lab::new();
    lab.write("build", BUILD);
    lab.run(&format!("GUEST='{}' sh build", built("guest").display())).succeeded();
    let results =
        lab.machine("linux", &format!("{GUEST}model = ['reg', 'mutate', 'disk']\nin = '__do_sys_newuname'\nn = 8"));
    results.assert_implies("model = 'disk'", "outcome = 'detected'");
    lab.run("cmp disk disk.before").succeeded();
}
