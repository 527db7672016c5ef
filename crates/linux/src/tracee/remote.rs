//! Remote system calls: calls that the tracer injects into a tracee without the program noticing.
//!
//! The tracer points the thread at a few instructions, the gadget, that make the call and then trap back to the tracer.

use super::{GeneralPurposeRegisters, SCRATCH, SCRATCH_SIZE, TOOL_AREA, TRAP_SYSCALL, Tracee, TraceeStop, ptrace};
use crate::process::{self, Pid};
use crate::status::ProcStatus;
use crate::{PAGE_SIZE, seccomp};
use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::{fmt, mem};

/// The machine code of the gadget: `syscall; mov rdi, rax; mov eax, TRAP_SYSCALL; syscall`. It is followed by the two
/// memory probes, `cmp byte [rax], 0` and `or byte [rax], 0`, and by the [`WRITE_GADGET`](super::WRITE_GADGET).
const GADGET: [u8; 21] = {
    let [a, b, c, d] = (TRAP_SYSCALL as u32).to_le_bytes();
    [0x0f, 0x05, 0x48, 0x89, 0xc7, 0xb8, a, b, c, d, 0x0f, 0x05, 0x80, 0x38, 0, 0x80, 0x08, 0, 0x0f, 0x05, 0xc3]
};
/// The address and the size of the gadget's page and of the scratch buffer, and their protection besides `PROT_READ`.
pub(super) const GADGET_MAPPINGS: [(u64, u64, i32); 2] =
    [(TOOL_AREA.start, PAGE_SIZE, libc::PROT_EXEC), (SCRATCH, SCRATCH_SIZE, libc::PROT_WRITE)];
const PROBE_READ_GADGET: u64 = TOOL_AREA.start + 12;
const PROBE_WRITE_GADGET: u64 = TOOL_AREA.start + 15;

/// The error of an injected system call that would block for ever.
#[derive(Debug)]
pub struct SyscallWouldBlockError;

impl fmt::Display for SyscallWouldBlockError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a system call waits for ever")
    }
}

impl std::error::Error for SyscallWouldBlockError {}

impl Tracee {
    /// Maps the gadget and the scratch buffer into a program that has just been loaded, which makes remote system calls
    /// possible. The program's seccomp filter must allow anonymous `mmap`.
    pub fn install_gadget(&mut self) -> Result<()> {
        let entry = self.registers.rip;
        let mut original = [0; GADGET.len()];
        ensure!(self.peek(entry, &mut original)? == GADGET.len(), "the program's entry point holds no code");
        self.poke(entry, &GADGET)?;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
        for (address, size, protection) in GADGET_MAPPINGS {
            let arguments = [address, size, (libc::PROT_READ | protection) as u64, flags, u64::MAX, 0];
            ensure!(
                self.syscall_at(entry, libc::SYS_mmap, &arguments)? == address as i64,
                "cannot map the tool's pages"
            );
        }
        self.poke(entry, &original)?;
        self.write_gadget()
    }

    pub(super) fn write_gadget(&mut self) -> Result<()> {
        Ok(self.poke(TOOL_AREA.start, &GADGET)?)
    }

    /// Makes a system call in the tracee and returns its raw result. A call that the tracee was entering is skipped.
    pub fn syscall(&mut self, number: i64, arguments: &[u64]) -> Result<i64> {
        self.syscall_at(TOOL_AREA.start, number, arguments)
    }

    /// Makes a system call in the tracee, and turns a failure of the call into an error.
    pub fn checked_syscall(&mut self, number: i64, arguments: &[u64]) -> Result<u64> {
        match self.syscall(number, arguments)? {
            errno @ -4095..0 => Err(Errno::from_raw(-errno as i32)).context(format!("remote system call {number}")),
            value => Ok(value as u64),
        }
    }

    fn syscall_at(&mut self, gadget: u64, number: i64, arguments: &[u64]) -> Result<i64> {
        self.skip_syscall();
        let saved = self.registers;
        // Signals stay pending until the program itself goes on.
        let mask = self.swap_signal_mask(u64::MAX)?;
        let watchdog = mem::take(&mut self.watchdog);
        self.registers.set_syscall_arguments(std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0)));
        self.registers.rip = gadget;
        self.registers.rax = number as u64;
        self.registers.flags &= !GeneralPurposeRegisters::TRAP_FLAG;
        let mut was_stopped = false;
        loop {
            match self.resume()? {
                TraceeStop::SyscallEntry { .. } if self.registers.orig_rax == TRAP_SYSCALL => break,
                // A second filter may trace what the first allows.
                TraceeStop::SyscallEntry { .. } | TraceeStop::Paused => {}
                TraceeStop::Signal(libc::SIGSTOP) => was_stopped = true,
                TraceeStop::Blocked => bail!(SyscallWouldBlockError),
                other => bail!("remote system call {number} ended with {other:?}"),
            }
        }
        // `SIGSTOP` cannot be blocked, so it is sent again, unless a `SIGCONT` has arrived since.
        if was_stopped && !ProcStatus::for_pid(self.pid)?.has_signal("ShdPnd", libc::SIGCONT)? {
            process::send_signal(self.pid, libc::SIGSTOP)?;
        }
        let result = self.registers.rdi as i64;
        self.registers = saved;
        self.watchdog = watchdog;
        self.swap_signal_mask(mask)?;
        Ok(result)
    }

    /// Makes the tracee read or write one byte without changing it. Returns the signal stop if the access faults.
    pub fn probe_access(&mut self, address: u64, writing: bool) -> Result<Option<TraceeStop>> {
        self.skip_syscall();
        let saved = self.registers;
        self.registers.rip = if writing { PROBE_WRITE_GADGET } else { PROBE_READ_GADGET };
        self.registers.rax = address;
        let stop = self.step();
        self.registers = saved;
        stop
    }

    /// Runs `work`, which may single-step the tracee, and then restores the registers. Meanwhile the watchdog is off,
    /// and asynchronous signals stay pending. A call that the tracee was entering is skipped.
    pub fn while_undisturbed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // If the processor raises a signal that is blocked, the kernel removes the program's handler for it.
        const SYNCHRONOUS: u64 = 1 << (libc::SIGTRAP - 1) | 1 << (libc::SIGSEGV - 1);
        self.skip_syscall();
        let saved = self.registers;
        let mask = self.swap_signal_mask(!SYNCHRONOUS)?;
        let watchdog = mem::take(&mut self.watchdog);
        let result = work(self)?;
        self.registers = saved;
        self.watchdog = watchdog;
        self.swap_signal_mask(mask)?;
        Ok(result)
    }

    fn swap_signal_mask(&mut self, mask: u64) -> Result<u64> {
        let old = self.signal_mask()?;
        ptrace::set_signal_mask(self.pid, mask)?;
        Ok(old)
    }

    /// Forks the tracee, and returns the copy stopped at the same instruction. The copy is the tracer's child, so the
    /// original gets no `SIGCHLD`.
    pub fn fork(&mut self) -> Result<Self> {
        self.clone_process(0)
    }

    /// Makes a process like [`fork`](Self::fork), which shares the tracee's memory until it loads another program.
    pub fn fork_sharing_memory(&mut self) -> Result<Self> {
        self.clone_process(libc::CLONE_VM)
    }

    fn clone_process(&mut self, flags: i32) -> Result<Self> {
        let flags = flags | libc::CLONE_PARENT | libc::CLONE_PTRACE | libc::SIGCHLD;
        let pid = Pid::from_raw(self.checked_syscall(libc::SYS_clone, &[flags as u64])? as i32);
        let mut copy = Self::from_stopped(pid);
        let stop = copy.decode_status(process::wait_raw(pid)?)?;
        ensure!(stop == TraceeStop::Signal(libc::SIGSTOP), "a forked run began with {stop:?}");
        copy.swap_signal_mask(self.signal_mask()?)?;
        copy.registers = self.registers;
        Ok(copy)
    }

    /// Passes open files to the tracee, and returns their descriptor numbers there.
    pub fn send_descriptors(&mut self, files: &[BorrowedFd]) -> Result<Vec<RawFd>> {
        const MAX_DESCRIPTORS_PER_MESSAGE: usize = 253;
        const HEADER: u64 = size_of::<libc::cmsghdr>() as u64;
        self.checked_syscall(libc::SYS_socketpair, &[libc::AF_UNIX as u64, libc::SOCK_DGRAM as u64, 0, SCRATCH])?;
        let [pair] = self.read_words(SCRATCH)?;
        let (receiving_end, sending_end) = (pair as u32, (pair >> 32) as u32);
        let sender = process::duplicate_descriptor(self.pid, sending_end as RawFd)?;
        let mut received = Vec::new();
        for files in files.chunks(MAX_DESCRIPTORS_PER_MESSAGE) {
            let ours: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
            let rights = [ControlMessage::ScmRights(&ours)];
            sendmsg::<()>(sender.as_raw_fd(), &[IoSlice::new(&[])], &rights, MsgFlags::empty(), None)?;
            let control = SCRATCH + size_of::<libc::msghdr>() as u64;
            self.write_words(SCRATCH, &[0, 0, 0, 0, control, PAGE_SIZE, 0, 0])?;
            self.checked_syscall(libc::SYS_recvmsg, &[receiving_end.into(), SCRATCH, 0])?;
            let mut numbers = vec![[0; 4]; files.len()];
            ensure!(self.read_words(control)? == [HEADER + 4 * files.len() as u64], "the run has too many open files");
            self.read(control + HEADER, numbers.as_flattened_mut())?;
            received.extend(numbers.into_iter().map(RawFd::from_ne_bytes));
        }
        self.close_all(&[receiving_end as RawFd, sending_end as RawFd])?;
        Ok(received)
    }

    /// Maps parts of a file into the tracee as shared memory. Each part is an address range, an offset in the file, and
    /// the `PROT_*` flags that it gets besides `PROT_READ`.
    pub fn map_shared(&mut self, file: BorrowedFd, parts: &[(Range<u64>, u64, i32)]) -> Result<()> {
        let descriptors = self.send_descriptors(&[file])?;
        let flags = (libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE) as u64;
        for (Range { start, end }, offset, rights) in parts {
            let protection = (libc::PROT_READ | rights) as u64;
            self.checked_syscall(
                libc::SYS_mmap,
                &[*start, end - start, protection, flags, descriptors[0] as u64, *offset],
            )?;
        }
        self.close_all(&descriptors)
    }

    /// Closes descriptors in the tracee. They must be given in ascending order.
    pub fn close_all(&mut self, descriptors: &[RawFd]) -> Result<()> {
        for run in descriptors.chunk_by(|low, high| low + 1 == *high) {
            self.checked_syscall(libc::SYS_close_range, &[run[0] as u64, run[run.len() - 1] as u64, 0])?;
        }
        Ok(())
    }

    /// Installs a further seccomp filter on every thread of the tracee's process.
    pub fn add_filter(&mut self, filter: &seccomp::SeccompFilter) -> Result<()> {
        self.write(SCRATCH, &filter.serialize_at(SCRATCH))?;
        let flags = seccomp::INSTALL_FLAGS | libc::SECCOMP_FILTER_FLAG_TSYNC;
        self.checked_syscall(libc::SYS_seccomp, &[libc::SECCOMP_SET_MODE_FILTER.into(), flags, SCRATCH]).map(drop)
    }
}
