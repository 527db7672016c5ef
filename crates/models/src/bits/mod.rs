//! Models of hardware faults: corrupted bits in registers, memory and code, and faulty pins of the memory bus.

mod bus;
mod code;
mod java;
mod label;
mod list;
mod mem;
mod reg;
mod sequence;

pub use bus::MemoryBusFaultModel;
pub use code::CodeFaultModel;
pub use list::FaultListModel;
pub use mem::MemoryFaultModel;
pub use reg::RegisterFaultModel;
pub use sequence::MultiFaultInjectionHook;
