//! What the tracer knows about the x86-64 architecture: its virtual processors, the instructions that it emulates, the
//! calling conventions, and the layout of the kernel's structures.

mod abi;
mod cpu_level;
mod cpuid;
mod instructions;

pub use abi::{
    EmulatedFileStat, SEGMENT_BASE_OPERATIONS, free_space_below_stack, hardware_exception, next_syscall_number,
    repeat_syscall, restart_interrupted_syscall, saved_signal_mask_address,
};
pub use cpu_level::CpuLevel;
pub use cpuid::VirtualCpuid;
pub use instructions::{
    answer_cpuid, answer_timestamp, mask_xgetbv, skip_instruction, trap_emulated_instructions, trapped_instruction,
};
