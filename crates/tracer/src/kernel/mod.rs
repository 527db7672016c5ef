//! The kernel as a faulted program sees it: contained, and the same in every run.
//!
//! Calls that can neither do harm nor vary go straight to the real kernel (see [`filter`]). The rest stop for the
//! tracer and are answered here, from [`Kernel`]'s state or by making the real call and tidying its result. Nothing is
//! recorded and replayed, so a run that a fault sends down a new path is served like any other.
//!
//! In timed mode the real kernel keeps processes, signals and timers, and only files, the date and random bytes are
//! answered here.

mod cpu_level;
mod cpuid;
mod directories;
mod files;
pub mod filter;
mod footprint;
mod identity;
mod locks;
mod memory;
mod paths;
mod pid_isolation;
mod procfs;
mod random;
mod sockets;
mod stat;
mod syscall_override;
mod time;
mod waiting;
mod wall_clock;

pub use cpu_level::CpuLevel;
pub use cpuid::VirtualCpuid;
pub use files::{changes_files, open_flags};
pub use footprint::SyscallFootprint;
pub use identity::{ContainmentLimits, VIRTUAL_PID};
pub use paths::{fd_path, proc_fd_link};
pub use pid_isolation::PID_TARGETING_SYSCALLS;
pub use random::DeterministicRandom;
pub use syscall_override::{SyscallDelay, SyscallOverride};
pub use wall_clock::VirtualWallClock;

use crate::run::Termination;
use anyhow::Result;
use libc::*;
use linux::tracee::Tracee;
use nix::errno::Errno;
use sandbox::OverlayTree;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;
use translator::EmulatedInstruction;

/// All that the tool keeps for one process in the real kernel's place. A fork takes a copy.
#[derive(Clone)]
pub struct VirtualKernel {
    time: time::VirtualTime,
    pub random: DeterministicRandom,
    /// Only in timed mode.
    wall_clock: Option<VirtualWallClock>,
    inodes: stat::VirtualInodes,
    limits: identity::VirtualRlimits,
    cpuid: VirtualCpuid,
    /// Files with a later time were changed by the run itself.
    started: SystemTime,
    /// What the run has asked for that only timed mode has.
    pub unsupported_feature: Option<&'static str>,
}

/// What a golden run shows of the program's needs.
#[derive(Default)]
pub struct GoldenAccessLog {
    pub opened: BTreeSet<PathBuf>,
    /// Files with code.
    pub objects: BTreeSet<PathBuf>,
    /// What it failed to change, perhaps only for want of a private layer.
    pub denied_writes: BTreeSet<PathBuf>,
    /// What it only asked whether it may change.
    pub probed_writes: BTreeSet<PathBuf>,
    /// The names that it made, changed or removed, in order.
    pub modified: Vec<PathBuf>,
    pub unknown_syscalls: BTreeSet<i64>,
    /// It has bound a socket to an address, or a fence has denied it that.
    pub needs_network: bool,
}

pub enum SyscallDisposition {
    /// A value, or a negated error number.
    Returns(i64),
    /// Returns, and may have made a signal ready.
    Signalled(i64),
    /// Returns after changing the mappings in a range, perhaps so that code can run there.
    Remapped {
        value: i64,
        range: Range<u64>,
        executable: bool,
    },
    /// The real kernel is to run it where it was made, as it may wait, or never return.
    PassThrough,
    /// The same, with these arguments for as long as it lasts.
    PassThroughWith([u64; 6]),
    Terminates(Termination),
}

/// One traced system call.
pub struct TracedSyscall<'a> {
    pub kernel: &'a mut VirtualKernel,
    pub tracee: &'a mut Tracee,
    pub tree: &'a OverlayTree,
    /// Only a golden run keeps one.
    pub access_log: Option<&'a mut GoldenAccessLog>,
    pub number: i64,
    pub arguments: [u64; 6],
}

/// An error for the program, as opposed to one of the tool's own.
#[derive(Debug)]
struct SyscallErrno(Errno);

impl std::fmt::Display for SyscallErrno {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for SyscallErrno {}

fn fail_with<T>(errno: Errno) -> Result<T> {
    Err(SyscallErrno(errno).into())
}

impl VirtualKernel {
    pub fn new(
        cpuid: VirtualCpuid,
        limits: ContainmentLimits,
        started: SystemTime,
        date: Option<VirtualWallClock>,
    ) -> Self {
        let (time, random, inodes, denied) = Default::default();
        Self {
            time,
            random,
            wall_clock: date,
            inodes,
            limits: identity::VirtualRlimits::new(limits),
            cpuid,
            started,
            unsupported_feature: denied,
        }
    }

    /// That of the made-up processor, if the program is shown one.
    pub fn cpu_level(&self) -> Option<CpuLevel> {
        self.cpuid.level
    }

    /// Puts the answer in the registers.
    pub fn emulate_instruction(&mut self, query: EmulatedInstruction, tracee: &mut Tracee) {
        let registers = &mut tracee.registers;
        if query == EmulatedInstruction::Cpuid {
            let answer = self.cpuid.query(registers.rax as u32, registers.rcx as u32);
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
            return;
        }
        let cycles = self.time.read() * 3;
        (registers.rax, registers.rdx) = (cycles & 0xffff_ffff, cycles >> 32);
        if query == EmulatedInstruction::Rdtscp {
            registers.rcx = 0;
        }
    }
}

impl TracedSyscall<'_> {
    pub fn handle(mut self) -> Result<SyscallDisposition> {
        let answer = self.dispatch().or_else(|error| {
            error.downcast().map(|SyscallErrno(errno)| SyscallDisposition::Returns(-(errno as i64)))
        })?;
        Ok(match answer {
            SyscallDisposition::Returns(value) if self.kernel.fire_alarm_if_due(self.tracee)? => {
                SyscallDisposition::Signalled(value)
            }
            other => other,
        })
    }

    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch(&mut self) -> Result<SyscallDisposition> {
        let value = match self.number {
            SYS_bind | SYS_connect | SYS_sendto | SYS_sendmsg => return self.handle_socket_address(),
            SYS_read | SYS_readv => return self.handle_read(),
            SYS_open | SYS_openat | SYS_creat => return self.handle_open(),
            SYS_getrandom => self.handle_getrandom()?,
            SYS_stat | SYS_lstat | SYS_fstat | SYS_newfstatat | SYS_statx => self.handle_stat()?,
            SYS_statfs | SYS_fstatfs => self.handle_statfs()?,
            SYS_access | SYS_faccessat | SYS_faccessat2 => self.handle_access()?,
            SYS_getdents64 => self.handle_getdents()?,
            number if changes_files(number, &self.arguments) => self.handle_file_change()?,
            _ => match self.kernel.wall_clock {
                Some(_) if self.tree.uses_landlock() && PID_TARGETING_SYSCALLS.contains(&self.number) => {
                    return self.restrict_target_pid();
                }
                Some(date) if filter::is_allowed_when_timed(self.number) => return self.handle_with_wall_clock(date),
                Some(_) => self.unknown_syscall()?,
                None => return self.dispatch_exact(),
            },
        };
        Ok(SyscallDisposition::Returns(value))
    }

    /// For a process that has the machine to itself.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch_exact(&mut self) -> Result<SyscallDisposition> {
        let value = match self.number {
            SYS_exit | SYS_exit_group => {
                return Ok(SyscallDisposition::Terminates(Termination::Exit(self.arguments[0] as u8)));
            }
            SYS_rt_sigreturn | SYS_execve | SYS_execveat | SYS_pause | SYS_rt_sigsuspend => {
                return Ok(SyscallDisposition::PassThrough);
            }
            // Only a fault that lasts has these traced.
            number if number == SYS_socket || filter::SAFE_SYSCALLS.contains(&number) => {
                return Ok(SyscallDisposition::PassThrough);
            }
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork => return self.handle_clone(),
            SYS_timer_create | SYS_timerfd_create => return self.unsupported("a POSIX timer", Errno::EAGAIN),
            SYS_kill | SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => {
                return self.handle_kill();
            }
            SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise => return self.handle_mapping_change(),
            SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2
            | SYS_rt_sigtimedwait | SYS_futex => return self.handle_wait(),
            SYS_setitimer => return self.handle_setitimer(),
            SYS_clock_gettime | SYS_clock_getres | SYS_gettimeofday | SYS_time | SYS_times | SYS_getrusage => {
                self.handle_get_time()?
            }
            SYS_nanosleep | SYS_clock_nanosleep => self.handle_sleep()?,
            SYS_alarm => self.handle_alarm(),
            SYS_getitimer => self.write_itimer(self.arguments[1])?,
            SYS_readlink | SYS_readlinkat => self.handle_readlink()?,
            SYS_fcntl | SYS_flock => self.handle_lock()?,
            SYS_getrlimit | SYS_setrlimit | SYS_prlimit64 => self.handle_rlimit()?,
            _ => self.handle_process_info()?,
        };
        Ok(SyscallDisposition::Returns(value))
    }

    fn is_timed(&self) -> bool {
        self.kernel.wall_clock.is_some()
    }

    /// Makes the call as it stands in [`arguments`](Self::arguments), and returns its raw result.
    fn execute(&mut self) -> Result<i64> {
        self.tracee.syscall(self.number, &self.arguments)
    }

    /// Makes some call in the tracee. Its error becomes this call's.
    fn remote_syscall(&mut self, number: i64, arguments: &[u64]) -> Result<i64> {
        match self.tracee.syscall(number, arguments)? {
            errno @ -4095..0 => fail_with(Errno::from_raw(-errno as i32)),
            value => Ok(value),
        }
    }

    fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        self.tracee.read_words(address).or_else(fail_with)
    }

    fn write_words(&mut self, address: u64, words: &[u64]) -> Result<()> {
        self.tracee.write_words(address, words).or_else(fail_with)
    }

    /// For a result that the caller may leave out by passing NULL.
    fn write_words_unless_null(&mut self, address: u64, words: &[u64]) -> Result<()> {
        if address == 0 { Ok(()) } else { self.write_words(address, words) }
    }

    fn write_bytes(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.tracee.write(address, bytes).or_else(fail_with)
    }

    /// Ends a golden run. A run that only a fault has brought here is told that the call failed.
    fn unsupported(&mut self, what: &'static str, errno: Errno) -> Result<SyscallDisposition> {
        self.kernel.unsupported_feature.get_or_insert(what);
        if self.access_log.is_some() {
            Ok(SyscallDisposition::Terminates(Termination::Unsupported(what)))
        } else {
            fail_with(errno)
        }
    }

    fn unknown_syscall(&mut self) -> Result<i64> {
        if let Some(access_log) = &mut self.access_log {
            access_log.unknown_syscalls.insert(self.number);
        }
        fail_with(Errno::ENOSYS)
    }
}
