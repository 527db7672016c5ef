//! Parses the `fault` and `ending` sentences of format 1.
//!
//! The wording of format 1 is frozen, so this parser does not follow later changes to the messages. A field is `None`
//! if the sentence does not state it. The parser allocates nothing, since a report may run it on millions of rows.

use crate::record::campaign::{MemoryRegionKind, RecordedFaultModelKind};

/// What the disassembler may print before an x86 mnemonic.
const INSTRUCTION_PREFIXES: [&str; 22] = [
    "rep", "repe", "repz", "repne", "repnz", "lock", "xacquire", "xrelease", "bnd", "notrack", "cs", "ds", "es", "fs",
    "gs", "ss", "addr32", "data16", "data64", "rex.w", "{vex}", "{evex}",
];

/// The fields that a format-1 `fault` sentence states about the first fault of a run.
#[derive(Debug, Default, PartialEq)]
pub struct LegacyFaultSentenceFields<'a> {
    /// The register's name, in the case in which it was written.
    pub register: Option<&'a str>,
    pub bit: Option<u32>,
    pub memory_address: Option<u64>,
    pub region: Option<MemoryRegionKind>,
    pub variable: Option<&'a str>,
    pub variable_offset: Option<u64>,
    pub opcode: Option<&'a str>,
    pub level_text: Option<&'a str>,
}

impl<'a> LegacyFaultSentenceFields<'a> {
    pub fn parse(model: RecordedFaultModelKind, fault: &'a str) -> Self {
        use RecordedFaultModelKind::*;
        let parsed = match model {
            Reg | Mem => Self::parse_machine_bits(model, fault).or_else(|| Self::parse_program_bits(model, fault)),
            Code => Self::parse_program_bits(model, fault),
            Bus => Self::parse_bus(fault),
            Mutate => Some(Self { opcode: quoted_opcode(fault), ..Self::default() }),
            Param => Self::parse_parameter(fault),
            Resource => {
                fault.split_once(" limited to ").map(|(_, level)| Self { level_text: Some(level), ..Self::default() })
            }
            Skip | Syscall | Call | List | Disk | Kill | PowerLoss | Schedule => None,
        };
        parsed.unwrap_or_default()
    }

    /// Parses a machine's `bits 3, 9 of r4`, `bit 3 of 0x2000` or `bit 3 of table+0xc`, which a trigger may follow.
    fn parse_machine_bits(model: RecordedFaultModelKind, fault: &'a str) -> Option<Self> {
        let (bit, rest) = parse_bits(fault)?;
        let rest = rest.strip_prefix(" of ")?;
        // A symbol may contain a comma, so the place ends where a trigger begins.
        let end = rest.find(", at ").or_else(|| rest.find(", after ")).unwrap_or(rest.len());
        let place = &rest[..end];
        let fault = Self { bit: Some(bit), ..Self::default() };
        if model == RecordedFaultModelKind::Reg {
            return Some(Self { register: Some(place), ..fault });
        }
        Some(match place.rsplit_once('+') {
            Some((name, offset)) => {
                Self { variable: Some(name), variable_offset: Some(parse_number(offset)?), ..fault }
            }
            None => {
                Self { memory_address: Some(parse_number(place)?), region: Some(MemoryRegionKind::Physical), ..fault }
            }
        })
    }

    /// Parses a program's ``rax bits 3,17 before `add rax, rcx` ``, ``code bit 8 of `shl rcx, 5` `` or
    /// `static 0x4040 bit 3 (table+12)`, and the looser forms of a fault list, such as `table + 8 BIT 70`.
    fn parse_program_bits(model: RecordedFaultModelKind, fault: &'a str) -> Option<Self> {
        let (place, bit, rest) = fault.match_indices(' ').find_map(|(space, _)| {
            let (bit, rest) = parse_bits(&fault[space + 1..])?;
            Some((&fault[..space], bit, rest))
        })?;
        let (region, place) = split_region(place);
        let (name, offset) = match place.split_once('+') {
            Some((name, offset)) => (name.trim_end(), parse_number(offset.trim_start())?),
            None => (place, 0),
        };
        if model != RecordedFaultModelKind::Mem {
            let register = (model == RecordedFaultModelKind::Reg).then_some(name);
            return Some(Self { register, bit: Some(bit), opcode: quoted_opcode(rest), ..Self::default() });
        }
        // A fault list may count bits beyond the first byte.
        let offset = offset.checked_add(u64::from(bit / 8))?;
        let fault = Self { region, bit: Some(bit % 8), ..Self::default() };
        let Some(address) = parse_number(name) else {
            return Some(Self { variable: Some(name), variable_offset: Some(offset), ..fault });
        };
        let (variable, start) = parse_symbol_remark(rest).unzip();
        Some(Self {
            memory_address: address.checked_add(offset),
            variable,
            variable_offset: start.and_then(|start| start.checked_add(offset)),
            ..fault
        })
    }

    /// Parses ``data bits 3,9 for 2 accesses from `add rdi, 1` ``. A fault on a control pin names no bits.
    fn parse_bus(fault: &'a str) -> Option<Self> {
        let (_pin, rest) = fault.split_once(' ')?;
        Some(Self { bit: parse_bits(rest).map(|(bit, _)| bit), opcode: quoted_opcode(rest), ..Self::default() })
    }

    /// Parses `openat(in) dirfd bit 6`, which timed mode follows with `, in PROGRAM`.
    fn parse_parameter(fault: &'a str) -> Option<Self> {
        let bit = fault.rmatch_indices(" bit ").find_map(|(space, _)| {
            let (bit, rest) = parse_bits(&fault[space + 1..])?;
            // Anywhere else, the words are part of the path in parentheses.
            (rest.is_empty() || (rest.starts_with(", in ") && !rest.contains(") "))).then_some(bit)
        });
        Some(Self { bit, ..Self::default() })
    }
}

/// Parses `bit 3` or `bits 17,3` at the start of `text`. Returns the lowest bit and the text that follows the list.
fn parse_bits(text: &str) -> Option<(u32, &str)> {
    let (word, rest) = text.split_at_checked(3)?;
    if !word.eq_ignore_ascii_case("bit") {
        return None;
    }
    let rest = rest.strip_prefix(['s', 'S']).unwrap_or(rest).strip_prefix(' ')?;
    let (mut lowest, mut rest) = split_digits::<u32>(rest)?;
    while let Some((bit, after)) = rest.trim_start().strip_prefix(',').and_then(|next| split_digits(next.trim_start()))
    {
        lowest = lowest.min(bit);
        rest = after;
    }
    Some((lowest, rest))
}

/// Parses the decimal number at the start of `text`, and returns it with the text that follows.
fn split_digits<T: std::str::FromStr>(text: &str) -> Option<(T, &str)> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, rest))
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Splits the name of a memory region off the front of a place such as `heap 0x4040`.
fn split_region(place: &str) -> (Option<MemoryRegionKind>, &str) {
    match place.split_once(' ').map(|(word, rest)| (word.parse(), rest)) {
        // In `heap + 8`, the word is the name of a variable.
        Some((Ok(region), rest)) if !rest.starts_with('+') => (Some(region), rest),
        _ => (None, place),
    }
}

/// Parses ` (table+12)` at the start of `text`. A C++ name may itself contain parentheses and plus signs.
fn parse_symbol_remark(text: &str) -> Option<(&str, u64)> {
    let text = text.strip_prefix(" (")?;
    text.match_indices('+').find_map(|(plus, _)| {
        let (offset, rest) = split_digits(&text[plus + 1..])?;
        let rest = rest.strip_prefix(')')?;
        (rest.is_empty() || rest.starts_with([',', ';'])).then_some((&text[..plus], offset))
    })
}

/// Finds the mnemonic of the first instruction in backquotes.
fn quoted_opcode(text: &str) -> Option<&str> {
    let (_, quoted) = text.split_once('`')?;
    let (instruction, _) = quoted.split_once('`')?;
    instruction.split(' ').find(|word| !word.is_empty() && !INSTRUCTION_PREFIXES.contains(word))
}

/// Parses the seconds from a final `at 1.5ms` (timed mode) or `, after 2.000s` (a machine). A machine's fault that
/// goes on to wait for a breakpoint is injected at an unknown time.
pub fn parse_time_s(model: RecordedFaultModelKind, fault: &str) -> Option<f64> {
    use RecordedFaultModelKind::*;
    if !matches!(model, Reg | Mem | Code | Mutate | Disk) {
        return None;
    }
    let (start, time) = fault.rsplit_once(' ')?;
    let is_injection_time = start.ends_with(" at") || (start.ends_with(", after") && !start.contains(", at "));
    if !is_injection_time || !time.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let in_seconds = |(unit, per_second): (&str, f64)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? / per_second);
    [("ns", 1e9), ("µs", 1e6), ("ms", 1e3), ("s", 1.0)].into_iter().find_map(in_seconds)
}

/// The fields that a format-1 `ending` sentence states.
#[derive(Debug, Default, PartialEq)]
pub struct ParsedEndingSentence<'a> {
    /// The sentence up to its first comma, which for a crash is its cause.
    pub cause: &'a str,
    pub signal: Option<&'a str>,
    pub exit_status: Option<u8>,
    pub denied: Option<&'a str>,
}

impl<'a> ParsedEndingSentence<'a> {
    /// Parses `exit 1` or `SIGSEGV (unmapped address)`, which a remark that begins with `, after` may follow.
    pub fn parse(ending: &'a str) -> Self {
        let (cause, remark) = ending.split_at(ending.find(',').unwrap_or(ending.len()));
        // Any other remark quotes a machine's console, whose words say nothing about a process of ours.
        if !remark.is_empty() && !remark.starts_with(", after ") {
            return Self { cause, ..Self::default() };
        }
        let name = cause.split_once(" (").map_or(cause, |(name, _check)| name);
        let is_named_signal = name.starts_with("SIG") && !name.contains(' ');
        let is_numbered_signal = name.strip_prefix("signal ").is_some_and(|number| number.parse::<u8>().is_ok());
        Self {
            cause,
            signal: (is_named_signal || is_numbered_signal).then_some(name),
            exit_status: cause.strip_prefix("exit ").and_then(|status| status.parse().ok()),
            denied: remark.strip_prefix(", after it was denied "),
        }
    }
}

#[cfg(test)]
mod tests;
