//! Switch points: the memory accesses and system calls before which a process stops, so that another thread can run.
//!
//! Translated code first logs every access, from which the caller learns what threads share. It is then translated
//! again, with a test before each instruction that may become a switch point. A table in shared memory turns these tests
//! on and off, so runs with different switch points share their translations.

use crate::emit::{CodeBuffer, JumpFixup, RAX, RCX, RDX};
use crate::instruction::DecodedX86Instruction;
use crate::layout;
use crate::regions::TranslatableCodeRegion;
use crate::translator::Translator;
use anyhow::Result;
use iced_x86::{CodeSize, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory};
use indexmap::IndexMap;
use linux::maps::MemoryMapping;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::hash::BuildHasher;
use std::ops::Range;

/// An entry of the access log has the address, and then the number of the site.
const LOG_ENTRY_BYTES: u64 = 16;
const LOG_BYTES: u64 = layout::ACCESS_LOG.end - layout::ACCESS_LOG.start;
/// The bits of an address that select its 8-byte word.
const WORD_MASK: u64 = !7;

/// The one switch of the sites that only another order of the threads reaches.
const UNLOGGED_SITES_SWITCH: u64 = layout::SITE_SWITCHES.start;
const OWN_SWITCHES: Range<u64> = UNLOGGED_SITES_SWITCH + 1..layout::SITE_SWITCHES.end;

/// The most sites that can have a switch of their own.
pub const MAX_SWITCH_SITES: usize = (OWN_SWITCHES.end - OWN_SWITCHES.start) as usize;

/// The number of an [`AccessSite`]. It depends on the order in which code was translated.
pub type AccessSiteId = u32;

/// An instruction that reads or writes memory through an explicit operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AccessSite {
    pub address: u64,
    pub writes: bool,
    pub is_atomic: bool,
    /// Whether the operand lies in the function's own stack frame, as far as the instruction shows.
    pub is_in_frame: bool,
}

/// The switch points of one run.
#[derive(Clone, Default)]
pub struct SwitchPointFilter {
    pub sites: Vec<AccessSiteId>,
    /// Whether the sites that were never logged are among them, in the files that are watched.
    pub has_unlogged_sites: bool,
    /// Limits the sites to their accesses that begin in the 8-byte word at this address.
    pub word: Option<u64>,
    /// The numbers of system calls.
    pub calls: Vec<i64>,
}

/// The instruction before which a process has stopped at a switch point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwitchPoint {
    Access {
        site: AccessSiteId,
        address: u64,
    },
    Syscall,
    /// The access does not fit in the log until that has been [drained](Translator::drain_access_log).
    LogFull,
}

/// The access sites that the translator has met, and how it instruments them.
#[derive(Default)]
pub(crate) struct AccessSiteTable {
    /// The sites with their mappings. Part of the key is a hash of the file's name, since programs share addresses.
    sites: IndexMap<(u64, AccessSite), Option<MemoryMapping>, FxBuildHasher>,
    /// Which sites can be switch points, or `None` while accesses are logged.
    switches: Option<SiteSwitches>,
}

/// Where in [`layout::SITE_SWITCHES`] the switch of each site is.
struct SiteSwitches {
    /// The sites that have been executed while accesses were logged, each with its switch if it has one.
    of_logged_sites: FxHashMap<AccessSiteId, Option<u64>>,
    /// The hashes of the names of the files whose other sites all have [`UNLOGGED_SITES_SWITCH`].
    watched_files: FxHashSet<u64>,
}

/// Returns the memory operand through which an instruction could reach another thread's data. Of a string instruction's
/// two, it is the one that is written.
fn explicit_access(instruction: &iced_x86::Instruction, factory: &mut InstructionInfoFactory) -> Option<UsedMemory> {
    let has_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory) || instruction.is_string_instruction();
    let is_addressable = |used: &&UsedMemory| {
        let is_absolute = (used.base(), used.index()) == (Register::None, Register::None);
        used.access() != OpAccess::NoMemAccess
            && !matches!(used.segment(), Register::FS | Register::GS)
            && !(instruction.is_stack_instruction() && used.base() == Register::RSP)
            && used.address_size() == CodeSize::Code64
            && [used.base(), used.index()].iter().all(|&register| register == Register::None || register.is_gpr64())
            && (is_absolute || i32::try_from(used.displacement() as i64).is_ok())
    };
    // The dynamic loader fills in the targets of such jumps, which is no sharing of the program's.
    let is_linkage = instruction.is_jmp_near_indirect() && instruction.is_ip_rel_memory_operand();
    let used_memory = (has_operand && !is_linkage).then(|| factory.info(instruction).used_memory())?;
    used_memory.iter().filter(is_addressable).max_by_key(|used| writes(used)).copied()
}

fn writes(used: &UsedMemory) -> bool {
    !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
}

impl AccessSiteTable {
    /// Emits what precedes an instruction's access. Returns the jump that is taken to stop the process, and the site if
    /// that is not for a full log.
    pub fn instrument(
        &mut self,
        code: &mut CodeBuffer,
        instruction: &DecodedX86Instruction,
        region: &TranslatableCodeRegion,
        factory: &mut InstructionInfoFactory,
    ) -> Result<Option<(JumpFixup, Option<AccessSiteId>)>> {
        let inner = &instruction.0;
        let Some(used) = explicit_access(inner, factory) else { return Ok(None) };
        let site = AccessSite {
            address: inner.ip(),
            writes: writes(&used),
            is_atomic: inner.has_lock_prefix() || inner.mnemonic() == Mnemonic::Xchg,
            is_in_frame: used.base() == Register::RSP
                || (used.base() == Register::RBP && (used.displacement() as i64) < 0),
        };
        let file = FxBuildHasher.hash_one(region.mapping.as_ref().map(|mapping| mapping.name.file_name()));
        let entry = self.sites.entry((file, site));
        let id = entry.index() as AccessSiteId;
        entry.or_insert_with(|| region.mapping.clone());
        let Some(SiteSwitches { of_logged_sites, watched_files }) = &self.switches else {
            return Ok(Some((emit_log_entry(code, &used, id)?, None)));
        };
        let unlogged = || (watched_files.contains(&file) && !site.is_in_frame).then_some(UNLOGGED_SITES_SWITCH);
        let switch = of_logged_sites.get(&id).copied().unwrap_or_else(unlogged);
        switch.map(|switch| Ok((emit_access_test(code, &used, switch)?, Some(id)))).transpose()
    }
}

/// Emits code that appends an access to the log, which grows downwards. The returned jump is taken if the log is full.
fn emit_log_entry(code: &mut CodeBuffer, used: &UsedMemory, site: AccessSiteId) -> Result<JumpFixup> {
    code.store(layout::SPILLED_RAX, RAX);
    code.store(layout::SPILL, RCX);
    code.load_address(Register::RAX, used)?;
    code.load(RCX, layout::ACCESS_LOG_ROOM);
    let has_no_room = code.jump_if_rcx_zero();
    code.emit(&[0x48, 0x8d, 0x49, (LOG_ENTRY_BYTES as u8).wrapping_neg()]); // lea rcx, [rcx - size]
    code.store(layout::ACCESS_LOG_ROOM, RCX);
    code.store(layout::SPILLED_RDX, RDX);
    code.emit_relative(&[0x48, 0x8d, 0x15], layout::ACCESS_LOG.start); // lea rdx, [log]
    code.emit(&[0x48, 0x89, 0x04, 0x0a]); // mov [rdx + rcx], rax
    code.emit(&[0x48, 0xc7, 0x44, 0x0a, 8]); // mov qword [rdx + rcx + 8], site
    code.emit(&site.to_le_bytes());
    code.load(RDX, layout::SPILLED_RDX);
    let done = code.short_jump();
    code.bind_short_jump(has_no_room);
    code.load(RAX, layout::SPILLED_RAX);
    code.load(RCX, layout::SPILL);
    let is_full = code.jump_with_fixup();
    code.bind_short_jump(done);
    code.load(RAX, layout::SPILLED_RAX);
    code.load(RCX, layout::SPILL);
    Ok(is_full)
}

/// Emits code that takes the returned jump if the site's switch is on and the access is to the chosen word.
fn emit_access_test(code: &mut CodeBuffer, used: &UsedMemory, switch: u64) -> Result<JumpFixup> {
    code.store(layout::SPILL, RCX);
    code.emit_relative(&[0x0f, 0xb6, 0x0d], switch); // movzx ecx, byte [switch]
    let is_off = code.jump_if_rcx_zero();
    code.load(RCX, layout::SPILL);
    code.load_address(Register::RCX, used)?;
    code.store(layout::ACCESS_ADDRESS, RCX);
    code.store(layout::SPILLED_RAX, RAX);
    code.emit(&[0x9f, 0x0f, 0x90, 0xc0]); // lahf; seto al
    code.emit_relative(&[0x48, 0x23, 0x0d], layout::SWITCH_WORD_MASK); // and rcx, [mask]
    code.emit_relative(&[0x48, 0x2b, 0x0d], layout::SWITCH_WORD); // sub rcx, [word]
    code.emit(&[0x04, 0x7f, 0x9e]); // add al, 127; sahf
    code.load(RAX, layout::SPILLED_RAX);
    let is_match = code.jump_if_rcx_zero();
    code.bind_short_jump(is_off);
    let misses = code.short_jump();
    code.bind_short_jump(is_match);
    Ok(emit_countdown(code, misses))
}

/// Emits code that takes the returned jump if the switch of the system call in `rax` is on. It expects `rcx` to be
/// spilled, and restores it.
pub(crate) fn emit_call_test(code: &mut CodeBuffer) -> JumpFixup {
    code.store(layout::SPILLED_RAX, RAX);
    code.emit(&[0x0f, 0xb7, 0xc8]); // movzx ecx, ax
    code.emit_relative(&[0x48, 0x8d, 0x05], layout::CALL_SWITCHES.start); // lea rax, [switches]
    code.emit(&[0x0f, 0xb6, 0x0c, 0x08]); // movzx ecx, byte [rax + rcx]
    code.load(RAX, layout::SPILLED_RAX);
    let is_off = code.jump_if_rcx_zero();
    emit_countdown(code, is_off)
}

/// Emits the end of a test, which passes as many switch points as it has been told to, and restores `rcx`. `misses` is
/// a short jump that passes without counting.
fn emit_countdown(code: &mut CodeBuffer, misses: usize) -> JumpFixup {
    code.load(RCX, layout::SPILL);
    let stop = code.count_down(layout::SWITCH_POINTS_TO_PASS);
    code.bind_short_jump(misses);
    code.load(RCX, layout::SPILL);
    stop
}

impl Translator {
    /// Starts to log the memory accesses of fault sites. Such a translator must neither track accesses nor delegate.
    pub fn start_logging_accesses(&mut self) {
        self.cache.flush();
        self.cache.instrumentation.access_sites = Some(AccessSiteTable::default());
        self.cache.set_slot(layout::ACCESS_LOG_ROOM, LOG_BYTES);
    }

    /// Empties the log, and returns the site and the address of each access in it, the oldest first.
    pub fn drain_access_log(&mut self) -> impl ExactSizeIterator<Item = (AccessSiteId, u64)> {
        // The process can write to the slot, so it is not trusted to stay within the log.
        let used = LOG_BYTES.saturating_sub(self.cache.slot(layout::ACCESS_LOG_ROOM));
        let entries = if std::mem::take(&mut self.is_access_log_closed) { 0 } else { used / LOG_ENTRY_BYTES };
        self.cache.set_slot(layout::ACCESS_LOG_ROOM, LOG_BYTES);
        (0..entries as usize).map(|index| {
            let entry = layout::ACCESS_LOG.end - (index as u64 + 1) * LOG_ENTRY_BYTES;
            (self.cache.slot(entry + 8) as AccessSiteId, self.cache.slot(entry))
        })
    }

    /// Makes a log that has just been drained count as full, so that a process stops before its next access.
    pub fn close_access_log(&mut self) {
        self.is_access_log_closed = true;
        self.cache.set_slot(layout::ACCESS_LOG_ROOM, 0);
    }

    /// Returns a site that has been translated, with its mapping unless it is in generated code.
    pub fn access_site(&self, id: AccessSiteId) -> Option<(AccessSite, Option<&MemoryMapping>)> {
        let (&(_, site), mapping) = self.cache.instrumentation.access_sites.as_ref()?.sites.get_index(id as usize)?;
        Some((site, mapping.as_ref()))
    }

    /// Stops logging, and lets the first [`MAX_SWITCH_SITES`] of the `allowed` sites be switch points. `logged` has all
    /// sites that have been executed. Any other can be a switch point if it is in the file of one of `watched`.
    pub fn allow_switch_points(&mut self, allowed: &[AccessSiteId], logged: &[AccessSiteId], watched: &[AccessSiteId]) {
        self.cache.flush();
        let table = self.cache.instrumentation.access_sites.get_or_insert_default();
        let mut of_logged_sites = FxHashMap::from_iter(logged.iter().map(|&site| (site, None)));
        of_logged_sites.extend(allowed.iter().copied().zip(OWN_SWITCHES.map(Some)));
        let watched_files =
            watched.iter().filter_map(|&site| Some(table.sites.get_index(site as usize)?.0.0)).collect();
        table.switches = Some(SiteSwitches { of_logged_sites, watched_files });
    }

    /// Chooses the switch points. A process stops at them once it has passed
    /// [`TranslatorState::switch_points_to_pass`](crate::TranslatorState::switch_points_to_pass).
    pub fn set_switch_points(&mut self, filter: &SwitchPointFilter) {
        let switches = self.cache.instrumentation.access_sites.as_ref().and_then(|table| table.switches.as_ref());
        let logged = switches.map(|switches| &switches.of_logged_sites);
        let start = layout::CALL_SWITCHES.start;
        let used = logged.map_or(0, FxHashMap::len).min(MAX_SWITCH_SITES);
        let mut table = vec![0; (OWN_SWITCHES.start - start) as usize + used];
        let of_sites = filter.sites.iter().filter_map(|site| *logged?.get(site)?);
        let of_calls = filter.calls.iter().map(|&call| start + call as u64);
        for switch in of_sites.chain(of_calls).chain(filter.has_unlogged_sites.then_some(UNLOGGED_SITES_SWITCH)) {
            table[(switch - start) as usize] = 1;
        }
        self.cache.write_data(start, &table);
        self.cache.set_slot(layout::SWITCH_WORD_MASK, filter.word.map_or(0, |_| WORD_MASK));
        self.cache.set_slot(layout::SWITCH_WORD, filter.word.unwrap_or(0) & WORD_MASK);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_operand_that_another_thread_could_reach_is_an_access() {
        let access = |bytes: &[u8]| {
            let instruction = DecodedX86Instruction::decode(bytes, 0x1000).0;
            explicit_access(&instruction, &mut InstructionInfoFactory::new()).map(|used| (used.base(), writes(&used)))
        };
        assert_eq!(access(&[0x01, 0x03]), Some((Register::RBX, true))); // add [rbx], eax
        assert_eq!(access(&[0xff, 0x33]), Some((Register::RBX, false))); // push [rbx]
        assert_eq!(access(&[0xf3, 0xa4]), Some((Register::RDI, true))); // rep movsb
        assert_eq!(access(&[0x50]), None); // push rax
        assert_eq!(access(&[0x48, 0x8d, 0x03]), None); // lea rax, [rbx]
        assert_eq!(access(&[0x64, 0x8b, 0x03]), None); // mov eax, fs:[rbx]
    }
}
