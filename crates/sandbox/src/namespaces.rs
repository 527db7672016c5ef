//! The outer wall: namespaces in which nothing real can be changed.

use crate::landlock_fallback::{self, LandlockSandbox};
use crate::mounts::{self, MountEntry};
use anyhow::{Context, Result, anyhow, ensure};
use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, CLONE_NEWUTS};
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use linux::netlink::NetlinkSocket;
use linux::{privileges, process};
use nix::mount::MsFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getegid, geteuid};
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::rc::Rc;

/// Where trees are mounted. Every Linux has this directory, and no program's files are in it.
pub(crate) const TREES_DIR: &str = "/proc/fs";
/// Where [`Tree::show`](crate::Tree::show) puts what it is given.
pub(crate) const EXPOSED_FILES_DIR: &str = "/dev/.faultload";

/// The machine as it was seen on the way in.
pub struct HostEnvironment {
    /// Without a user namespace, so that files keep all their owners.
    pub(crate) privileged: bool,
    pub(crate) real_mounts: Vec<MountEntry>,
    /// In place of namespaces.
    pub(crate) landlock: Option<Rc<LandlockSandbox>>,
}

/// Runs `inside` as the first process of new namespaces, and returns its status. When it ends, or this process's
/// parent does, or this process gets `SIGTERM`, the kernel removes everything in them. The caller must have one thread.
pub fn enter(mut inside: impl FnMut(Result<HostEnvironment>) -> i32) -> i32 {
    run_in_namespaces(true, |host| inside(Ok(host))).unwrap_or_else(|cause| inside(Err(no_sandbox_error(cause))))
}

/// Like [`enter`], but the real files stay writable until a process calls [`Host::seal`] in a mount namespace.
pub fn enter_writable(inside: impl FnOnce(Result<HostEnvironment>) -> i32) -> i32 {
    // A child takes it from its own copy.
    let mut inside = Some(inside);
    let mut run = |host| inside.take().map_or(2, |inside| inside(host));
    run_in_namespaces(false, |host| run(Ok(host))).unwrap_or_else(|cause| run(Err(no_sandbox_error(cause))))
}

/// Like [`enter`], but falls back on a fence.
pub fn enter_or_landlock(mut inside: impl FnMut(Result<HostEnvironment>) -> i32) -> i32 {
    run_in_namespaces(true, |host| inside(Ok(host)))
        .or_else(|cause| landlock_fallback::enter(&cause, |host| inside(Ok(host))))
        .unwrap_or_else(|error| inside(Err(error)))
}

fn no_sandbox_error(cause: anyhow::Error) -> anyhow::Error {
    anyhow!("there is no sandbox to be had: {cause:#}; {}", crate::suggested_fix())
}

/// Only a child enters the namespaces. Ubuntu lets them be made and then denies their use, and there is no way back.
fn run_in_namespaces(seals: bool, mut inside: impl FnMut(HostEnvironment) -> i32) -> Result<i32> {
    const NAMESPACES: i32 = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS;
    let (user, group, (error_reader, error_writer)) = (geteuid(), getegid(), io::pipe()?);
    let settle = |privileged: bool| {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if !privileged {
            fs::write("/proc/self/setgroups", "deny")
                .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
                .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
                .context("cannot use a user namespace")?;
        }
        // The first mount shows whether any is allowed.
        mounts::set_propagation(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
        let host = HostEnvironment { privileged, real_mounts: mounts::mount_table()?, landlock: None };
        if seals { host.make_read_only(&[]) } else { Ok(()) }.map(|()| host)
    };
    let mut first_process = |privileged| match settle(privileged) {
        Ok(host) => inside(host),
        Err(error) => i32::from(write!(&error_writer, "{error:#}").is_err()) + 1,
    };
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let status = supervise(|| {
        process::fork_in_namespaces(NAMESPACES, || first_process(true))
            .or_else(|_| process::fork_in_namespaces(NAMESPACES | CLONE_NEWUSER, || first_process(false)))
            .context("cannot make a user namespace")
    })?;
    drop(error_writer);
    let cause = io::read_to_string(error_reader)?;
    ensure!(cause.is_empty(), cause);
    Ok(status)
}

/// Starts a child and waits for its status. `SIGTERM` kills it.
pub(crate) fn supervise(start: impl FnOnce() -> Result<Pid>) -> Result<i32> {
    let awaited = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
    awaited.thread_block()?;
    let child = start()?;
    loop {
        if awaited.wait()? == Signal::SIGTERM {
            process::send_signal(child, libc::SIGKILL)?;
        }
        // The signal may be for an earlier child, or for an orphan.
        if let Some(status) = process::wait_timeout(child, std::time::Duration::ZERO)? {
            return Ok(status.code().unwrap_or(2));
        }
    }
}

impl HostEnvironment {
    /// Whether files keep all their owners, and a process can become another user.
    pub fn is_privileged(&self) -> bool {
        self.privileged
    }

    /// Makes every real file read-only, and leaves only harmless devices and these `others`.
    pub fn make_read_only(&self, others: &[String]) -> Result<()> {
        let (root, scratch) = (Path::new("/"), Path::new(TREES_DIR));
        privileges::set_mount_attributes(root, MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID, 0)
            .context("cannot make the real files read-only (this needs Linux 5.12)")?;
        mounts::mount_new("proc", Path::new("/proc"), "")?;
        mounts::mount_new("tmpfs", scratch, "mode=755")?;
        replace_devices(&scratch.join("dev"), others)?;
        mounts::set_propagation(scratch, MsFlags::MS_UNBINDABLE)?;
        set_up_network()
    }
}

/// For a new network namespace.
pub(crate) fn set_up_network() -> Result<()> {
    const LOOPBACK: u32 = 1;
    NetlinkSocket::open()?.set_link_up(LOOPBACK)?;
    // A port that one run has used must be free at once for the next.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0").context("cannot set up the sandbox's network")
}

/// They reach no hardware and no other process.
pub const SAFE_DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

fn replace_devices(devices: &Path, others: &[String]) -> Result<()> {
    let real = Path::new("/dev");
    fs::create_dir(devices)?;
    mounts::mount_new("tmpfs", devices, "mode=755")?;
    for device in SAFE_DEVICES.into_iter().chain(others.iter().map(String::as_str)).map(Path::new) {
        let place = devices.join(device.strip_prefix(real)?);
        if place.exists() {
            continue;
        }
        fs::create_dir_all(place.parent().unwrap_or(devices))?;
        fs::write(&place, "")?;
        mounts::bind(device, &place)?;
        privileges::set_mount_attributes(&place, 0, MOUNT_ATTR_NODEV)?;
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
