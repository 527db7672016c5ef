//! A virtual machine under QEMU with Debian's kernel, busybox and faultload, for tests that need another kernel or
//! processor than the host's.

use super::{TestEnvironment, skip_unless, skip_without, target_path};

/// A shell script that builds an initramfs from the directory `root`, boots it, and runs `root/test` in the guest.
const BOOT_SCRIPT: &str = r#"set -e
mkdir -p root/bin root/etc root/proc root/sys root/dev root/run root/tmp root/modules
cp "$(command -v busybox)" root/bin/ && strip -o root/bin/faultload ../bin/faultload
for library in $(ldd root/bin/faultload root/bin/busybox 2>&1 | grep -o '/lib[^ ]*'); do cp --parents -L "$library" root; done
find "$GUEST/" -name overlay.ko* -o -name fuse.ko* -o -name veth.ko* -o -name llc.ko* -o -name stp.ko* -o -name bridge.ko* |
    xargs cp -t root/modules
touch root/etc/hosts
cat > root/init <<'END'
#!/bin/busybox sh
if [ ! -e /moved ]; then
    # pivot_root does not work on the initramfs, so everything moves to a tmpfs first.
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
timeout 300 qemu-system-x86_64 -m 1024 -nographic -no-reboot -nic none "$@" -kernel "$(ls "$GUEST"/boot/vmlinuz*)" \
    -initrd initramfs -append 'console=ttyS0 loglevel=0 panic=-1 no_timer_check'"#;

/// Returns true if QEMU, busybox or the guest's kernel is missing. The test is then reported as skipped, and should
/// return.
pub fn skip_if_unavailable() -> bool {
    skip_without("qemu-system-x86_64")
        || skip_without("busybox")
        || skip_unless(
            target_path("guest/boot").exists(),
            "there is no kernel in target/guest; scripts/test puts one there",
        )
}

/// Boots a guest that runs the environment's script `root/test`, and returns the console output. `options` go to QEMU.
pub fn boot(env: &TestEnvironment, options: &str) -> String {
    env.write("boot", BOOT_SCRIPT);
    env.run(&format!("GUEST='{}' sh boot {options}", target_path("guest").display())).assert_success().stdout
}
