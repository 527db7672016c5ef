//! Copies a trace of the program's code so that it runs in the cache.
//!
//! A trace has one entry and follows the likely path: through direct jumps and calls, round backward branches and
//! past forward ones. Tight loops are thereby unrolled, and the counter is charged once for many rounds.

use crate::counter::Weights;
use crate::emit::{Code, Hole, RCX};
use crate::instruction::{self, Instruction};
use crate::regions::Region;
use crate::{layout, touches};
use anyhow::Result;
use iced_x86::{
    Code as Opcode, ConditionCode, Encoder, FlowControl, InstructionInfoFactory, MemoryOperand, Mnemonic, OpKind,
    Register,
};
use indexmap::IndexSet;
use linux::tracee::Tracee;

/// Past this length a trace ends at its next taken branch, where other traces are likely to start too.
const LONG_ENOUGH: u8 = 32;

/// A way out of a trace.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub kind: ExitKind,
    /// Where the program goes on; for an indirect branch, the branch itself.
    pub pc: u64,
    /// How many of the trace's instructions have been executed.
    pub done: u8,
}

#[derive(Clone, Copy, Debug)]
pub enum ExitKind {
    Direct {
        jump: Hole,
    },
    Indirect {
        stack_change: i32,
    },
    /// The trace was charged, but would pass the limit.
    Expired,
    BeforeCall,
}

/// A place in a trace where a signal or a traced call can stop the process.
#[derive(Clone, Copy)]
pub struct Position {
    /// From the start of the trace's code.
    pub code_offset: u16,
    /// From the start of the region.
    pub native_offset: u32,
    pub done: u8,
    pub repair: Repair,
}

/// How the registers at a [`Position`] differ from the native ones.
#[derive(Clone, Copy)]
pub enum Repair {
    Nothing,
    /// This register is spilled.
    Restore(u8),
    /// `syscall` has put an address of the cache in `rcx`.
    ReturnAddress,
    /// Stuck memory is being forced, with `rax` and `rcx` spilled.
    Forcing,
}

pub struct Translation {
    pub code: Code,
    pub weights: Weights,
    pub exits: Vec<Exit>,
    pub positions: Vec<Position>,
    /// The address of the [`ExitKind::Expired`] stub.
    pub expired: u64,
    /// The tracer has to note what its first instruction touches.
    pub is_watched: bool,
}

/// Where a translation goes, and what it may refer to.
pub struct Placement<'a> {
    pub address: u64,
    pub first_exit: u32,
    pub leave: u64,
    pub extras: &'a mut Extras,
}

/// What translations do besides counting instructions.
#[derive(Default)]
pub struct Extras {
    pub signs_paths: bool,
    /// While touches are noted, the branches in the order of their counts.
    pub counted_branches: Option<IndexSet<u64>>,
    pub landmarks: Vec<Landmark>,
}

/// A branch at which a run can be stopped, on about one pass in 2^`rarity`. Its registers alone decide on which.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Landmark {
    pub branch: u64,
    pub rarity: u8,
}

/// Translates at most `longest` instructions from `start`. `None` if the first has to be stepped.
pub fn translate(
    tracee: &Tracee,
    region: &Region,
    start: u64,
    longest: u8,
    place: Placement,
) -> Result<Option<Translation>> {
    let translation = Translation {
        code: Code::at(place.address),
        weights: Weights::default(),
        exits: Vec::new(),
        positions: Vec::new(),
        expired: 0,
        is_watched: false,
    };
    let mut translator = Translator {
        region,
        place,
        out: translation,
        stubs: Vec::new(),
        literals: Vec::new(),
        factory: InstructionInfoFactory::new(),
    };
    translator.mark(start, 0, Repair::Nothing);
    let mut fetched = (0, Vec::new());
    let mut next = Some(start);
    while let Some(pc) = next {
        let bytes = fetch(tracee, region, &mut fetched, pc)?;
        let instruction = Instruction::decode(bytes, pc);
        if translator.out.weights.length == longest
            || !translatable(&instruction)
            || !translator.mark_touches(&instruction)?
        {
            translator.exit_to(pc);
            break;
        }
        let is_site = region.is_site(&instruction, &mut translator.factory);
        translator.out.weights.push(is_site);
        translator.force_stuck_word(&instruction);
        next = translator.copy(&instruction.0, &bytes[..instruction.0.len()])?;
        if let Some(target) = next.filter(|&target| target != instruction.end() && translator.done() >= LONG_ENOUGH) {
            translator.exit_to(target);
            break;
        }
    }
    Ok((translator.done() > 0).then(|| translator.finish(start)))
}

/// The region's bytes from `pc`, enough for one instruction.
fn fetch<'a>(tracee: &Tracee, region: &Region, (start, bytes): &'a mut (u64, Vec<u8>), pc: u64) -> Result<&'a [u8]> {
    if !region.range.contains(&pc) {
        return Ok(&[]);
    }
    if pc < *start || pc + instruction::LONGEST as u64 > *start + bytes.len() as u64 {
        *start = pc;
        bytes.resize((region.range.end - pc).min(512) as usize, 0);
        let length = tracee.peek(pc, bytes)?;
        bytes.truncate(length);
    }
    Ok(&bytes[(pc - *start) as usize..])
}

fn translatable(instruction: &Instruction) -> bool {
    let inner = &instruction.0;
    let near = inner.op0_kind() == OpKind::NearBranch64;
    inner.memory_base() != Register::EIP
        && match inner.flow_control() {
            // `popf` can set the trap flag.
            FlowControl::Next => {
                instruction.query().is_none()
                    && !matches!(inner.mnemonic(), Mnemonic::Popfq | Mnemonic::Popf | Mnemonic::Xgetbv)
            }
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => near,
            FlowControl::Call => near || instruction.is_system_call(),
            _ => matches!(inner.code(), Opcode::Jmp_rm64 | Opcode::Call_rm64 | Opcode::Retnq | Opcode::Retnq_imm16),
        }
}

struct Translator<'a> {
    region: &'a Region,
    place: Placement<'a>,
    out: Translation,
    /// Jumps to the stubs of exits, by the exit's number.
    stubs: Vec<(Hole, u32)>,
    literals: Vec<(Hole, u64)>,
    factory: InstructionInfoFactory,
}

impl Translator<'_> {
    /// Instructions so far, the one being copied included.
    fn done(&self) -> u8 {
        self.out.weights.length
    }

    /// False if the instruction has to start a trace of its own for that.
    fn mark_touches(&mut self, instruction: &Instruction) -> Result<bool> {
        if self.place.extras.counted_branches.is_none() {
            return Ok(true);
        }
        match touches::markable(instruction, &mut self.factory) {
            Some(all) => all.iter().try_for_each(|used| touches::emit_marks(&mut self.out.code, used))?,
            None if self.done() == 0 => self.out.is_watched = true,
            None => return Ok(false),
        }
        Ok(true)
    }

    fn force_stuck_word(&mut self, before: &Instruction) {
        let Some(shape) = self.region.stuck.filter(|shape| shape.is_seen_by(before, &mut self.factory)) else { return };
        let (native_offset, done) = ((before.0.ip() - self.region.range.start) as u32, self.done() - 1);
        shape.emit(&mut self.out.code, |code| {
            let code_offset = code.bytes.len() as u16;
            self.out.positions.push(Position { code_offset, native_offset, done, repair: Repair::Forcing });
        });
    }

    /// Emits one instruction, and returns where the trace goes on.
    fn copy(&mut self, instruction: &iced_x86::Instruction, bytes: &[u8]) -> Result<Option<u64>> {
        let (pc, next) = (instruction.ip(), instruction.next_ip());
        if instruction.flow_control() != FlowControl::Next {
            self.note_branch(pc);
        }
        match instruction.flow_control() {
            FlowControl::Next if instruction.is_ip_rel_memory_operand() => self.relocate(instruction)?,
            FlowControl::Next => {
                self.may_fault(pc, Repair::Nothing);
                self.out.code.raw(bytes);
            }
            FlowControl::UnconditionalBranch => return Ok(Some(instruction.near_branch64())),
            FlowControl::ConditionalBranch => return Ok(Some(self.branch(instruction, bytes))),
            FlowControl::Call if instruction.mnemonic() == Mnemonic::Syscall => {
                self.system_call(pc, next);
                return Ok(None);
            }
            FlowControl::Call => {
                self.push_return_address(instruction, Repair::Nothing);
                return Ok(Some(instruction.near_branch64()));
            }
            _ => {
                self.indirect_branch(instruction)?;
                return Ok(None);
            }
        }
        Ok(Some(next))
    }

    fn note_branch(&mut self, pc: u64) {
        if let Some(landmark) = self.place.extras.landmarks.iter().find(|landmark| landmark.branch == pc) {
            self.stop_if(layout::STOP_AT_LANDMARKS, pc, landmark.rarity);
            self.out.code.load(RCX, layout::SPILL);
        }
        if self.place.extras.signs_paths {
            self.out.code.sign_path(pc);
        }
        if let Some(branches) = &mut self.place.extras.counted_branches {
            let index = branches.insert_full(pc).0 as u64 % layout::MOST_BRANCHES;
            self.out.code.count_in(layout::BRANCH_COUNTS + 8 * index);
        }
    }

    /// The cache is out of reach of the program's data, so an operand relative to `rip` goes through a register.
    fn relocate(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let address = instruction.ip_rel_memory_address();
        if instruction.code() == Opcode::Lea_r64_m {
            self.out.code.constant(instruction.op0_register().number() as u8, address);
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
        self.out.code.constant(number, address);
        self.may_fault(instruction.ip(), Repair::Restore(number));
        self.encode(&relocated)?;
        self.out.code.load(number, layout::SPILL);
        Ok(())
    }

    /// Leaves the trace on the unlikely side, and returns the likely one.
    fn branch(&mut self, instruction: &iced_x86::Instruction, bytes: &[u8]) -> u64 {
        let (taken, next) = (instruction.near_branch64(), instruction.next_ip());
        if !instruction.is_jcc_short_or_near() {
            // `loop` and `jrcxz` have no long form: hop over a short jump to a long one.
            self.out.code.raw(&bytes[..bytes.len() - 1]);
            self.out.code.raw(&[2, 0xeb, 5]);
            self.exit_to(taken);
            return next;
        }
        let condition = instruction.condition_code() as u8 - ConditionCode::o as u8;
        let (condition, likely, unlikely) =
            if taken <= instruction.ip() { (condition ^ 1, taken, next) } else { (condition, next, taken) };
        let jump = self.out.code.with_hole(&[0x0f, 0x80 | condition]);
        self.exit_by(jump, ExitKind::Direct { jump }, unlikely, self.done());
        likely
    }

    /// Leaves before the instruction at `pc` if the slot is set, and otherwise goes on with `rcx` spilled.
    fn stop_if(&mut self, slot: u64, pc: u64, rarity: u8) {
        let code = &mut self.out.code;
        code.store(layout::SPILL, RCX);
        code.load(RCX, slot);
        let mut go_on = vec![code.if_rcx_is_zero()];
        if rarity > 0 {
            code.sample_registers(rarity);
            let sampled = code.if_rcx_is_zero();
            go_on.push(code.skip());
            code.land(sampled);
        }
        code.load(RCX, layout::SPILL);
        let jump = code.open_jump();
        go_on.into_iter().for_each(|jump| code.land(jump));
        self.exit_by(jump, ExitKind::BeforeCall, pc, self.done() - 1);
    }

    fn system_call(&mut self, pc: u64, next: u64) {
        self.stop_if(layout::STOP_AT_CALLS, pc, 0);
        self.out.code.raw(&[0x0f, 0x05]);
        self.mark(next, self.done(), Repair::ReturnAddress);
        self.out.code.constant(RCX, next);
        self.exit_to(next);
    }

    fn push_return_address(&mut self, call: &iced_x86::Instruction, repair: Repair) {
        self.may_fault(call.ip(), repair);
        let literal = self.out.code.with_hole(&[0xff, 0x35]); // push [literal]
        self.literals.push((literal, call.next_ip()));
    }

    fn indirect_branch(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let (pc, spilled) = (instruction.ip(), Repair::Restore(RCX));
        self.out.code.store(layout::SPILL, RCX);
        let mut stack_change = instruction.stack_pointer_increment();
        if instruction.flow_control() == FlowControl::Return {
            self.may_fault(pc, spilled);
            self.out.code.raw(&[0x59]); // pop rcx
            if stack_change != 8 {
                self.out.code.raw(&[0x48, 0x8d, 0xa4, 0x24]); // lea rsp, [rsp + arguments]
                self.out.code.raw(&(stack_change - 8).to_le_bytes());
            }
        } else {
            let load = self.load_of_target(instruction)?;
            self.may_fault(pc, spilled);
            self.encode(&load)?;
            if instruction.flow_control() == FlowControl::IndirectCall {
                self.push_return_address(instruction, spilled);
                stack_change = -8;
            }
        }
        let exit = self.add_exit(ExitKind::Indirect { stack_change }, pc, self.done());
        self.out.code.look_up(exit);
        Ok(())
    }

    /// `mov rcx, OPERAND` for the operand of an indirect jump or call.
    fn load_of_target(&mut self, branch: &iced_x86::Instruction) -> Result<iced_x86::Instruction> {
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
            self.out.code.constant(RCX, branch.ip_rel_memory_address());
            (operand.base, operand.displacement, operand.displ_size) = (Register::RCX, 0, 0);
        }
        Ok(iced_x86::Instruction::with2(Opcode::Mov_r64_rm64, Register::RCX, operand)?)
    }

    fn encode(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let mut encoder = Encoder::new(64);
        encoder.encode(instruction, self.out.code.here())?;
        self.out.code.raw(&encoder.take_buffer());
        Ok(())
    }

    /// The code that comes next stands for the instruction at `pc`, which is being copied.
    fn may_fault(&mut self, pc: u64, repair: Repair) {
        self.mark(pc, self.done() - 1, repair);
    }

    fn mark(&mut self, pc: u64, done: u8, repair: Repair) {
        let mut code_offset = self.out.code.bytes.len() as u16;
        if self.out.positions.last().is_some_and(|last| last.code_offset == code_offset && last.done != done) {
            // A jump at the start of a trace has no code, and a signal there is not the next instruction's fault.
            self.out.code.raw(&[0x90]);
            code_offset += 1;
        }
        self.out.positions.push(Position {
            code_offset,
            native_offset: (pc - self.region.range.start) as u32,
            done,
            repair,
        });
    }

    fn add_exit(&mut self, kind: ExitKind, pc: u64, done: u8) -> u32 {
        self.out.exits.push(Exit { kind, pc, done });
        self.place.first_exit + self.out.exits.len() as u32 - 1
    }

    fn exit_by(&mut self, jump: Hole, kind: ExitKind, pc: u64, done: u8) {
        let exit = self.add_exit(kind, pc, done);
        self.stubs.push((jump, exit));
    }

    fn exit_to(&mut self, pc: u64) {
        let jump = self.out.code.open_jump();
        self.exit_by(jump, ExitKind::Direct { jump }, pc, self.done());
    }

    fn finish(mut self, start: u64) -> Translation {
        let expired = self.add_exit(ExitKind::Expired, start, 0);
        let code = &mut self.out.code;
        let stub = |code: &mut Code, exit| {
            let address = code.here();
            code.note_exit(exit);
            code.jump(self.place.leave);
            address
        };
        self.out.expired = stub(code, expired);
        for (jump, exit) in self.stubs {
            let address = stub(code, exit);
            code.fill(jump, address);
        }
        code.bytes.resize(code.bytes.len().next_multiple_of(8), 0);
        for (hole, value) in self.literals {
            code.fill(hole, code.here());
            code.raw(&value.to_le_bytes());
        }
        self.out
    }
}
