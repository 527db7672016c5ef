//! The kernel as a faulted program sees it: contained, and the same in every run.
//!
//! Calls that can neither do harm nor vary go straight to the real kernel (see [`filter`]). The rest stop for the
//! tracer and are answered here, from [`Kernel`]'s state or by making the real call and tidying its result. Nothing is
//! recorded and replayed, so a run that a fault sends down a new path is served like any other.
//!
//! In timed mode the real kernel keeps processes, signals and timers, and only files, the date and random bytes are
//! answered here.

mod cpuid;
mod date;
mod directories;
mod files;
pub mod filter;
mod footprint;
mod identity;
mod level;
mod locks;
mod memory;
mod paths;
mod procfs;
mod random;
mod sockets;
mod status;
mod strangers;
mod tampering;
mod time;
mod waiting;

pub use cpuid::Cpuid;
pub use date::Date;
pub use files::{changes_files, open_flags};
pub use footprint::Footprint;
pub use identity::{Limits, PID};
pub use level::Level;
pub use paths::{link_to, name_of};
pub use random::Random;
pub use strangers::AIMED_CALLS;
pub use tampering::{Delay, Tampering};

use crate::run::Ending;
use anyhow::Result;
use clock::Query;
use libc::*;
use linux::tracee::Tracee;
use nix::errno::Errno;
use sandbox::Tree;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

/// All that the tool keeps for one process in the real kernel's place. A fork takes a copy.
#[derive(Clone)]
pub struct Kernel {
    time: time::Time,
    pub random: Random,
    /// Only in timed mode.
    date: Option<Date>,
    inodes: status::Inodes,
    limits: identity::ResourceLimits,
    cpuid: Cpuid,
    /// Files with a later time were changed by the run itself.
    started: SystemTime,
    /// What the run has asked for that only timed mode has.
    pub denied: Option<&'static str>,
}

/// What a golden run shows of the program's needs.
#[derive(Default)]
pub struct Journal {
    pub opened: BTreeSet<PathBuf>,
    /// Files with code.
    pub objects: BTreeSet<PathBuf>,
    /// What it failed to change, perhaps only for want of a private layer.
    pub refused: BTreeSet<PathBuf>,
    /// What it only asked whether it may change.
    pub probed: BTreeSet<PathBuf>,
    /// The names that it made, changed or removed, in order.
    pub touched: Vec<PathBuf>,
    pub unknown_calls: BTreeSet<i64>,
    /// It has bound a socket to an address, or a fence has denied it that.
    pub needs_network: bool,
}

pub enum Answer {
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
    InPlace,
    /// The same, with these arguments for as long as it lasts.
    InPlaceWith([u64; 6]),
    Ends(Ending),
}

/// One traced system call.
pub struct Call<'a> {
    pub kernel: &'a mut Kernel,
    pub tracee: &'a mut Tracee,
    pub tree: &'a Tree,
    /// Only a golden run keeps one.
    pub journal: Option<&'a mut Journal>,
    pub number: i64,
    pub arguments: [u64; 6],
}

/// An error for the program, as opposed to one of the tool's own.
#[derive(Debug)]
struct Refusal(Errno);

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Refusal {}

fn refuse<T>(errno: Errno) -> Result<T> {
    Err(Refusal(errno).into())
}

impl Kernel {
    pub fn new(cpuid: Cpuid, limits: Limits, started: SystemTime, date: Option<Date>) -> Self {
        let (time, random, inodes, denied) = Default::default();
        Self { time, random, date, inodes, limits: identity::ResourceLimits::new(limits), cpuid, started, denied }
    }

    /// That of the made-up processor, if the program is shown one.
    pub fn level(&self) -> Option<Level> {
        self.cpuid.level
    }

    /// Puts the answer in the registers.
    pub fn answer(&mut self, query: Query, tracee: &mut Tracee) {
        let registers = &mut tracee.registers;
        if query == Query::Cpuid {
            let answer = self.cpuid.answer(registers.rax as u32, registers.rcx as u32);
            [registers.rax, registers.rbx, registers.rcx, registers.rdx] = answer.map(u64::from);
            return;
        }
        let cycles = self.time.read() * 3;
        (registers.rax, registers.rdx) = (cycles & 0xffff_ffff, cycles >> 32);
        if query == Query::TimestampAndCore {
            registers.rcx = 0;
        }
    }
}

impl Call<'_> {
    pub fn answer(mut self) -> Result<Answer> {
        let answer =
            self.dispatch().or_else(|error| error.downcast().map(|Refusal(errno)| Answer::Returns(-(errno as i64))))?;
        Ok(match answer {
            Answer::Returns(value) if self.kernel.ring_if_due(self.tracee)? => Answer::Signalled(value),
            other => other,
        })
    }

    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch(&mut self) -> Result<Answer> {
        let value = match self.number {
            SYS_bind | SYS_connect | SYS_sendto | SYS_sendmsg => return self.use_address(),
            SYS_read | SYS_readv => return self.read_perhaps_random(),
            SYS_open | SYS_openat | SYS_creat => return self.open(),
            SYS_getrandom => self.get_random()?,
            SYS_stat | SYS_lstat | SYS_fstat | SYS_newfstatat | SYS_statx => self.file_status()?,
            SYS_statfs | SYS_fstatfs => self.file_system_status()?,
            SYS_access | SYS_faccessat | SYS_faccessat2 => self.check_access()?,
            SYS_getdents64 => self.list_directory()?,
            number if changes_files(number, &self.arguments) => self.change_file()?,
            _ => match self.kernel.date {
                Some(_) if self.tree.is_fenced() && AIMED_CALLS.contains(&self.number) => {
                    return self.aim_within_the_run();
                }
                Some(date) if filter::is_offered_when_timed(self.number) => return self.use_date(date),
                Some(_) => self.unknown()?,
                None => return self.dispatch_alone(),
            },
        };
        Ok(Answer::Returns(value))
    }

    /// For a process that has the machine to itself.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch_alone(&mut self) -> Result<Answer> {
        let value = match self.number {
            SYS_exit | SYS_exit_group => return Ok(Answer::Ends(Ending::Exit(self.arguments[0] as u8))),
            SYS_rt_sigreturn | SYS_execve | SYS_execveat | SYS_pause | SYS_rt_sigsuspend => return Ok(Answer::InPlace),
            // Only a fault that lasts has these traced.
            number if number == SYS_socket || filter::HARMLESS.contains(&number) => return Ok(Answer::InPlace),
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork => return self.spawn(),
            SYS_timer_create | SYS_timerfd_create => return self.unsupported("a POSIX timer", Errno::EAGAIN),
            SYS_kill | SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => return self.kill(),
            SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise => return self.change_mappings(),
            SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2
            | SYS_rt_sigtimedwait | SYS_futex => return self.wait(),
            SYS_setitimer => return self.set_timer(),
            SYS_clock_gettime | SYS_clock_getres | SYS_gettimeofday | SYS_time | SYS_times | SYS_getrusage => {
                self.tell_time()?
            }
            SYS_nanosleep | SYS_clock_nanosleep => self.sleep()?,
            SYS_alarm => self.set_alarm(),
            SYS_getitimer => self.tell_timer(self.arguments[1])?,
            SYS_readlink | SYS_readlinkat => self.read_link()?,
            SYS_fcntl | SYS_flock => self.lock()?,
            SYS_getrlimit | SYS_setrlimit | SYS_prlimit64 => self.resource_limit()?,
            _ => self.describe_process()?,
        };
        Ok(Answer::Returns(value))
    }

    fn is_timed(&self) -> bool {
        self.kernel.date.is_some()
    }

    /// Makes the call as it stands in [`arguments`](Self::arguments), and returns its raw result.
    fn for_real(&mut self) -> Result<i64> {
        self.tracee.call(self.number, &self.arguments)
    }

    /// Makes some call in the tracee. Its error becomes this call's.
    fn remote(&mut self, number: i64, arguments: &[u64]) -> Result<i64> {
        match self.tracee.call(number, arguments)? {
            errno @ -4095..0 => refuse(Errno::from_raw(-errno as i32)),
            value => Ok(value),
        }
    }

    fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        self.tracee.read_words(address).or_else(refuse)
    }

    fn put_words(&mut self, address: u64, words: &[u64]) -> Result<()> {
        self.tracee.write_words(address, words).or_else(refuse)
    }

    /// For a result that the caller may leave out by passing NULL.
    fn offer_words(&mut self, address: u64, words: &[u64]) -> Result<()> {
        if address == 0 { Ok(()) } else { self.put_words(address, words) }
    }

    fn put(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.tracee.write(address, bytes).or_else(refuse)
    }

    /// Ends a golden run. A run that only a fault has brought here is told that the call failed.
    fn unsupported(&mut self, what: &'static str, errno: Errno) -> Result<Answer> {
        self.kernel.denied.get_or_insert(what);
        if self.journal.is_some() { Ok(Answer::Ends(Ending::Unsupported(what))) } else { refuse(errno) }
    }

    fn unknown(&mut self) -> Result<i64> {
        if let Some(journal) = &mut self.journal {
            journal.unknown_calls.insert(self.number);
        }
        refuse(Errno::ENOSYS)
    }
}
