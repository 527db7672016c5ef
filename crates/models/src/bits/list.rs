//! `--faults`: the user's own list of bit faults, each at an instruction or at a call of a function.

use super::{WordBitFlip, planned_bit_fault};
use crate::{
    EnumeratedFaultModel, FaultAction, FaultListing, FaultModelContext, FaultModelName, FaultPersistence, ListedFault,
    LoadedObjectPaths, scope,
};
use anyhow::{Context, Result, bail, ensure};
use linux::elf::ElfSymbolKind;
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;
use tracer::backtrace::Backtracer;
use tracer::objects;
use tracer::run::{AdvanceOutcome, ExactRun, Termination};
use translator::{
    DecodedInstruction, FaultSiteFilter, RegisterId, RegisterOperand, StateWord, StopCondition, Translator,
};

const MAX_FILE_MIB: u64 = 64;
const EXAMPLES: &str = "`rax bit 3`, `eax bits 1,2 after`, `counter+8 bit 0`, `0x404010 bit 7` or `code bit 12`";

/// Takes what rows say of a bit fault too, so that they can be fed back.
static FAULT_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let place = r"(?:(?:stack|heap|static) +)?(?<place>[^ +]+)(?: *\+ *(?<offset>\w+))?";
    let bits = r"(?i: +bits? +(?<bits>[0-9]+(?: *, *[0-9]+)*)(?: +(?<when>before|after))?)";
    Regex::new(&format!(r"^{place}{bits}(?: +(?:of +)?`.*`| +\(.*\))?$")).expect("the pattern is valid")
});

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FaultListEntry {
    line: u64,
    /// Without one, `count` is the number of instructions before the fault.
    function: Option<String>,
    /// Which call of the function, from 1.
    count: u64,
    text: String,
    place: String,
    offset: u64,
    bits: Vec<u16>,
    afterwards: bool,
}

fn parse_number(text: &str) -> Option<u64> {
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        // That ending is what a data frame gives the whole numbers of a column with gaps.
        None => text.strip_suffix(".0").unwrap_or(text).replace([',', '_'], "").parse().ok(),
    }
}

/// A CSV file with the columns `fault`, and `instruction` or `function` and `hit`.
pub fn read_fault_list(path: &Path) -> Result<Vec<FaultListEntry>> {
    input::read_text(path, MAX_FILE_MIB)
        .and_then(|text| parse(&text))
        .with_context(|| format!("--faults {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<FaultListEntry>> {
    // Without the space it is a spreadsheet's error, such as `#N/A`, and must not pass for a comment.
    let lines = text.lines();
    let text =
        lines.map(|line| if line == "#" || line.starts_with("# ") { " " } else { line }).collect::<Vec<_>>().join("\n");
    let header = text.lines().find(|line| line.to_lowercase().contains("fault"));
    let delimiter = header.unwrap_or_default().bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    let records = builder.from_reader(text.as_bytes()).into_records().collect::<Result<Vec<_>, _>>()?;
    let mut records = records.iter().filter(|record| record.iter().any(|cell| !cell.is_empty()));
    let names: Vec<_> = records.next().into_iter().flatten().map(str::to_lowercase).collect();
    let column = |name: &str| names.iter().position(|other| other == name);
    ensure!(
        column("fault").is_some() && column("instruction").or(column("function")).is_some(),
        "its first line must name the columns: instruction,fault or function,hit,fault"
    );
    let entry = |record: &csv::StringRecord| {
        let line = record.position().map_or(0, csv::Position::line);
        let cell = |name| record.get(column(name)?).filter(|cell| !cell.is_empty());
        let entry = || {
            ensure!(
                record.iter().skip(names.len()).all(str::is_empty),
                "too many cells; put quotes around a list of bits"
            );
            FaultListEntry::new(
                line,
                [cell("instruction"), cell("function"), cell("hit")],
                cell("fault").unwrap_or_default(),
            )
        };
        entry().with_context(|| format!("line {line}"))
    };
    let entries = records.map(entry).collect::<Result<Vec<_>>>()?;
    ensure!(!entries.is_empty(), "it lists no fault");
    Ok(entries)
}

impl FaultListEntry {
    fn new(line: u64, [instruction, function, hit]: [Option<&str>; 3], text: &str) -> Result<Self> {
        let whole = |text: &str| parse_number(text).with_context(|| format!("{text} is not a whole number"));
        let (function, count) = match (instruction, function) {
            (Some(instruction), _) => (None, whole(instruction)?),
            (None, Some(function)) => (Some(function.into()), hit.map_or(Ok(1), whole)?),
            (None, None) => bail!("give an instruction or a function"),
        };
        ensure!(function.is_none() || count > 0, "hits count from 1");
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let parts =
            FAULT_PATTERN.captures(&text).with_context(|| format!("`{text}` is not a fault, such as {EXAMPLES}"))?;
        let bits = parts["bits"].split(',').map(|bit| bit.trim().parse().context("no word has so many bits"));
        Ok(Self {
            line,
            function,
            count,
            place: parts["place"].into(),
            offset: parts.name("offset").map_or(Ok(0), |offset| whole(offset.as_str()))?,
            bits: bits.collect::<Result<_>>()?,
            afterwards: parts.name("when").is_some_and(|when| when.as_str().eq_ignore_ascii_case("after")),
            text,
        })
    }
}

pub struct FaultListModel(pub FaultModelContext);

impl FaultListModel {
    /// For a run that stands at the entry's moment.
    fn resolve_entry(&self, entry: &FaultListEntry, run: &ExactRun) -> Result<ListedFault> {
        let (spec, place) = (&*self.0.spec, entry.place.to_lowercase());
        let (model, places): (_, Vec<_>) = match RegisterOperand::from_name(&place).filter(|_| entry.offset == 0) {
            Some(operand) => {
                ensure!(
                    operand.storage != RegisterId::ProgramCounter
                        || spec.persistence != Some(FaultPersistence::Permanent),
                    "a bit of the program counter cannot be stuck for good"
                );
                let find = |&wanted: &u16| {
                    let bit = operand.bits.iter().find(|&&bit| operand.bit_number(bit) == wanted);
                    Ok(StateWord::for_register_bit(
                        operand.storage,
                        *bit.with_context(|| format!("{place} has no bit {wanted}"))?,
                    ))
                };
                (FaultModelName::Reg, entry.bits.iter().map(find).collect::<Result<_>>()?)
            }
            None => {
                let (model, address, size) = self.resolve_memory(entry, run)?;
                let is_inside = |&bit: &u16| entry.offset.saturating_add(u64::from(bit) / 8) < size;
                ensure!(entry.bits.iter().all(is_inside), "{} has only {size} bytes", entry.place);
                let address = address.wrapping_add(entry.offset);
                let last = address.wrapping_add(entry.bits.iter().max().map_or(0, |bit| u64::from(bit / 8)));
                ensure!(run.tracee.peek(last, &mut [0])? == 1, "there is no memory at {last:#x} at that moment");
                (model, entry.bits.iter().map(|&bit| StateWord::for_memory_bit(address, bit.into())).collect())
            }
        };
        let flip = WordBitFlip::from_bits(places.into_iter(), entry.afterwards)
            .context("its bits must lie in one aligned 64-bit word")?;
        let mut planned = planned_bit_fault(FaultAction::Flip(flip), entry.text.clone(), spec);
        planned.label.model = Some(model);
        Ok(ListedFault { moment: run.instructions(), fault: planned })
    }

    /// The model, address and size of a place that is no register.
    fn resolve_memory(&self, entry: &FaultListEntry, run: &ExactRun) -> Result<(FaultModelName, u64, u64)> {
        if entry.place.eq_ignore_ascii_case("code") {
            return Ok((
                FaultModelName::Code,
                run.tracee.registers.rip,
                DecodedInstruction::decode_next(&run.tracee)?.size() as u64,
            ));
        }
        if let Some(address) = parse_number(&entry.place) {
            return Ok((FaultModelName::Mem, address, u64::MAX));
        }
        let loaded = self.0.objects.all_loaded(&linux::maps::read(run.tracee.pid())?);
        let data = || {
            let all = loaded.iter().flat_map(|(elf, shift)| elf.symbols.iter().map(move |symbol| (symbol, *shift)));
            all.filter(|(symbol, _)| symbol.kind == ElfSymbolKind::Data)
        };
        let Some((symbol, shift)) = data().find(|(symbol, _)| objects::matches_name(symbol, &entry.place)) else {
            let near = input::did_you_mean(&entry.place, data().map(|(symbol, _)| objects::short_name(symbol)));
            bail!("{} is no register or variable; {}", entry.place, near.unwrap_or(format!("write {EXAMPLES}")));
        };
        Ok((FaultModelName::Mem, symbol.range.start.wrapping_add(shift), symbol.range.end - symbol.range.start))
    }
}

impl EnumeratedFaultModel for FaultListModel {
    fn sites(&self) -> FaultSiteFilter {
        let functions: std::collections::BTreeSet<_> =
            self.0.spec.bits.list.iter().filter_map(|entry| entry.function.clone()).collect();
        scope::function_entry_sites(&self.0.objects, move |symbol| {
            functions.iter().any(|name| objects::is_entry_point_named(symbol, name))
        })
    }

    fn list_faults(
        &self,
        run: &mut ExactRun,
        translator: &mut Translator,
        files: &LoadedObjectPaths,
    ) -> Result<(FaultListing, Termination)> {
        let entries = &self.0.spec.bits.list;
        let at_line = |entry: &FaultListEntry| format!("--faults: line {}", entry.line);
        // By function, and then by when they come.
        let mut waiting = BTreeMap::<Option<&str>, BTreeMap<u64, Vec<usize>>>::new();
        for (index, entry) in entries.iter().enumerate() {
            let function = entry.function.as_deref();
            if let Some(name) = function.filter(|_| !waiting.contains_key(&function)) {
                scope::validate_function(name, files, &self.0.objects, false).with_context(|| at_line(entry))?;
            }
            waiting.entry(function).or_default().entry(entry.count).or_default().push(index);
        }
        let (mut found, mut hits, mut site) = (BTreeMap::new(), BTreeMap::new(), 0);
        let mut stacks = (run.exec_count, Backtracer::new(&self.0.objects));
        let termination = loop {
            let instructions = waiting.get(&None).and_then(|due| due.keys().next().copied()).unwrap_or(u64::MAX);
            if let AdvanceOutcome::Ended(termination) =
                run.advance(translator, StopCondition { site, ..StopCondition::instructions(instructions) })?
            {
                break termination;
            }
            let mut due = Vec::new();
            if run.instructions() == instructions {
                due.push((None, instructions));
            } else {
                site += 1;
                if stacks.0 != run.exec_count {
                    stacks = (run.exec_count, Backtracer::new(&self.0.objects));
                }
                let frame = stacks.1.locate(&run.tracee, run.tracee.registers.rip)?;
                for &name in waiting.keys().flatten().filter(|name| self.0.objects.is_function_entry(&frame, name)) {
                    due.push((Some(name), *hits.entry(name).and_modify(|hits| *hits += 1).or_insert(1)));
                }
            }
            for index in due.into_iter().filter_map(|(name, count)| waiting.get_mut(&name)?.remove(&count)).flatten() {
                found
                    .insert(index, self.resolve_entry(&entries[index], run).with_context(|| at_line(&entries[index]))?);
            }
        };
        if let (Some((_, entry)), Termination::Exit(_)) =
            (entries.iter().enumerate().find(|(index, _)| !found.contains_key(index)), termination)
        {
            let reach = match entry.function.as_deref() {
                Some(name) => format!("calls {name} only {} times", hits.get(name).unwrap_or(&0)),
                None => format!("has only {} instructions", run.instructions()),
            };
            bail!("{}: the golden run {reach}", at_line(entry));
        }
        Ok((FaultListing { faults: found.into_values().collect(), ..FaultListing::default() }, termination))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(text: &str) -> Vec<String> {
        let line = |it: &FaultListEntry| {
            format!("{:?} {} {}+{} {:?} {}", it.function, it.count, it.place, it.offset, it.bits, it.afterwards)
        };
        parse(text).unwrap().iter().map(line).collect()
    }

    #[test]
    fn a_list_reads_the_same_as_a_spreadsheet_saves_it() {
        let clean = summary("function,hit,fault\nmain,2,\"eax bits 1,2 after\"\nstep,,total+0x10 bit 9\n");
        assert_eq!(clean, ["Some(\"main\") 2 eax+0 [1, 2] true", "Some(\"step\") 1 total+16 [9] false"]);
        assert_eq!(
            summary("Function;Hit;Fault\r\n main ;2.0;eax bits 1, 2 After\r\n;;\r\nstep;;total + 16 bit 9"),
            clean
        );
    }

    #[test]
    fn what_rows_say_is_a_fault_too() {
        let rows = "instruction,fault\n7,\"rax bit 3 after `mov rax, [rbx+8]`\"\n8,static 0x4010 bit 1 (table+16)\n9,code bit 2 of `ret`";
        assert_eq!(summary(rows), ["None 7 rax+0 [3] true", "None 8 0x4010+0 [1] false", "None 9 code+0 [2] false"]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (rows, piece) in [
            ("1,rax bit 1\nx,rax bit 1", "line 3: x is not"),
            ("1,rax bits 1,2", "quotes"),
            ("1,rax", "not a fault"),
            ("# Why\n#N/A,rax bit 1", "line 3: #N/A is not"),
        ] {
            let message = format!("{:#}", parse(&format!("instruction,fault\n{rows}")).err().unwrap());
            assert!(message.contains(piece), "{message}");
        }
    }
}
