//! The machine code that the clock adds. None of it changes the flags or writes to the stack.

use crate::counter::GUARD_BYTES;
use crate::layout;
use linux::tracee::TRAP_SYSCALL;

/// General registers by their number in the encoding.
pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const RDX: u8 = 2;
const R11: u8 = 11;

/// Code for a known address.
pub struct CodeBuffer {
    start: u64,
    pub bytes: Vec<u8>,
}

/// The address of a 32-bit displacement that ends its instruction, to be pointed somewhere later.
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

    /// An instruction that ends in a displacement.
    pub fn emit_with_fixup(&mut self, opcode: &[u8]) -> JumpFixup {
        self.emit(opcode);
        self.emit(&[0; 4]);
        JumpFixup(self.current_address() - 4)
    }

    pub fn patch(&mut self, fixup: JumpFixup, target: u64) {
        self.bytes[(fixup.0 - self.start) as usize..][..4].copy_from_slice(&fixup.displacement_to(target));
    }

    /// An instruction whose last operand is at `target`.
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

    /// `mov [slot], register`
    pub fn store(&mut self, slot: u64, register: u8) {
        self.emit_relative(&[0x48 | register >> 3 << 2, 0x89, (register & 7) << 3 | 5], slot);
    }

    /// `mov register, [slot]`
    pub fn load(&mut self, register: u8, slot: u64) {
        self.emit_relative(&[0x48 | register >> 3 << 2, 0x8b, (register & 7) << 3 | 5], slot);
    }

    /// `mov register, value`
    pub fn load_immediate(&mut self, register: u8, value: u64) {
        self.emit(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.emit(&value.to_le_bytes());
    }

    /// `jrcxz` to the place that is later given to [`land`](Self::land).
    pub fn jump_if_rcx_zero(&mut self) -> usize {
        self.emit(&[0xe3, 0]);
        self.bytes.len()
    }

    /// A short `jmp` to the same.
    pub fn short_jump(&mut self) -> usize {
        self.emit(&[0xeb, 0]);
        self.bytes.len()
    }

    pub fn bind_short_jump(&mut self, jump: usize) {
        self.bytes[jump - 1] = (self.bytes.len() - jump) as u8;
    }

    /// `mov dword [EXIT], exit`
    pub fn store_exit_id(&mut self, exit: u32) {
        // The displacement counts from the end of the immediate that follows it.
        self.emit_relative(&[0xc7, 0x05], layout::EXIT_ID - 4);
        self.emit(&exit.to_le_bytes());
    }

    /// Stops for the tracer.
    pub fn trap_to_tracer(&mut self) {
        for (slot, register) in layout::TRAP_SPILLS.into_iter().zip([RAX, RCX, R11]) {
            self.store(slot, register);
        }
        self.load_immediate(RAX, TRAP_SYSCALL);
        self.emit(&[0x0f, 0x05]);
    }

    /// With `rcx` spilled: adds `cost` to the counter, and goes on to `body`, or to `expired` past a limit.
    pub fn add_to_counter(&mut self, cost: i32, body: u64, expired: u64) {
        self.load(RCX, layout::COUNTER);
        self.emit(&[0x48, 0x8d, 0x89]); // lea rcx, [rcx + cost]
        self.emit(&cost.to_le_bytes());
        self.store(layout::COUNTER, RCX);
        let guards = GUARD_BYTES.map(|byte| {
            self.emit_relative(&[0x0f, 0xb6, 0x0d], layout::COUNTER + byte); // movzx ecx, byte [guard]
            self.jump_if_rcx_zero()
        });
        self.load(RCX, layout::SPILL);
        self.jump(body);
        guards.into_iter().for_each(|guard| self.bind_short_jump(guard));
        self.load(RCX, layout::SPILL);
        self.jump(expired);
    }

    pub fn increment(&mut self, slot: u64) {
        self.store(layout::SPILL, RCX);
        self.load(RCX, slot);
        self.emit(&[0x48, 0x8d, 0x49, 1]); // lea rcx, [rcx + 1]
        self.store(slot, RCX);
        self.load(RCX, layout::SPILL);
    }

    /// With `rcx` spilled: makes it zero for one in 2^`bits` of the values that the general registers can have.
    pub fn sample_registers(&mut self, bits: u8) {
        self.load(RCX, layout::SPILL);
        for register in (0..16).filter(|&register| register != RCX) {
            self.emit(&[0xf2, 0x48 | register >> 3, 0x0f, 0x38, 0xf1, 0xc8 | register & 7]); // crc32 rcx, register
        }
        self.emit(&[0xc4, 0xe3, 0xfb, 0xf0, 0xc9, 32 - bits]); // rorx rcx, rcx, 32 - bits
        self.emit(&[0x89, 0xc9]); // mov ecx, ecx
    }

    /// Folds the address of a branch into the signature of the path.
    pub fn update_path_hash(&mut self, branch: u64) {
        self.store(layout::SPILL, RCX);
        self.load(RCX, layout::PATH_HASH);
        self.emit(&[0x48, 0x8d, 0x8c, 0x49]); // lea rcx, [rcx * 3 + branch]
        self.emit(&(branch as u32).to_le_bytes());
        self.store(layout::PATH_HASH, RCX);
        self.load(RCX, layout::SPILL);
    }

    /// With `rcx` spilled and holding a native address: goes to the chain of entries that may have it.
    pub fn indirect_lookup(&mut self, exit: u32) {
        self.store(layout::BRANCH_TARGET, RCX);
        self.store_exit_id(exit);
        self.store(layout::SPILLED_RAX, RAX);
        self.emit(&[0x0f, 0xb7, 0xc9]); // movzx ecx, cx
        self.emit_relative(&[0x48, 0x8d, 0x05], layout::LOOKUP_TABLE); // lea rax, [table]
        self.emit(&[0xff, 0x24, 0xc8]); // jmp [rax + rcx * 8]
    }

    /// Falls through, with only `rcx` spilled, if the lookup is for `native`. The hole leads to the next in the chain.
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
