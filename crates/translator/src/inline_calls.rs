//! System calls that translated code answers by itself, which saves a ptrace stop for each.
//!
//! They are those that runtimes with threads make by the thousand: a reading of the monotonic clock, a wake of a
//! private futex that nobody waits on, and a short write to a regular file, as for a stack trace. The tracer says beforehand how many it would answer in the same way, and counts
//! them afterwards. Every other call, and every doubtful case, stops for the tracer as usual.

use crate::cache::CodeCache;
use crate::emit::{CodeBuffer, Condition, R11, RAX, RCX, RSP};
use crate::layout;
use linux::tracee::WRITE_GADGET;

const NANOSECONDS_PER_SECOND: u64 = 1_000_000_000;
/// The most bytes that one inline `write` has.
pub const MAX_INLINE_WRITE: u64 = 256;

/// The system calls that a process may answer by itself. Each counts as an event.
#[derive(Clone, Copy, Default)]
pub struct InlineCallAllowance {
    /// The most events that the running thread may have.
    pub events: u64,
    /// Whether no thread waits on any futex.
    pub may_wake: bool,
    /// The nanoseconds that the monotonic clock shows.
    pub clock: u64,
    /// The nanoseconds by which the clock advances before each reading, or 0 if it may not be read.
    pub clock_step: u64,
    /// A descriptor of a regular file in which each event has room for [`MAX_INLINE_WRITE`] bytes, so that no write
    /// raises a signal. It may be written to until the process makes a call that is not answered inline.
    pub writable_descriptor: Option<u32>,
}

impl InlineCallAllowance {
    /// The number of readings that the clock allows before its seconds change, which the stub does not do.
    fn clock_readings(&self) -> u64 {
        (NANOSECONDS_PER_SECOND - 1 - self.clock % NANOSECONDS_PER_SECOND).checked_div(self.clock_step).unwrap_or(0)
    }

    pub(crate) fn grant(&self, cache: &mut CodeCache) {
        cache.set_slot(layout::MAY_ANSWER_CALLS, 1);
        cache.set_slot(layout::EVENTS_LEFT, self.events);
        cache.set_slot(layout::MAY_WAKE, self.may_wake.into());
        cache.set_slot(layout::CLOCK_SECONDS, self.clock / NANOSECONDS_PER_SECOND);
        cache.set_slot(layout::CLOCK_NANOSECONDS, self.clock % NANOSECONDS_PER_SECOND);
        cache.set_slot(layout::WRITABLE_DESCRIPTOR, self.writable_descriptor.map_or(u64::MAX, u64::from));
        cache.set_slot(layout::CLOCK_STEP, self.clock_step);
        cache.set_slot(layout::CLOCK_READINGS_LEFT, self.clock_readings());
    }

    /// Ends the allowance, and returns the nanoseconds by which the process has advanced the clock.
    pub(crate) fn revoke(&self, cache: &mut CodeCache) -> u64 {
        cache.set_slot(layout::MAY_ANSWER_CALLS, 0);
        cache.slot(layout::CLOCK_NANOSECONDS).saturating_sub(self.clock % NANOSECONDS_PER_SECOND)
    }
}

pub(crate) fn forbid_writes(cache: &mut CodeCache) {
    cache.set_slot(layout::WRITABLE_DESCRIPTOR, u64::MAX);
}

/// Emits the jump from a `syscall` instruction, which must come next, to the stub. It overwrites `rcx`, as that
/// instruction does.
pub(crate) fn emit_call_site(code: &mut CodeBuffer, stub: u64) {
    code.load(RCX, layout::MAY_ANSWER_CALLS);
    let is_off = code.jump_if_rcx_zero();
    code.emit(&[0x48, 0x8d, 0x0d, 5, 0, 0, 0]); // lea rcx, [the instruction after the jump]
    code.jump(stub);
    code.bind_short_jump(is_off);
}

/// Emits the stub, which expects the address of a `syscall` instruction in `rcx`. It goes on after that instruction if
/// it has answered the call, and otherwise at it.
pub(crate) fn emit_stub(code: &mut CodeBuffer) {
    code.store(layout::SPILLED_RSP, RSP);
    code.load_immediate(RSP, layout::STUB_STACK_END);
    code.emit(&[0x9c]); // pushfq
    let mut refusals = vec![code.jump_if_slot_is_zero(layout::EVENTS_LEFT)];

    code.compare_rax(libc::SYS_write as u32);
    let is_no_write = code.jump_if(Condition::NotZero);
    // A descriptor of all ones passes this test when writes are forbidden, and gets the same error as from the tracer.
    code.emit_relative(&[0x48, 0x3b, 0x3d], layout::WRITABLE_DESCRIPTOR); // cmp rdi, [descriptor]
    refusals.push(code.jump_if(Condition::NotZero));
    code.emit(&[0x48, 0x81, 0xfa]); // cmp rdx, length
    code.emit(&(MAX_INLINE_WRITE as u32).to_le_bytes());
    refusals.push(code.jump_if(Condition::Above));
    code.load_immediate(R11, WRITE_GADGET);
    code.emit(&[0x51, 0x41, 0xff, 0xd3, 0x59]); // push rcx; call r11; pop rcx
    let has_written = code.jump_with_fixup();

    code.bind(is_no_write);
    code.compare_rax(libc::SYS_futex as u32);
    let is_no_futex = code.jump_if(Condition::NotZero);
    code.emit(&[0x48, 0x81, 0xfe]); // cmp rsi, operation
    code.emit(&(libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG).to_le_bytes());
    refusals.push(code.jump_if(Condition::NotZero));
    code.emit(&[0x40, 0xf6, 0xc7, 3]); // test dil, 3
    refusals.push(code.jump_if(Condition::NotZero));
    refusals.push(code.jump_if_slot_is_zero(layout::MAY_WAKE));
    let has_woken = code.jump_with_fixup();

    code.bind(is_no_futex);
    code.compare_rax(libc::SYS_clock_gettime as u32);
    refusals.push(code.jump_if(Condition::NotZero));
    code.emit(&[0x48, 0x83, 0xff, libc::CLOCK_MONOTONIC as u8]); // cmp rdi, clock
    refusals.push(code.jump_if(Condition::NotZero));
    refusals.push(code.jump_if_slot_is_zero(layout::CLOCK_READINGS_LEFT));
    // The result must lie within one page.
    code.emit(&[0x4c, 0x8d, 0x5e, 15]); // lea r11, [rsi + 15]
    code.emit(&[0x49, 0x31, 0xf3]); // xor r11, rsi
    code.emit(&[0x49, 0xc1, 0xeb, 12]); // shr r11, 12
    refusals.push(code.jump_if(Condition::NotZero));
    emit_write_probe(code);
    code.load_immediate(RAX, libc::SYS_clock_gettime as u64);
    refusals.push(code.jump_if(Condition::NotZero));
    code.load(RAX, layout::CLOCK_SECONDS);
    code.emit(&[0x48, 0x89, 0x06]); // mov [rsi], rax
    code.load(RAX, layout::CLOCK_NANOSECONDS);
    code.emit_relative(&[0x48, 0x03, 0x05], layout::CLOCK_STEP); // add rax, [step]
    code.store(layout::CLOCK_NANOSECONDS, RAX);
    code.emit(&[0x48, 0x89, 0x46, 8]); // mov [rsi + 8], rax
    code.decrement_with_flags(layout::CLOCK_READINGS_LEFT);

    code.bind(has_woken);
    code.emit(&[0x31, 0xc0]); // xor eax, eax
    code.bind(has_written);
    code.decrement_with_flags(layout::EVENTS_LEFT);
    code.emit(&[0x48, 0x83, 0xc1, 2]); // add rcx, 2
    let is_answered = code.jump_with_fixup();

    refusals.into_iter().for_each(|refusal| code.bind(refusal));
    // A call that the tracer does not see may change a descriptor, or the signal mask that all planned threads share.
    code.emit(&[0x45, 0x31, 0xdb]); // xor r11d, r11d
    code.store(layout::SWITCHES_LEFT, R11);
    code.emit(&[0x49, 0xf7, 0xd3]); // not r11
    code.store(layout::WRITABLE_DESCRIPTOR, R11);

    code.bind(is_answered);
    code.emit(&[0x4c, 0x8b, 0x1c, 0x24]); // mov r11, [rsp], as `syscall` leaves the flags in r11
    code.emit(&[0x9d]); // popfq
    code.load(RSP, layout::SPILLED_RSP);
    code.emit(&[0xff, 0xe1]); // jmp rcx
}

/// Emits code that sets the zero flag if the page at `rsi` is writable. It overwrites `rax`, `r11` and four bytes at
/// `rsi`.
///
/// A store that faults would raise a signal, so two harmless system calls ask instead. The first makes sure that the
/// page is mapped, since the second would grow a stack where a write by the tracer does not.
fn emit_write_probe(code: &mut CodeBuffer) {
    code.emit(&[0x51, 0x52, 0x57, 0x56]); // push rcx; push rdx; push rdi; push rsi
    code.emit(&[0x48, 0x89, 0xf7]); // mov rdi, rsi
    code.emit(&[0x48, 0x81, 0xe7, 0x00, 0xf0, 0xff, 0xff]); // and rdi, -4096
    code.emit(&[0xbe, 1, 0, 0, 0]); // mov esi, 1
    code.emit(&[0xba, libc::MS_ASYNC as u8, 0, 0, 0]); // mov edx, MS_ASYNC
    code.load_immediate(RAX, libc::SYS_msync as u64);
    code.emit(&[0x0f, 0x05]); // syscall
    code.emit(&[0x5e]); // pop rsi
    code.compare_rax(0);
    let is_unmapped = code.jump_if(Condition::NotZero);
    code.emit(&[0x48, 0x89, 0xf7]); // mov rdi, rsi
    code.emit(&[0x48, 0x89, 0xf2]); // mov rdx, rsi
    code.load_immediate(RAX, libc::SYS_getresuid as u64);
    code.emit(&[0x0f, 0x05]); // syscall
    code.compare_rax(0);
    code.bind(is_unmapped);
    code.emit(&[0x5f, 0x5a, 0x59]); // pop rdi; pop rdx; pop rcx
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_is_not_read_into_the_next_second() {
        let readings =
            |clock, clock_step| InlineCallAllowance { clock, clock_step, ..Default::default() }.clock_readings();
        assert_eq!(readings(5 * NANOSECONDS_PER_SECOND - 21, 10), 2);
        assert_eq!(readings(5 * NANOSECONDS_PER_SECOND - 20, 10), 1);
        assert_eq!(readings(0, 0), 0);
    }
}
