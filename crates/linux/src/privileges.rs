//! Capabilities, resource limits, and the settings that make a process easier to contain and its runs repeatable.

use crate::check_errno;
use crate::process::{self, Pid};
use nix::sys::personality::{self, Persona};
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{io, mem, ptr};

/// A capability that a contained process may keep, with its number in the kernel.
#[derive(Clone, Copy)]
pub enum LinuxCapability {
    Chown = 0,
    DacOverride = 1,
    Fowner = 3,
    Fsetid = 4,
    Kill = 5,
    Setgid = 6,
    Setuid = 7,
    Setpcap = 8,
    NetBindService = 10,
    NetAdmin = 12,
    NetRaw = 13,
    Chroot = 18,
}

fn prctl(option: i32, first: u64, second: u64) -> io::Result<i64> {
    // SAFETY: every option used in this file takes numbers only.
    check_errno(unsafe { libc::prctl(option, first, second, 0u64, 0u64) })
}

/// Gives up all capabilities but the `kept` ones for good. Those last across exec, as far as the process has them.
pub fn drop_capabilities_except(kept: &[LinuxCapability]) -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    const CAP_SETPCAP_BIT: u32 = 1 << 8;
    let (mut header, mut sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: the arrays have the layouts of the version 3 header and of its two data words.
    check_errno(unsafe { libc::syscall(libc::SYS_capget, &mut header, &mut sets) })?;
    let held = sets[0];
    let mask = kept.iter().fold(0u32, |mask, &capability| mask | 1 << capability as u32) & held;
    // Without `CAP_SETPCAP` the bounding set has to stay, but `no_new_privs` still keeps an exec from gaining anything.
    let known =
        (0..64).take_while(|&number| held & CAP_SETPCAP_BIT != 0 && prctl(libc::PR_CAPBSET_READ, number, 0).is_ok());
    for number in known.filter(|&number| u64::from(mask) >> number & 1 == 0) {
        prctl(libc::PR_CAPBSET_DROP, number, 0)?;
    }
    sets = [mask, mask, mask, 0, 0, 0];
    // SAFETY: the arrays have the layouts of the version 3 header and of its two data words, and are only read.
    check_errno(unsafe { libc::syscall(libc::SYS_capset, &header, &sets) })?;
    for &capability in kept.iter().filter(|&&capability| mask >> capability as u32 & 1 == 1) {
        prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE as u64, capability as u64)?;
    }
    prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0).map(drop)
}

/// The `arch_prctl` code that turns `cpuid` on (1) or makes it raise `SIGSEGV` (0).
pub const ARCH_SET_CPUID: u64 = 0x1012;

/// Whether this machine can make the `cpuid` instruction fault, so that a tracer can answer it.
pub fn can_trap_cpuid() -> bool {
    // SAFETY: the call takes no pointers, and leaves `cpuid` on, as it already is.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_CPUID, 1u64) == 0 }
}

/// Makes the programs that this process starts get the same addresses every time.
pub fn disable_aslr() -> nix::Result<Persona> {
    personality::set(Persona::ADDR_NO_RANDOMIZE)
}

/// Returns the name of a system call that is needed to repeat and to fork a tracee, if a container's filter forbids it.
pub fn blocked_tracer_syscall() -> Option<&'static str> {
    let (this, any) = (Pid::this(), libc::STDERR_FILENO);
    let tried = [
        ("personality", disable_aslr().and_then(personality::set).is_ok()),
        ("pidfd_getfd", process::duplicate_descriptor(this, any).is_ok()),
        ("kcmp", process::same_open_file((this, any), (this, any)).is_ok()),
    ];
    tried.into_iter().find_map(|(call, works)| (!works).then_some(call))
}

/// Sets the soft limit of a process, as far as its hard limit allows.
pub fn set_soft_limit(pid: Pid, resource: u32, value: u64) -> io::Result<()> {
    change_limit(pid, resource, |hard| [value.min(hard), hard])
}

/// Lowers a limit of this process for good.
pub fn lower_own_hard_limit(resource: u32, value: u64) -> io::Result<()> {
    lower_hard_limit(Pid::from_raw(0), resource, value)
}

pub fn lower_hard_limit(pid: Pid, resource: u32, value: u64) -> io::Result<()> {
    change_limit(pid, resource, |hard| [value.min(hard); 2])
}

/// Returns a process's soft and hard limit on a resource, in that order.
pub fn get_limits(pid: Pid, resource: u32) -> io::Result<[u64; 2]> {
    let mut limits = [0u64; 2];
    // SAFETY: `limits` has the layout of `rlimit64`, and no new value is given.
    check_errno(unsafe { libc::syscall(libc::SYS_prlimit64, pid.as_raw(), resource, ptr::null::<u8>(), &mut limits) })?;
    Ok(limits)
}

fn change_limit(pid: Pid, resource: u32, from_hard: impl FnOnce(u64) -> [u64; 2]) -> io::Result<()> {
    let new = from_hard(get_limits(pid, resource)?[1]);
    // SAFETY: `new` has the layout of `rlimit64`, and the old value is not asked for.
    check_errno(unsafe { libc::syscall(libc::SYS_prlimit64, pid.as_raw(), resource, &new, ptr::null::<u8>()) })
        .map(drop)
}

/// Sets and clears `MOUNT_ATTR_*` flags of the mount at `path` and of all mounts below it.
pub fn set_mount_attributes(path: &Path, set: u64, clear: u64) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let change = [set, clear, 0, 0];
    let (flags, size) = (libc::AT_RECURSIVE, mem::size_of_val(&change));
    // SAFETY: `path` is terminated, and `change` has the layout and the given size of `mount_attr`.
    check_errno(unsafe { libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path.as_ptr(), flags, &change, size) })
        .map(drop)
}
