//! The registers of an x86-64 thread, and the conventions that system calls and signals follow in them.

use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

/// A thread's general-purpose registers, in the layout of the kernel's `user_regs_struct`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GeneralPurposeRegisters {
    pub r15: u64,
    pub r14: u64,
    pub r13: u64,
    pub r12: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub r11: u64,
    pub r10: u64,
    pub r9: u64,
    pub r8: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rsi: u64,
    pub rdi: u64,
    /// The number of the system call in progress, or all ones.
    pub orig_rax: u64,
    pub rip: u64,
    pub cs: u64,
    pub flags: u64,
    pub rsp: u64,
    pub ss: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    pub ds: u64,
    pub es: u64,
    pub fs: u64,
    pub gs: u64,
}

/// The results from `-ERESTART_RESTARTBLOCK` to `-ERESTARTSYS`, which only the kernel and a tracer ever see.
const KERNEL_RESTART_CODES: std::ops::RangeInclusive<i64> = -516..=-512;

const _: () = assert!(size_of::<GeneralPurposeRegisters>() == size_of::<libc::user_regs_struct>());

impl GeneralPurposeRegisters {
    pub const TRAP_FLAG: u64 = 1 << 8;
    pub const DIRECTION_FLAG: u64 = 1 << 10;
    const RESUME_FLAG: u64 = 1 << 16;

    /// Returns a general-purpose register by its number in the instruction encoding: rax, rcx, rdx, rbx, rsp, rbp, rsi,
    /// rdi, and then r8 to r15.
    pub fn general_mut(&mut self, number: usize) -> &mut u64 {
        let Self { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = self;
        let all = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
        all.into_iter().nth(number).expect("there are 16 general registers")
    }

    /// The number of the system call that the thread is stopped in. The kernel ignores the register's high half.
    pub fn syscall_number(&self) -> i64 {
        (self.orig_rax as i32).into()
    }

    pub fn instruction_pointer(&self) -> u64 {
        self.rip
    }

    pub fn stack_pointer(&self) -> u64 {
        self.rsp
    }

    /// The result of the system call that has just returned: a value, or a negated error number.
    pub fn syscall_result(&self) -> i64 {
        self.rax as i64
    }

    pub fn set_syscall_result(&mut self, result: i64) {
        self.rax = result as u64;
    }

    /// Whether a system call was interrupted, and the kernel has yet to decide whether to start it again.
    pub fn is_in_interrupted_syscall(&self) -> bool {
        self.orig_rax as i64 >= 0 && KERNEL_RESTART_CODES.contains(&(self.rax as i64))
    }

    /// Whether the registers are still as a system call has left them.
    pub fn is_after_syscall(&self) -> bool {
        self.rcx == self.rip || self.is_in_interrupted_syscall()
    }

    /// Whether the registers are as the kernel sets them for a signal handler, with the saved context just above the
    /// return address.
    pub fn is_at_handler_entry(&self) -> bool {
        self.rax == 0 && self.rdx == self.rsp.wrapping_add(8)
    }

    /// Whether the next instruction was begun before, because it had a page fault or has a repeat prefix.
    pub fn resumes_instruction(&self) -> bool {
        self.flags & Self::RESUME_FLAG != 0
    }

    pub fn is_64_bit(&self) -> bool {
        const USER_CODE_64: u64 = 0x33;
        self.cs == USER_CODE_64
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9]
    }

    pub fn set_syscall_arguments(&mut self, arguments: [u64; 6]) {
        [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9] = arguments;
    }

    /// Clears the parts that depend on how the thread was stopped, so that two threads' registers can be compared.
    pub fn normalized(mut self) -> Self {
        self.orig_rax = 0;
        self.flags &= !Self::RESUME_FLAG;
        self
    }
}

/// The x87, vector and mask registers, in the standard XSAVE format.
pub struct XsaveState(pub(super) Vec<u8>);

const XMM_AREA: usize = 160;
const XSAVE_HEADER_OFFSET: usize = 512;
const XSAVE_HEADER_SIZE: usize = 64;
/// The bit in the XSAVE header for the xmm registers. The constants below number the other state components.
const SSE: u32 = 1;
const YMM_HIGH: u32 = 2;
const MASKS: u32 = 5;
const ZMM_HIGH: u32 = 6;
const ZMM_16_TO_31: u32 = 7;

/// The offset of each XSAVE state component, which differs between processor vendors. It is cached because `cpuid` is
/// slow in a virtual machine.
static COMPONENT_OFFSETS: LazyLock<[usize; 8]> = LazyLock::new(|| {
    std::array::from_fn(|component| {
        if component as u32 == SSE { XMM_AREA } else { __cpuid_count(0xd, component as u32).ebx as usize }
    })
});

impl XsaveState {
    /// Takes an area that the `xsave` instruction has written, and that is as long as those from the kernel.
    pub fn from_instruction(mut bytes: Vec<u8>) -> Self {
        // The kernel takes `mxcsr` only with the xmm registers, which the header leaves out if they are all zero.
        if bytes[XSAVE_HEADER_OFFSET] & 1 << SSE == 0 {
            bytes[XMM_AREA..][..16 * 16].fill(0);
            bytes[XSAVE_HEADER_OFFSET] |= 1 << SSE;
        }
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the state component that holds a byte of a vector register, and the byte's offset in it.
    fn locate(register: usize, byte: usize) -> (u32, usize) {
        match (register, byte) {
            (16.., _) => (ZMM_16_TO_31, (register - 16) * 64 + byte),
            (_, ..16) => (SSE, register * 16 + byte),
            (_, ..32) => (YMM_HIGH, register * 16 + byte - 16),
            _ => (ZMM_HIGH, register * 32 + byte - 32),
        }
    }

    fn component_byte(&mut self, (component, offset): (u32, usize)) -> Option<&mut u8> {
        let start =
            Some(COMPONENT_OFFSETS[component as usize]).filter(|&start| start != 0 && start + offset < self.0.len())?;
        // The kernel ignores a component that the header does not list.
        self.0[XSAVE_HEADER_OFFSET] |= 1 << component;
        Some(&mut self.0[start + offset])
    }

    /// A byte of an xmm, ymm or zmm register, if this processor has it.
    pub fn vector_byte(&mut self, register: usize, byte: usize) -> Option<&mut u8> {
        self.component_byte(Self::locate(register, byte))
    }

    /// A byte of an AVX-512 mask register, if this processor has it.
    pub fn mask_byte(&mut self, register: usize, byte: usize) -> Option<&mut u8> {
        self.component_byte((MASKS, register * 8 + byte))
    }

    /// The x87 and SSE state, in the format of `fxsave`.
    pub fn legacy_area(&self) -> &[u8] {
        &self.0[..XSAVE_HEADER_OFFSET]
    }
}

impl PartialEq for XsaveState {
    /// Compares all but the header, which only records which components were ever used. The kernel fills in the others.
    fn eq(&self, other: &Self) -> bool {
        self.0[..XSAVE_HEADER_OFFSET] == other.0[..XSAVE_HEADER_OFFSET]
            && self.0[XSAVE_HEADER_OFFSET + XSAVE_HEADER_SIZE..] == other.0[XSAVE_HEADER_OFFSET + XSAVE_HEADER_SIZE..]
    }
}
