#!/usr/bin/env bash
# boot.sh GUEST: boots the kernel in the directory GUEST, and runs the recorder there on each of the files root/plan.ext4,
# root/plan.xfs and root/plan.btrfs that exists. The recordings are left in the current directory.
set -euo pipefail
guest=$1
sources=$(dirname "$0")
PATH=/usr/bin:/usr/sbin:$PATH

mkdir -p root/{bin,dev,mnt,out,proc,tmp,modules}
cc -O2 -pthread -fno-builtin-write_log -o root/bin/recorder "$sources/recorder.c"
cc -O2 -static -o root/bin/calls "$sources/calls.c"
for program in busybox mkfs.ext4 mkfs.xfs mkfs.btrfs gzip zstd xz bzip2 patch sed git; do
    cp "$(command -v "$program")" root/bin/
done
{ ldd root/bin/* 2>&1 || true; } | grep -o '/lib[^ ]*' | sort -u | xargs cp --parents -L -t root
cp --parents /etc/mke2fs.conf root

# Each module follows those that it needs. A kernel may have some of them built in.
modules='virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk nbd crc16 crc32c_generic
    libcrc32c mbcache jbd2 ext4 xfs xor raid6_pq zstd_compress btrfs'
for module in $modules; do
    find "$guest/" -name "$module.ko*" -exec cp {} root/modules \;
done

cat >root/init <<END
#!/bin/busybox sh
modules='$modules'
END
cat >>root/init <<'END'
/bin/busybox mkdir /busybox && /bin/busybox --install -s /busybox && /busybox/ln -s busybox /bin/sh
export PATH=/bin:/busybox HOME=/tmp
mount -t proc proc /proc; mount -t devtmpfs dev /dev
for module in $modules; do [ ! -e /modules/$module.ko* ] || insmod /modules/$module.ko*; done
record() { [ ! -e /plan.$1 ] || recorder "$@" </plan.$1; }
record ext4 'mkfs.ext4 -q -T default -E lazy_itable_init=0 /dev/nbd0'
# These variables let mkfs.xfs make a file system of less than 300 MB.
record xfs 'TEST_DIR=1 TEST_DEV=1 QA_CHECK_FS=1 mkfs.xfs -q /dev/nbd0'
record btrfs 'mkfs.btrfs -q /dev/nbd0 >/dev/null'
tar -cf /dev/vda -C /out . && sync
poweroff -f
END
chmod +x root/init
(cd root && find . | busybox cpio -o -H newc) >initramfs 2>/dev/null

truncate -s 0 out.tar && truncate -s 512M out.tar
timeout 2h qemu-system-x86_64 -m 1024 -nographic -no-reboot -nic none -drive file=out.tar,format=raw,if=virtio \
    -kernel "$guest"/boot/vmlinuz* -initrd initramfs </dev/null \
    -append 'console=ttyS0 loglevel=0 panic=-1 no_timer_check mitigations=off init_on_alloc=0 cryptomgr.notests'
tar -xf out.tar
rm -r root initramfs out.tar
