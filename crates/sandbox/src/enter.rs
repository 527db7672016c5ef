//! Starts the first process of a sandbox, in new namespaces or else under Landlock, and supervises it.

use crate::advice::suggested_fix;
use crate::doctor::MissingPrerequisiteError;
use crate::landlock_fallback::LandlockSandbox;
use crate::mounts;
use crate::namespaces::SandboxHostContext;
use anyhow::{Context, Result, ensure};
use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, CLONE_NEWUTS};
use linux::process;
use nix::mount::MsFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getegid, geteuid};
use std::fs;
use std::io::{self, Write};
use std::path::Path;

/// Runs `inside` as the first process of new namespaces, and returns its status. When it ends, or this process's
/// parent does, or this process gets `SIGTERM`, the kernel removes everything in them. The caller must have one thread.
pub fn enter(mut inside: impl FnMut(Result<SandboxHostContext>) -> i32) -> i32 {
    run_in_namespaces(true, |host| inside(Ok(host))).unwrap_or_else(|cause| inside(Err(no_sandbox_error(cause))))
}

/// Runs `inside` as the first process of new namespaces, like [`enter`], but leaves the real files writable until a
/// process calls [`SandboxHostContext::make_read_only`] in its mount namespace.
pub fn enter_writable(inside: impl FnOnce(Result<SandboxHostContext>) -> i32) -> i32 {
    // A forked child takes the closure from its own copy of this variable, so the parent still has it.
    let mut inside = Some(inside);
    let mut run = |host| inside.take().map_or(2, |inside| inside(host));
    run_in_namespaces(false, |host| run(Ok(host))).unwrap_or_else(|cause| run(Err(no_sandbox_error(cause))))
}

/// Runs `inside` as the first process of new namespaces, like [`enter`], or under Landlock if namespaces are forbidden.
pub fn enter_or_landlock(mut inside: impl FnMut(Result<SandboxHostContext>) -> i32) -> i32 {
    run_in_namespaces(true, |host| inside(Ok(host)))
        .or_else(|cause| run_without_namespaces(&cause, |host| inside(Ok(host))))
        .unwrap_or_else(|error| inside(Err(error)))
}

fn no_sandbox_error(cause: anyhow::Error) -> anyhow::Error {
    MissingPrerequisiteError { cause: format!("there is no sandbox to be had: {cause:#}"), fix: suggested_fix() }.into()
}

/// Runs `inside` in a child that is in new namespaces. The caller stays outside, because Ubuntu lets namespaces be made
/// and then denies their use, and a process cannot leave them again.
fn run_in_namespaces(is_read_only: bool, mut inside: impl FnMut(SandboxHostContext) -> i32) -> Result<i32> {
    const NAMESPACES: i32 = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS;
    let (user, group) = (geteuid(), getegid());
    let (error_reader, error_writer) = io::pipe()?;
    let set_up = |privileged: bool| {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if !privileged {
            fs::write("/proc/self/setgroups", "deny")
                .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
                .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
                .context("cannot use a user namespace")?;
        }
        // The first mount shows whether any is allowed.
        mounts::set_propagation(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
        let host = SandboxHostContext { privileged, real_mounts: mounts::mount_table()?, landlock: None };
        if is_read_only {
            host.make_read_only(&[])?;
        }
        anyhow::Ok(host)
    };
    let mut first_process = |privileged| match set_up(privileged) {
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

/// Starts a child and waits for its status. A `SIGTERM` to the calling process kills the child.
fn supervise(start: impl FnOnce() -> Result<Pid>) -> Result<i32> {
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

/// Runs `inside` in a child whose trees use Landlock. When the child ends, all that it has started is killed, as in a
/// PID namespace. `cause` is why there are no namespaces.
fn run_without_namespaces(cause: &anyhow::Error, inside: impl FnOnce(SandboxHostContext) -> i32) -> Result<i32> {
    let fix = suggested_fix();
    let reason = MissingPrerequisiteError { cause: "there are no namespaces here".into(), fix: fix.clone() };
    let landlock = LandlockSandbox::new(reason).map_err(|_| MissingPrerequisiteError {
        cause: format!("nothing here can contain a faulted program: {cause:#}, and there is no Landlock"),
        fix,
    })?;
    let host =
        SandboxHostContext { privileged: false, real_mounts: mounts::mount_table()?, landlock: Some(landlock.into()) };
    // This process must outlive its parent for a moment, since the kernel will not kill the descendants for it.
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    prctl::set_child_subreaper(true)?;
    let status = supervise(|| {
        process::fork(|| {
            prctl::set_pdeathsig(Signal::SIGKILL).and(prctl::set_child_subreaper(true)).map_or(2, |()| inside(host))
        })
    });
    process::kill_descendants();
    status
}
