//! The `mem` model: flips a bit of the stack, the heap, static data or a variable. Every byte is equally likely.

use super::java;
use super::label::planned_bit_fault;
use crate::actions::flip::{WordBitFlip, format_bits};
use crate::details::{FaultHitLocation, MemoryArea, VariableOffset, lowest_bit};
use crate::{
    FaultModelContext, FaultTargetThread, LoadedObjectPaths, PlannedProgramFault, ProgramFaultAction,
    RandomSiteFaultModel, SeededRng,
};
use anyhow::{Result, bail, ensure};
use linux::PAGE_SIZE;
use linux::elf::{ElfFile, ElfSymbolKind};
use linux::maps::{MemoryMapping, PageMap};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use tracer::objects;

/// The areas that faults hit unless `--region` is given.
const DEFAULT_AREAS: [MemoryArea; 3] = [MemoryArea::Stack, MemoryArea::Heap, MemoryArea::Static];
/// The size of the largest mapping that counts as a thread's stack. A larger one is a heap from which a runtime
/// allocates stacks.
const MAX_STACK_SIZE: u64 = 8 << 20;
/// The size from which a stretch of heap is taken for a reservation, of which only the touched pages get faults.
const MIN_RESERVATION_SIZE: u64 = 4 << 30;
/// The number of bytes below the stack pointer in which the x86-64 ABI lets a function keep data.
const RED_ZONE: u64 = 128;

type AddressRanges = Vec<Range<u64>>;

/// The model that flips bits of a process's data.
pub struct MemoryFaultModel {
    /// The names of the memory areas and global variables that faults may hit.
    regions: Vec<String>,
    context: FaultModelContext,
    /// A cache of the address ranges of the requested variables in each ELF object, before relocation.
    variables: RefCell<FxHashMap<*const ElfFile, AddressRanges>>,
}

impl MemoryFaultModel {
    pub fn new(context: FaultModelContext) -> Self {
        let given = &context.spec.bits.regions;
        let regions =
            if given.is_empty() { DEFAULT_AREAS.map(|area| area.name().into()).into() } else { given.clone() };
        Self { regions, context, variables: RefCell::default() }
    }

    fn includes_area(&self, area: MemoryArea) -> bool {
        self.regions.iter().any(|region| region == area.name())
    }

    fn variable_names(&self) -> impl Iterator<Item = &String> {
        self.regions.iter().filter(|region| MemoryArea::from_name(region).is_none())
    }

    fn variables_in(&self, elf: &Rc<ElfFile>) -> AddressRanges {
        let find = || {
            let data = elf.symbols.iter().filter(|symbol| symbol.kind == ElfSymbolKind::Data);
            let named = data.filter(|symbol| self.variable_names().any(|name| objects::matches_name(symbol, name)));
            named.map(|symbol| symbol.range.clone()).collect()
        };
        self.variables.borrow_mut().entry(Rc::as_ptr(elf)).or_insert_with(find).clone()
    }
}

impl RandomSiteFaultModel for MemoryFaultModel {
    fn validate(&self, files: &LoadedObjectPaths) -> Result<()> {
        let loaded: Vec<_> = files.iter().filter_map(|file| self.context.objects.open(file)).collect();
        let data = || loaded.iter().flat_map(|elf| &elf.symbols).filter(|symbol| symbol.kind == ElfSymbolKind::Data);
        ensure!(
            !self.includes_area(MemoryArea::JavaHeap)
                || data().any(|symbol| symbol.raw_name == java::VM_STRUCTS_SYMBOL),
            "--region java-heap: the program runs no HotSpot Java virtual machine; for other programs use heap"
        );
        if let Some(name) = self.variable_names().find(|name| !data().any(|symbol| objects::matches_name(symbol, name)))
        {
            let advice = input::did_you_mean(
                name,
                data().map(objects::short_name).chain(MemoryArea::ALL.map(|area| area.name().into())),
            );
            let advice = advice
                .unwrap_or("give stack, heap, static, or a global variable of a program that is not stripped".into());
            bail!("--region: the program and its libraries have no variable {name}; {advice}");
        }
        Ok(())
    }

    fn choose_fault(&self, target: &FaultTargetThread, rng: &mut SeededRng) -> Result<Option<PlannedProgramFault>> {
        let spec = &*self.context.spec;
        let mappings = target.mappings;
        let mappings_where = |keep: fn(&MemoryMapping) -> bool| {
            union(mappings.iter().filter(|map| keep(map)).map(|map| map.range.clone()))
        };
        let loaded = self.context.objects.all_loaded(mappings);
        let in_objects = |ranges: &dyn Fn(&Rc<ElfFile>) -> AddressRanges| {
            union(loaded.iter().flat_map(|(elf, shift)| ranges(elf).into_iter().map(|range| relocate(&range, *shift))))
        };
        let segments = in_objects(&|elf| {
            elf.segments.iter().filter(|part| part.writable).map(|part| part.range.clone()).collect()
        });
        let has_threads = self.context.timed || !target.other_stack_pointers.is_empty();
        let stack_pointers = target.other_stack_pointers.iter().copied().chain([target.tracee.registers.rsp]);
        let stacks = union(stack_pointers.map(|pointer| stack_in_use(target, pointer, has_threads)));
        let mut bytes = intersection(&in_objects(&|elf| self.variables_in(elf)), &mappings_where(|map| map.readable));
        if self.includes_area(MemoryArea::Stack) {
            bytes.extend(stacks.clone());
        }
        if self.includes_area(MemoryArea::Static) {
            let loader = mappings.iter().filter(|map| spec.bits.avoids_loader && objects::is_loader_mapping(map));
            let loader = loader.filter_map(|map| self.context.objects.loaded_at(map));
            let left_out = union(loader.flat_map(|(elf, shift)| {
                elf.segments.iter().map(|part| relocate(&part.range, shift)).collect::<Vec<_>>()
            }));
            bytes.extend(intersection(
                &intersection(&segments, &complement(&left_out)),
                &mappings_where(|map| map.writable),
            ));
        }
        if self.includes_area(MemoryArea::Heap) {
            // The kernel lists shared anonymous memory as a deleted `/dev/zero`.
            let anonymous = mappings_where(|map| {
                map.writable && !map.is_named("[stack]") && (!map.is_file() || map.is_named("/dev/zero (deleted)"))
            });
            let pages = segments.iter().map(|range| range.start..range.end.next_multiple_of(PAGE_SIZE));
            let heap = intersection(&anonymous, &complement(&union(pages.chain(stacks.clone()))));
            let (reserved, allocated): (Vec<_>, Vec<_>) =
                heap.into_iter().partition(|range| has_threads || range.end - range.start >= MIN_RESERVATION_SIZE);
            bytes.extend(allocated.into_iter().chain(resident_ranges(target, &reserved)?));
        }
        let java_heap = if self.includes_area(MemoryArea::JavaHeap) {
            // The range is empty until the virtual machine has created its heap.
            java::find_heap(target.tracee, &loaded).unwrap_or_default()
        } else {
            0..0
        };
        bytes.extend(resident_ranges(
            target,
            &intersection(&vec![java_heap.clone()], &mappings_where(|map| map.writable)),
        )?);
        let bytes = union(bytes);
        let Some((range, index)) = rng.choose_weighted(&bytes, |range| range.end - range.start) else {
            return Ok(None);
        };
        let Some((flip, bits)) = WordBitFlip::in_memory(range, range.start + index, spec.bits.count, rng) else {
            return Ok(None);
        };
        let first_byte = bits.iter().min().map_or(0, |bit| bit / 8);
        let address = range.start + first_byte;
        let bits: Vec<_> = bits.iter().map(|bit| bit - 8 * first_byte).collect();
        let variable = VariableOffset::find(address, &loaded);
        let area = if stacks.iter().any(|stack| stack.contains(&address)) {
            MemoryArea::Stack
        } else if java_heap.contains(&address) {
            MemoryArea::JavaHeap
        } else if variable.is_some() || segments.iter().any(|range| range.contains(&address)) {
            MemoryArea::Static
        } else {
            MemoryArea::Heap
        };
        let mut description = format!("{} {address:#x} {}", area.name(), format_bits(bits.iter().copied()));
        if let Some(VariableOffset { name, offset }) = &variable {
            description += &format!(" ({name}+{offset})");
        }
        let details = FaultHitLocation {
            bit: lowest_bit(&bits),
            memory_address: Some(address),
            area: Some(area),
            variable,
            ..FaultHitLocation::default()
        };
        Ok(Some(planned_bit_fault(ProgramFaultAction::Flip(flip), &description, details, spec)))
    }
}

/// Returns the live part of a thread's stack. While the program runs on another stack, such as a signal stack, all of
/// its main stack counts as live.
fn stack_in_use(
    FaultTargetThread { mappings, stack_base, .. }: &FaultTargetThread,
    stack_pointer: u64,
    has_threads: bool,
) -> Range<u64> {
    let lowest = stack_pointer.wrapping_sub(RED_ZONE);
    let is_thread_stack =
        |mapping: &&MemoryMapping| has_threads && mapping.is_named("") && mapping.size() <= MAX_STACK_SIZE;
    if let Some(thread_stack) = mappings.iter().find(|mapping| mapping.range.contains(&lowest)).filter(is_thread_stack)
    {
        return lowest..thread_stack.range.end;
    }
    let Some(MemoryMapping { range, .. }) = mappings.iter().find(|mapping| mapping.is_named("[stack]")) else {
        return 0..0;
    };
    let start = if range.contains(&lowest) { lowest.min(*stack_base) } else { range.start };
    start..*stack_base
}

/// Returns the parts of `ranges` that are resident. Runtimes and thread stacks reserve many pages that they never
/// touch.
fn resident_ranges(target: &FaultTargetThread, ranges: &AddressRanges) -> Result<AddressRanges> {
    let mut touched = Vec::new();
    for range in ranges {
        let pages = range.start / PAGE_SIZE * PAGE_SIZE..range.end.next_multiple_of(PAGE_SIZE);
        let present = PageMap::open(target.tracee.pid())?.present_pages(&pages)?;
        touched.extend(present.into_iter().map(|page| page.max(range.start)..(page + PAGE_SIZE).min(range.end)));
    }
    Ok(union(touched))
}

fn relocate(range: &Range<u64>, shift: u64) -> Range<u64> {
    range.start.wrapping_add(shift)..range.end.wrapping_add(shift)
}

/// Merges address ranges into a sorted list in which no two overlap or touch.
fn union(ranges: impl IntoIterator<Item = Range<u64>>) -> AddressRanges {
    let mut ranges: AddressRanges = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, kept| {
        let touches = later.start <= kept.end;
        if touches {
            kept.end = kept.end.max(later.end);
        }
        touches
    });
    ranges
}

fn intersection(first: &AddressRanges, second: &AddressRanges) -> AddressRanges {
    union(first.iter().flat_map(|one| second.iter().map(|other| one.start.max(other.start)..one.end.min(other.end))))
}

/// Returns the addresses outside `ranges`, which must be sorted and disjoint.
fn complement(ranges: &AddressRanges) -> AddressRanges {
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    starts.zip(ranges.iter().map(|range| range.start).chain([u64::MAX])).map(|(start, end)| start..end).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn ranges() -> impl Strategy<Value = AddressRanges> {
        prop::collection::vec((0u64..40, 0u64..10).prop_map(|(start, length)| start..start + length), 0..6)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_combine_as_sets_of_bytes_do_and_count_no_byte_twice(first in ranges(), second in ranges()) {
            let times = |ranges: &AddressRanges, byte| ranges.iter().filter(|range| range.contains(&byte)).count();
            for byte in 0..50 {
                let (in_first, in_second) = (times(&first, byte) > 0, times(&second, byte) > 0);
                prop_assert_eq!(times(&union(first.clone()), byte), usize::from(in_first));
                prop_assert_eq!(times(&intersection(&first, &second), byte), usize::from(in_first && in_second));
                prop_assert_eq!(times(&complement(&union(first.clone())), byte), usize::from(!in_first));
            }
        }
    }
}
