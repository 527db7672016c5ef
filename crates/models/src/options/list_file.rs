//! Reads the CSV file that `--faults` names.

use super::whole_number::parse_whole_number;
use crate::{CliOptionError, MemoryArea};
use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::LazyLock;

const MAX_FILE_MIB: u64 = 64;
pub(crate) const EXAMPLES: &str =
    "`rax bit 3`, `eax bits 1,2 after`, `counter+8 bit 0`, `0x404010 bit 7`, `code bit 12` or `skip`";
/// The fault, and the place, of an entry that skips an instruction.
const SKIP: &str = "skip";
const DELIMITERS: [u8; 4] = *b",;\t|";

/// The syntax of the `fault` column. It also accepts the descriptions in a campaign's rows, so that they can be fed
/// back.
static FAULT_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let place = r"(?:(?<area>stack|heap|static) +)?(?<place>[^ +]+)(?: *\+ *(?<offset>\w+))?";
    let bits = r"(?i: +bits? +(?<bits>[0-9]+(?: *, *[0-9]+)*)(?: +(?<when>before|after))?)";
    Regex::new(&format!(r"^{place}{bits}(?: +(?:of +)?`.*`| +\(.*\))?$")).expect("the pattern is valid")
});

/// One line of a `--faults` file: which bits to corrupt, and at which point of the run.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BitFaultFileEntry {
    pub(crate) line: u64,
    /// The function at whose entry the fault is injected, or `None` if the line gives an instruction count.
    pub(crate) function: Option<String>,
    /// The number of the function's call, from 1. Without a function, the number of instructions before the fault.
    pub(crate) count: u64,
    /// The fault as the user wrote it, with its white space normalised.
    pub(crate) text: String,
    /// The name of a register or a variable, an address, or the word `code` or `skip`.
    pub(crate) place: String,
    /// The offset in bytes from `place` at which the bit numbers start.
    pub(crate) offset: u64,
    pub(crate) bits: Vec<u16>,
    /// Whether the next instruction is executed before the bits are corrupted.
    pub(crate) afterwards: bool,
}

/// Reads a CSV file that has the column `fault`, and either `instruction` or `function` and `hit`.
pub fn read_fault_list(path: &Path) -> Result<Vec<BitFaultFileEntry>> {
    input::read_text(path, MAX_FILE_MIB)
        .and_then(|text| parse(&text))
        .with_context(|| CliOptionError::sentence("--faults", path.display().to_string()))
}

fn csv_records(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

fn lower_case_cells(record: &csv::StringRecord) -> Vec<String> {
    record.iter().map(str::to_lowercase).collect()
}

/// Returns the delimiter and the names of the columns, if a line is the header of a fault list.
fn parse_header(line: &str) -> Option<(u8, Vec<String>)> {
    DELIMITERS.into_iter().find_map(|delimiter| {
        let names = lower_case_cells(&csv_records(line, delimiter).next()?.ok()?);
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        (has("fault") && (has("instruction") || has("function"))).then_some((delimiter, names))
    })
}

fn parse(text: &str) -> Result<Vec<BitFaultFileEntry>> {
    // A comment needs a space after `#`, so that a spreadsheet's error such as `#N/A` is not skipped as one.
    let is_comment = |line: &str| line == "#" || line.starts_with("# ");
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines: Vec<_> = text.lines().map(|line| if is_comment(line) { " " } else { line }).collect();
    let mut candidates = lines.iter().enumerate().filter(|(_, line)| line.to_lowercase().contains("fault"));
    let (header_index, (delimiter, names)) = candidates
        .find_map(|(index, line)| Some((index, parse_header(line)?)))
        .context("its first line, or the first below a title, must name the columns: instruction,fault or function,hit,fault")?;
    // What stands above the header, such as a title or Excel's `sep=;`, is left out. The lines keep their numbers.
    lines[..=header_index].fill(" ");
    let text = lines.join("\n");
    let records = csv_records(&text, delimiter).collect::<Result<Vec<_>, _>>()?;
    let records =
        records.iter().filter(|record| record.iter().any(|cell| !cell.is_empty()) && lower_case_cells(record) != names);
    let column = |name: &str| names.iter().position(|other| other == name);
    let parse_record = |record: &csv::StringRecord, line: u64| {
        ensure!(record.iter().skip(names.len()).all(str::is_empty), "too many cells; put quotes around a list of bits");
        let cell = |name| record.get(column(name)?).filter(|cell| !cell.is_empty());
        BitFaultFileEntry::new(
            line,
            [cell("instruction"), cell("function"), cell("hit")],
            cell("fault").unwrap_or_default(),
        )
    };
    let mut entries = Vec::new();
    for record in records {
        let line = record.position().map_or(0, csv::Position::line);
        entries.push(parse_record(record, line).with_context(|| format!("line {line}"))?);
    }
    ensure!(!entries.is_empty(), "it lists no fault");
    Ok(entries)
}

impl BitFaultFileEntry {
    /// Whether the entry skips an instruction, and corrupts no bits.
    pub(crate) fn is_skip(&self) -> bool {
        self.bits.is_empty()
    }

    /// The area of memory that the user wrote before the place, if any.
    pub(crate) fn area(&self) -> Option<MemoryArea> {
        MemoryArea::from_name(FAULT_PATTERN.captures(&self.text)?.name("area")?.as_str())
    }

    fn new(line: u64, [instruction, function, hit]: [Option<&str>; 3], text: &str) -> Result<Self> {
        let (function, count) = match (instruction, function) {
            (Some(instruction), _) => (None, parse_whole_number(instruction)?),
            (None, Some(function)) => (Some(function.into()), hit.map_or(Ok(1), parse_whole_number)?),
            (None, None) => bail!("give an instruction or a function"),
        };
        ensure!(function.is_none() || count > 0, "hits count from 1");
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let (first_word, rest) = text.split_once(' ').unwrap_or((&text, ""));
        if first_word.eq_ignore_ascii_case(SKIP) && (rest.is_empty() || rest.starts_with('`')) {
            let place = SKIP.into();
            return Ok(Self { line, function, count, place, offset: 0, bits: Vec::new(), afterwards: false, text });
        }
        let parts =
            FAULT_PATTERN.captures(&text).with_context(|| format!("`{text}` is not a fault, such as {EXAMPLES}"))?;
        let bits = parts["bits"].split(',').map(|bit| bit.trim().parse().context("no word has so many bits"));
        Ok(Self {
            line,
            function,
            count,
            place: parts["place"].into(),
            offset: parts.name("offset").map_or(Ok(0), |offset| parse_whole_number(offset.as_str()))?,
            bits: bits.collect::<Result<_>>()?,
            afterwards: parts.name("when").is_some_and(|when| when.as_str().eq_ignore_ascii_case("after")),
            text,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(text: &str) -> Vec<String> {
        let line = |entry: &BitFaultFileEntry| {
            format!(
                "{:?} {} {}+{} {:?} {}",
                entry.function, entry.count, entry.place, entry.offset, entry.bits, entry.afterwards
            )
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
    fn lines_above_the_header_and_numbers_with_an_exponent_change_nothing() {
        let clean = summary("instruction,fault\n1000,rax bit 3\n2500,skip\n");
        for saved in [
            "sep=;\r\ninstruction;fault\r\n1,0E+03;rax bit 3\r\n2,5E+03;skip\r\n",
            "Faults for run 7, by \"fault, kind\n,\ninstruction,fault\n1.0E+03,rax bit 3\n2500,skip `ret`",
            "sep=|\nMy fault list||\n|Instruction|Fault\n|1000|rax bit 3\n|Instruction|Fault\n|2500|Skip",
        ] {
            assert_eq!(summary(saved), clean, "{saved}");
        }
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
