//! The fault that the `call` model injects: a function returns at once with a given value.

use anyhow::Result;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::{DecodedX86Instruction, RegisterId, RegisterOrMemoryWord};

const INT3: u8 = 0xcc;

/// The value that a faulted function returns: an integer or pointer in `rax`, or a double in `xmm0`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum InjectedReturnValue {
    Integer(i64),
    /// The IEEE 754 bits of a double.
    Real(u64),
}

/// A fault that makes a function return a given value without executing its body.
#[derive(Clone, Serialize, Deserialize)]
pub struct FunctionReturnFault {
    /// The address of the function's first instruction.
    pub(crate) address: u64,
    pub(crate) value: InjectedReturnValue,
    /// The value to store in `errno`, and the address of `__errno_location`, which tells where to store it.
    pub(crate) errno: Option<(i32, u64)>,
    /// Whether every later call of the function fails too.
    pub(crate) lasts: bool,
}

impl FunctionReturnFault {
    /// Makes a tracee that is at the function's first instruction return to the caller. Returns false if the return
    /// address cannot be read.
    fn force_return(&self, tracee: &mut Tracee) -> Result<bool> {
        let Ok([return_address]) = tracee.read_words(tracee.registers.rsp) else { return Ok(false) };
        if let Some((errno, function)) = self.errno
            && let Some(errno_address) = call_in_tracee(tracee, function)?
        {
            // If the thread's storage is not writable, the program has no `errno` to set, but the call still fails.
            let _ = tracee.write(errno_address, &errno.to_ne_bytes());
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

/// Single-steps through a function of a few instructions and returns its result. The registers are restored, and the
/// translator does not count the instructions.
fn call_in_tracee(tracee: &mut Tracee, function: u64) -> Result<Option<u64>> {
    const MAX_STEPS: usize = 16;
    tracee.skip_syscall();
    let saved = tracee.registers;
    let mut result = None;
    tracee.registers.rip = function;
    for _ in 0..MAX_STEPS {
        result = DecodedX86Instruction::decode_next(tracee)?.is_return().then_some(tracee.registers.rax);
        if result.is_some() || tracee.step()?.is_some() {
            break;
        }
    }
    tracee.registers = saved;
    Ok(result)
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
