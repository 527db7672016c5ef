//! The state that the tracer keeps for a process in place of the real kernel.

use super::inodes::TraceeInodeNumbers;
use super::rlimits::VirtualRlimits;
use super::virtual_time::VirtualTime;
use super::{ContainmentLimits, TraceeRandomStream, VirtualWallClock};
use crate::x86_64::{self, CpuLevel, VirtualCpuid};
use linux::process::Pid;
use linux::tracee::Tracee;
use sandbox::SandboxFileWriter;
use std::fs;
use std::time::SystemTime;
use translator::EmulatedInstruction;

/// The state that the tracer keeps for a process in place of the real kernel: time, random bytes, inode numbers and
/// limits. A forked run takes a copy.
#[derive(Clone)]
pub struct VirtualKernel {
    pub(super) time: VirtualTime,
    pub random: TraceeRandomStream,
    /// The date that a timed run is shown. It is `None` in exact mode.
    pub(super) wall_clock: Option<VirtualWallClock>,
    pub(super) inodes: TraceeInodeNumbers,
    pub(crate) limits: VirtualRlimits,
    cpuid: VirtualCpuid,
    /// The real time before any run began. A file with a later modification time was changed by the run itself.
    pub(super) started: SystemTime,
    /// The first feature that the run was denied because only timed mode offers it.
    pub unsupported_feature: Option<&'static str>,
    /// The side to which the calling process belongs, in a run that has a server.
    pub(crate) file_writer: Option<SandboxFileWriter>,
}

impl VirtualKernel {
    /// Creates the state for a new run. Giving a `wall_clock` selects timed mode.
    pub fn new(
        cpuid: VirtualCpuid,
        limits: ContainmentLimits,
        started: SystemTime,
        wall_clock: Option<VirtualWallClock>,
    ) -> Self {
        Self {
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
