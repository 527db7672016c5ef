//! The typed facts about a fault that its row gives in columns of their own.

use linux::elf::ElfFile;
use std::rc::Rc;

/// Where a fault hits. A field is `None` if it does not apply to the fault's model.
#[derive(Clone, Default)]
pub struct FaultHitLocation {
    /// The register, named as the instruction or the fault list names it, in lower case.
    pub register: Option<String>,
    /// The lowest of the faulted bits, counted within the register, the instruction, the byte at `memory_address`, the
    /// bus lines or the parameter.
    pub bit: Option<u32>,
    /// The run-time address of the byte of data that holds `bit`.
    pub memory_address: Option<u64>,
    pub area: Option<MemoryArea>,
    /// The variable that holds the byte at `memory_address`.
    pub variable: Option<VariableOffset>,
    /// The mnemonic of the instruction at which the fault is injected, as it was before the fault.
    pub opcode: Option<String>,
}

/// The part of a process's memory that a `mem` fault hits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryArea {
    Stack,
    Heap,
    /// The data segments of the program and its libraries.
    Static,
    /// The heap of a HotSpot Java virtual machine.
    JavaHeap,
}

impl MemoryArea {
    pub const ALL: [Self; 4] = [Self::Stack, Self::Heap, Self::Static, Self::JavaHeap];

    /// The area's name in `--region` and in the description of a fault.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stack => "stack",
            Self::Heap => "heap",
            Self::Static => "static",
            Self::JavaHeap => "java-heap",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|area| area.name() == name)
    }
}

/// A byte of a global variable, given as the variable's name and the byte's offset in it.
#[derive(Clone)]
pub struct VariableOffset {
    pub name: String,
    pub offset: u64,
}

impl VariableOffset {
    /// Looks up the symbol that covers a run-time address. `loaded` has each object with its relocation offset.
    pub fn find(address: u64, loaded: &[(Rc<ElfFile>, u64)]) -> Option<Self> {
        loaded.iter().find_map(|(elf, shift)| {
            let file_address = address.wrapping_sub(*shift);
            let symbol = elf.symbol_at(file_address)?;
            Some(Self { name: symbol.name(), offset: file_address - symbol.range.start })
        })
    }
}

/// The lowest of a fault's bit numbers, or `None` if it has none.
pub(crate) fn lowest_bit(bits: &[u64]) -> Option<u32> {
    bits.iter().min().map(|&bit| bit as u32)
}
