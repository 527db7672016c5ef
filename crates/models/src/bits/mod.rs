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

pub use bus::BusFaultModel;
pub use bus_fault::{ActiveBusFault, BusPinFault};
pub use code::CodeFaultModel;
pub use flip::{ActiveBitFlip, WordBitFlip};
pub use list::FaultListModel;
pub use list_file::{FaultListEntry, read_fault_list};
pub use mem::MemoryFaultModel;
pub use pin::BusPin;
pub use reg::RegisterFaultModel;
pub use repetition::with_persistence;
pub use sequence::FaultSequence;
