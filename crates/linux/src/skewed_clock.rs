//! Clock skew for unmodified programs.
//!
//! Programs in every language read the time through the vDSO. Its functions are patched to jump to code in memory that
//! is shared with faultload. That code asks the kernel for the time and applies the [`ClockSkew`] stored beside it.

use crate::elf::ElfFile;
use crate::memory::{self, TraceeSharedMemory};
use crate::tracee::{TOOL_AREA, Tracee};
use crate::{PAGE_SIZE, maps};
use anyhow::{Context, Result};
use libc::*;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{Ordering, fence};

/// The address of the replacement clock functions in each process. Their data is on the next page.
pub const CODE_ADDRESS: u64 = TOOL_AREA.start + (1 << 20);
/// The offset in the shared memory of the sequence lock that guards the skews.
const VERSION_OFFSET: u64 = PAGE_SIZE;
/// The offset in the shared memory of the count of clock readings.
const READ_COUNT_OFFSET: u64 = PAGE_SIZE + 64;
/// The offset in the shared memory of the two skews, each of which takes four words.
const SKEWS_OFFSET: u64 = PAGE_SIZE + 128;
const WALL_CLOCKS: u32 = 1 << CLOCK_REALTIME | 1 << CLOCK_REALTIME_COARSE | 1 << CLOCK_REALTIME_ALARM | 1 << CLOCK_TAI;
const MONOTONIC_CLOCKS: u32 = 1 << CLOCK_MONOTONIC
    | 1 << CLOCK_MONOTONIC_RAW
    | 1 << CLOCK_MONOTONIC_COARSE
    | 1 << CLOCK_BOOTTIME
    | 1 << CLOCK_BOOTTIME_ALARM;
/// The vDSO functions that are replaced, in the order of their replacements, which start 256 bytes apart.
const VDSO_FUNCTIONS: [&str; 3] = ["__vdso_clock_gettime", "__vdso_gettimeofday", "__vdso_time"];

// The version is a sequence lock: it is odd while the skews change, and a reading that overlaps a change is retried.
std::arch::global_asm!(
    ".pushsection .rodata.skewed_clock, \"a\"",
    ".balign 256",
    ".globl faultload_skewed_clock",
    ".hidden faultload_skewed_clock",
    "faultload_skewed_clock:",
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
    safe static faultload_skewed_clock: [u8; 256 * VDSO_FUNCTIONS.len()];
}

/// A group of system clocks that are skewed together: those that tell the date, or those that never go back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClockKind {
    Wall,
    Monotonic,
}

impl ClockKind {
    /// Classifies a `CLOCK_*` id. Returns `None` for a clock that is never skewed, such as CPU time.
    pub fn from_clock_id(clock: i32) -> Option<Self> {
        let bit = 1u32.checked_shl(clock as u32)?;
        if WALL_CLOCKS & bit != 0 {
            Some(Self::Wall)
        } else if MONOTONIC_CLOCKS & bit != 0 {
            Some(Self::Monotonic)
        } else {
            None
        }
    }

    /// The offset of this clock's skew in the shared memory, as the assembly code expects it.
    fn skew_offset(self) -> u64 {
        match self {
            Self::Wall => SKEWS_OFFSET,
            Self::Monotonic => SKEWS_OFFSET + 32,
        }
    }
}

/// How far a clock is from the real time, and how fast it drifts. Times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct ClockSkew {
    /// The real time at which the clock was off by exactly `offset`.
    pub since: i64,
    pub offset: i64,
    /// The seconds that the clock gains in each real second. It is greater than -1.
    pub drift: f64,
}

impl ClockSkew {
    /// Returns what the skewed clock shows at a real time.
    pub fn to_skewed(self, real_time: i64) -> i64 {
        real_time + self.offset + ((real_time - self.since) as f64 * self.drift) as i64
    }

    /// Returns the real time at which the skewed clock shows `skewed_time`.
    pub fn to_real(self, skewed_time: i64) -> i64 {
        let elapsed = skewed_time.saturating_sub(self.offset).saturating_sub(self.since);
        self.since.saturating_add((elapsed as f64 / (1.0 + self.drift)) as i64)
    }
}

/// The shared memory through which patched processes read skewed clocks. Forks of its creator share it too.
pub struct ClockSkewSharedMemory {
    memory: TraceeSharedMemory,
    /// The offset in the vDSO of each function that is replaced.
    entry_offsets: Vec<u64>,
}

/// The scale of the fixed-point number in which the shared memory stores a drift.
const DRIFT_UNIT: f64 = (1u64 << 32) as f64;

impl ClockSkewSharedMemory {
    pub fn new() -> Result<Self> {
        let mut memory = TraceeSharedMemory::new("clock", 2 * PAGE_SIZE)?;
        memory.write(0, &faultload_skewed_clock);
        let mapping = maps::read(crate::process::Pid::this())?.into_iter().find(|mapping| mapping.is_named("[vdso]"));
        // Without a vDSO, programs make system calls to read the time.
        let Some(mapping) = mapping else { return Ok(Self { memory, entry_offsets: Vec::new() }) };
        // SAFETY: the kernel keeps the vDSO mapped, readable and unchanged for the life of the process.
        let image = unsafe { std::slice::from_raw_parts(mapping.range.start as *const u8, mapping.size() as usize) };
        let vdso = ElfFile::open(&memory::proc_fd_path(&memory::sealed_file("vdso", image)?))?;
        let entry = |name: &str| {
            let symbol = vdso.symbols.iter().find(|symbol| symbol.raw_name == name);
            Ok(symbol.with_context(|| format!("this kernel's vDSO has no {name}"))?.range.start)
        };
        Ok(Self { memory, entry_offsets: VDSO_FUNCTIONS.into_iter().map(entry).collect::<Result<_>>()? })
    }

    /// Maps the skewed clock into a program that has just been loaded, and patches the program's vDSO to use it.
    pub fn install(&self, tracee: &mut Tracee) -> Result<()> {
        tracee.install_gadget()?;
        self.install_through_gadget(tracee)
    }

    /// Does the same for a program that has the gadget for remote system calls already.
    pub fn install_through_gadget(&self, tracee: &mut Tracee) -> Result<()> {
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

    /// The descriptor that a process must keep open in order to install the clock.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.memory.descriptor()
    }

    /// Reads the current skew of a clock.
    pub fn skew(&self, clock_kind: ClockKind) -> ClockSkew {
        loop {
            let version = self.memory.read_word(VERSION_OFFSET) & !1;
            let [since, offset, drift] =
                [0, 8, 16].map(|at| self.memory.read_word(clock_kind.skew_offset() + at) as i64);
            if self.memory.read_word(VERSION_OFFSET) == version {
                return ClockSkew { since, offset, drift: drift as f64 / DRIFT_UNIT };
            }
        }
    }

    /// Replaces a clock's skew. `change` should read the time only when it is called, so that no program's reading
    /// falls between the old skew and the new one.
    pub fn update(&mut self, clock_kind: ClockKind, change: impl FnOnce(ClockSkew) -> ClockSkew) {
        let version = self.memory.read_word(VERSION_OFFSET);
        let old = self.skew(clock_kind);
        self.memory.write(VERSION_OFFSET, &(version + 1).to_ne_bytes());
        fence(Ordering::SeqCst);
        let ClockSkew { since, offset, drift } = change(old);
        self.memory.write(
            clock_kind.skew_offset(),
            [since, offset, (drift * DRIFT_UNIT) as i64].map(i64::to_ne_bytes).as_flattened(),
        );
        fence(Ordering::SeqCst);
        self.memory.write(VERSION_OFFSET, &(version + 2).to_ne_bytes());
    }

    /// The approximate number of times that programs have read the time through the vDSO.
    pub fn read_count(&self) -> u64 {
        self.memory.read_word(READ_COUNT_OFFSET)
    }
}
