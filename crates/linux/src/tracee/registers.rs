//! A tracee's registers.

use super::{Tracee, ptrace};
use anyhow::Result;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

/// The kernel's `user_regs_struct`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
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

const _: () = assert!(size_of::<Registers>() == size_of::<libc::user_regs_struct>());

impl Registers {
    pub const TRAP_FLAG: u64 = 1 << 8;
    pub const DIRECTION_FLAG: u64 = 1 << 10;
    const RESUME_FLAG: u64 = 1 << 16;

    /// A general register by its number in the instruction encoding: rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8….
    pub fn general_mut(&mut self, number: usize) -> &mut u64 {
        let Self { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, .. } = self;
        let all = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
        all.into_iter().nth(number).expect("there are 16 general registers")
    }

    /// Of the system call that the tracee is stopped in. The kernel ignores the high half.
    pub fn syscall_number(&self) -> i64 {
        (self.orig_rax as i32).into()
    }

    /// Whether a system call was interrupted, and the kernel has yet to decide whether to start it again.
    pub fn is_in_interrupted_syscall(&self) -> bool {
        self.orig_rax as i64 >= 0 && (-516..=-512).contains(&(self.rax as i64))
    }

    /// Whether they are still as a system call has left them.
    pub fn is_after_syscall(&self) -> bool {
        self.rcx == self.rip || self.is_in_interrupted_syscall()
    }

    /// Whether they are as the kernel sets them for a signal handler, with its context after the return address.
    pub fn is_at_handler_entry(&self) -> bool {
        self.rax == 0 && self.rdx == self.rsp.wrapping_add(8)
    }

    /// Whether the next instruction has been begun before: it had a page fault, or it repeats.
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

    /// Without what depends on how the tracee was stopped.
    pub fn normalized(mut self) -> Self {
        self.orig_rax = 0;
        self.flags &= !Self::RESUME_FLAG;
        self
    }
}

/// The x87, vector and mask registers, in the standard XSAVE format.
pub struct XsaveState(Vec<u8>);

const NT_X86_XSTATE: usize = 0x202;
const XMM_AREA: usize = 160;
const XSAVE_HEADER_OFFSET: usize = 512;
/// Parts of the state by their bit in the header.
const SSE: u32 = 1;
const YMM_HIGH: u32 = 2;
const MASKS: u32 = 5;
const ZMM_HIGH: u32 = 6;
const ZMM_16_TO_31: u32 = 7;

/// Where each part starts, which differs between makers. `cpuid` is slow in a virtual machine.
static COMPONENT_OFFSETS: LazyLock<[usize; 8]> = LazyLock::new(|| {
    std::array::from_fn(|part| if part as u32 == SSE { XMM_AREA } else { __cpuid_count(0xd, part as u32).ebx as usize })
});

impl XsaveState {
    /// The part and the offset that hold a byte of a vector register.
    fn locate(register: usize, byte: usize) -> (u32, usize) {
        match (register, byte) {
            (16.., _) => (ZMM_16_TO_31, (register - 16) * 64 + byte),
            (_, ..16) => (SSE, register * 16 + byte),
            (_, ..32) => (YMM_HIGH, register * 16 + byte - 16),
            _ => (ZMM_HIGH, register * 32 + byte - 32),
        }
    }

    fn component_byte(&mut self, (part, offset): (u32, usize)) -> Option<&mut u8> {
        let start =
            Some(COMPONENT_OFFSETS[part as usize]).filter(|&start| start != 0 && start + offset < self.0.len())?;
        // The kernel ignores a part that the header does not list.
        self.0[XSAVE_HEADER_OFFSET] |= 1 << part;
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

    /// The x87 and SSE part, in the format of `fxsave`.
    pub fn legacy_area(&self) -> &[u8] {
        &self.0[..XSAVE_HEADER_OFFSET]
    }
}

impl PartialEq for XsaveState {
    /// The header only tells which parts were ever used, and the kernel fills in the others.
    fn eq(&self, other: &Self) -> bool {
        self.0[..XSAVE_HEADER_OFFSET] == other.0[..XSAVE_HEADER_OFFSET]
            && self.0[XSAVE_HEADER_OFFSET + 64..] == other.0[XSAVE_HEADER_OFFSET + 64..]
    }
}

impl Tracee {
    pub fn vector_state(&self) -> Result<XsaveState> {
        let mut bytes = vec![0u8; 16 << 10];
        let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        ptrace(libc::PTRACE_GETREGSET, self.pid, NT_X86_XSTATE, &raw mut buffer as usize)?;
        bytes.truncate(buffer.iov_len);
        Ok(XsaveState(bytes))
    }

    pub fn set_vector_state(&mut self, state: &XsaveState) -> Result<()> {
        let buffer = libc::iovec { iov_base: state.0.as_ptr().cast_mut().cast(), iov_len: state.0.len() };
        ptrace(libc::PTRACE_SETREGSET, self.pid, NT_X86_XSTATE, &raw const buffer as usize)?;
        Ok(())
    }
}
