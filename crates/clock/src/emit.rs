//! The machine code that the clock adds. None of it changes the flags or writes to the stack.

use crate::counter::GUARD_BYTES;
use crate::layout;
use linux::tracee::TRAP_CALL;

/// General registers by their number in the encoding.
pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const RDX: u8 = 2;
const R11: u8 = 11;

/// Code for a known address.
pub struct Code {
    start: u64,
    pub bytes: Vec<u8>,
}

/// The address of a 32-bit displacement that ends its instruction, to be pointed somewhere later.
#[derive(Clone, Copy, Debug)]
pub struct Hole(pub u64);

impl Hole {
    pub fn filling(self, target: u64) -> [u8; 4] {
        (target.wrapping_sub(self.0 + 4) as u32).to_le_bytes()
    }
}

impl Code {
    pub fn at(start: u64) -> Self {
        Self { start, bytes: Vec::with_capacity(1024) }
    }

    pub fn here(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// An instruction that ends in a displacement.
    pub fn with_hole(&mut self, opcode: &[u8]) -> Hole {
        self.raw(opcode);
        self.raw(&[0; 4]);
        Hole(self.here() - 4)
    }

    pub fn fill(&mut self, hole: Hole, target: u64) {
        self.bytes[(hole.0 - self.start) as usize..][..4].copy_from_slice(&hole.filling(target));
    }

    /// An instruction whose last operand is at `target`.
    pub fn relative(&mut self, opcode: &[u8], target: u64) {
        let hole = self.with_hole(opcode);
        self.fill(hole, target);
    }

    pub fn open_jump(&mut self) -> Hole {
        self.with_hole(&[0xe9])
    }

    pub fn jump(&mut self, target: u64) {
        self.relative(&[0xe9], target);
    }

    /// `mov [slot], register`
    pub fn store(&mut self, slot: u64, register: u8) {
        self.relative(&[0x48 | register >> 3 << 2, 0x89, (register & 7) << 3 | 5], slot);
    }

    /// `mov register, [slot]`
    pub fn load(&mut self, register: u8, slot: u64) {
        self.relative(&[0x48 | register >> 3 << 2, 0x8b, (register & 7) << 3 | 5], slot);
    }

    /// `mov register, value`
    pub fn constant(&mut self, register: u8, value: u64) {
        self.raw(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.raw(&value.to_le_bytes());
    }

    /// `jrcxz` to the place that is later given to [`land`](Self::land).
    pub fn if_rcx_is_zero(&mut self) -> usize {
        self.raw(&[0xe3, 0]);
        self.bytes.len()
    }

    /// A short `jmp` to the same.
    pub fn skip(&mut self) -> usize {
        self.raw(&[0xeb, 0]);
        self.bytes.len()
    }

    pub fn land(&mut self, jump: usize) {
        self.bytes[jump - 1] = (self.bytes.len() - jump) as u8;
    }

    /// `mov dword [EXIT], exit`
    pub fn note_exit(&mut self, exit: u32) {
        // The displacement counts from the end of the immediate that follows it.
        self.relative(&[0xc7, 0x05], layout::EXIT - 4);
        self.raw(&exit.to_le_bytes());
    }

    /// Stops for the tracer.
    pub fn leave(&mut self) {
        for (slot, register) in layout::LEAVING.into_iter().zip([RAX, RCX, R11]) {
            self.store(slot, register);
        }
        self.constant(RAX, TRAP_CALL);
        self.raw(&[0x0f, 0x05]);
    }

    /// With `rcx` spilled: adds `cost` to the counter, and goes on to `body`, or to `expired` past a limit.
    pub fn charge(&mut self, cost: i32, body: u64, expired: u64) {
        self.load(RCX, layout::COUNTER);
        self.raw(&[0x48, 0x8d, 0x89]); // lea rcx, [rcx + cost]
        self.raw(&cost.to_le_bytes());
        self.store(layout::COUNTER, RCX);
        let guards = GUARD_BYTES.map(|byte| {
            self.relative(&[0x0f, 0xb6, 0x0d], layout::COUNTER + byte); // movzx ecx, byte [guard]
            self.if_rcx_is_zero()
        });
        self.load(RCX, layout::SPILL);
        self.jump(body);
        guards.into_iter().for_each(|guard| self.land(guard));
        self.load(RCX, layout::SPILL);
        self.jump(expired);
    }

    pub fn count_in(&mut self, slot: u64) {
        self.store(layout::SPILL, RCX);
        self.load(RCX, slot);
        self.raw(&[0x48, 0x8d, 0x49, 1]); // lea rcx, [rcx + 1]
        self.store(slot, RCX);
        self.load(RCX, layout::SPILL);
    }

    /// With `rcx` spilled: makes it zero for one in 2^`bits` of the values that the general registers can have.
    pub fn sample_registers(&mut self, bits: u8) {
        self.load(RCX, layout::SPILL);
        for register in (0..16).filter(|&register| register != RCX) {
            self.raw(&[0xf2, 0x48 | register >> 3, 0x0f, 0x38, 0xf1, 0xc8 | register & 7]); // crc32 rcx, register
        }
        self.raw(&[0xc4, 0xe3, 0xfb, 0xf0, 0xc9, 32 - bits]); // rorx rcx, rcx, 32 - bits
        self.raw(&[0x89, 0xc9]); // mov ecx, ecx
    }

    /// Folds the address of a branch into the signature of the path.
    pub fn sign_path(&mut self, branch: u64) {
        self.store(layout::SPILL, RCX);
        self.load(RCX, layout::PATH);
        self.raw(&[0x48, 0x8d, 0x8c, 0x49]); // lea rcx, [rcx * 3 + branch]
        self.raw(&(branch as u32).to_le_bytes());
        self.store(layout::PATH, RCX);
        self.load(RCX, layout::SPILL);
    }

    /// With `rcx` spilled and holding a native address: goes to the chain of entries that may have it.
    pub fn look_up(&mut self, exit: u32) {
        self.store(layout::TARGET, RCX);
        self.note_exit(exit);
        self.store(layout::SPILLED_RAX, RAX);
        self.raw(&[0x0f, 0xb7, 0xc9]); // movzx ecx, cx
        self.relative(&[0x48, 0x8d, 0x05], layout::TABLE); // lea rax, [table]
        self.raw(&[0xff, 0x24, 0xc8]); // jmp [rax + rcx * 8]
    }

    /// Falls through, with only `rcx` spilled, if the lookup is for `native`. The hole leads to the next in the chain.
    pub fn match_target(&mut self, native: u64) -> Hole {
        self.load(RCX, layout::TARGET);
        self.constant(RAX, native.wrapping_neg());
        self.raw(&[0x48, 0x8d, 0x0c, 0x01]); // lea rcx, [rcx + rax]
        let matched = self.if_rcx_is_zero();
        let next = self.open_jump();
        self.land(matched);
        self.load(RAX, layout::SPILLED_RAX);
        next
    }
}
