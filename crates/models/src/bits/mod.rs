//! Models of hardware faults: corrupted bits in registers, memory and code, faulty pins of the memory bus, and skipped
//! instructions.

mod bus;
mod code;
mod java;
mod label;
mod list;
mod mem;
mod reg;
mod sequence;
mod skip;

pub use bus::MemoryBusFaultModel;
pub use code::CodeFaultModel;
pub use list::FaultListModel;
pub use mem::MemoryFaultModel;
pub use reg::RegisterFaultModel;
pub use sequence::MultiFaultInjectionHook;
pub use skip::InstructionSkipModel;
