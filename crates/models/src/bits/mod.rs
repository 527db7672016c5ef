//! Models of hardware faults: corrupted bits in registers, memory and code, and faulty pins of the memory bus.

mod bus;
mod bus_fault;
mod code;
mod flip;
mod java;
mod label;
mod list;
mod list_file;
mod mem;
mod pin;
mod reg;
mod repetition;
mod sequence;

pub use bus::MemoryBusFaultModel;
pub use bus_fault::{MemoryBusFaultHook, MemoryBusPinFault};
pub use code::CodeFaultModel;
pub use flip::{BitFlipHook, WordBitFlip};
pub use list::FaultListModel;
pub use list_file::{BitFaultFileEntry, read_fault_list};
pub use mem::MemoryFaultModel;
pub use pin::BusPinKind;
pub use reg::RegisterFaultModel;
pub use repetition::with_persistence;
pub use sequence::MultiFaultInjectionHook;
