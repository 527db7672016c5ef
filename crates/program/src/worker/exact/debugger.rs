//! Lets gdb drive a faulted run over its remote protocol. The run stays in the sandbox, and gdb outside.

use super::injector::ExactModeInjector;
use crate::plan::InjectionRequest;
use anyhow::{Error, Result, anyhow, bail};
use gdbstub::common::Signal;
use gdbstub::conn::ConnectionExt;
use gdbstub::stub::run_blocking::{BlockingEventLoop, Event, WaitForStopReasonError};
use gdbstub::stub::{GdbStub, SingleThreadStopReason};
use gdbstub::target::ext::auxv::{Auxv, AuxvOps};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::singlethread::*;
use gdbstub::target::ext::breakpoints::{Breakpoints, BreakpointsOps, SwBreakpoint, SwBreakpointOps};
use gdbstub::target::{Target, TargetError, TargetResult};
use gdbstub_arch::x86::X86_64_SSE;
use gdbstub_arch::x86::reg::X86_64CoreRegs;
use rustc_hash::FxHashMap;
use std::io;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramTermination};
use translator::{Translator, TranslatorStopCondition};

type GdbStopReason = SingleThreadStopReason<u64>;

/// gdb's order of the general registers, as numbers in the instruction encoding.
const GDB_REGISTER_ORDER: [usize; 16] = [0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
const INT3: u8 = 0xcc;
/// The number of instructions between two checks for Ctrl-C.
const INTERRUPT_POLL_INSTRUCTIONS: u64 = 50_000_000;

/// A faulted run that gdb controls through its remote serial protocol.
struct GdbServerSession<'a> {
    translator: &'a mut Translator,
    run: ExactModeRun,
    stepping: bool,
    /// A stop that injecting the fault caused before gdb connected. It is reported when gdb first continues.
    first_stop: Option<GdbStopReason>,
    /// The signal that ends the run. gdb sees it as a stop first, and as the termination when it continues.
    fatal_signal: Option<Signal>,
    /// The address of each breakpoint, with the byte that its `int3` replaces.
    breakpoints: FxHashMap<u64, u8>,
}

/// Injects a fault, and serves one gdb connection on the listening socket that is the worker's stdout.
pub fn serve(injector: &mut ExactModeInjector, request: &InjectionRequest) -> Result<()> {
    let listener = UnixListener::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut run, resolved) = injector
        .advance_to_fault(request)?
        .or_else(|missed| bail!("fault {} was not injected: {}", request.id, missed.row.fault))?;
    injector.arm(&mut run, &resolved)?;
    let mut session = GdbServerSession {
        translator: &mut injector.translators[request.model],
        run,
        stepping: false,
        first_stop: None,
        fatal_signal: None,
        breakpoints: FxHashMap::default(),
    };
    // Running for no instructions applies the part of the fault that precedes the next instruction.
    session.first_stop = session.run_for(0)?;
    match GdbStub::new(GdbStubSocket { socket: listener.accept()?.0, unsent: Vec::new(), peeked: None })
        .run_blocking::<GdbServerSession>(&mut session)
    {
        Err(error) if error.is_target_error() => {
            Err(error.into_target_error().unwrap_or(anyhow!("the debugger failed")))
        }
        // A broken connection only means that gdb has gone.
        _ => Ok(()),
    }
}

/// Converts a Linux signal number to gdb's numbering, which agrees only for the oldest signals.
fn gdb_signal(number: i32) -> Signal {
    match number {
        libc::SIGBUS => Signal::SIGBUS,
        libc::SIGUSR1 => Signal::SIGUSR1,
        libc::SIGUSR2 => Signal::SIGUSR2,
        1..=15 => Signal(number as u8),
        _ => Signal::UNKNOWN,
    }
}

impl GdbServerSession<'_> {
    /// Executes up to this many instructions. Returns `None` if there is no stop to report to gdb.
    fn run_for(&mut self, instructions: u64) -> Result<Option<GdbStopReason>> {
        if let Some(reason) = self.first_stop.take().or(self.fatal_signal.map(GdbStopReason::Terminated)) {
            return Ok(Some(reason));
        }
        let until = TranslatorStopCondition::instructions(self.run.instructions() + instructions);
        let ExactRunStopReason::Ended(termination) = self.run.advance(self.translator, until)? else {
            return Ok(self.stepping.then_some(GdbStopReason::DoneStep));
        };
        let rip = &mut self.run.tracee.registers.rip;
        Ok(Some(match termination {
            ProgramTermination::Signal { number: libc::SIGTRAP, .. }
                if self.breakpoints.contains_key(&rip.wrapping_sub(1)) =>
            {
                *rip -= 1;
                GdbStopReason::SwBreak(())
            }
            ProgramTermination::Exit(status) => GdbStopReason::Exited(status),
            ProgramTermination::Signal { number, .. } => {
                GdbStopReason::Signal(*self.fatal_signal.insert(gdb_signal(number)))
            }
            ProgramTermination::Hang(_) | ProgramTermination::Unsupported(_) | ProgramTermination::Spins => {
                GdbStopReason::Terminated(Signal::SIGKILL)
            }
        }))
    }

    /// Writes to the run's memory, and tells the translator, since the bytes may be code.
    fn poke(&mut self, address: u64, bytes: &[u8]) -> TargetResult<(), Self> {
        self.run.tracee.poke(address, bytes)?;
        self.run
            .fault_target(self.translator)
            .record_memory_write(address..address + bytes.len() as u64)
            .map_err(TargetError::Fatal)
    }
}

/// The socket to gdb. It replaces gdbstub's own Unix socket connection, which cannot peek, as Ctrl-C requires.
struct GdbStubSocket {
    socket: UnixStream,
    unsent: Vec<u8>,
    peeked: Option<u8>,
}

impl gdbstub::conn::Connection for GdbStubSocket {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.unsent.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Write::write_all(&mut self.socket, &std::mem::take(&mut self.unsent))
    }
}

impl ConnectionExt for GdbStubSocket {
    fn read(&mut self) -> io::Result<u8> {
        if let Some(byte) = self.peeked.take() {
            return Ok(byte);
        }
        let mut byte = [0];
        self.socket.read_exact(&mut byte)?;
        Ok(byte[0])
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        self.socket.set_nonblocking(true)?;
        let next = ConnectionExt::read(self);
        self.socket.set_nonblocking(false)?;
        self.peeked = match next {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            next => Some(next?),
        };
        Ok(self.peeked)
    }
}

impl BlockingEventLoop for GdbServerSession<'_> {
    type Target = Self;
    type Connection = GdbStubSocket;
    type StopReason = GdbStopReason;

    fn wait_for_stop_reason(
        session: &mut Self,
        connection: &mut GdbStubSocket,
    ) -> Result<Event<GdbStopReason>, WaitForStopReasonError<Error, io::Error>> {
        loop {
            let instructions = if session.stepping { 1 } else { INTERRUPT_POLL_INSTRUCTIONS };
            if let Some(reason) = session.run_for(instructions).map_err(WaitForStopReasonError::Target)? {
                return Ok(Event::TargetStopped(reason));
            }
            if connection.peek().map_err(WaitForStopReasonError::Connection)?.is_some() {
                return connection.read().map(Event::IncomingData).map_err(WaitForStopReasonError::Connection);
            }
        }
    }

    fn on_interrupt(_: &mut Self) -> Result<Option<GdbStopReason>> {
        Ok(Some(GdbStopReason::Signal(Signal::SIGINT)))
    }
}

impl Target for GdbServerSession<'_> {
    type Arch = X86_64_SSE;
    type Error = Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64_SSE, Error> {
        BaseOps::SingleThread(self)
    }

    fn support_breakpoints(&mut self) -> Option<BreakpointsOps<'_, Self>> {
        Some(self)
    }

    fn support_auxv(&mut self) -> Option<AuxvOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadBase for GdbServerSession<'_> {
    fn read_registers(&mut self, gdb_registers: &mut X86_64CoreRegs) -> TargetResult<(), Self> {
        let mut registers = self.run.tracee.registers.normalized();
        let vectors = self.run.tracee.vector_state().map_err(TargetError::Fatal)?;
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

    fn write_registers(&mut self, wanted: &X86_64CoreRegs) -> TargetResult<(), Self> {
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

    fn read_addrs(&mut self, address: u64, bytes: &mut [u8]) -> TargetResult<usize, Self> {
        Some(self.run.tracee.peek(address, bytes)?).filter(|&length| length > 0).ok_or(TargetError::NonFatal)
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8]) -> TargetResult<(), Self> {
        self.poke(address, bytes)
    }

    fn support_resume(&mut self) -> Option<SingleThreadResumeOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadResume for GdbServerSession<'_> {
    fn resume(&mut self, _: Option<Signal>) -> Result<()> {
        self.stepping = false;
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<SingleThreadSingleStepOps<'_, Self>> {
        Some(self)
    }
}

impl SingleThreadSingleStep for GdbServerSession<'_> {
    fn step(&mut self, _: Option<Signal>) -> Result<()> {
        self.stepping = true;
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
        self.read_addrs(address, &mut original)?;
        self.breakpoints.entry(address).or_insert(original[0]);
        self.poke(address, &[INT3]).map(|()| true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, _: usize) -> TargetResult<bool, Self> {
        let Some(original) = self.breakpoints.remove(&address) else { return Ok(false) };
        self.poke(address, &[original])?;
        Ok(true)
    }
}

impl Auxv for GdbServerSession<'_> {
    /// Reads the auxiliary vector, from which gdb learns where the program and its libraries were loaded.
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        let vector = std::fs::read(format!("/proc/{}/auxv", self.run.tracee.pid()))?;
        // The vDSO is gone, though the kernel's own copy of the vector still names it.
        let entries =
            vector.as_chunks::<16>().0.iter().filter(|entry| !entry.starts_with(&libc::AT_SYSINFO_EHDR.to_ne_bytes()));
        let wanted: Vec<u8> = entries.flatten().skip(offset as usize).take(length).copied().collect();
        Ok(Read::read(&mut &wanted[..], buffer)?)
    }
}
