//! Runs, steps and stops the process that gdb debugs.

use anyhow::Result;
use gdbstub::common::{Signal, Tid};
use gdbstub::stub::MultiThreadStopReason;
use rustc_hash::FxHashMap;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramTermination, TaskId};
use translator::{Translator, TranslatorStopCondition};

pub type GdbStopReason = MultiThreadStopReason<u64>;

/// The number of instructions between two checks for Ctrl-C.
const INTERRUPT_POLL_INSTRUCTIONS: u64 = 50_000_000;

/// A faulted run that gdb controls through its remote serial protocol. Whenever gdb has control, the current thread
/// belongs to the debugged process.
pub struct GdbServerSession<'a> {
    translator: &'a mut Translator,
    pub run: ExactModeRun,
    /// The address space that the breakpoints are in.
    image: u64,
    /// The thread that gdb has asked to execute one instruction.
    pub stepping: Option<TaskId>,
    /// The stop to report when gdb next resumes, without running. It is one that the fault caused before gdb connected,
    /// or the end of a run that gdb has first been shown as stopped.
    next_stop: Option<GdbStopReason>,
    /// The address of each breakpoint, with the byte that its `int3` replaces.
    pub breakpoints: FxHashMap<u64, u8>,
}

/// Converts a thread's id to gdb's type for it.
pub fn gdb_thread(thread: TaskId) -> Tid {
    Tid::new(thread as usize).expect("no thread has the id 0")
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

impl<'a> GdbServerSession<'a> {
    /// Starts to debug the current process of a run whose fault is armed.
    pub fn new(mut run: ExactModeRun, translator: &'a mut Translator) -> Result<Self> {
        run.debugged_process = Some(run.kernel.tasks.current_process_id());
        let (image, now) = (run.calling_thread().image, run.instructions());
        let mut session =
            Self { translator, run, image, stepping: None, next_stop: None, breakpoints: FxHashMap::default() };
        // Running for no instructions applies the part of the fault that precedes the next instruction.
        if let Some(stop) =
            session.advance(TranslatorStopCondition::instructions(now), ExactModeRun::is_at_switch_point)?
        {
            session.next_stop = Some(stop);
        }
        Ok(session)
    }

    /// Makes the step that gdb has asked for, or else runs until it is time to check for Ctrl-C. Returns the stop to
    /// report, if there is one.
    pub fn run_briefly(&mut self) -> Result<Option<GdbStopReason>> {
        if let Some(stop) = self.next_stop.take() {
            self.next_stop = match stop {
                GdbStopReason::SignalWithThread { signal, .. } => Some(GdbStopReason::Terminated(signal)),
                _ => None,
            };
            return Ok(Some(stop));
        }
        match self.stepping {
            Some(thread) => self.step(thread).map(Some),
            None => self.advance_by(INTERRUPT_POLL_INSTRUCTIONS),
        }
    }

    /// Stops the run as soon as the debugged process has the processor.
    pub fn interrupt(&mut self) -> Result<GdbStopReason> {
        let stop = self.advance(TranslatorStopCondition::END, ExactModeRun::is_in_debugged_process)?;
        Ok(stop.unwrap_or_else(|| self.stopped_by(Signal::SIGINT)))
    }

    /// Runs until `thread` has executed one instruction and has the processor again. If it exits instead, another
    /// thread of its process stops.
    fn step(&mut self, thread: TaskId) -> Result<GdbStopReason> {
        let has_turn = |run: &ExactModeRun| {
            let tasks = &run.kernel.tasks;
            run.is_in_debugged_process() && (tasks.current_thread_id() == thread || tasks.thread(thread).is_none())
        };
        if let Some(stop) = self.advance(TranslatorStopCondition::END, has_turn)? {
            return Ok(stop);
        }
        if let Some(stop) = self.advance_by(1)? {
            return Ok(stop);
        }
        let stop = self.advance(TranslatorStopCondition::END, has_turn)?;
        Ok(stop.unwrap_or_else(|| self.stopped_by(Signal::SIGTRAP)))
    }

    fn advance_by(&mut self, instructions: u64) -> Result<Option<GdbStopReason>> {
        self.advance(TranslatorStopCondition::instructions(self.run.instructions() + instructions), |_| false)
    }

    /// Runs to `until`, or until `is_far_enough` holds. Returns a stop that comes before that, if there is one.
    fn advance(
        &mut self,
        until: TranslatorStopCondition,
        is_far_enough: impl Fn(&ExactModeRun) -> bool,
    ) -> Result<Option<GdbStopReason>> {
        loop {
            let progress = self.run.advance_unless(self.translator, until, &is_far_enough)?;
            let tasks = &self.run.kernel.tasks;
            let is_debugged = self.run.debugged_process == Some(tasks.current_process_id());
            if is_debugged && std::mem::replace(&mut self.image, tasks.current_process().image.id) != self.image {
                self.breakpoints.clear();
            }
            let ExactRunStopReason::Ended(termination) = progress else { return Ok(None) };
            let address = self.run.tracee.registers.rip.wrapping_sub(1);
            let (ProgramTermination::Signal { number: libc::SIGTRAP, .. }, Some(&original)) =
                (termination, self.breakpoints.get(&address))
            else {
                return Ok(Some(self.report_end(termination, is_debugged)));
            };
            self.run.tracee.registers.rip = address;
            if is_debugged {
                return Ok(Some(GdbStopReason::SwBreak(gdb_thread(tasks.current_thread_id()))));
            }
            // A child has inherited the breakpoint.
            self.poke(address, &[original])?;
        }
    }

    /// Shows a crash or a deadlock of the debugged process as a stop first, so that the user can look around.
    fn report_end(&mut self, termination: ProgramTermination, is_debugged: bool) -> GdbStopReason {
        let signal = match termination {
            ProgramTermination::Exit(status) => return GdbStopReason::Exited(status),
            ProgramTermination::Signal { number, .. } => gdb_signal(number),
            ProgramTermination::Hang(_) | ProgramTermination::Unsupported(_) | ProgramTermination::Spins => {
                Signal::SIGKILL
            }
        };
        if !is_debugged || self.run.tracee.has_ended() {
            return GdbStopReason::Terminated(Signal::SIGKILL);
        }
        self.next_stop = Some(GdbStopReason::Terminated(signal));
        self.stopped_by(signal)
    }

    fn stopped_by(&mut self, signal: Signal) -> GdbStopReason {
        GdbStopReason::SignalWithThread { tid: gdb_thread(self.threads()[0]), signal }
    }

    /// Lists the threads of the debugged process. The current one comes first, since gdb starts in the first.
    pub fn threads(&self) -> Vec<TaskId> {
        let tasks = &self.run.kernel.tasks;
        let mut threads: Vec<_> = tasks.threads_of(tasks.current_process_id()).map(|thread| thread.id).collect();
        threads.sort_by_key(|&thread| thread != tasks.current_thread_id());
        threads
    }

    /// Writes to the current process's memory, and tells the translator, since the bytes may be code.
    pub fn poke(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.run.tracee.poke(address, bytes)?;
        self.run.fault_target(self.translator).record_memory_write(address..address + bytes.len() as u64)
    }
}
