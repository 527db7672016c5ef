//! Walks the stack of a stopped tracee, by the unwind tables of its code and otherwise by frame pointers.

use crate::PAGE_SIZE;
use crate::elf::ElfFile;
use crate::tracee::Tracee;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{Module, Unwinder as _};
use std::ops::Range;
use std::rc::Rc;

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

    /// Returns the tracee's instruction pointer, followed by an address inside each call that led there.
    pub fn backtrace(&mut self, tracee: &Tracee, max_frames: usize) -> Vec<u64> {
        let (mut page, mut bytes) = (None, [0; PAGE_SIZE as usize]);
        let mut read_word = |address: u64| {
            let start = address / PAGE_SIZE * PAGE_SIZE;
            if page.replace(start) != Some(start) {
                tracee.read(start, &mut bytes).map_err(|_| page = None)?;
            }
            bytes[(address - start) as usize..].first_chunk().map(|&word| u64::from_ne_bytes(word)).ok_or(())
        };
        let at = tracee.registers;
        let registers = UnwindRegsX86_64::new(at.rip, at.rsp, at.rbp);
        let mut frames = self.unwinder.iter_frames(at.rip, registers, &mut self.cache, &mut read_word);
        std::iter::from_fn(|| frames.next().ok()?).map(|frame| frame.address_for_lookup()).take(max_frames).collect()
    }
}
