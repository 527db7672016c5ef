//! Walks the stack of a stopped tracee, by the unwind tables of its code and otherwise by frame pointers.

use crate::PAGE_SIZE;
use crate::elf::ElfFile;
use crate::tracee::Tracee;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, Module, Unwinder as _};
use std::ops::Range;
use std::rc::Rc;

/// The registers of one frame of a stack, as they are when the frame's callee returns.
#[derive(Clone, Copy)]
pub struct FrameRegisters {
    /// The instruction pointer in the innermost frame. In the others, the last byte of the call instruction.
    pub address: u64,
    pub stack_pointer: u64,
    /// The value of `rbp`, which is a frame pointer only in code that keeps one.
    pub frame_pointer: u64,
}

/// Takes backtraces of a stopped tracee, using the unwind tables of the code that it has been told about.
#[derive(Default)]
pub struct StackUnwinder {
    unwinder: UnwinderX86_64<Rc<[u8]>>,
    cache: CacheX86_64,
}

impl StackUnwinder {
    /// Registers the code in `range`, which was loaded `shift` bytes away from its addresses in `elf`.
    pub fn add(&mut self, range: Range<u64>, shift: u64, elf: &ElfFile) {
        self.unwinder.add_module(Module::new(String::new(), range, shift, elf.unwind_tables()));
    }

    /// Returns the frames of the tracee's stack, from the innermost outwards.
    pub fn backtrace(&mut self, tracee: &Tracee, max_frames: usize) -> Vec<FrameRegisters> {
        let (mut page, mut bytes) = (None, [0; PAGE_SIZE as usize]);
        let mut read_word = |address: u64| {
            let start = address / PAGE_SIZE * PAGE_SIZE;
            if page.replace(start) != Some(start) {
                tracee.read(start, &mut bytes).map_err(|_| page = None)?;
            }
            bytes[(address - start) as usize..].first_chunk().map(|&word| u64::from_ne_bytes(word)).ok_or(())
        };
        let at = tracee.registers;
        let mut registers = UnwindRegsX86_64::new(at.rip, at.rsp, at.rbp);
        let mut next = Some(FrameAddress::from_instruction_pointer(at.rip));
        let mut frames = Vec::new();
        while let Some(frame) = next.filter(|_| frames.len() < max_frames) {
            let address = frame.address_for_lookup();
            frames.push(FrameRegisters { address, stack_pointer: registers.sp(), frame_pointer: registers.bp() });
            let caller = self.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read_word);
            next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
        }
        frames
    }
}
