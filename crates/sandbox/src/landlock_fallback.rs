//! The outer wall where there are no namespaces: Landlock and seccomp keep a process from changing any real file.
//!
//! Neither can hide other processes or give it a network of its own. Its tracer has to see to signals and addresses.

use crate::namespaces::{HostEnvironment, SAFE_DEVICES, supervise};
use crate::{mounts, suggested_fix};
use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};
use libc::*;
use linux::process;
use linux::seccomp::SeccompAction::{Allow, Fail};
use linux::seccomp::SeccompCondition::{ArgumentEquals, ArgumentHasBits, ReturnsTo, Syscall};
use linux::seccomp::SeccompFilter;
use linux::tracee::GADGET_RETURN;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use std::fs;
use std::path::Path;

/// The changes to files that Landlock lets through: all of these, or `truncate` before Linux 6.2.
#[rustfmt::skip]
const UNRESTRICTED_SYSCALLS: [i64; 19] = [
    SYS_chmod, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_chown, SYS_lchown, SYS_fchown, SYS_fchownat, SYS_utime,
    SYS_utimes, SYS_utimensat, SYS_futimesat, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr,
    SYS_lremovexattr, SYS_fremovexattr, SYS_truncate,
];

pub(crate) struct LandlockSandbox {
    rules: RulesetCreated,
    /// Why there are no namespaces, and the fix.
    pub reason: String,
}

/// Runs `inside` in a child, and ends all that it has started when it ends, as a namespace would.
pub(crate) fn enter(cause: &anyhow::Error, inside: impl FnOnce(HostEnvironment) -> i32) -> Result<i32> {
    let fix = suggested_fix();
    let rules = landlock_rules().ok().with_context(|| {
        format!("nothing here can contain a faulted program: {cause:#}, and there is no Landlock; {fix}")
    })?;
    let landlock = LandlockSandbox { rules, reason: format!("there are no namespaces here; {fix}") };
    let host =
        HostEnvironment { privileged: false, real_mounts: mounts::mount_table()?, landlock: Some(landlock.into()) };
    // This process has to outlive its parent for a moment, as the kernel will not clear up.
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

/// Anything but a device can be read, and only a harmless device written. Newer kernels add to the tracer's care.
fn landlock_rules() -> Result<RulesetCreated> {
    let top = fs::read_dir("/")?.flatten().map(|entry| entry.path());
    let readable = top.filter(|path| path != Path::new("/dev") && !path.is_symlink()).chain(["/dev/shm".into()]);
    Ok(Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V1) | AccessFs::ReadFile)?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::Truncate)?
        .handle_access(AccessNet::from_all(ABI::V4))?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::ReadFile))?
        .add_rules(path_beneath_rules(SAFE_DEVICES, AccessFs::ReadFile | AccessFs::WriteFile))?)
}

impl LandlockSandbox {
    /// Shuts this process in for good, with all that it starts.
    pub fn restrict_self(&self, is_traced: bool) -> Result<()> {
        let status = self.rules.try_clone()?.restrict_self()?;
        ensure!(status.ruleset != RulesetStatus::NotEnforced, "Landlock does not take effect");
        seccomp_filter(is_traced).install().context("seccomp filters are not allowed")
    }
}

fn seccomp_filter(is_traced: bool) -> SeccompFilter {
    // A failure would hide the call from the tracer, who makes each of these again itself, and must see it refused.
    let made_for_real = Vec::from_iter(is_traced.then_some(ReturnsTo(GADGET_RETURN)));
    let refuse = |filter: SeccompFilter, what: &[_]| filter.rule(&[what, &made_for_real].concat(), Fail(EROFS));
    let mut filter = UNRESTRICTED_SYSCALLS
        .into_iter()
        .fold(SeccompFilter::default(), |filter, call| refuse(filter, &[Syscall(call)]));
    for (call, flags) in [(SYS_open, 1), (SYS_openat, 2)] {
        // Landlock judges an `open` for writing. One for reading can truncate too.
        filter = filter.rule(
            &[Syscall(call), ArgumentHasBits(flags, O_WRONLY as u32), ArgumentHasBits(flags, O_RDWR as u32)],
            Fail(EINVAL),
        );
        filter = filter.rule(&[Syscall(call), ArgumentHasBits(flags, O_ACCMODE as u32)], Allow);
        filter = refuse(filter, &[Syscall(call), ArgumentHasBits(flags, O_TRUNC as u32)]);
    }
    // With no address, a socket can still take a port that the kernel picks, or join a multicast group.
    let filter = filter.rule(&[Syscall(SYS_listen)], Fail(EACCES));
    let option_of = |level: i32| [Syscall(SYS_setsockopt), ArgumentEquals(1, level as u32)];
    filter.rule(&option_of(IPPROTO_IP), Fail(0)).rule(&option_of(IPPROTO_IPV6), Fail(0)).otherwise(Allow)
}
