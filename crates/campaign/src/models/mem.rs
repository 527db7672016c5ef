//! `mem`: one bit of the stack, the heap, static data or a variable, each byte as likely as any other.

use super::flip::Place;
use super::{Dice, Flip, Model};
use crate::objects::{self, Objects};
use crate::run::Run;
use anyhow::{Result, bail};
use linux::elf::{Elf, Kind};
use linux::maps::Mapping;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

const AREAS: [&str; 3] = ["stack", "heap", "static"];
/// A function may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;

type Ranges = Vec<Range<u64>>;

pub struct Mem {
    regions: Vec<String>,
    objects: Objects,
    /// Where each object has the variables that were asked for, before relocation.
    variables: RefCell<FxHashMap<*const Elf, Ranges>>,
}

impl Mem {
    pub fn new(regions: &[String], objects: Objects) -> Self {
        let regions = if regions.is_empty() { AREAS.map(String::from).into() } else { regions.into() };
        Self { regions, objects, variables: RefCell::default() }
    }

    fn wants(&self, area: &str) -> bool {
        self.regions.iter().any(|region| region == area)
    }

    fn variable_names(&self) -> impl Iterator<Item = &String> {
        self.regions.iter().filter(|region| !AREAS.contains(&region.as_str()))
    }

    fn variables_in(&self, elf: &Rc<Elf>) -> Ranges {
        let find = || {
            let data = elf.symbols.iter().filter(|symbol| symbol.kind == Kind::Data);
            let named = data.filter(|symbol| self.variable_names().any(|name| objects::is_called(symbol, name)));
            named.map(|symbol| symbol.range.clone()).collect()
        };
        self.variables.borrow_mut().entry(Rc::as_ptr(elf)).or_insert_with(find).clone()
    }
}

impl Model for Mem {
    fn needs_operands(&self) -> bool {
        false
    }

    fn check(&self, files: &BTreeSet<PathBuf>) -> Result<()> {
        let loaded: Vec<_> = files.iter().filter_map(|file| self.objects.open(file)).collect();
        let data = || loaded.iter().flat_map(|elf| &elf.symbols).filter(|symbol| symbol.kind == Kind::Data);
        if let Some(name) = self.variable_names().find(|name| !data().any(|symbol| objects::is_called(symbol, name))) {
            let advice = objects::suggest(name, data().map(objects::short_name).chain(AREAS.map(String::from)));
            let advice = advice
                .unwrap_or("give stack, heap, static, or a global variable of a program that is not stripped".into());
            bail!("--region: the program and its libraries have no variable {name}; {advice}");
        }
        Ok(())
    }

    fn aim(&self, run: &Run, mappings: &[Mapping], dice: &mut Dice) -> Result<Option<Flip>> {
        let where_ =
            |keep: fn(&Mapping) -> bool| union(mappings.iter().filter(|map| keep(map)).map(|map| map.range.clone()));
        let loaded: Vec<_> = mappings.iter().filter_map(|mapping| self.objects.loaded_at(mapping)).collect();
        let in_objects = |ranges: &dyn Fn(&Rc<Elf>) -> Ranges| {
            union(loaded.iter().flat_map(|(elf, shift)| ranges(elf).into_iter().map(|range| moved(&range, *shift))))
        };
        let segments = in_objects(&|elf| {
            elf.segments.iter().filter(|part| part.writable).map(|part| part.range.clone()).collect()
        });
        let stack = stack_in_use(run, mappings);
        let mut bytes = overlap(&in_objects(&|elf| self.variables_in(elf)), &where_(|map| map.readable));
        if self.wants("stack") {
            bytes.push(stack.clone());
        }
        if self.wants("static") {
            bytes.extend(overlap(&segments, &where_(|map| map.writable)));
        }
        if self.wants("heap") {
            // Shared anonymous memory goes by the name of the device that it once came from.
            let anonymous = where_(|map| {
                map.writable && !map.is_named("[stack]") && (!map.is_file() || map.is_named("/dev/zero (deleted)"))
            });
            let pages = segments.iter().map(|range| range.start..range.end.next_multiple_of(linux::PAGE));
            bytes.extend(overlap(&anonymous, &gaps(&union(pages))));
        }
        let bytes = union(bytes);
        let Some((range, index)) = dice.among(&bytes, |range| range.end - range.start) else { return Ok(None) };
        let (address, bit) = (range.start + index, dice.below(8) as u16);
        let symbol = loaded.iter().find_map(|(elf, shift)| {
            let symbol = elf.symbol_at(address.wrapping_sub(*shift))?;
            Some(format!("{}+{}", symbol.name(), address.wrapping_sub(*shift) - symbol.range.start))
        });
        let area = if stack.contains(&address) {
            "stack"
        } else if symbol.is_some() || segments.iter().any(|range| range.contains(&address)) {
            "static"
        } else {
            "heap"
        };
        let description =
            format!("{area} {address:#x} bit {bit}{}", symbol.map(|name| format!(" ({name})")).unwrap_or_default());
        Ok(Some(Flip { place: Place::Memory(address), bit, afterwards: false, description }))
    }
}

/// While the program runs on another stack, nothing tells how much of this one it needs.
fn stack_in_use(run: &Run, mappings: &[Mapping]) -> Range<u64> {
    let Some(Mapping { range, .. }) = mappings.iter().find(|mapping| mapping.is_named("[stack]")) else { return 0..0 };
    let lowest = run.tracee.registers.rsp.wrapping_sub(RED_ZONE);
    (if range.contains(&lowest) { lowest.min(run.stack_base) } else { range.start })..run.stack_base
}

fn moved(range: &Range<u64>, shift: u64) -> Range<u64> {
    range.start.wrapping_add(shift)..range.end.wrapping_add(shift)
}

/// In order, with no two touching.
fn union(ranges: impl IntoIterator<Item = Range<u64>>) -> Ranges {
    let mut ranges: Ranges = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, kept| {
        let touches = later.start <= kept.end;
        kept.end = if touches { kept.end.max(later.end) } else { kept.end };
        touches
    });
    ranges
}

fn overlap(first: &Ranges, second: &Ranges) -> Ranges {
    union(first.iter().flat_map(|one| second.iter().map(|other| one.start.max(other.start)..one.end.min(other.end))))
}

/// All that a [`union`] leaves out.
fn gaps(ranges: &Ranges) -> Ranges {
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    starts.zip(ranges.iter().map(|range| range.start).chain([u64::MAX])).map(|(start, end)| start..end).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn ranges() -> impl Strategy<Value = Ranges> {
        prop::collection::vec((0u64..40, 0u64..10).prop_map(|(start, length)| start..start + length), 0..6)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_combine_as_sets_of_bytes_do_and_count_no_byte_twice(first in ranges(), second in ranges()) {
            let times = |ranges: &Ranges, byte| ranges.iter().filter(|range| range.contains(&byte)).count();
            for byte in 0..50 {
                let (in_first, in_second) = (times(&first, byte) > 0, times(&second, byte) > 0);
                prop_assert_eq!(times(&union(first.clone()), byte), usize::from(in_first));
                prop_assert_eq!(times(&overlap(&first, &second), byte), usize::from(in_first && in_second));
                prop_assert_eq!(times(&gaps(&union(first.clone())), byte), usize::from(!in_first));
            }
        }
    }
}
