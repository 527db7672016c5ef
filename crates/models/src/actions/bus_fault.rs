//! Applies a fault of the `bus` model to a run.
//!
//! Software cannot reach the real bus, so the run is stepped one instruction at a time. Before each instruction, memory
//! is changed to what the processor would have read, and afterwards to what it would have left there.

use super::flip::corrupt;
use crate::{BusPinKind, ProgramCampaignSpec};
use anyhow::Result;
use linux::tracee::{Tracee, TraceeStop};
use serde::{Deserialize, Serialize};
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::{DecodedX86Instruction, InstructionMemoryAccess, TranslatorStopCondition};

/// The number of instructions after which a bus fault expires, even if too few accesses have used its pin.
const MAX_INSTRUCTIONS: u32 = 1000;

/// A fault on one pin of the memory bus, which lasts for a few accesses.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MemoryBusPinFault {
    pub(crate) pin: BusPinKind,
    /// The mask of the faulty data or address lines. It is 0 for a control pin.
    pub(crate) lines: u64,
    /// The number of accesses that the fault has yet to corrupt.
    pub(crate) accesses: u32,
}

/// The hook that applies a bus pin fault to a run, one instruction at a time.
#[derive(Clone)]
pub struct MemoryBusFaultHook {
    fault: MemoryBusPinFault,
    stuck_at: Option<bool>,
    /// The number of instructions at which the fault has been active.
    instructions: u32,
    /// The corrupted accesses of the current instruction, each with the bytes that memory held before it.
    affected_transfers: Vec<(InstructionMemoryAccess, Vec<u8>)>,
    /// The latest access that the fault did not affect. Its data becomes `bus_data` once the instruction has run.
    previous_transfer: Option<InstructionMemoryAccess>,
    /// The data that is left on the bus, which a stale read returns.
    bus_data: Vec<u8>,
}

fn read_bytes(tracee: &Tracee, address: u64, size: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size];
    tracee.read(address, &mut bytes).ok().map(|()| bytes)
}

/// Replaces `old` with `new` in memory, and returns whether that changed anything. A mapping that is shared and
/// read-only cannot be changed.
fn overwrite_memory(tracee: &mut Tracee, address: u64, old: &[u8], new: &[u8]) -> bool {
    old != new && tracee.poke(address, new).is_ok()
}

/// Joins the lower half of `transferred` to the upper half of `kept`.
fn splice_lower_half(transferred: &[u8], kept: &[u8]) -> Vec<u8> {
    let length = transferred.len().div_ceil(2);
    [&transferred[..length], &kept[length..]].concat()
}

impl MemoryBusFaultHook {
    pub fn new(fault: MemoryBusPinFault, spec: &ProgramCampaignSpec) -> Self {
        Self {
            fault,
            stuck_at: spec.bits.stuck_at,
            instructions: 0,
            affected_transfers: Vec::new(),
            previous_transfer: None,
            bus_data: Vec::new(),
        }
    }

    /// Applies the faulty data lines to the bytes of an access. An access that is narrower than the bus is repeated
    /// across it, and so meets every line.
    fn corrupt_data(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for (lane, lines) in self.fault.lines.to_le_bytes().into_iter().enumerate() {
            let index = lane % bytes.len();
            bytes[index] = corrupt(bytes[index].into(), lines.into(), self.stuck_at) as u8;
        }
        bytes
    }

    fn corrupt_address(&self, transfer: InstructionMemoryAccess) -> u64 {
        corrupt(transfer.address, self.fault.lines, self.stuck_at)
    }

    fn affects(&self, transfer: InstructionMemoryAccess) -> bool {
        self.fault.accesses > 0
            && match self.fault.pin {
                BusPinKind::LostWrite => transfer.writes,
                BusPinKind::StaleRead => transfer.reads && !self.bus_data.is_empty(),
                _ => true,
            }
    }

    /// Puts into memory what the processor would read with the faulty pin. Returns the signal stop if a corrupted
    /// address is not accessible.
    fn before_transfer(
        &mut self,
        transfer: InstructionMemoryAccess,
        run: &mut ExactRunInjectionContext,
    ) -> Result<Option<TraceeStop>> {
        let InstructionMemoryAccess { address, size, reads, writes } = transfer;
        let Some(old) = read_bytes(run.tracee, address, size) else { return Ok(None) };
        self.fault.accesses -= 1;
        let seen = match self.fault.pin {
            BusPinKind::Address => {
                let wrong_address = self.corrupt_address(transfer);
                for byte in [wrong_address, wrong_address + size as u64 - 1] {
                    if let Some(stop) = run.tracee.probe_access(byte, writes)? {
                        return Ok(Some(stop));
                    }
                }
                read_bytes(run.tracee, wrong_address, size).unwrap_or(old.clone())
            }
            BusPinKind::Data | BusPinKind::Fetch => self.corrupt_data(&old),
            BusPinKind::StaleRead => self.bus_data.iter().copied().cycle().take(size).collect(),
            BusPinKind::Width => splice_lower_half(&old, &vec![0; size]),
            BusPinKind::LostWrite => old.clone(),
        };
        run.effects.applied |= reads && overwrite_memory(run.tracee, address, &old, &seen);
        self.affected_transfers.push((transfer, old));
        Ok(None)
    }

    /// Puts into memory what the access would have left there with the faulty pin. `old` is the content before the
    /// access.
    fn after_transfer(&self, transfer: InstructionMemoryAccess, old: Vec<u8>, run: &mut ExactRunInjectionContext) {
        let mut current = vec![0; transfer.size];
        if !run.tracee.peek(transfer.address, &mut current).is_ok_and(|length| length == current.len()) {
            return;
        }
        let final_bytes = match self.fault.pin {
            _ if !transfer.writes => old,
            BusPinKind::Address if self.corrupt_address(transfer) != transfer.address => {
                let wrong_address = self.corrupt_address(transfer);
                run.effects.applied |= overwrite_memory(run.tracee, transfer.address, &current, &old);
                let overwritten = read_bytes(run.tracee, wrong_address, current.len()).unwrap_or_default();
                run.effects.applied |= overwrite_memory(run.tracee, wrong_address, &overwritten, &current);
                return;
            }
            BusPinKind::Data if !transfer.reads => self.corrupt_data(&current),
            BusPinKind::LostWrite => old,
            BusPinKind::Width => splice_lower_half(&current, &old),
            _ => return,
        };
        run.effects.applied |=
            overwrite_memory(run.tracee, transfer.address, &current, &final_bytes) && transfer.writes;
    }

    fn finish_instruction(&mut self, run: &mut ExactRunInjectionContext) {
        // A read that was stale has put nothing new on the bus.
        if let Some(InstructionMemoryAccess { address, size, .. }) = self.previous_transfer.take() {
            self.bus_data = read_bytes(run.tracee, address, size).unwrap_or_default();
        }
        while let Some((transfer, old)) = self.affected_transfers.pop() {
            self.after_transfer(transfer, old, run);
        }
    }
}

impl InjectionHook for MemoryBusFaultHook {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        self.finish_instruction(run);
        self.instructions += 1;
        run.effects.reached = true;
        if self.fault.accesses == 0 || self.instructions > MAX_INSTRUCTIONS {
            return Ok(FaultHookNextAction::Done);
        }
        let instruction = DecodedX86Instruction::decode_next(run.tracee)?;
        let is_fetch_fault = self.fault.pin == BusPinKind::Fetch;
        let fetch = InstructionMemoryAccess {
            address: run.tracee.registers.rip,
            size: instruction.size().max(1),
            reads: true,
            writes: false,
        };
        for transfer in if is_fetch_fault { vec![fetch] } else { instruction.transfers(run.tracee.registers) } {
            if !self.affects(transfer) {
                self.previous_transfer = Some(transfer);
            } else if let Some(stop) = self.before_transfer(transfer, run)? {
                // The instruction is not executed, so nothing is written.
                for (affected, _) in &mut self.affected_transfers {
                    affected.writes = false;
                }
                self.finish_instruction(run);
                run.effects.applied = true;
                return Ok(FaultHookNextAction::HandleStop(stop));
            }
        }
        Ok(FaultHookNextAction::TriggerAgain(TranslatorStopCondition {
            single_step: is_fetch_fault,
            ..TranslatorStopCondition::instructions(run.instructions() + 1)
        }))
    }
}
