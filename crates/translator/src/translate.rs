//! Copies a trace of the program's code so that it runs in the cache.
//!
//! A trace has one entry and follows the likely path: through direct jumps and calls, round backward branches and
//! past forward ones. Tight loops are thereby unrolled, and the counter is charged once for many rounds.

use crate::counter::TraceCost;
use crate::emit::{CodeBuffer, JumpFixup, RCX};
use crate::instruction::{self, DecodedInstruction};
use crate::regions::CodeRegion;
use crate::{access_tracking, layout};
use anyhow::Result;
use iced_x86::{
    Code as Opcode, ConditionCode, Encoder, FlowControl, InstructionInfoFactory, MemoryOperand, Mnemonic, OpKind,
    Register,
};
use indexmap::IndexSet;
use linux::tracee::Tracee;

/// Past this length a trace ends at its next taken branch, where other traces are likely to start too.
const SOFT_MAX_TRACE_LENGTH: u8 = 32;

/// A way out of a trace.
#[derive(Clone, Copy, Debug)]
pub struct TraceExit {
    pub kind: TraceExitKind,
    /// Where the program goes on; for an indirect branch, the branch itself.
    pub pc: u64,
    /// How many of the trace's instructions have been executed.
    pub executed: u8,
}

#[derive(Clone, Copy, Debug)]
pub enum TraceExitKind {
    Direct {
        jump: JumpFixup,
    },
    Indirect {
        stack_change: i32,
    },
    /// The trace was charged, but would pass the limit.
    Expired,
    BeforeSyscall,
}

/// A place in a trace where a signal or a traced call can stop the process.
#[derive(Clone, Copy)]
pub struct TraceStopPoint {
    /// From the start of the trace's code.
    pub code_offset: u16,
    /// From the start of the region.
    pub native_offset: u32,
    pub executed: u8,
    pub fixup: RegisterFixup,
}

/// How the registers at a [`Position`] differ from the native ones.
#[derive(Clone, Copy)]
pub enum RegisterFixup {
    Nothing,
    /// This register is spilled.
    Restore(u8),
    /// `syscall` has put an address of the cache in `rcx`.
    ReturnAddress,
    /// Stuck memory is being forced, with `rax` and `rcx` spilled.
    StuckMemory,
}

pub struct TranslatedTrace {
    pub code: CodeBuffer,
    pub weights: TraceCost,
    pub exits: Vec<TraceExit>,
    pub positions: Vec<TraceStopPoint>,
    /// The address of the [`ExitKind::Expired`] stub.
    pub expired_stub: u64,
    /// The tracer has to note what its first instruction touches.
    pub needs_tracer: bool,
}

/// Where a translation goes, and what it may refer to.
pub struct TracePlacement<'a> {
    pub address: u64,
    pub first_exit: u32,
    pub trap_stub: u64,
    pub instrumentation: &'a mut InstrumentationOptions,
}

/// What translations do besides counting instructions.
#[derive(Default)]
pub struct InstrumentationOptions {
    pub hash_path: bool,
    /// While touches are noted, the branches in the order of their counts.
    pub counted_branches: Option<IndexSet<u64>>,
    pub sync_points: Vec<SyncPoint>,
}

/// A branch at which a run can be stopped, on about one pass in 2^`rarity`. Its registers alone decide on which.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyncPoint {
    pub branch: u64,
    pub sampling_bits: u8,
}

/// Translates at most `longest` instructions from `start`. `None` if the first has to be stepped.
pub fn translate(
    tracee: &Tracee,
    region: &CodeRegion,
    start: u64,
    max_length: u8,
    placement: TracePlacement,
) -> Result<Option<TranslatedTrace>> {
    let translation = TranslatedTrace {
        code: CodeBuffer::new(placement.address),
        weights: TraceCost::default(),
        exits: Vec::new(),
        positions: Vec::new(),
        expired_stub: 0,
        needs_tracer: false,
    };
    let mut builder = TraceBuilder {
        region,
        placement: place,
        out: translation,
        stubs: Vec::new(),
        literals: Vec::new(),
        factory: InstructionInfoFactory::new(),
    };
    builder.add_stop_point(start, 0, RegisterFixup::Nothing);
    let mut fetched = (0, Vec::new());
    let mut next = Some(start);
    while let Some(pc) = next {
        let bytes = fetch(tracee, region, &mut fetched, pc)?;
        let instruction = DecodedInstruction::decode(bytes, pc);
        if builder.out.weights.length == max_length
            || !is_translatable(&instruction)
            || !builder.instrument_accesses(&instruction)?
        {
            builder.exit_to(pc);
            break;
        }
        let is_site = region.is_site(&instruction, &mut builder.factory);
        builder.out.weights.push(is_site);
        builder.force_stuck_word(&instruction);
        next = builder.translate_instruction(&instruction.0, &bytes[..instruction.0.len()])?;
        if let Some(target) =
            next.filter(|&target| target != instruction.next_address() && builder.length() >= SOFT_MAX_TRACE_LENGTH)
        {
            builder.exit_to(target);
            break;
        }
    }
    Ok((builder.length() > 0).then(|| builder.finish(start)))
}

/// The region's bytes from `pc`, enough for one instruction.
fn fetch<'a>(
    tracee: &Tracee,
    region: &CodeRegion,
    (start, bytes): &'a mut (u64, Vec<u8>),
    pc: u64,
) -> Result<&'a [u8]> {
    if !region.range.contains(&pc) {
        return Ok(&[]);
    }
    if pc < *start || pc + instruction::MAX_INSTRUCTION_BYTES as u64 > *start + bytes.len() as u64 {
        *start = pc;
        bytes.resize((region.range.end - pc).min(512) as usize, 0);
        let length = tracee.peek(pc, bytes)?;
        bytes.truncate(length);
    }
    Ok(&bytes[(pc - *start) as usize..])
}

fn is_translatable(instruction: &DecodedInstruction) -> bool {
    let inner = &instruction.0;
    let near = inner.op0_kind() == OpKind::NearBranch64;
    inner.memory_base() != Register::EIP
        && match inner.flow_control() {
            // `popf` can set the trap flag.
            FlowControl::Next => {
                instruction.as_emulated().is_none()
                    && !matches!(inner.mnemonic(), Mnemonic::Popfq | Mnemonic::Popf | Mnemonic::Xgetbv)
            }
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => near,
            FlowControl::Call => near || instruction.is_system_call(),
            _ => matches!(inner.code(), Opcode::Jmp_rm64 | Opcode::Call_rm64 | Opcode::Retnq | Opcode::Retnq_imm16),
        }
}

struct TraceBuilder<'a> {
    region: &'a CodeRegion,
    placement: TracePlacement<'a>,
    out: TranslatedTrace,
    /// Jumps to the stubs of exits, by the exit's number.
    stubs: Vec<(JumpFixup, u32)>,
    literals: Vec<(JumpFixup, u64)>,
    factory: InstructionInfoFactory,
}

impl TraceBuilder<'_> {
    /// Instructions so far, the one being copied included.
    fn length(&self) -> u8 {
        self.out.weights.length
    }

    /// False if the instruction has to start a trace of its own for that.
    fn instrument_accesses(&mut self, instruction: &DecodedInstruction) -> Result<bool> {
        if self.placement.instrumentation.counted_branches.is_none() {
            return Ok(true);
        }
        match access_tracking::instrumentable_accesses(instruction, &mut self.factory) {
            Some(all) => {
                all.iter().try_for_each(|used| access_tracking::emit_shadow_marks(&mut self.out.code, used))?
            }
            None if self.length() == 0 => self.out.needs_tracer = true,
            None => return Ok(false),
        }
        Ok(true)
    }

    fn force_stuck_word(&mut self, before: &DecodedInstruction) {
        let Some(kind) = self.region.stuck.filter(|kind| kind.is_read_by(before, &mut self.factory)) else { return };
        let (native_offset, done) = ((before.0.ip() - self.region.range.start) as u32, self.length() - 1);
        kind.emit(&mut self.out.code, |code| {
            let code_offset = code.bytes.len() as u16;
            self.out.positions.push(TraceStopPoint {
                code_offset,
                native_offset,
                executed: done,
                fixup: RegisterFixup::StuckMemory,
            });
        });
    }

    /// Emits one instruction, and returns where the trace goes on.
    fn translate_instruction(&mut self, instruction: &iced_x86::Instruction, bytes: &[u8]) -> Result<Option<u64>> {
        let (pc, next) = (instruction.ip(), instruction.next_ip());
        if instruction.flow_control() != FlowControl::Next {
            self.instrument_branch(pc);
        }
        match instruction.flow_control() {
            FlowControl::Next if instruction.is_ip_rel_memory_operand() => self.relocate(instruction)?,
            FlowControl::Next => {
                self.mark_may_fault(pc, RegisterFixup::Nothing);
                self.out.code.emit(bytes);
            }
            FlowControl::UnconditionalBranch => return Ok(Some(instruction.near_branch64())),
            FlowControl::ConditionalBranch => return Ok(Some(self.branch(instruction, bytes))),
            FlowControl::Call if instruction.mnemonic() == Mnemonic::Syscall => {
                self.system_call(pc, next);
                return Ok(None);
            }
            FlowControl::Call => {
                self.push_return_address(instruction, RegisterFixup::Nothing);
                return Ok(Some(instruction.near_branch64()));
            }
            _ => {
                self.indirect_branch(instruction)?;
                return Ok(None);
            }
        }
        Ok(Some(next))
    }

    fn instrument_branch(&mut self, pc: u64) {
        if let Some(sync_point) =
            self.placement.instrumentation.sync_points.iter().find(|sync_point| sync_point.branch == pc)
        {
            self.stop_if(layout::STOP_AT_SYNC_POINTS, pc, sync_point.sampling_bits);
            self.out.code.load(RCX, layout::SPILL);
        }
        if self.placement.instrumentation.hash_path {
            self.out.code.update_path_hash(pc);
        }
        if let Some(branches) = &mut self.placement.instrumentation.counted_branches {
            let index = branches.insert_full(pc).0 as u64 % layout::MAX_BRANCHES;
            self.out.code.increment(layout::BRANCH_COUNTS + 8 * index);
        }
    }

    /// The cache is out of reach of the program's data, so an operand relative to `rip` goes through a register.
    fn relocate(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let address = instruction.ip_rel_memory_address();
        if instruction.code() == Opcode::Lea_r64_m {
            self.out.code.load_immediate(instruction.op0_register().number() as u8, address);
            return Ok(());
        }
        let used = self.factory.info(instruction).used_registers();
        let free = |&candidate: &Register| used.iter().all(|used| used.register().full_register() != candidate);
        // These need no REX prefix, which an instruction on `ah` could not have.
        let candidates = [Register::RSI, Register::RDI, Register::RBX, Register::RCX, Register::RDX, Register::RAX];
        let borrowed = candidates.into_iter().find(free).unwrap_or(Register::RBP);
        let number = borrowed.number() as u8;
        let mut relocated = *instruction;
        relocated.set_memory_base(borrowed);
        relocated.set_memory_displacement64(0);
        relocated.set_memory_displ_size(0);
        self.out.code.store(layout::SPILL, number);
        self.out.code.load_immediate(number, address);
        self.mark_may_fault(instruction.ip(), RegisterFixup::Restore(number));
        self.encode(&relocated)?;
        self.out.code.load(number, layout::SPILL);
        Ok(())
    }

    /// Leaves the trace on the unlikely side, and returns the likely one.
    fn branch(&mut self, instruction: &iced_x86::Instruction, bytes: &[u8]) -> u64 {
        let (taken, next) = (instruction.near_branch64(), instruction.next_ip());
        if !instruction.is_jcc_short_or_near() {
            // `loop` and `jrcxz` have no long form: hop over a short jump to a long one.
            self.out.code.emit(&bytes[..bytes.len() - 1]);
            self.out.code.emit(&[2, 0xeb, 5]);
            self.exit_to(taken);
            return next;
        }
        let condition = instruction.condition_code() as u8 - ConditionCode::o as u8;
        let (condition, likely, unlikely) =
            if taken <= instruction.ip() { (condition ^ 1, taken, next) } else { (condition, next, taken) };
        let jump = self.out.code.emit_with_fixup(&[0x0f, 0x80 | condition]);
        self.add_exit_stub(jump, TraceExitKind::Direct { jump }, unlikely, self.length());
        likely
    }

    /// Leaves before the instruction at `pc` if the slot is set, and otherwise goes on with `rcx` spilled.
    fn stop_if(&mut self, slot: u64, pc: u64, sampling_bits: u8) {
        let code = &mut self.out.code;
        code.store(layout::SPILL, RCX);
        code.load(RCX, slot);
        let mut skips = vec![code.jump_if_rcx_zero()];
        if sampling_bits > 0 {
            code.sample_registers(sampling_bits);
            let sampled = code.jump_if_rcx_zero();
            skips.push(code.short_jump());
            code.bind_short_jump(sampled);
        }
        code.load(RCX, layout::SPILL);
        let jump = code.jump_with_fixup();
        go_on.into_iter().for_each(|jump| code.bind_short_jump(jump));
        self.add_exit_stub(jump, TraceExitKind::BeforeSyscall, pc, self.length() - 1);
    }

    fn system_call(&mut self, pc: u64, next: u64) {
        self.stop_if(layout::STOP_AT_SYSCALLS, pc, 0);
        self.out.code.emit(&[0x0f, 0x05]);
        self.add_stop_point(next, self.length(), RegisterFixup::ReturnAddress);
        self.out.code.load_immediate(RCX, next);
        self.exit_to(next);
    }

    fn push_return_address(&mut self, call: &iced_x86::Instruction, fixup: RegisterFixup) {
        self.mark_may_fault(call.ip(), fixup);
        let literal = self.out.code.emit_with_fixup(&[0xff, 0x35]); // push [literal]
        self.literals.push((literal, call.next_ip()));
    }

    fn indirect_branch(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let (pc, spilled) = (instruction.ip(), RegisterFixup::Restore(RCX));
        self.out.code.store(layout::SPILL, RCX);
        let mut stack_change = instruction.stack_pointer_increment();
        if instruction.flow_control() == FlowControl::Return {
            self.mark_may_fault(pc, spilled);
            self.out.code.emit(&[0x59]); // pop rcx
            if stack_change != 8 {
                self.out.code.emit(&[0x48, 0x8d, 0xa4, 0x24]); // lea rsp, [rsp + arguments]
                self.out.code.emit(&(stack_change - 8).to_le_bytes());
            }
        } else {
            let load = self.target_load(instruction)?;
            self.mark_may_fault(pc, spilled);
            self.encode(&load)?;
            if instruction.flow_control() == FlowControl::IndirectCall {
                self.push_return_address(instruction, spilled);
                stack_change = -8;
            }
        }
        let exit = self.add_exit(TraceExitKind::Indirect { stack_change }, pc, self.length());
        self.out.code.indirect_lookup(exit);
        Ok(())
    }

    /// `mov rcx, OPERAND` for the operand of an indirect jump or call.
    fn target_load(&mut self, branch: &iced_x86::Instruction) -> Result<iced_x86::Instruction> {
        if branch.op0_kind() == OpKind::Register {
            return Ok(iced_x86::Instruction::with2(Opcode::Mov_r64_rm64, Register::RCX, branch.op0_register())?);
        }
        let mut operand = MemoryOperand::new(
            branch.memory_base(),
            branch.memory_index(),
            branch.memory_index_scale(),
            branch.memory_displacement64() as i64,
            branch.memory_displ_size(),
            false,
            branch.segment_prefix(),
        );
        if branch.is_ip_rel_memory_operand() {
            self.out.code.load_immediate(RCX, branch.ip_rel_memory_address());
            (operand.base, operand.displacement, operand.displ_size) = (Register::RCX, 0, 0);
        }
        Ok(iced_x86::Instruction::with2(Opcode::Mov_r64_rm64, Register::RCX, operand)?)
    }

    fn encode(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let mut encoder = Encoder::new(64);
        encoder.encode(instruction, self.out.code.current_address())?;
        self.out.code.emit(&encoder.take_buffer());
        Ok(())
    }

    /// The code that comes next stands for the instruction at `pc`, which is being copied.
    fn mark_may_fault(&mut self, pc: u64, fixup: RegisterFixup) {
        self.add_stop_point(pc, self.length() - 1, fixup);
    }

    fn add_stop_point(&mut self, pc: u64, executed: u8, fixup: RegisterFixup) {
        let mut code_offset = self.out.code.bytes.len() as u16;
        if self.out.positions.last().is_some_and(|last| last.code_offset == code_offset && last.executed != executed) {
            // A jump at the start of a trace has no code, and a signal there is not the next instruction's fault.
            self.out.code.emit(&[0x90]);
            code_offset += 1;
        }
        self.out.positions.push(TraceStopPoint {
            code_offset,
            native_offset: (pc - self.region.range.start) as u32,
            executed: done,
            fixup: repair,
        });
    }

    fn add_exit(&mut self, kind: TraceExitKind, pc: u64, executed: u8) -> u32 {
        self.out.exits.push(TraceExit { kind, pc, executed: done });
        self.placement.first_exit + self.out.exits.len() as u32 - 1
    }

    fn add_exit_stub(&mut self, jump: JumpFixup, kind: TraceExitKind, pc: u64, executed: u8) {
        let exit = self.add_exit(kind, pc, executed);
        self.stubs.push((jump, exit));
    }

    fn exit_to(&mut self, pc: u64) {
        let jump = self.out.code.jump_with_fixup();
        self.add_exit_stub(jump, TraceExitKind::Direct { jump }, pc, self.length());
    }

    fn finish(mut self, start: u64) -> TranslatedTrace {
        let expired = self.add_exit(TraceExitKind::Expired, start, 0);
        let code = &mut self.out.code;
        let stub = |code: &mut CodeBuffer, exit| {
            let address = code.current_address();
            code.store_exit_id(exit);
            code.jump(self.placement.trap_stub);
            address
        };
        self.out.expired_stub = stub(code, expired);
        for (jump, exit) in self.stubs {
            let address = stub(code, exit);
            code.patch(jump, address);
        }
        code.bytes.resize(code.bytes.len().next_multiple_of(8), 0);
        for (fixup, value) in self.literals {
            code.patch(fixup, code.current_address());
            code.emit(&value.to_le_bytes());
        }
        self.out
    }
}
