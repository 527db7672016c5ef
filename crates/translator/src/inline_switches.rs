//! Switches between spinning threads that translated code makes by itself, which saves a ptrace stop for each.
//!
//! The tracer puts the registers of the waiting threads in shared memory, with the order of their next turns. A thread
//! that has used up its `pause` instructions then saves its own registers there and loads those of the next. Each turn
//! gets a new instruction counter, and leaves a record from which the tracer counts it afterwards.

use crate::cache::{CodeCache, TranslatedTraceExitId};
use crate::counter::{InstructionAndSiteCounts, InstructionCounterBaseline};
use crate::emit::{CodeBuffer, RAX, RBX, RCX, RSP};
use crate::layout;
use crate::stop::TranslatorStopCondition;
use linux::tracee::{GeneralPurposeRegisters, XsaveState};

/// The exit number with which a process traps if the thread that it has switched to is at an untranslated address.
pub(crate) const SWITCH_EXIT: u32 = u32::MAX;

/// The number of words that the stub pushes below a thread's XSAVE area.
const PUSHED_WORDS: usize = 20;
/// The offset of the XSAVE area in a thread's context. It has to be a multiple of 64.
const XSAVE_OFFSET: u64 = 8 * PUSHED_WORDS.next_multiple_of(8) as u64;
/// The state components that are saved: all but the matrix registers, which no run is given.
const XSAVE_COMPONENTS: u32 = !(3 << 17);
/// The carry, parity, adjust, zero, sign, direction and overflow flags, in which threads may differ.
const ORDINARY_FLAGS: u64 = 0xcd5;
/// Where the header of an XSAVE area lies in it. `xrstor64` faults unless its reserved bytes are zero.
const XSAVE_HEADER_OFFSET: u64 = 512;
const XSAVE_HEADER_BYTES: usize = 64;

/// The offsets in the record of a turn. The tracer writes the context of the thread that runs next.
const NEXT_CONTEXT: u8 = 0;
/// The stub writes the values that these slots had at the end of the turn.
const RECORDED_SLOTS: [(u64, u8); 3] = [(layout::COUNTER, 8), (layout::EXIT_ID, 16), (layout::EVENTS_LEFT, 24)];
const RECORD_BYTES: u8 = 32;

/// The most switches that one [`InlineSwitchPlan`] can hold.
pub const MAX_INLINE_SWITCHES: usize = (layout::TURN_RECORDS_SIZE / RECORD_BYTES as u64) as usize;

/// The thread switches that a process may make by itself.
pub struct InlineSwitchPlan<'a> {
    /// The registers of the threads that wait for a turn. They have the numbers from 1 on, and the running thread has 0.
    pub waiting: Vec<(&'a GeneralPurposeRegisters, &'a XsaveState)>,
    /// The numbers of the threads that get the next turns.
    pub turns: Vec<usize>,
    /// The instructions for which each of those turns may go on before the process stops for the tracer.
    pub instructions: u64,
    /// The same in events, which are [inline calls](crate::InlineCallAllowance).
    pub events: u64,
    /// The `pause` instructions that each of those turns may execute without ending.
    pub pauses: u64,
}

/// Lists the registers in the order of their addresses, after the stub has pushed them.
fn pushed_words(registers: &mut GeneralPurposeRegisters) -> [&mut u64; PUSHED_WORDS] {
    #[rustfmt::skip]
    let GeneralPurposeRegisters {
        gs_base, fs_base, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbx, rdx, rcx, rax, rip, rsp, flags, ..
    } = registers;
    [gs_base, fs_base, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rbx, rdx, rcx, rax, rip, rsp, flags]
}

fn xsave_address(thread: usize) -> u64 {
    layout::CONTEXTS + thread as u64 * layout::CONTEXT_SIZE + XSAVE_OFFSET
}

fn pushed_addresses(thread: usize) -> impl Iterator<Item = u64> {
    (xsave_address(thread) - 8 * PUSHED_WORDS as u64..).step_by(8)
}

fn record_address(turn: usize, offset: u8) -> u64 {
    layout::TURN_RECORDS + turn as u64 * u64::from(RECORD_BYTES) + u64::from(offset)
}

/// Returns the baseline of the counter of a turn that begins at `count` and may last for so many instructions.
fn turn_baseline(count: InstructionAndSiteCounts, instructions: u64) -> InstructionCounterBaseline {
    InstructionCounterBaseline::new(count, TranslatorStopCondition::instructions(count.instructions + instructions))
}

impl InlineSwitchPlan<'_> {
    /// Whether the stub can exchange all that tells these threads from the running one.
    pub(crate) fn is_feasible(&self, running: &GeneralPurposeRegisters) -> bool {
        let unexchanged = |registers: &GeneralPurposeRegisters| {
            let GeneralPurposeRegisters { cs, ss, ds, es, fs, gs, flags, .. } = registers.normalized();
            [cs, ss, ds, es, fs, gs, flags & !ORDINARY_FLAGS]
        };
        let fits = |&(registers, vectors): &(_, &XsaveState)| {
            unexchanged(registers) == unexchanged(running)
                && vectors.as_bytes().len() as u64 <= layout::CONTEXT_SIZE - XSAVE_OFFSET
        };
        linux::process::can_set_segment_bases()
            && (1..layout::MAX_CONTEXTS as usize).contains(&self.waiting.len())
            && self.turns.len() <= MAX_INLINE_SWITCHES
            && self.waiting.iter().all(fits)
    }

    pub(crate) fn grant(&self, cache: &mut CodeCache) {
        // The string log may have left bytes in the running thread's header, of which `xsave64` writes only the first 8.
        cache.write_data(xsave_address(0) + XSAVE_HEADER_OFFSET, &[0; XSAVE_HEADER_BYTES]);
        for (thread, &(&(mut registers), vectors)) in (1..).zip(&self.waiting) {
            for (address, word) in pushed_addresses(thread).zip(pushed_words(&mut registers)) {
                cache.set_slot(address, *word);
            }
            cache.write_data(xsave_address(thread), vectors.as_bytes());
        }
        for (turn, &thread) in self.turns.iter().enumerate() {
            cache.set_slot(record_address(turn, NEXT_CONTEXT), xsave_address(thread));
        }
        cache.set_slot(layout::RUNNING_CONTEXT, xsave_address(0));
        cache.set_slot(layout::NEXT_TURN_RECORD, layout::TURN_RECORDS);
        cache.set_slot(layout::TURN_COUNTER, turn_baseline(Default::default(), self.instructions).charged(0));
        cache.set_slot(layout::TURN_EVENTS, self.events);
        cache.set_slot(layout::TURN_PAUSES, self.pauses);
        cache.set_slot(layout::SWITCHES_LEFT, self.turns.len() as u64);
    }

    /// Reads the registers that the stub has saved for a thread.
    pub(crate) fn saved_registers(&self, thread: usize, cache: &CodeCache) -> (GeneralPurposeRegisters, XsaveState) {
        let (&(mut registers), vectors) = self.waiting[0];
        for (address, word) in pushed_addresses(thread).zip(pushed_words(&mut registers)) {
            *word = cache.slot(address);
        }
        let words = (xsave_address(thread)..).step_by(8).flat_map(|address| cache.slot(address).to_ne_bytes());
        (registers, XsaveState::from_instruction(words.take(vectors.as_bytes().len()).collect()))
    }
}

/// The number of switches that the process has made under the latest plan, or 0 once that has been revoked.
pub(crate) fn switches_made(cache: &CodeCache) -> usize {
    let recorded_bytes = cache.slot(layout::NEXT_TURN_RECORD).saturating_sub(layout::TURN_RECORDS);
    // The process can write to the slot, so it is not trusted to stay within the records.
    ((recorded_bytes / u64::from(RECORD_BYTES)) as usize).min(MAX_INLINE_SWITCHES)
}

/// The events that were left to a turn when it ended.
pub(crate) fn events_left_after(turn: usize, cache: &CodeCache) -> u64 {
    cache.slot(record_address(turn, RECORDED_SLOTS[2].1))
}

/// Counts the turns that have ended since the counter had this baseline, and returns the baseline of the running turn.
pub(crate) fn count_turns(mut baseline: InstructionCounterBaseline, cache: &CodeCache) -> InstructionCounterBaseline {
    for turn in 0..switches_made(cache) {
        let [counter, exit, _] = RECORDED_SLOTS.map(|(_, offset)| cache.slot(record_address(turn, offset)));
        let (trace, exit) = cache.exit(TranslatedTraceExitId(exit as u32));
        let count = baseline.read(counter.wrapping_sub(cache[trace].cost.remaining_after(exit.executed)));
        baseline = InstructionCounterBaseline::with_value(cache.slot(layout::TURN_COUNTER), count);
    }
    baseline
}

pub(crate) fn revoke(cache: &mut CodeCache) {
    cache.set_slot(layout::SWITCHES_LEFT, 0);
    cache.set_slot(layout::NEXT_TURN_RECORD, 0);
}

/// Emits the stub, which expects the exit's number and, as the branch target, the address at which the thread goes on.
pub(crate) fn emit_stub(code: &mut CodeBuffer, trap_stub: u64) {
    let general = || (0..16).filter(|&register| register != RSP);
    let select_components = |code: &mut CodeBuffer| {
        code.load_immediate(RAX, XSAVE_COMPONENTS.into());
        code.emit(&[0x31, 0xd2]); // xor edx, edx
    };
    let is_unplanned = code.count_down(layout::SWITCHES_LEFT);
    code.patch(is_unplanned, trap_stub);

    code.store(layout::SPILLED_RSP, RSP);
    code.load(RSP, layout::RUNNING_CONTEXT);
    code.emit(&[0x9c]); // pushfq
    code.emit_relative(&[0xff, 0x35], layout::SPILLED_RSP); // push [slot]
    code.emit_relative(&[0xff, 0x35], layout::BRANCH_TARGET); // push [slot]
    general().for_each(|register| code.emit(&[0x40 | register >> 3, 0x50 | register & 7])); // push register
    code.emit(&[0xf3, 0x48, 0x0f, 0xae, 0xc0, 0x50]); // rdfsbase rax; push rax
    code.emit(&[0xf3, 0x48, 0x0f, 0xae, 0xc8, 0x50]); // rdgsbase rax; push rax
    code.load(RCX, layout::RUNNING_CONTEXT);
    select_components(code);
    code.emit(&[0x48, 0x0f, 0xae, 0x21]); // xsave64 [rcx]

    code.load(RBX, layout::NEXT_TURN_RECORD);
    for (slot, offset) in RECORDED_SLOTS {
        code.load(RAX, slot);
        code.emit(&[0x48, 0x89, 0x43, offset]); // mov [rbx + offset], rax
    }
    code.emit(&[0x48, 0x8b, 0x4b, NEXT_CONTEXT]); // mov rcx, [rbx + offset]
    code.store(layout::RUNNING_CONTEXT, RCX);
    code.emit(&[0x48, 0x83, 0xc3, RECORD_BYTES]); // add rbx, size
    code.store(layout::NEXT_TURN_RECORD, RBX);
    for (slot, start) in [
        (layout::COUNTER, layout::TURN_COUNTER),
        (layout::EVENTS_LEFT, layout::TURN_EVENTS),
        (layout::PAUSES_LEFT, layout::TURN_PAUSES),
    ] {
        code.load(RAX, start);
        code.store(slot, RAX);
    }

    select_components(code);
    code.emit(&[0x48, 0x0f, 0xae, 0x29]); // xrstor64 [rcx]
    code.emit(&[0x48, 0x8d, 0xa1]); // lea rsp, [rcx - size]
    code.emit(&(-8 * PUSHED_WORDS as i32).to_le_bytes());
    code.emit(&[0x58, 0xf3, 0x48, 0x0f, 0xae, 0xd8]); // pop rax; wrgsbase rax
    code.emit(&[0x58, 0xf3, 0x48, 0x0f, 0xae, 0xd0]); // pop rax; wrfsbase rax
    general().rev().for_each(|register| code.emit(&[0x40 | register >> 3, 0x58 | register & 7])); // pop register
    code.store(layout::SPILL, RCX);
    code.emit(&[0x59]); // pop rcx
    code.emit_relative(&[0x8f, 0x05], layout::SPILLED_RSP); // pop [slot]
    code.emit(&[0x9d]); // popfq
    code.load(RSP, layout::SPILLED_RSP);
    code.indirect_lookup(SWITCH_EXIT);
}
