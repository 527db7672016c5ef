//! The fault that the `call` model injects: a function returns at once with a given value.

use anyhow::{Result, bail};
use linux::tracee::{Tracee, TraceeStop};
use serde::{Deserialize, Serialize};
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::{DecodedX86Instruction, RegisterId, RegisterOrMemoryWord};

const INT3: u8 = 0xcc;
/// The error indicator in the first word of a `FILE`. It is the same bit in glibc and in musl.
const STREAM_ERROR_FLAG: u64 = 0x20;

/// The value that a faulted function returns: an integer or pointer in `rax`, or a double in `xmm0`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum InjectedReturnValue {
    Integer(i64),
    /// The IEEE 754 bits of a double.
    Real(u64),
}

/// Where a function that is being entered has the pointer to its `FILE`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StreamLocation {
    /// In the argument with this index.
    Argument(usize),
    /// In the global variable at this address.
    Variable(u64),
}

impl StreamLocation {
    /// Returns the stream's address, in a tracee that is at the function's first instruction.
    pub(crate) fn address(self, tracee: &Tracee) -> Result<u64> {
        let registers = tracee.registers;
        Ok(match self {
            Self::Argument(index) => [registers.rdi, registers.rsi, registers.rdx, registers.rcx, registers.r8][index],
            Self::Variable(address) => tracee.read_words::<1>(address)?[0],
        })
    }

    /// Sets the stream's error indicator. An invalid pointer, such as the null one of `fflush(NULL)`, has none to set.
    fn set_error_indicator(self, tracee: &mut Tracee) -> Result<()> {
        let stream = self.address(tracee)?;
        let Ok([flags]) = tracee.read_words(stream) else { return Ok(()) };
        Ok(tracee.poke(stream, &(flags | STREAM_ERROR_FLAG).to_ne_bytes())?)
    }
}

/// A fault that makes a function return a given value without executing its body.
#[derive(Clone, Serialize, Deserialize)]
pub struct FunctionReturnFault {
    /// The address of the function's first instruction.
    pub(crate) address: u64,
    pub(crate) value: InjectedReturnValue,
    /// The value to store in `errno`, and the address of `__errno_location`, which tells where to store it.
    pub(crate) errno: Option<(i32, u64)>,
    /// The stream whose error indicator the failure sets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stream: Option<StreamLocation>,
    /// Whether every later call of the function fails too.
    pub(crate) lasts: bool,
}

impl FunctionReturnFault {
    /// Makes a tracee that is at the function's first instruction return to the caller. Returns false if the return
    /// address cannot be read.
    fn force_return(&self, tracee: &mut Tracee) -> Result<bool> {
        let Ok([return_address]) = tracee.read_words(tracee.registers.rsp) else { return Ok(false) };
        if let Some((errno, function)) = self.errno
            && let Some(errno_address) = locate_errno(tracee, function)?
        {
            // If the thread's storage is not writable, the program has no `errno` to set, but the call still fails.
            let _ = tracee.write(errno_address, &errno.to_ne_bytes());
        }
        if let Some(stream) = self.stream {
            stream.set_error_indicator(tracee)?;
        }
        tracee.registers.rip = return_address;
        tracee.registers.rsp += 8;
        let (storage, bits) = match self.value {
            InjectedReturnValue::Integer(number) => (RegisterId::General(0), number as u64),
            InjectedReturnValue::Real(bits) => (RegisterId::Vector(0), bits),
        };
        RegisterOrMemoryWord::Register(storage, 0).modify(tracee, |_| bits).map(|_| true)
    }
}

/// Single-steps through `__errno_location` at the address `function`, unseen by the translator, and returns its result.
/// Returns `None` if the thread has no thread-local storage yet, and so no `errno`.
fn locate_errno(tracee: &mut Tracee, function: u64) -> Result<Option<u64>> {
    const MAX_STEPS: usize = 64;
    tracee.while_undisturbed(|tracee| {
        tracee.registers.rip = function;
        for _ in 0..MAX_STEPS {
            if DecodedX86Instruction::decode_next(tracee)?.is_return() {
                return Ok(Some(tracee.registers.rax));
            }
            match tracee.step()? {
                None => {}
                Some(TraceeStop::Signal(libc::SIGSEGV)) => return Ok(None),
                Some(stop) => bail!("cannot set errno: __errno_location stopped with {stop:?}"),
            }
        }
        bail!("cannot set errno: __errno_location does not return")
    })
}

impl InjectionHook for FunctionReturnFault {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        // The run can be at another address only if the program is not deterministic.
        run.effects.applied = run.tracee.registers.rip == self.address && self.force_return(run.tracee)?;
        if !(self.lasts && run.effects.applied) {
            return Ok(FaultHookNextAction::Done);
        }
        run.tracee.poke(self.address, &[INT3])?;
        run.record_memory_write(self.address..self.address + 1)?;
        Ok(FaultHookNextAction::StayArmed)
    }

    fn handle_breakpoint(&mut self, tracee: &mut Tracee) -> Result<bool> {
        Ok(tracee.registers.rip == self.address + 1 && self.force_return(tracee)?)
    }
}
