//! A small assembler for the machine code that the translator adds to a program. None of that code writes to the
//! program's stack, and only the stubs that save the flags first change them.

use crate::counter::GUARD_BYTES;
use crate::layout;
use anyhow::Result;
use iced_x86::{Code as Opcode, Encoder, Instruction, MemoryOperand, Register, UsedMemory};
use linux::tracee::TRAP_SYSCALL;

// General-purpose registers, by their number in the instruction encoding.
pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const RDX: u8 = 2;
pub const RBX: u8 = 3;
pub const RSP: u8 = 4;
pub const R11: u8 = 11;

/// The condition of a jump, by its number in the instruction encoding.
pub enum Condition {
    Zero = 4,
    NotZero = 5,
    Above = 7,
}

/// Machine code that is being assembled for a known address.
pub struct CodeBuffer {
    start: u64,
    pub bytes: Vec<u8>,
}

/// The address of a 32-bit relative displacement at the end of an instruction, whose target is filled in later.
#[derive(Clone, Copy, Debug)]
pub struct JumpFixup(pub u64);

impl JumpFixup {
    pub fn displacement_to(self, target: u64) -> [u8; 4] {
        (target.wrapping_sub(self.0 + 4) as u32).to_le_bytes()
    }
}

impl CodeBuffer {
    pub fn new(start: u64) -> Self {
        Self { start, bytes: Vec::with_capacity(1024) }
    }

    pub fn current_address(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn emit(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Emits an instruction that ends in a 32-bit displacement, which is left to be patched.
    pub fn emit_with_fixup(&mut self, opcode: &[u8]) -> JumpFixup {
        self.emit(opcode);
        self.emit(&[0; 4]);
        JumpFixup(self.current_address() - 4)
    }

    pub fn patch(&mut self, fixup: JumpFixup, target: u64) {
        self.bytes[(fixup.0 - self.start) as usize..][..4].copy_from_slice(&fixup.displacement_to(target));
    }

    /// Emits an instruction that ends in a `rip`-relative reference to `target`.
    pub fn emit_relative(&mut self, opcode: &[u8], target: u64) {
        let fixup = self.emit_with_fixup(opcode);
        self.patch(fixup, target);
    }

    pub fn jump_with_fixup(&mut self) -> JumpFixup {
        self.emit_with_fixup(&[0xe9])
    }

    pub fn jump(&mut self, target: u64) {
        self.emit_relative(&[0xe9], target);
    }

    pub fn jump_if(&mut self, condition: Condition) -> JumpFixup {
        self.emit_with_fixup(&[0x0f, 0x80 | condition as u8])
    }

    /// Makes an earlier jump lead to the current address.
    pub fn bind(&mut self, jump: JumpFixup) {
        self.patch(jump, self.current_address());
    }

    /// Emits `cmp qword [slot], 0`, which changes the flags, and a jump that is taken if the two are equal.
    pub fn jump_if_slot_is_zero(&mut self, slot: u64) -> JumpFixup {
        // The displacement counts from the end of the immediate that follows it.
        self.emit_relative(&[0x48, 0x83, 0x3d], slot - 1);
        self.emit(&[0]);
        self.jump_if(Condition::Zero)
    }

    /// Emits `cmp rax, value`, which changes the flags.
    pub fn compare_rax(&mut self, value: u32) {
        self.emit(&[0x48, 0x3d]);
        self.emit(&value.to_le_bytes());
    }

    /// Emits `dec qword [slot]`, which changes the flags.
    pub fn decrement_with_flags(&mut self, slot: u64) {
        self.emit_relative(&[0x48, 0xff, 0x0d], slot);
    }

    /// Emits `mov dword [address], value`.
    pub fn store_immediate(&mut self, address: u64, value: u32) {
        // The displacement counts from the end of the immediate that follows it.
        self.emit_relative(&[0xc7, 0x05], address - 4);
        self.emit(&value.to_le_bytes());
    }

    /// Emits `mov [slot], register`.
    pub fn store(&mut self, slot: u64, register: u8) {
        self.emit_relative(&[0x48 | register >> 3 << 2, 0x89, (register & 7) << 3 | 5], slot);
    }

    /// Emits `mov register, [slot]`.
    pub fn load(&mut self, register: u8, slot: u64) {
        self.emit_relative(&[0x48 | register >> 3 << 2, 0x8b, (register & 7) << 3 | 5], slot);
    }

    /// Emits `mov register, value`.
    pub fn load_immediate(&mut self, register: u8, value: u64) {
        self.emit(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.emit(&value.to_le_bytes());
    }

    /// Emits code that loads the address of a memory operand, without the base of its segment.
    pub fn load_address(&mut self, register: Register, used: &UsedMemory) -> Result<()> {
        if (used.base(), used.index()) == (Register::None, Register::None) {
            self.load_immediate(register.number() as u8, used.displacement());
            return Ok(());
        }
        let displacement = used.displacement() as i64;
        let operand =
            MemoryOperand::new(used.base(), used.index(), used.scale(), displacement, 8, false, Register::None);
        let mut encoder = Encoder::new(64);
        encoder.encode(&Instruction::with2(Opcode::Lea_r64_m, register, operand)?, self.current_address())?;
        self.emit(&encoder.take_buffer());
        Ok(())
    }

    /// Emits a forward `jrcxz`. Pass the result to [`Self::bind_short_jump`] at the jump's target.
    pub fn jump_if_rcx_zero(&mut self) -> usize {
        self.emit(&[0xe3, 0]);
        self.bytes.len()
    }

    /// Emits a short forward `jmp`. Pass the result to [`Self::bind_short_jump`] at the jump's target.
    pub fn short_jump(&mut self) -> usize {
        self.emit(&[0xeb, 0]);
        self.bytes.len()
    }

    /// Makes an earlier short jump lead to the current address.
    pub fn bind_short_jump(&mut self, jump: usize) {
        self.bytes[jump - 1] = i8::try_from(self.bytes.len() - jump).expect("the jump is short") as u8;
    }

    /// Emits `mov dword [EXIT_ID], exit`.
    pub fn store_exit_id(&mut self, exit: u32) {
        self.store_immediate(layout::EXIT_ID, exit);
    }

    /// Emits a system call that stops the process for the tracer, after saving the registers that the call overwrites.
    pub fn trap_to_tracer(&mut self) {
        for (slot, register) in layout::TRAP_SPILLS.into_iter().zip([RAX, RCX, R11]) {
            self.store(slot, register);
        }
        self.load_immediate(RAX, TRAP_SYSCALL);
        self.emit(&[0x0f, 0x05]); // syscall
    }

    /// Emits code that adds `cost` to the counter, and jumps to `body`, or to `expired` if a limit is passed. The code
    /// expects `rcx` to be spilled, and restores it.
    pub fn add_to_counter(&mut self, cost: i32, body: u64, expired: u64) {
        self.adjust_counter(cost);
        let guards = GUARD_BYTES.map(|byte| {
            self.emit_relative(&[0x0f, 0xb6, 0x0d], layout::COUNTER + byte); // movzx ecx, byte [guard]
            self.jump_if_rcx_zero()
        });
        self.load(RCX, layout::SPILL);
        self.jump(body);
        for guard in guards {
            self.bind_short_jump(guard);
        }
        self.load(RCX, layout::SPILL);
        self.jump(expired);
    }

    /// Emits code that adds `cost` to the counter without testing it. The code overwrites `rcx`.
    pub fn adjust_counter(&mut self, cost: i32) {
        self.load(RCX, layout::COUNTER);
        self.emit(&[0x48, 0x8d, 0x89]); // lea rcx, [rcx + cost]
        self.emit(&cost.to_le_bytes());
        self.store(layout::COUNTER, RCX);
    }

    /// Emits code that subtracts one from the word at `slot`. If the word is zero, the returned jump is taken instead.
    pub fn count_down(&mut self, slot: u64) -> JumpFixup {
        self.store(layout::SPILL, RCX);
        self.load(RCX, slot);
        let is_zero = self.jump_if_rcx_zero();
        self.emit(&[0x48, 0x8d, 0x49, 0xff]); // lea rcx, [rcx - 1]
        self.store(slot, RCX);
        let done = self.short_jump();
        self.bind_short_jump(is_zero);
        self.load(RCX, layout::SPILL);
        let exhausted = self.jump_with_fixup();
        self.bind_short_jump(done);
        self.load(RCX, layout::SPILL);
        exhausted
    }

    /// Emits code that adds one to the word at `slot`.
    pub fn increment(&mut self, slot: u64) {
        self.store(layout::SPILL, RCX);
        self.load(RCX, slot);
        self.emit(&[0x48, 0x8d, 0x49, 1]); // lea rcx, [rcx + 1]
        self.store(slot, RCX);
        self.load(RCX, layout::SPILL);
    }

    /// Emits code that hashes the general-purpose registers into `rcx`, which becomes zero with a probability of one in
    /// 2^`bits`. The code expects `rcx` to be spilled.
    pub fn sample_registers(&mut self, bits: u8) {
        self.load(RCX, layout::SPILL);
        for register in (0..16).filter(|&register| register != RCX) {
            self.emit(&[0xf2, 0x48 | register >> 3, 0x0f, 0x38, 0xf1, 0xc8 | register & 7]); // crc32 rcx, register
        }
        self.emit(&[0xc4, 0xe3, 0xfb, 0xf0, 0xc9, 32 - bits]); // rorx rcx, rcx, 32 - bits
        self.emit(&[0x89, 0xc9]); // mov ecx, ecx
    }

    /// Emits code that folds a branch's address into the hash of the control-flow path.
    pub fn update_path_hash(&mut self, branch: u64) {
        self.store(layout::SPILL, RCX);
        self.load(RCX, layout::PATH_HASH);
        self.emit(&[0x48, 0x8d, 0x8c, 0x49]); // lea rcx, [rcx * 3 + branch]
        self.emit(&(branch as u32).to_le_bytes());
        self.store(layout::PATH_HASH, RCX);
        self.load(RCX, layout::SPILL);
    }

    /// Emits the lookup of an indirect branch, which jumps to the chain of entry stubs for the branch's target. The
    /// code expects `rcx` to be spilled and to hold that target.
    pub fn indirect_lookup(&mut self, exit: u32) {
        self.store(layout::BRANCH_TARGET, RCX);
        self.store_exit_id(exit);
        self.store(layout::SPILLED_RAX, RAX);
        self.emit(&[0x0f, 0xb7, 0xc9]); // movzx ecx, cx
        self.emit_relative(&[0x48, 0x8d, 0x05], layout::LOOKUP_TABLE); // lea rax, [table]
        self.emit(&[0xff, 0x24, 0xc8]); // jmp [rax + rcx * 8]
    }

    /// Emits the test with which an entry stub starts. It falls through, with only `rcx` spilled, if the branch's
    /// target is `native`. The returned jump is taken otherwise, and must lead to the next stub in the chain.
    pub fn match_target(&mut self, native: u64) -> JumpFixup {
        self.load(RCX, layout::BRANCH_TARGET);
        self.load_immediate(RAX, native.wrapping_neg());
        self.emit(&[0x48, 0x8d, 0x0c, 0x01]); // lea rcx, [rcx + rax]
        let matched = self.jump_if_rcx_zero();
        let next = self.jump_with_fixup();
        self.bind_short_jump(matched);
        self.load(RAX, layout::SPILLED_RAX);
        next
    }
}
