//! The `/dev` that a sandbox has in place of the real one.

use crate::mounts;
use anyhow::Result;
use libc::MOUNT_ATTR_NODEV;
use linux::privileges;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

/// The directory in which [`crate::OverlayTree::expose_files`] puts the files that it is given.
pub const EXPOSED_FILES_DIR: &str = "/dev/.faultload";

/// The device files that every sandbox has, since they reach no hardware and no other process.
pub const SAFE_DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// Builds a read-only directory at `devices` with the safe devices and these `others`, and mounts it over `/dev`.
pub(crate) fn replace_devices(devices: &Path, others: &[String]) -> Result<()> {
    let real = Path::new("/dev");
    fs::create_dir(devices)?;
    mounts::mount_new("tmpfs", devices, "mode=755")?;
    for device in SAFE_DEVICES.into_iter().chain(others.iter().map(String::as_str)).map(Path::new) {
        let mount_point = devices.join(device.strip_prefix(real)?);
        if mount_point.exists() {
            continue;
        }
        fs::create_dir_all(mount_point.parent().unwrap_or(devices))?;
        fs::write(&mount_point, "")?;
        mounts::bind(device, &mount_point)?;
        privileges::set_mount_attributes(&mount_point, 0, MOUNT_ATTR_NODEV)?;
    }
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), devices.join(name))?;
    }
    fs::create_dir(devices.join(Path::new(EXPOSED_FILES_DIR).strip_prefix(real)?))?;
    if real.join("shm").is_dir() {
        fs::create_dir(devices.join("shm"))?;
        mounts::bind(&real.join("shm"), &devices.join("shm"))?;
    }
    mounts::make_read_only(devices)?;
    mounts::bind(devices, real)
}
