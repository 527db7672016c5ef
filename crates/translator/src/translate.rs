//! The translation of a trace: a copy of the program's code, adapted to run in the code cache.
//!
//! A trace has one entry, and follows the likely path. It continues through direct jumps and calls, takes backward
//! branches, and falls through forward ones. This unrolls tight loops, so that the counter is updated once for many
//! iterations. A [`BranchProfile`] overrules that guess for the branches that it knows better. A trace of generated code ends at its first taken branch, so that it comes from one run of bytes.

use crate::branch_profile::BranchProfile;
use crate::counter::TraceInstructionCounts;
use crate::emit::{CodeBuffer, JumpFixup, RCX};
use crate::generated_code::GeneratedCodeSource;
use crate::instruction::{self, DecodedX86Instruction};
use crate::regions::TranslatableCodeRegion;
use crate::trace::{
    CodeCachePlacement, TranslatedCodeStopPoint, TranslatedRegisterFixup, TranslatedTrace, TranslatedTraceExit,
    TranslatedTraceExitKind,
};
use crate::{access_tracking, inline_calls, layout, string_log, switch_points};
use anyhow::Result;
use iced_x86::{
    Code as Opcode, ConditionCode, Encoder, FlowControl, InstructionInfoFactory, MemoryOperand, Mnemonic, OpKind,
    Register,
};
use linux::tracee::Tracee;
use std::ops::Range;

/// Beyond this many instructions, a trace ends at its next taken branch, where other traces are likely to start too.
const SOFT_MAX_TRACE_LENGTH: u8 = 32;
/// How many bytes of the program's code are read from the tracee at a time.
const FETCH_BYTES: u64 = 512;

/// Translates a trace of at most `max_length` instructions from `start`, all within the addresses `bounds`. Returns
/// `None` if the first instruction must be single-stepped.
pub fn translate(
    tracee: &Tracee,
    region: &TranslatableCodeRegion,
    bounds: &Range<u64>,
    start: u64,
    max_length: u8,
    placement: CodeCachePlacement,
) -> Result<Option<TranslatedTrace>> {
    let translation = TranslatedTrace {
        code: CodeBuffer::new(placement.address),
        entry: placement.address,
        source: None,
        cost: TraceInstructionCounts::default(),
        exits: Vec::new(),
        stop_points: Vec::new(),
        expired_stub: 0,
        needs_tracer: false,
    };
    let mut builder = TranslatedTraceBuilder {
        region,
        start,
        source: Vec::new(),
        placement,
        out: translation,
        stubs: Vec::new(),
        literals: Vec::new(),
        factory: InstructionInfoFactory::new(),
    };
    builder.add_stop_point(start, 0, TranslatedRegisterFixup::Nothing);
    let mut window = TraceeCodeReadBuffer::default();
    let mut next = Some(start);
    while let Some(pc) = next {
        let bytes = window.fetch(tracee, bounds, pc)?;
        let instruction = DecodedX86Instruction::decode(bytes, pc);
        if builder.out.cost.length == max_length
            || !is_translatable(&instruction)
            || !builder.instrument_accesses(&instruction)?
        {
            builder.exit_to(pc);
            break;
        }
        let is_site = region.is_site(&instruction, &mut builder.factory);
        if is_site {
            builder.instrument_switch_point(&instruction)?;
        }
        builder.out.cost.push(is_site);
        builder.force_stuck_word(&instruction);
        next = builder.translate_instruction(&instruction.0, &bytes[..instruction.0.len()])?;
        if region.is_generated() {
            builder.source.extend(&bytes[..instruction.size()]);
        }
        if let Some(target) = next.filter(|&target| builder.ends_after(&instruction, target)) {
            builder.exit_to(target);
            break;
        }
    }
    Ok((builder.length() > 0).then(|| builder.finish()))
}

/// The piece of the program's code that was last read from the tracee.
#[derive(Default)]
struct TraceeCodeReadBuffer {
    start: u64,
    bytes: Vec<u8>,
}

impl TraceeCodeReadBuffer {
    /// Returns the code from `pc` on: enough for one instruction, unless `bounds` end first.
    fn fetch(&mut self, tracee: &Tracee, bounds: &Range<u64>, pc: u64) -> Result<&[u8]> {
        if !bounds.contains(&pc) {
            return Ok(&[]);
        }
        if pc < self.start || pc + instruction::MAX_INSTRUCTION_BYTES as u64 > self.start + self.bytes.len() as u64 {
            self.start = pc;
            self.bytes.resize((bounds.end - pc).min(FETCH_BYTES) as usize, 0);
            let length = tracee.peek(pc, &mut self.bytes)?;
            self.bytes.truncate(length);
        }
        Ok(&self.bytes[(pc - self.start) as usize..])
    }
}

/// Returns whether an instruction can run from the code cache. Any other is single-stepped.
fn is_translatable(instruction: &DecodedX86Instruction) -> bool {
    let inner = &instruction.0;
    let near = inner.op0_kind() == OpKind::NearBranch64;
    inner.memory_base() != Register::EIP
        && match inner.flow_control() {
            // `popf` can set the trap flag, and an inline switch does not exchange the segment registers.
            FlowControl::Next => {
                instruction.as_emulated().is_none()
                    && !matches!(inner.mnemonic(), Mnemonic::Popfq | Mnemonic::Popf | Mnemonic::Xgetbv)
                    && !matches!(inner.mnemonic(), Mnemonic::Lfs | Mnemonic::Lgs | Mnemonic::Lss)
                    && !inner.op0_register().is_segment_register()
            }
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => near,
            FlowControl::Call => near || instruction.is_system_call(),
            _ => matches!(inner.code(), Opcode::Jmp_rm64 | Opcode::Call_rm64 | Opcode::Retnq | Opcode::Retnq_imm16),
        }
}

/// The state of a trace while its instructions are translated one by one.
struct TranslatedTraceBuilder<'a> {
    region: &'a TranslatableCodeRegion,
    /// The program address at which the trace starts.
    start: u64,
    /// The bytes of the instructions so far, if they are generated code.
    source: Vec<u8>,
    placement: CodeCachePlacement<'a>,
    out: TranslatedTrace,
    /// The jumps that must lead to exit stubs, each with the number of its exit.
    stubs: Vec<(JumpFixup, u32)>,
    /// The references to 64-bit constants, each with its value. The constants are placed after the trace's code.
    literals: Vec<(JumpFixup, u64)>,
    factory: InstructionInfoFactory,
}

impl TranslatedTraceBuilder<'_> {
    /// Returns the number of instructions in the trace so far, including the one being translated.
    fn length(&self) -> u8 {
        self.out.cost.length
    }

    /// Whether the trace ends after an instruction, from which it could go on at `target`.
    fn ends_after(&self, instruction: &DecodedX86Instruction, target: u64) -> bool {
        let has_branched = target != instruction.next_address();
        if !self.region.is_generated() {
            return has_branched && self.length() >= SOFT_MAX_TRACE_LENGTH;
        }
        // Code that patches the instructions which follow it usually addresses them relative to `rip`.
        has_branched || (instruction.0.is_ip_rel_memory_operand() && instruction.0.op0_kind() == OpKind::Memory)
    }

    /// Emits the shadow marks for an instruction, if accesses are tracked. Returns false if the tracer has to record
    /// them, for which the instruction must start a new trace.
    fn instrument_accesses(&mut self, instruction: &DecodedX86Instruction) -> Result<bool> {
        if self.placement.instrumentation.counted_branches.is_none() {
            return Ok(true);
        }
        if string_log::can_log(instruction) {
            let is_full = string_log::emit_entry(&mut self.out.code, instruction);
            self.add_exit_stub(is_full, TranslatedTraceExitKind::LogFull, instruction.0.ip(), self.length());
            return Ok(true);
        }
        match access_tracking::instrumentable_accesses(instruction, &mut self.factory) {
            Some(accesses) => {
                for used in &accesses {
                    access_tracking::emit_shadow_marks(&mut self.out.code, used)?;
                }
            }
            None if self.length() == 0 => self.out.needs_tracer = true,
            None => return Ok(false),
        }
        Ok(true)
    }

    /// Emits the logging of an instruction's access, or the test of whether it is a switch point, if either is wanted.
    fn instrument_switch_point(&mut self, instruction: &DecodedX86Instruction) -> Result<()> {
        if let Some(sites) = &mut self.placement.instrumentation.access_sites
            && let Some((jump, site)) =
                sites.instrument(&mut self.out.code, instruction, self.region, &mut self.factory)?
        {
            self.add_exit_stub(jump, TranslatedTraceExitKind::SwitchAtAccess(site), instruction.0.ip(), self.length());
        }
        Ok(())
    }

    /// Emits the forcing of the region's stuck bits, if the instruction `before` could read them.
    fn force_stuck_word(&mut self, before: &DecodedX86Instruction) {
        let Some(kind) = self.region.stuck.filter(|kind| kind.is_read_by(before, &mut self.factory)) else { return };
        let native_offset = before.0.ip().wrapping_sub(self.start) as i64;
        let executed = self.length() - 1;
        kind.emit(&mut self.out.code, |code| {
            let code_offset = code.bytes.len() as u16;
            self.out.stop_points.push(TranslatedCodeStopPoint {
                code_offset,
                native_offset,
                executed,
                fixup: TranslatedRegisterFixup::StuckMemory,
            });
        });
    }

    /// Translates one instruction, and returns the program address at which the trace continues, if it does.
    fn translate_instruction(&mut self, instruction: &iced_x86::Instruction, bytes: &[u8]) -> Result<Option<u64>> {
        let pc = instruction.ip();
        let next = instruction.next_ip();
        if instruction.flow_control() != FlowControl::Next {
            self.instrument_branch(pc);
        }
        match instruction.flow_control() {
            // The instruction itself only wastes time, so it is counted and left out.
            FlowControl::Next if instruction.mnemonic() == Mnemonic::Pause => {
                let jump = self.out.code.count_down(layout::PAUSES_LEFT);
                self.add_exit_stub(jump, TranslatedTraceExitKind::Spinning, next, self.length());
            }
            FlowControl::Next if instruction.is_ip_rel_memory_operand() => self.relocate(instruction)?,
            FlowControl::Next => {
                self.mark_may_fault(pc, TranslatedRegisterFixup::Nothing);
                self.out.code.emit(bytes);
            }
            FlowControl::UnconditionalBranch => return Ok(Some(instruction.near_branch64())),
            FlowControl::ConditionalBranch => return Ok(Some(self.branch(instruction, bytes))),
            FlowControl::Call if instruction.mnemonic() == Mnemonic::Syscall => {
                self.system_call(pc, next);
                return Ok(None);
            }
            FlowControl::Call => {
                self.push_return_address(instruction, TranslatedRegisterFixup::Nothing);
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
        self.count_pass(pc);
    }

    /// Emits an increment of the counter with this key, if branches are counted.
    fn count_pass(&mut self, key: u64) {
        if let Some(branches) = &mut self.placement.instrumentation.counted_branches {
            let index = branches.insert_full(key).0 as u64 % layout::MAX_BRANCHES;
            self.out.code.increment(layout::BRANCH_COUNTS + 8 * index);
        }
    }

    /// Translates an instruction with a `rip`-relative operand. The program's data is beyond the reach of a 32-bit
    /// displacement from the cache, so the address goes through a scratch register.
    fn relocate(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let address = instruction.ip_rel_memory_address();
        if instruction.code() == Opcode::Lea_r64_m {
            self.out.code.load_immediate(instruction.op0_register().number() as u8, address);
            return Ok(());
        }
        let used = self.factory.info(instruction).used_registers();
        let free = |&candidate: &Register| used.iter().all(|used| used.register().full_register() != candidate);
        // These registers need no REX prefix, which an instruction that uses `ah` cannot have.
        let candidates = [Register::RSI, Register::RDI, Register::RBX, Register::RCX, Register::RDX, Register::RAX];
        let borrowed = candidates.into_iter().find(free).unwrap_or(Register::RBP);
        let number = borrowed.number() as u8;
        let mut relocated = *instruction;
        relocated.set_memory_base(borrowed);
        relocated.set_memory_displacement64(0);
        relocated.set_memory_displ_size(0);
        self.out.code.store(layout::SPILL, number);
        self.out.code.load_immediate(number, address);
        self.mark_may_fault(instruction.ip(), TranslatedRegisterFixup::Restore(number));
        self.encode(&relocated)?;
        self.out.code.load(number, layout::SPILL);
        Ok(())
    }

    /// Translates a conditional branch. Its unlikely side becomes an exit, and the address of its likely side is
    /// returned.
    fn branch(&mut self, instruction: &iced_x86::Instruction, bytes: &[u8]) -> u64 {
        let taken = instruction.near_branch64();
        let next = instruction.next_ip();
        if !instruction.is_jcc_short_or_near() {
            // `loop` and `jrcxz` have no long form. When taken they hop over a short jump, which otherwise skips the
            // long jump to the exit.
            self.out.code.emit(&bytes[..bytes.len() - 1]);
            self.out.code.emit(&[2, 0xeb, 5]);
            self.exit_to(taken);
            return next;
        }
        let condition = instruction.condition_code() as u8 - ConditionCode::o as u8;
        let options = &self.placement.instrumentation;
        // The profile is relative to the static guess, so that guess stays while branches are counted. A trace of
        // generated code would end if it took a branch.
        let is_reversed = options.counted_branches.is_none()
            && !self.region.is_generated()
            && options.branch_profile.defies_expectation(instruction.ip());
        let is_taken = (taken <= instruction.ip()) != is_reversed;
        let (condition, likely, unlikely) =
            if is_taken { (condition ^ 1, taken, next) } else { (condition, next, taken) };
        let jump = self.out.code.emit_with_fixup(&[0x0f, 0x80 | condition]);
        self.add_exit_stub(jump, TranslatedTraceExitKind::Direct { jump }, unlikely, self.length());
        self.count_pass(BranchProfile::expected_direction_key(instruction.ip()));
        likely
    }

    /// Emits an exit before the instruction at `pc`, which is taken if `slot` is nonzero and the registers pass the
    /// sampling. Otherwise execution continues with `rcx` spilled.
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
        for skip in skips {
            code.bind_short_jump(skip);
        }
        self.add_exit_stub(jump, TranslatedTraceExitKind::BeforeSyscall, pc, self.length() - 1);
    }

    fn system_call(&mut self, pc: u64, next: u64) {
        self.stop_if(layout::STOP_AT_SYSCALLS, pc, 0);
        if self.placement.instrumentation.access_sites.is_some() {
            let jump = switch_points::emit_call_test(&mut self.out.code);
            self.add_exit_stub(jump, TranslatedTraceExitKind::SwitchAtSyscall, pc, self.length() - 1);
        }
        inline_calls::emit_call_site(&mut self.out.code, self.placement.stubs.inline_call);
        self.out.code.emit(&[0x0f, 0x05]); // syscall
        self.add_stop_point(next, self.length(), TranslatedRegisterFixup::ReturnAddress);
        self.out.code.load_immediate(RCX, next);
        self.exit_to(next);
    }

    /// Emits a push of a call's native return address.
    fn push_return_address(&mut self, call: &iced_x86::Instruction, fixup: TranslatedRegisterFixup) {
        self.mark_may_fault(call.ip(), fixup);
        let literal = self.out.code.emit_with_fixup(&[0xff, 0x35]); // push [literal]
        self.literals.push((literal, call.next_ip()));
    }

    fn indirect_branch(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let pc = instruction.ip();
        let spilled = TranslatedRegisterFixup::Restore(RCX);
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
        let exit = self.add_exit(TranslatedTraceExitKind::Indirect { stack_change }, pc, self.length());
        self.out.code.indirect_lookup(exit);
        Ok(())
    }

    /// Builds `mov rcx, OPERAND` for the operand of an indirect jump or call.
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
            operand.base = Register::RCX;
            operand.displacement = 0;
            operand.displ_size = 0;
        }
        Ok(iced_x86::Instruction::with2(Opcode::Mov_r64_rm64, Register::RCX, operand)?)
    }

    fn encode(&mut self, instruction: &iced_x86::Instruction) -> Result<()> {
        let mut encoder = Encoder::new(64);
        encoder.encode(instruction, self.out.code.current_address())?;
        self.out.code.emit(&encoder.take_buffer());
        Ok(())
    }

    /// Records that a fault in the next emitted instruction is a fault of the program's instruction at `pc`.
    fn mark_may_fault(&mut self, pc: u64, fixup: TranslatedRegisterFixup) {
        self.add_stop_point(pc, self.length() - 1, fixup);
    }

    fn add_stop_point(&mut self, pc: u64, executed: u8, fixup: TranslatedRegisterFixup) {
        let mut code_offset = self.out.code.bytes.len() as u16;
        if self.out.stop_points.last().is_some_and(|last| last.code_offset == code_offset && last.executed != executed)
        {
            // A jump at the start of a trace emits no code. A `nop` keeps a signal that arrives there from being
            // attributed to the next instruction.
            self.out.code.emit(&[0x90]);
            code_offset += 1;
        }
        self.out.stop_points.push(TranslatedCodeStopPoint {
            code_offset,
            native_offset: pc.wrapping_sub(self.start) as i64,
            executed,
            fixup,
        });
    }

    fn add_exit(&mut self, kind: TranslatedTraceExitKind, pc: u64, executed: u8) -> u32 {
        self.out.exits.push(TranslatedTraceExit { kind, pc, executed });
        self.placement.first_exit + self.out.exits.len() as u32 - 1
    }

    fn add_exit_stub(&mut self, jump: JumpFixup, kind: TranslatedTraceExitKind, pc: u64, executed: u8) {
        let exit = self.add_exit(kind, pc, executed);
        self.stubs.push((jump, exit));
    }

    fn exit_to(&mut self, pc: u64) {
        let jump = self.out.code.jump_with_fixup();
        self.add_exit_stub(jump, TranslatedTraceExitKind::Direct { jump }, pc, self.length());
    }

    /// Makes the trace start with a check that its generated code is unchanged.
    fn add_source_check(&mut self) {
        let body = self.out.entry;
        self.out.entry = self.out.code.current_address();
        self.add_stop_point(self.start, 0, TranslatedRegisterFixup::Nothing);
        let (source, loads) = GeneratedCodeSource::emit_check(&mut self.out.code, self.start, &self.source, body);
        self.out.stop_points.extend(loads.into_iter().map(|code_offset| TranslatedCodeStopPoint {
            code_offset,
            native_offset: 0,
            executed: 0,
            fixup: TranslatedRegisterFixup::UnreadableSource,
        }));
        self.add_exit_stub(source.if_changed, TranslatedTraceExitKind::Outdated, self.start, 0);
        self.out.source = Some(source);
    }

    /// Appends the exit stubs and the constants to the trace's code.
    fn finish(mut self) -> TranslatedTrace {
        if self.region.is_generated() {
            self.add_source_check();
        }
        let expired = self.add_exit(TranslatedTraceExitKind::Expired, self.start, 0);
        let code = &mut self.out.code;
        let stub = |code: &mut CodeBuffer, exit| {
            let address = code.current_address();
            code.store_exit_id(exit);
            match self.out.exits[(exit - self.placement.first_exit) as usize] {
                TranslatedTraceExit { kind: TranslatedTraceExitKind::Spinning, pc, .. } => {
                    code.store_immediate(layout::BRANCH_TARGET, pc as u32);
                    code.store_immediate(layout::BRANCH_TARGET + 4, (pc >> 32) as u32);
                    code.jump(self.placement.stubs.inline_switch);
                }
                _ => code.jump(self.placement.stubs.trap),
            }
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
