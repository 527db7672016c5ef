//! The state that the tracer keeps for a process in place of the real kernel.

use super::inodes::TraceeInodeNumbers;
use super::rlimits::VirtualRlimits;
use super::signals::read_signal_stack;
use super::sockets::NetworkUse;
use super::virtual_time::VirtualTime;
use super::{ChannelTable, ContainmentLimits, TraceeRandomStream, VirtualWallClock, filter};
use crate::x86_64::{self, CpuLevel, VirtualCpuid};
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::{SCRATCH, Tracee};
use sandbox::SandboxFileWriter;
use scheduler::{TaskId, VirtualTaskTable};
use std::collections::BTreeMap;
use std::fs;
use std::time::SystemTime;
use translator::EmulatedInstruction;

/// The properties of the machine that a program is shown, besides its processor's features.
#[derive(Clone, Copy, Default)]
pub struct VirtualMachineShape {
    /// The number of cores. With `None` the program has one, but `/sys` shows those of the real machine.
    pub cores: Option<u32>,
    /// The seed from which the scheduler draws its decisions.
    pub schedule_seed: u64,
}

/// The state that the tracer keeps for a run in place of the real kernel: threads and processes, time, random bytes,
/// inode numbers and limits. A forked run takes a copy.
#[derive(Clone)]
pub struct VirtualKernel {
    pub tasks: VirtualTaskTable,
    /// The real process behind each process of an exact-mode run that has not ended.
    pub(crate) real_pids: BTreeMap<TaskId, Pid>,
    /// The sets of further system calls that have to stop for the tracer, in each process of an exact-mode run.
    pub(crate) traced_calls: Vec<Vec<i64>>,
    /// Whether every call that could block or that concerns another thread is among those.
    is_scheduling: bool,
    /// The signal mask to restore once the signal that has interrupted a call has been delivered.
    pub(crate) mask_after_signal: Option<u64>,
    /// Whether the real kernel may have a signal ready for the current thread.
    pub(crate) may_have_real_signal: bool,
    /// Whether a write has had to wait, and so has read its bytes some time after the call was made.
    pub has_delayed_write: bool,
    pub(crate) channels: ChannelTable,
    pub(super) network_use: NetworkUse,
    pub(super) cores: Option<u32>,
    pub(super) time: VirtualTime,
    pub random: TraceeRandomStream,
    /// The date that a timed run is shown. It is `None` in exact mode.
    pub(super) wall_clock: Option<VirtualWallClock>,
    pub(super) inodes: TraceeInodeNumbers,
    /// The limits of the process that is running.
    pub limits: VirtualRlimits,
    cpuid: VirtualCpuid,
    /// The real time before any run began. A file with a later modification time was changed by the run itself.
    pub(super) started: SystemTime,
    /// The first feature that the run was denied because only timed mode offers it.
    pub unsupported_feature: Option<&'static str>,
    /// The side to which the calling process belongs, in a run that has a server.
    pub file_writer: Option<SandboxFileWriter>,
}

impl VirtualKernel {
    /// Creates the state for a new run. Giving a `wall_clock` selects timed mode.
    pub fn new(
        cpuid: VirtualCpuid,
        shape: VirtualMachineShape,
        limits: ContainmentLimits,
        started: SystemTime,
        wall_clock: Option<VirtualWallClock>,
    ) -> Self {
        Self {
            tasks: VirtualTaskTable::new(shape.schedule_seed),
            real_pids: BTreeMap::new(),
            traced_calls: Vec::new(),
            is_scheduling: false,
            mask_after_signal: None,
            may_have_real_signal: false,
            has_delayed_write: false,
            channels: ChannelTable::default(),
            network_use: NetworkUse::default(),
            cores: shape.cores,
            time: VirtualTime::default(),
            random: TraceeRandomStream::default(),
            wall_clock,
            inodes: TraceeInodeNumbers::default(),
            limits: VirtualRlimits::new(limits),
            cpuid,
            started,
            unsupported_feature: None,
            file_writer: None,
        }
    }

    /// Makes these system calls stop for the tracer from now on, in every process of an exact-mode run.
    pub fn trace_calls(&mut self, calls: Vec<i64>) {
        self.traced_calls.push(calls);
    }

    /// Takes over the calls that a lone thread without a timer could leave to the real kernel, and what they have set.
    pub(crate) fn start_scheduling(&mut self, tracee: &mut Tracee) -> Result<()> {
        if std::mem::replace(&mut self.is_scheduling, true) {
            return Ok(());
        }
        self.trace_calls(filter::scheduled_calls());
        let signal_stack = read_signal_stack(tracee)?;
        self.tasks.current_process_mut().loaded_signal_stack = signal_stack;
        self.tasks.current_thread_mut().signal_stack = signal_stack;
        // Some containers forbid this call. The first thread's robust mutexes then stay locked when it exits.
        if tracee.syscall(libc::SYS_get_robust_list, &[0, SCRATCH, SCRATCH + 8])? == 0 {
            [self.tasks.current_thread_mut().robust_list] = tracee.read_words(SCRATCH)?;
        }
        Ok(())
    }

    /// The number of cores that the program is shown.
    pub(super) fn core_count(&self) -> u32 {
        self.cores.unwrap_or(1)
    }

    /// Gives all names of each linked file the inode number that they have while they are real files.
    pub(crate) fn share_inode_numbers(&mut self, hard_links: &[sandbox::HardLinkGroup]) {
        for group in hard_links {
            self.inodes.link(&group.names, group.inode);
        }
    }

    /// The most bytes of private and shared memory that a run may hold. Memory files count towards it, so it is never
    /// below the size that one file may have.
    pub fn memory_cap(&self) -> u64 {
        self.limits.caps.memory.max(self.limits.caps.file_size)
    }

    /// The level of the virtual processor, or `None` if the program is shown the real one.
    pub fn cpu_level(&self) -> Option<CpuLevel> {
        self.cpuid.level
    }

    /// Puts the result of an emulated instruction in the tracee's registers.
    pub fn emulate_instruction(&mut self, instruction: EmulatedInstruction, tracee: &mut Tracee) {
        match instruction {
            EmulatedInstruction::Cpuid => x86_64::answer_cpuid(&mut tracee.registers, &self.cpuid),
            EmulatedInstruction::Rdtsc | EmulatedInstruction::Rdtscp => {
                x86_64::answer_timestamp(&mut tracee.registers, instruction, self.time.read())
            }
        }
    }

    /// Whether the file size limit that a process is under was set by the program itself, and is not the cap that
    /// contains the run.
    pub fn has_own_file_size_limit(&self, pid: Pid) -> bool {
        let cap = self.limits.caps.file_size;
        match self.wall_clock {
            Some(_) => real_file_size_limit(pid).is_some_and(|limit| limit < cap),
            None => self.limits.reported[libc::RLIMIT_FSIZE as usize][0] <= cap,
        }
    }
}

/// Reads a process's soft limit on file size. Returns `None` if there is no limit, or if the process has ended.
fn real_file_size_limit(pid: Pid) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    limits.split("Max file size").nth(1)?.split_whitespace().next()?.parse().ok()
}
