//! Clocks that are off, for unmodified programs.
//!
//! Programs of every kind read the time through the vDSO. Its functions are made to jump to code in memory that is
//! shared with the tool, which asks the kernel for the time and applies the [`Skew`] that is stored beside it.

use crate::elf::ElfFile;
use crate::memory::{self, SharedMemory};
use crate::tracee::{TOOL_AREA, Tracee};
use crate::{PAGE_SIZE, maps};
use anyhow::{Context, Result};
use libc::*;
use std::sync::atomic::{Ordering, fence};

/// Where the code is in each process. The data is on the next page.
pub const CODE_ADDRESS: u64 = TOOL_AREA.start + (1 << 20);
/// Offsets in the shared memory. Each [`Skew`] takes four words.
const VERSION_OFFSET: u64 = PAGE_SIZE;
const READ_COUNT_OFFSET: u64 = PAGE_SIZE + 64;
const SKEWS_OFFSET: u64 = PAGE_SIZE + 128;
const WALL_CLOCKS: u32 = 1 << CLOCK_REALTIME | 1 << CLOCK_REALTIME_COARSE | 1 << CLOCK_REALTIME_ALARM | 1 << CLOCK_TAI;
const MONOTONIC_CLOCKS: u32 = 1 << CLOCK_MONOTONIC
    | 1 << CLOCK_MONOTONIC_RAW
    | 1 << CLOCK_MONOTONIC_COARSE
    | 1 << CLOCK_BOOTTIME
    | 1 << CLOCK_BOOTTIME_ALARM;
/// In the order of their code, each at a multiple of 256 bytes.
const VDSO_FUNCTIONS: [&str; 3] = ["__vdso_clock_gettime", "__vdso_gettimeofday", "__vdso_time"];

// The version is odd while the skews change, and a reading that meets a change is made again.
std::arch::global_asm!(
    ".pushsection .rodata.false_clock, \"a\"",
    ".balign 256",
    ".globl faultload_false_clock",
    ".hidden faultload_false_clock",
    "faultload_false_clock:",
    "2: mov r8, {data}",
    "   mov r9, [r8]",
    "   mov eax, {clock_gettime}",
    "   syscall",
    "   test eax, eax",
    "   jnz 4f",
    "   cmp edi, 31",
    "   ja 4f",
    "   lea r10, [r8 + 128]",
    "   mov ecx, {wall}",
    "   bt ecx, edi",
    "   jc 3f",
    "   add r10, 32",
    "   mov ecx, {monotonic}",
    "   bt ecx, edi",
    "   jnc 4f",
    "3: imul r11, [rsi], 1000000000",
    "   add r11, [rsi + 8]",
    "   mov rax, r11",
    "   sub rax, [r10]",
    "   imul qword ptr [r10 + 16]",
    "   shrd rax, rdx, 32",
    "   add rax, r11",
    "   add rax, [r10 + 8]",
    "   and r9, -2",
    "   cmp r9, [r8]",
    "   jne 2b",
    "   xor edx, edx",
    "   mov ecx, 1000000000",
    "   div rcx",
    "   mov [rsi], rax",
    "   mov [rsi + 8], rdx",
    "   inc qword ptr [r8 + 64]",
    "   xor eax, eax",
    "4: ret",
    ".balign 256",
    // gettimeofday. The kernel fills in the time zone.
    "   mov eax, {gettimeofday}",
    "   syscall",
    "   test eax, eax",
    "   jnz 5f",
    "   test rdi, rdi",
    "   jz 5f",
    "   mov rsi, rdi",
    "   xor edi, edi",
    "   call 2b",
    "   mov rax, [rsi + 8]",
    "   xor edx, edx",
    "   mov ecx, 1000",
    "   div rcx",
    "   mov [rsi + 8], rax",
    "   xor eax, eax",
    "5: ret",
    ".balign 256",
    // time
    "   push rdi",
    "   sub rsp, 16",
    "   mov rsi, rsp",
    "   xor edi, edi",
    "   call 2b",
    "   pop rax",
    "   pop rdi",
    "   pop rdi",
    "   test rdi, rdi",
    "   jz 6f",
    "   mov [rdi], rax",
    "6: ret",
    ".balign 256",
    ".popsection",
    data = const CODE_ADDRESS + VERSION_OFFSET,
    clock_gettime = const SYS_clock_gettime,
    gettimeofday = const SYS_gettimeofday,
    wall = const WALL_CLOCKS,
    monotonic = const MONOTONIC_CLOCKS,
);

// SAFETY: the assembly above defines this symbol as three blocks of 256 constant bytes.
unsafe extern "C" {
    safe static faultload_false_clock: [u8; 256 * VDSO_FUNCTIONS.len()];
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClockKind {
    Wall,
    Monotonic,
}

impl ClockKind {
    /// `None` for a clock that is never off, such as processor time.
    pub fn from_clock_id(clock: i32) -> Option<Self> {
        let bit = 1u32.checked_shl(clock as u32)?;
        (WALL_CLOCKS & bit != 0).then_some(Self::Wall).or((MONOTONIC_CLOCKS & bit != 0).then_some(Self::Monotonic))
    }
}

/// How far a clock is off. Times are nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct ClockSkew {
    /// The true time at which it was off by `offset`.
    pub since: i64,
    pub offset: i64,
    /// How much it gains in each second, in seconds. Above -1.
    pub drift: f64,
}

impl ClockSkew {
    pub fn to_skewed(self, real_time: i64) -> i64 {
        real_time + self.offset + ((real_time - self.since) as f64 * self.drift) as i64
    }

    /// The inverse of [`shown_at`](Self::shown_at).
    pub fn to_real(self, shown: i64) -> i64 {
        let since = shown.saturating_sub(self.offset).saturating_sub(self.since);
        self.since.saturating_add((since as f64 / (1.0 + self.drift)) as i64)
    }
}

/// Forks of the process that made it share it.
pub struct SkewedClock {
    memory: SharedMemory,
    /// Where each of the functions starts in the vDSO.
    entry_offsets: Vec<u64>,
}

const DRIFT_UNIT: f64 = (1u64 << 32) as f64;

impl SkewedClock {
    pub fn new() -> Result<Self> {
        let mut memory = SharedMemory::new("clock", 2 * PAGE_SIZE)?;
        memory.write(0, &faultload_false_clock);
        let own = maps::read(crate::process::Pid::this())?.into_iter().find(|mapping| mapping.is_named("[vdso]"));
        // Without one, programs make system calls.
        let Some(own) = own else { return Ok(Self { memory, entry_offsets: Vec::new() }) };
        // SAFETY: the kernel keeps the vDSO mapped, readable and unchanged for the life of the process.
        let image = unsafe { std::slice::from_raw_parts(own.range.start as *const u8, own.size() as usize) };
        let vdso = ElfFile::open(&memory::proc_fd_path(&memory::sealed_file("vdso", image)?))?;
        let entry = |name: &str| {
            let symbol = vdso.symbols.iter().find(|symbol| symbol.raw_name == name);
            Ok(symbol.with_context(|| format!("this kernel's vDSO has no {name}"))?.range.start)
        };
        Ok(Self { memory, entry_offsets: VDSO_FUNCTIONS.into_iter().map(entry).collect::<Result<_>>()? })
    }

    /// For a program that has just been loaded.
    pub fn install(&self, tracee: &mut Tracee) -> Result<()> {
        tracee.install_gadget()?;
        let parts = [
            (CODE_ADDRESS..CODE_ADDRESS + PAGE_SIZE, 0, PROT_EXEC),
            (CODE_ADDRESS + PAGE_SIZE..CODE_ADDRESS + 2 * PAGE_SIZE, PAGE_SIZE, PROT_WRITE),
        ];
        tracee.map_shared(self.memory.descriptor(), &parts)?;
        for vdso in maps::read(tracee.pid())?.iter().filter(|mapping| mapping.is_named("[vdso]")) {
            for (target, entry) in (CODE_ADDRESS..).step_by(256).zip(&self.entry_offsets) {
                // `mov rax, target; jmp rax`, which fits as functions are 16 bytes apart at least.
                tracee.poke(
                    vdso.range.start + entry,
                    &[&[0x48, 0xb8], &target.to_le_bytes()[..], &[0xff, 0xe0]].concat(),
                )?;
            }
        }
        Ok(())
    }

    pub fn skew(&self, clock_kind: ClockKind) -> ClockSkew {
        loop {
            let version = self.memory.read_word(VERSION_OFFSET) & !1;
            let [since, offset, drift] =
                [0, 8, 16].map(|at| self.memory.read_word(SKEWS_OFFSET + 32 * clock_kind as u64 + at) as i64);
            if self.memory.read_word(VERSION_OFFSET) == version {
                return ClockSkew { since, offset, drift: drift as f64 / DRIFT_UNIT };
            }
        }
    }

    /// `change` should take the time only when it is called, so that no reading falls between the two skews.
    pub fn update(&mut self, clock_kind: ClockKind, change: impl FnOnce(ClockSkew) -> ClockSkew) {
        let (version, old) = (self.memory.read_word(VERSION_OFFSET), self.skew(clock_kind));
        self.memory.write(VERSION_OFFSET, &(version + 1).to_ne_bytes());
        fence(Ordering::SeqCst);
        let ClockSkew { since, offset, drift } = change(old);
        self.memory.write(
            SKEWS_OFFSET + 32 * clock_kind as u64,
            [since, offset, (drift * DRIFT_UNIT) as i64].map(i64::to_ne_bytes).as_flattened(),
        );
        fence(Ordering::SeqCst);
        self.memory.write(VERSION_OFFSET, &(version + 2).to_ne_bytes());
    }

    /// About how often the time has been read through the vDSO.
    pub fn read_count(&self) -> u64 {
        self.memory.read_word(READ_COUNT_OFFSET)
    }
}
