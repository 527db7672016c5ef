//! The `--faults` option: the user's own list of bit faults, each at an instruction count or at a call of a function.

use super::label::{full_description, planned_bit_fault};
use crate::actions::flip::WordBitFlip;
use crate::options::list_file::{BitFaultFileEntry, EXAMPLES};
use crate::options::whole_number::parse_whole_number;
use crate::{
    EnumeratedFaultModel, EnumeratedModelFaults, EnumeratedProgramFault, FaultHitLocation, FaultModelContext,
    FaultModelName, FaultPersistence, FaultTargetThread, LoadedObjectPaths, PlannedProgramFault, ProgramFaultAction,
    VariableOffset, scope,
};
use anyhow::{Context, Result, bail, ensure};
use linux::elf::ElfSymbolKind;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tracer::backtrace::Backtracer;
use tracer::objects;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramTermination};
use translator::{
    DecodedX86Instruction, FaultSiteFilter, RegisterId, RegisterOperand, RegisterOrMemoryWord, Translator,
    TranslatorStopCondition,
};

/// The model that injects the bit faults which the user has listed in a file.
pub struct FaultListModel {
    context: FaultModelContext,
    /// The index of an entry for each description that a planned fault can have. Entries with one description differ
    /// only in their moment.
    entries_by_description: FxHashMap<String, usize>,
}

/// The instruction, variable or address that an entry of the fault list names.
struct FaultListMemoryTarget {
    /// The model that the fault's row names.
    model: FaultModelName,
    address: u64,
    /// The size in bytes, or `u64::MAX` for a bare address.
    size: u64,
}

impl FaultListModel {
    pub fn new(context: FaultModelContext) -> Self {
        let descriptions = context.spec.bits.list.iter().map(|entry| full_description(&entry.text, &context.spec));
        Self { entries_by_description: descriptions.zip(0..).collect(), context }
    }

    /// Turns an entry of the list into a fault, in a run that is stopped at the entry's injection point.
    fn resolve_entry(&self, entry: &BitFaultFileEntry, run: &ExactModeRun) -> Result<EnumeratedProgramFault> {
        let spec = &*self.context.spec;
        let listed = |action, model| {
            let mut planned = planned_bit_fault(action, &entry.text, FaultHitLocation::default(), spec);
            planned.label.model = Some(model);
            EnumeratedProgramFault { moment: run.instructions(), fault: planned }
        };
        if entry.is_skip() {
            ensure!(
                spec.bits.stuck_at.is_none() && spec.persistence != Some(FaultPersistence::Permanent),
                "a skip has no bits that could be stuck; leave out --stuck-at and --persistence permanent"
            );
            return Ok(listed(ProgramFaultAction::Skip, FaultModelName::Skip));
        }
        let place = entry.place.to_lowercase();
        let (model, locations): (_, Vec<_>) = match RegisterOperand::from_name(&place).filter(|_| entry.offset == 0) {
            Some(operand) => {
                ensure!(
                    operand.storage != RegisterId::ProgramCounter
                        || spec.persistence != Some(FaultPersistence::Permanent),
                    "a bit of the program counter cannot be stuck for good"
                );
                let find = |&wanted: &u16| {
                    let bit = operand.bits.iter().find(|&&bit| operand.bit_number(bit) == wanted);
                    Ok(RegisterOrMemoryWord::for_register_bit(
                        operand.storage,
                        *bit.with_context(|| format!("{place} has no bit {wanted}"))?,
                    ))
                };
                (FaultModelName::Reg, entry.bits.iter().map(find).collect::<Result<_>>()?)
            }
            None => {
                let FaultListMemoryTarget { model, address, size } = self.resolve_memory(entry, run)?;
                let is_inside = |&bit: &u16| entry.offset.saturating_add(u64::from(bit) / 8) < size;
                ensure!(entry.bits.iter().all(is_inside), "{} has only {size} bytes", entry.place);
                let address = address.wrapping_add(entry.offset);
                let last = address.wrapping_add(entry.bits.iter().max().map_or(0, |bit| u64::from(bit / 8)));
                ensure!(run.tracee.peek(last, &mut [0])? == 1, "there is no memory at {last:#x} at that moment");
                (
                    model,
                    entry.bits.iter().map(|&bit| RegisterOrMemoryWord::for_memory_bit(address, bit.into())).collect(),
                )
            }
        };
        let flip = WordBitFlip::from_bits(locations.into_iter(), entry.afterwards)
            .context("its bits must lie in one aligned 64-bit word")?;
        Ok(listed(ProgramFaultAction::Flip(flip), model))
    }

    /// Finds the memory that an entry names, if the entry does not name a register.
    fn resolve_memory(&self, entry: &BitFaultFileEntry, run: &ExactModeRun) -> Result<FaultListMemoryTarget> {
        if entry.place.eq_ignore_ascii_case("code") {
            let size = DecodedX86Instruction::decode_next(&run.tracee)?.size() as u64;
            return Ok(FaultListMemoryTarget { model: FaultModelName::Code, address: run.tracee.registers.rip, size });
        }
        if let Ok(address) = parse_whole_number(&entry.place) {
            return Ok(FaultListMemoryTarget { model: FaultModelName::Mem, address, size: u64::MAX });
        }
        let loaded = self.context.objects.all_loaded(&linux::maps::read(run.tracee.pid())?);
        let data = || {
            let all = loaded.iter().flat_map(|(elf, shift)| elf.symbols.iter().map(move |symbol| (symbol, *shift)));
            all.filter(|(symbol, _)| symbol.kind == ElfSymbolKind::Data)
        };
        let Some((symbol, shift)) = data().find(|(symbol, _)| objects::matches_name(symbol, &entry.place)) else {
            let suggestion = input::did_you_mean(&entry.place, data().map(|(symbol, _)| objects::short_name(symbol)));
            bail!("{} is no register or variable; {}", entry.place, suggestion.unwrap_or(format!("write {EXAMPLES}")));
        };
        Ok(FaultListMemoryTarget {
            model: FaultModelName::Mem,
            address: symbol.range.start.wrapping_add(shift),
            size: symbol.range.end - symbol.range.start,
        })
    }
}

impl EnumeratedFaultModel for FaultListModel {
    fn details(&self, fault: &PlannedProgramFault, target: &FaultTargetThread) -> Result<FaultHitLocation> {
        let index =
            self.entries_by_description.get(&fault.label.fault).context("a planned fault is not in the list")?;
        let entry = &self.context.spec.bits.list[*index];
        if let (
            Some(FaultModelName::Mem),
            &ProgramFaultAction::Flip(WordBitFlip { word: RegisterOrMemoryWord::Memory(word), bits, .. }),
        ) = (fault.label.model, &fault.action)
        {
            let address = word + u64::from(bits.trailing_zeros() / 8);
            return Ok(FaultHitLocation {
                bit: Some(bits.trailing_zeros() % 8),
                memory_address: Some(address),
                area: entry.area(),
                variable: VariableOffset::find(address, &self.context.objects.all_loaded(target.mappings)),
                ..FaultHitLocation::default()
            });
        }
        Ok(FaultHitLocation {
            register: (fault.label.model == Some(FaultModelName::Reg)).then(|| entry.place.to_lowercase()),
            bit: entry.bits.iter().min().map(|&bit| 8 * entry.offset as u32 + u32::from(bit)),
            opcode: Some(DecodedX86Instruction::decode_next(target.tracee)?.opcode()),
            ..FaultHitLocation::default()
        })
    }

    fn sites(&self) -> FaultSiteFilter {
        let functions: std::collections::BTreeSet<_> =
            self.context.spec.bits.list.iter().filter_map(|entry| entry.function.clone()).collect();
        scope::function_entry_sites(&self.context.objects, move |symbol| {
            functions.iter().any(|name| objects::is_entry_point_named(symbol, name))
        })
    }

    fn list_faults(
        &self,
        run: &mut ExactModeRun,
        translator: &mut Translator,
        files: &LoadedObjectPaths,
    ) -> Result<(EnumeratedModelFaults, ProgramTermination)> {
        let entries = &self.context.spec.bits.list;
        let at_line = |entry: &BitFaultFileEntry| format!("--faults: line {}", entry.line);
        // The indexes of the unresolved entries, by function and then by call number. Entries without a function are
        // keyed by their instruction count.
        let mut waiting = BTreeMap::<Option<&str>, BTreeMap<u64, Vec<usize>>>::new();
        for (index, entry) in entries.iter().enumerate() {
            let function = entry.function.as_deref();
            if let Some(name) = function.filter(|_| !waiting.contains_key(&function)) {
                scope::validate_function(name, files, &self.context.objects, false).with_context(|| at_line(entry))?;
            }
            waiting.entry(function).or_default().entry(entry.count).or_default().push(index);
        }
        let mut found = BTreeMap::new();
        let mut call_counts = BTreeMap::new();
        let mut site = 0;
        let mut backtracers = BTreeMap::new();
        let termination = loop {
            let instructions = waiting.get(&None).and_then(|due| due.keys().next().copied()).unwrap_or(u64::MAX);
            if let ExactRunStopReason::Ended(termination) = run.advance(
                translator,
                TranslatorStopCondition { site, ..TranslatorStopCondition::instructions(instructions) },
            )? {
                break termination;
            }
            let mut due = Vec::new();
            if run.instructions() == instructions {
                due.push((None, instructions));
            } else {
                site += 1;
                let backtracer = backtracers
                    .entry(run.calling_thread().image)
                    .or_insert_with(|| Backtracer::new(&self.context.objects));
                let frame = backtracer.locate(&run.tracee, run.tracee.registers.rip)?;
                for &name in
                    waiting.keys().flatten().filter(|name| self.context.objects.is_function_entry(&frame, name))
                {
                    let calls = call_counts.entry(name).or_insert(0);
                    *calls += 1;
                    due.push((Some(name), *calls));
                }
            }
            for index in due.into_iter().filter_map(|(name, count)| waiting.get_mut(&name)?.remove(&count)).flatten() {
                found
                    .insert(index, self.resolve_entry(&entries[index], run).with_context(|| at_line(&entries[index]))?);
            }
        };
        if matches!(termination, ProgramTermination::Exit(_))
            && let Some((_, entry)) = entries.iter().enumerate().find(|(index, _)| !found.contains_key(index))
        {
            let reach = match entry.function.as_deref() {
                Some(name) => format!("calls {name} only {} times", call_counts.get(name).unwrap_or(&0)),
                None => format!("has only {} instructions", run.instructions()),
            };
            bail!("{}: the golden run {reach}", at_line(entry));
        }
        Ok((
            EnumeratedModelFaults { faults: found.into_values().collect(), ..EnumeratedModelFaults::default() },
            termination,
        ))
    }
}
