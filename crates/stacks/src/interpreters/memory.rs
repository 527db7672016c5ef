//! What the readers of all interpreters share: access to the process's memory, and the trait that they implement.

use crate::frame::ScriptFrame;
use linux::PAGE_SIZE;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use tracer::backtrace::{LoadedElfObject, UnwoundFrame};

/// The largest number of interpreted frames that are read from one stack.
pub const MAX_SCRIPT_FRAMES: usize = 128;
/// The size of the longest string or table that is read. A longer one is taken to be garbage.
const MAX_READ_BYTES: u64 = 32 << 20;

/// A reader of one interpreter's frames.
pub trait FrameSource {
    /// Appends the thread's interpreted frames to `frames`, innermost first. Returns `None` if it had to stop early.
    fn read_frames(
        &mut self,
        memory: ProcessMemory,
        native: &[UnwoundFrame],
        frames: &mut Vec<ScriptFrame>,
    ) -> Option<()>;
}

/// The pages of a process that have been read during one stop of a thread. A deep stack takes tens of thousands of small
/// reads, and a system call for each would be slow.
pub struct TraceePageCache<'a> {
    pub tracee: &'a Tracee,
    /// The content of each page by its address, or `None` if it cannot be read.
    pages: RefCell<FxHashMap<u64, Option<Vec<u8>>>>,
}

impl<'a> TraceePageCache<'a> {
    pub fn new(tracee: &'a Tracee) -> Self {
        Self { tracee, pages: RefCell::default() }
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let offset = (address % PAGE_SIZE) as usize;
        if offset + bytes.len() > PAGE_SIZE as usize {
            return self.tracee.read(address, bytes).ok();
        }
        let mut pages = self.pages.borrow_mut();
        let page = pages.entry(address - offset as u64).or_insert_with_key(|&start| {
            let mut page = vec![0; PAGE_SIZE as usize];
            self.tracee.read(start, &mut page).ok().map(|()| page)
        });
        bytes.copy_from_slice(&page.as_ref()?[offset..offset + bytes.len()]);
        Some(())
    }
}

/// The memory of a stopped thread's process. A read is given as a base address and an offset, and returns `None` if
/// nothing is mapped there.
#[derive(Clone, Copy)]
pub struct ProcessMemory<'a>(pub &'a TraceePageCache<'a>);

impl ProcessMemory<'_> {
    fn array<const N: usize>(self, base: u64, offset: i64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read(base.wrapping_add_signed(offset), &mut bytes).map(|()| bytes)
    }

    pub fn bytes(self, base: u64, offset: i64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = (length <= MAX_READ_BYTES).then(|| vec![0; length as usize])?;
        self.0.read(base.wrapping_add_signed(offset), &mut bytes).map(|()| bytes)
    }

    pub fn u8(self, base: u64, offset: i64) -> Option<u8> {
        self.array(base, offset).map(u8::from_le_bytes)
    }

    pub fn u16(self, base: u64, offset: i64) -> Option<u16> {
        self.array(base, offset).map(u16::from_le_bytes)
    }

    pub fn i32(self, base: u64, offset: i64) -> Option<i32> {
        self.array(base, offset).map(i32::from_le_bytes)
    }

    pub fn word(self, base: u64, offset: i64) -> Option<u64> {
        self.array(base, offset).map(u64::from_le_bytes)
    }

    /// Reads a pointer. Returns `None` if it is null.
    pub fn pointer(self, base: u64, offset: i64) -> Option<u64> {
        self.word(base, offset).filter(|&address| address != 0)
    }

    pub fn c_string(self, address: u64) -> Option<String> {
        String::from_utf8(self.0.tracee.read_string(address).ok()?).ok()
    }
}

/// Returns the run-time address of one of an object's variables.
pub fn variable_address(object: &LoadedElfObject, name: &str) -> Option<u64> {
    Some(object.elf.variable_address(name)?.wrapping_add(object.shift))
}
