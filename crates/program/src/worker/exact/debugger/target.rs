//! Answers gdb's requests for registers, memory, threads and breakpoints.

use super::session::{GdbServerSession, gdb_thread};
use anyhow::{Error, Result};
use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::target::ext::auxv::{Auxv, AuxvOps};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::breakpoints::{Breakpoints, BreakpointsOps, SwBreakpoint, SwBreakpointOps};
use gdbstub::target::ext::exec_file::{ExecFile, ExecFileOps};
use gdbstub::target::{Target, TargetError, TargetResult};
use gdbstub_arch::x86::X86_64_SSE;
use gdbstub_arch::x86::reg::X86_64CoreRegs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use tracer::run::TaskId;

/// gdb's order of the general registers, as numbers in the instruction encoding.
const GDB_REGISTER_ORDER: [usize; 16] = [0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
const INT3: u8 = 0xcc;

/// Copies the part of an object that gdb asks for into `buffer`, and returns its length.
fn read_part(object: &[u8], offset: u64, length: usize, buffer: &mut [u8]) -> std::io::Result<usize> {
    object.get(offset as usize..).unwrap_or_default().take(length as u64).read(buffer)
}

impl Target for GdbServerSession<'_> {
    type Arch = X86_64_SSE;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64_SSE, Error> {
        BaseOps::MultiThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_auxv(&mut self) -> Option<AuxvOps<'_, Self>> {
        Some(self)
    }

    fn support_exec_file(&mut self) -> Option<ExecFileOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadBase for GdbServerSession<'_> {
    fn read_registers(&mut self, gdb_registers: &mut X86_64CoreRegs, thread: Tid) -> TargetResult<(), Self> {
        let current_vectors = self.run.tracee.vector_state().map_err(TargetError::Fatal)?;
        let (mut registers, vectors) = match self.run.saved_context(thread.get() as TaskId) {
            Some(context) => (context.registers, &context.vectors),
            None => (self.run.tracee.registers.normalized(), &current_vectors),
        };
        gdb_registers.regs = GDB_REGISTER_ORDER.map(|number| *registers.general_mut(number));
        gdb_registers.rip = registers.rip;
        gdb_registers.eflags = registers.flags as u32;
        gdb_registers.segments.cs = registers.cs as u32;
        gdb_registers.segments.ss = registers.ss as u32;
        // The `fxsave` area has a row of control words, one with mxcsr, then eight x87 and sixteen SSE registers.
        let rows = vectors.legacy_area().as_chunks::<16>().0;
        gdb_registers.mxcsr = (u128::from_le_bytes(rows[1]) >> 64) as u32;
        gdb_registers.st = std::array::from_fn(|index| std::array::from_fn(|byte| rows[2 + index][byte]));
        gdb_registers.xmm = std::array::from_fn(|index| u128::from_le_bytes(rows[10 + index]));
        Ok(())
    }

    fn write_registers(&mut self, wanted: &X86_64CoreRegs, thread: Tid) -> TargetResult<(), Self> {
        if self.run.saved_context(thread.get() as TaskId).is_some() {
            return Err(TargetError::NonFatal);
        }
        let tracee = &mut self.run.tracee;
        for (number, value) in GDB_REGISTER_ORDER.into_iter().zip(wanted.regs) {
            *tracee.registers.general_mut(number) = value;
        }
        tracee.registers.rip = wanted.rip;
        tracee.registers.flags = wanted.eflags.into();
        let mut vectors = tracee.vector_state().map_err(TargetError::Fatal)?;
        for (index, value) in wanted.xmm.iter().flat_map(|register| register.to_le_bytes()).enumerate() {
            *vectors.vector_byte(index / 16, index % 16).ok_or(TargetError::NonFatal)? = value;
        }
        tracee.set_vector_state(&vectors).map_err(TargetError::Fatal)
    }

    fn read_addrs(&mut self, address: u64, bytes: &mut [u8], _: Tid) -> TargetResult<usize, Self> {
        Some(self.run.tracee.peek(address, bytes)?).filter(|&length| length > 0).ok_or(TargetError::NonFatal)
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], _: Tid) -> TargetResult<(), Self> {
        self.poke(address, bytes).map_err(|_| TargetError::NonFatal)
    }

    fn list_active_threads(&mut self, report: &mut dyn FnMut(Tid)) -> Result<()> {
        self.threads().into_iter().map(gdb_thread).for_each(report);
        Ok(())
    }

    fn support_resume(&mut self) -> Option<MultiThreadResumeOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadResume for GdbServerSession<'_> {
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<()> {
        self.stepping = None;
        Ok(())
    }

    fn set_resume_action_continue(&mut self, _: Tid, _: Option<Signal>) -> Result<()> {
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for GdbServerSession<'_> {
    fn set_resume_action_step(&mut self, thread: Tid, _: Option<Signal>) -> Result<()> {
        self.stepping = Some(thread.get() as TaskId);
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for GdbServerSession<'_> {
    /// gdb asks for this to step over a breakpoint. It is ignored, since it would change the schedule.
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Breakpoints for GdbServerSession<'_> {
    fn support_sw_breakpoint(&mut self) -> Option<SwBreakpointOps<'_, Self>> {
        Some(self)
    }
}

impl SwBreakpoint for GdbServerSession<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let mut original = [0];
        if self.run.tracee.peek(address, &mut original)? == 0 {
            return Ok(false);
        }
        self.breakpoints.entry(address).or_insert(original[0]);
        self.poke(address, &[INT3]).map_err(TargetError::Fatal)?;
        Ok(true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let Some(original) = self.breakpoints.remove(&address) else { return Ok(false) };
        // The code may have been unmapped since.
        Ok(self.poke(address, &[original]).is_ok())
    }
}

impl Auxv for GdbServerSession<'_> {
    /// Reads the auxiliary vector, from which gdb learns where the program and its libraries were loaded.
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        let vector = std::fs::read(format!("/proc/{}/auxv", self.run.tracee.pid()))?;
        // The vDSO is gone, though the kernel's own copy of the vector still names it.
        let entries =
            vector.as_chunks::<16>().0.iter().filter(|entry| !entry.starts_with(&libc::AT_SYSINFO_EHDR.to_ne_bytes()));
        Ok(read_part(&entries.flatten().copied().collect::<Vec<_>>(), offset, length, buffer)?)
    }
}

impl ExecFile for GdbServerSession<'_> {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let path = sandbox::inner_path(&std::fs::read_link(format!("/proc/{}/exe", self.run.tracee.pid()))?);
        Ok(read_part(path.as_os_str().as_bytes(), offset, length, buffer)?)
    }
}
