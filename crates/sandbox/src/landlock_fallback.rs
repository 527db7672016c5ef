//! The containment where there are no namespaces: Landlock and seccomp keep a process from changing any real file.
//!
//! Neither can hide other processes or give the process a network of its own, so its tracer must check its signals and
//! socket addresses.

use crate::devices::SAFE_DEVICES;
use crate::doctor::MissingPrerequisiteError;
use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};
use libc::*;
use linux::seccomp::SeccompAction::{Allow, Fail};
use linux::seccomp::SeccompCondition::{ArgumentEquals, ArgumentHasBits, ReturnsTo, Syscall};
use linux::seccomp::SeccompFilter;
use linux::tracee::GADGET_RETURN;
use std::fs;
use std::path::Path;

/// The system calls that change files and that Landlock does not restrict. It restricts `truncate` from Linux 6.2 on.
#[rustfmt::skip]
const UNRESTRICTED_SYSCALLS: [i64; 19] = [
    SYS_chmod, SYS_fchmod, SYS_fchmodat, SYS_fchmodat2, SYS_chown, SYS_lchown, SYS_fchown, SYS_fchownat, SYS_utime,
    SYS_utimes, SYS_utimensat, SYS_futimesat, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr,
    SYS_lremovexattr, SYS_fremovexattr, SYS_truncate,
];

/// The Landlock rules that contain faulted processes on a machine that forbids namespaces.
pub(crate) struct LandlockSandbox {
    rules: RulesetCreated,
    /// Why there are no namespaces, and the fix.
    pub reason: MissingPrerequisiteError,
}

/// Builds rules that allow reading anything but a device, and writing only to a safe device. Newer kernels also
/// restrict the network and signals, which backs up the tracer's checks.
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
    /// Builds the rules, and fails if the kernel has no Landlock.
    pub fn new(reason: MissingPrerequisiteError) -> Result<Self> {
        Ok(Self { rules: landlock_rules()?, reason })
    }

    /// Restricts the calling process for good, and all that it starts.
    pub fn restrict_self(&self, is_traced: bool) -> Result<()> {
        let status = self.rules.try_clone()?.restrict_self()?;
        ensure!(status.ruleset != RulesetStatus::NotEnforced, "Landlock does not take effect");
        seccomp_filter(is_traced).install().context("seccomp filters are not allowed")
    }
}

fn seccomp_filter(is_traced: bool) -> SeccompFilter {
    // Failing a traced call here would hide it from the tracer. The tracer makes each of these calls again from its own
    // gadget, so only those are refused.
    let made_for_real = Vec::from_iter(is_traced.then_some(ReturnsTo(GADGET_RETURN)));
    let refuse = |filter: SeccompFilter, what: &[_]| filter.rule(&[what, &made_for_real].concat(), Fail(EROFS));
    let mut filter = UNRESTRICTED_SYSCALLS
        .into_iter()
        .fold(SeccompFilter::default(), |filter, call| refuse(filter, &[Syscall(call)]));
    for (call, flags) in [(SYS_open, 1), (SYS_openat, 2)] {
        // Landlock checks an `open` for writing, but an `open` for reading can truncate a file too.
        filter = filter.rule(
            &[Syscall(call), ArgumentHasBits(flags, O_WRONLY as u32), ArgumentHasBits(flags, O_RDWR as u32)],
            Fail(EINVAL),
        );
        filter = filter.rule(&[Syscall(call), ArgumentHasBits(flags, O_ACCMODE as u32)], Allow);
        filter = refuse(filter, &[Syscall(call), ArgumentHasBits(flags, O_TRUNC as u32)]);
    }
    // A socket that was never bound can still listen on a port that the kernel picks, or join a multicast group.
    let filter = filter.rule(&[Syscall(SYS_listen)], Fail(EACCES));
    let option_of = |level: i32| [Syscall(SYS_setsockopt), ArgumentEquals(1, level as u32)];
    filter.rule(&option_of(IPPROTO_IP), Fail(0)).rule(&option_of(IPPROTO_IPV6), Fail(0)).otherwise(Allow)
}
