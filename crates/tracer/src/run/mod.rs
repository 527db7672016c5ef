//! One process of the program, from its start or its fork to its end.

mod convergence;
mod fault;
mod files;
mod fork;
mod image;
mod launch;
mod signals;
mod termination;

pub use convergence::MemoryDiff;
pub use fault::{ExactFaultHook, FaultContinuation, FaultEffects};
pub use files::RunFiles;
pub use fork::UnforkableError;
pub use image::make_image_deterministic;
pub use launch::ProgramLauncher;
pub use termination::{HangReason, Termination};

use crate::kernel::{self, CpuLevel, GoldenAccessLog, SyscallDisposition, TracedSyscall, VirtualKernel};
use anyhow::{Result, bail};
use fork::ForkSharing;
use linux::tracee::{SyscallBlockedError, Tracee, TraceeStop};
use translator::{
    DecodedInstruction, EmulatedInstruction, StopCondition, Translator, TranslatorEvent, TranslatorState,
};

/// The clock stops at least this often, in instructions, so that limits on time are looked at.
const SLICE_INSTRUCTIONS: u64 = 1 << 27;
/// A faulted run that has stepped through this much generated code would take hours to reach its budget.
const MAX_GENERATED_INSTRUCTIONS: u64 = 100_000;

pub struct ExactRun {
    pub tracee: Tracee,
    pub translator_state: TranslatorState,
    pub files: RunFiles,
    /// Only a golden run keeps one.
    pub access_log: Option<GoldenAccessLog>,
    /// The traced calls, trapped instructions and signals so far: few instructions, but slow.
    pub stops: u64,
    pub max_stops: u64,
    /// How many handlers it has entered.
    pub signals_handled: u64,
    /// Where the stack pointer was at the start. The arguments and the environment lie above.
    pub stack_base: u64,
    /// How many programs the process has loaded.
    pub exec_count: u64,
    /// Some of its instructions were taken over from the golden run.
    pub fast_forwarded: bool,
    pub effects: FaultEffects,
    pub kernel: VirtualKernel,
    fault: Option<Box<dyn ExactFaultHook>>,
    /// When the fault acts next.
    next_trigger: Option<StopCondition>,
    sharing: ForkSharing,
    is_native: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdvanceOutcome {
    Reached,
    BeforeSyscall,
    Ended(Termination),
}

impl ExactRun {
    pub fn instructions(&self) -> u64 {
        self.translator_state.count.instructions
    }

    /// Runs under the clock.
    pub fn advance(&mut self, translator: &mut Translator, until: StopCondition) -> Result<AdvanceOutcome> {
        self.advance_unless(translator, until, |_| false)
    }

    fn advance_unless(
        &mut self,
        translator: &mut Translator,
        until: StopCondition,
        is_far_enough: fn(&Self) -> bool,
    ) -> Result<AdvanceOutcome> {
        while !is_far_enough(self) {
            let wake = self.next_trigger.unwrap_or(StopCondition::END);
            let slice = StopCondition {
                instructions: until.instructions.min(wake.instructions).min(self.instructions() + SLICE_INSTRUCTIONS),
                site: until.site.min(wake.site),
                before_syscall: until.before_syscall || self.sharing == ForkSharing::Everything,
                before_sync_point: until.before_sync_point,
                single_step: wake.single_step,
            };
            let termination = match translator.run(&mut self.tracee, &mut self.translator_state, slice)? {
                TranslatorEvent::Reached => {
                    let at_site = self.instructions() < slice.instructions;
                    if self.instructions() >= wake.instructions || (at_site && slice.site == wake.site) {
                        self.trigger_fault(translator)?
                    } else if at_site || self.instructions() >= until.instructions {
                        break;
                    } else {
                        None
                    }
                }
                TranslatorEvent::BeforeSyscall if until.before_syscall => return Ok(AdvanceOutcome::BeforeSyscall),
                TranslatorEvent::BeforeSyscall => self.unshare_descriptors().map(|()| None)?,
                TranslatorEvent::Emulate(emulated) => self.emulate_instruction(emulated).map(|()| None)?,
                TranslatorEvent::Xgetbv => {
                    self.tracee.registers.rax &= self.kernel.cpu_level().map_or(u32::MAX, CpuLevel::xcr0) as u64;
                    None
                }
                TranslatorEvent::SteppingGeneratedCode if self.access_log.is_some() => {
                    Some(Termination::Unsupported("generated code"))
                }
                TranslatorEvent::SteppingGeneratedCode => (self.translator_state.generated_instructions
                    >= MAX_GENERATED_INSTRUCTIONS)
                    .then_some(Termination::Hang(HangReason::Instructions)),
                TranslatorEvent::Stopped(stop) => self.handle_stop(stop, translator)?,
            };
            if let Some(termination) = self.check_limits(termination)? {
                return Ok(AdvanceOutcome::Ended(termination));
            }
        }
        Ok(AdvanceOutcome::Reached)
    }

    /// Executes the system call or the landmark that it stands before.
    pub fn step_over(&mut self, translator: &mut Translator) -> Result<AdvanceOutcome> {
        self.advance(translator, StopCondition::instructions(self.instructions() + 1))
    }

    /// Runs under the clock to the end. It is a hang to reach `budget` instructions.
    pub fn finish_translated(&mut self, translator: &mut Translator, budget: u64) -> Result<Termination> {
        Ok(match self.advance(translator, StopCondition::instructions(budget))? {
            AdvanceOutcome::Ended(termination) => termination,
            _ => Termination::Hang(HangReason::Instructions),
        })
    }

    /// Runs at full speed to the end. Instructions are no longer counted.
    pub fn finish_natively(&mut self, translator: &mut Translator) -> Result<Termination> {
        self.unshare_descriptors()?;
        self.switch_to_native()?;
        loop {
            let stop = self.tracee.resume()?;
            let termination = self.handle_stop(stop, translator)?;
            if let Some(termination) = self.check_limits(termination)? {
                return Ok(termination);
            }
        }
    }

    fn check_limits(&self, termination: Option<Termination>) -> Result<Option<Termination>> {
        Ok(match termination {
            None if self.stops > self.max_stops => Some(Termination::Hang(HangReason::Syscalls)),
            None if self.tracee.watchdog.is_overdue(self.tracee.pid())? => Some(Termination::Hang(HangReason::Time)),
            termination => termination,
        })
    }

    fn emulate_instruction(&mut self, emulated: EmulatedInstruction) -> Result<()> {
        // Where the processor can't trap `cpuid`, only the clock sees it.
        self.stops += u64::from(emulated != EmulatedInstruction::Cpuid);
        self.tracee.registers.rip = DecodedInstruction::decode_next(&self.tracee)?.next_address();
        self.kernel.emulate_instruction(emulated, &mut self.tracee);
        Ok(())
    }

    /// Does what a stop asks for, and leaves the process ready to go on unless it has ended.
    fn handle_stop(&mut self, stop: TraceeStop, translator: &mut Translator) -> Result<Option<Termination>> {
        self.kernel.sync_alarm(&mut self.tracee);
        match stop {
            TraceeStop::SyscallEntry { foreign: true } => {
                self.set_syscall_result(-i64::from(libc::ENOSYS));
                self.stops += 1;
                Ok(None)
            }
            TraceeStop::SyscallEntry { foreign: false } => match self.handle_syscall(translator) {
                Err(error) if error.is::<SyscallBlockedError>() => Ok(Some(Termination::Hang(HangReason::Blocked))),
                served => served,
            },
            TraceeStop::SyscallExit | TraceeStop::Paused => self.deliver_pending_signal(translator),
            TraceeStop::Exec => match self.tracee.finish_syscall()? {
                TraceeStop::SyscallExit => self.prepare_image(translator).map(|()| None),
                other => bail!("exec ended with {other:?}"),
            },
            TraceeStop::Signal(signal) => self.handle_signal(signal, translator),
            TraceeStop::Killed(number) => Ok(Some(Termination::Signal { number, code: libc::SI_KERNEL })),
            TraceeStop::Blocked => Ok(Some(Termination::Hang(HangReason::Blocked))),
            TraceeStop::LimitExceeded => Ok(Some(Termination::Hang(HangReason::Time))),
        }
    }

    fn handle_syscall(&mut self, translator: &mut Translator) -> Result<Option<Termination>> {
        let (number, arguments) = (self.tracee.registers.syscall_number(), self.tracee.registers.syscall_arguments());
        if let Some(result) = self.fault.as_mut().map_or(Ok(None), |fault| fault.intercept_syscall(&mut self.tracee))? {
            self.stops += 1;
            self.set_syscall_result(result);
            return Ok(None);
        }
        // Some of these stop only under the clock, and a run must be judged the same without it.
        self.stops += u64::from(!matches!(number, libc::SYS_rt_sigreturn | libc::SYS_mmap));
        if kernel::changes_files(number, &arguments) {
            self.unshare_tree()?;
        }
        let (kernel, tracee, access_log) = (&mut self.kernel, &mut self.tracee, self.access_log.as_mut());
        match (TracedSyscall { kernel, tracee, tree: &self.files.tree, access_log, number, arguments }).handle()? {
            SyscallDisposition::Returns(value) => self.set_syscall_result(value),
            SyscallDisposition::Signalled(value) => {
                self.set_syscall_result(value);
                return self.deliver_pending_signal(translator);
            }
            SyscallDisposition::Remapped { value, range, executable } => {
                self.set_syscall_result(value);
                translator.remap(&self.tracee, &mut self.translator_state, range, executable)?;
            }
            SyscallDisposition::PassThrough | SyscallDisposition::PassThroughWith(_) => {
                let stop = self.tracee.finish_syscall()?;
                return self.handle_stop(stop, translator);
            }
            SyscallDisposition::Terminates(termination) => return Ok(Some(termination)),
        }
        Ok(None)
    }

    fn set_syscall_result(&mut self, value: i64) {
        self.tracee.skip_syscall();
        self.tracee.registers.rax = value as u64;
    }
}
