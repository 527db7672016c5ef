//! The conventions of Linux on x86-64 for system calls, the stack, signals and file status.

use libc::*;
use linux::tracee::GeneralPurposeRegisters;

const ARCH_SET_GS: i32 = 0x1001;
const ARCH_SET_FS: i32 = 0x1002;
const ARCH_GET_FS: i32 = 0x1003;
const ARCH_GET_GS: i32 = 0x1004;
/// The operations of `arch_prctl` that only read or set a segment base, as thread-local storage needs.
pub const SEGMENT_BASE_OPERATIONS: [i32; 4] = [ARCH_SET_FS, ARCH_GET_FS, ARCH_SET_GS, ARCH_GET_GS];

const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
/// A function may keep data this many bytes below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;

/// The number of the system call that a thread standing before a `syscall` instruction is about to make.
pub fn next_syscall_number(registers: &GeneralPurposeRegisters) -> i64 {
    registers.rax as i64
}

/// If a signal has interrupted a system call, rewinds the thread so that it makes the call again.
pub fn restart_interrupted_syscall(registers: &mut GeneralPurposeRegisters) {
    if registers.is_in_interrupted_syscall() {
        repeat_syscall(registers, registers.syscall_number());
    }
}

/// The address of 128 bytes below the stack's red zone, where the program keeps nothing.
pub fn free_space_below_stack(registers: &GeneralPurposeRegisters) -> u64 {
    registers.rsp.wrapping_sub(2 * RED_ZONE_BYTES)
}

/// The address of the signal mask that `rt_sigreturn` will restore, for a thread at the start of a signal handler.
pub fn saved_signal_mask_address(registers: &GeneralPurposeRegisters) -> u64 {
    // The third argument of a handler points to the saved context.
    registers.rdx + std::mem::offset_of!(ucontext_t, uc_sigmask) as u64
}

/// Rewinds a thread that stands after a `syscall` instruction, so that it makes the call with this number again.
pub fn repeat_syscall(registers: &mut GeneralPurposeRegisters, number: i64) {
    registers.rax = number as u64;
    registers.rip -= SYSCALL_INSTRUCTION_BYTES;
}

/// Names the processor exception behind a signal with this `si_code`, if there was one.
pub fn hardware_exception(number: i32, code: i32) -> Option<&'static str> {
    Some(match (number, code) {
        (SIGSEGV, 1) => "unmapped address",
        (SIGSEGV, 2) => "page protection",
        (SIGSEGV, SI_KERNEL) => "general protection",
        (SIGBUS, BUS_ADRALN) => "alignment check",
        (SIGBUS, BUS_ADRERR) => "past the end of a file",
        (SIGBUS, SI_KERNEL) => "stack segment",
        (SIGILL, 1..) => "invalid opcode",
        (SIGFPE, 1) => "divide error",
        (SIGFPE, 2..) => "floating point",
        (SIGTRAP, 1..) => "breakpoint",
        _ => return None,
    })
}

/// The fields that the tracer reports in answer to `stat` and `statx`.
pub struct EmulatedFileStat {
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    /// The device that the file stands for, if it is a device file.
    pub represented_device: u64,
    pub size: u64,
    pub block_size: u64,
    /// The seconds and nanoseconds that serve as the times of access, modification and change alike.
    pub time: [u64; 2],
}

fn pack_u32s(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

impl EmulatedFileStat {
    /// The file's size in units of 512 bytes, rounded up to whole blocks.
    fn sectors(&self) -> u64 {
        self.size.next_multiple_of(self.block_size) / 512
    }

    /// Encodes the status as a `struct stat`.
    pub fn to_stat(&self) -> Vec<u64> {
        let [seconds, nanos] = self.time;
        let mut words = Vec::with_capacity(size_of::<stat>() / 8);
        words.extend([self.device, self.inode, self.links, pack_u32s(self.mode, self.user), self.group.into()]);
        words.extend([self.represented_device, self.size, self.block_size, self.sectors()]);
        words.extend([seconds, nanos, seconds, nanos, seconds, nanos, 0, 0, 0]);
        words
    }

    /// Encodes the status as a `struct statx`, without a time of creation.
    pub fn to_statx(&self) -> Vec<u64> {
        let [seconds, nanos] = self.time;
        let mut words = Vec::with_capacity(size_of::<statx>() / 8);
        words.extend([
            pack_u32s(STATX_BASIC_STATS, self.block_size as u32),
            0,
            pack_u32s(self.links as u32, self.user),
        ]);
        words.extend([pack_u32s(self.group, self.mode), self.inode, self.size, self.sectors(), 0]);
        words.extend([seconds, nanos, 0, 0, seconds, nanos, seconds, nanos]);
        words.extend([self.represented_device, self.device].map(|device| pack_u32s(major(device), minor(device))));
        words.resize(size_of::<statx>() / 8, 0);
        words
    }
}
