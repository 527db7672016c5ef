//! Where and when a fault struck, read from its description. Programs and whole machines each have their own wording.

#[derive(Debug, PartialEq)]
pub struct MemoryFaultLocation<'a> {
    pub area: &'a str,
    /// Within the variable, if that is the whole area.
    pub address: u64,
    pub variable: Option<&'a str>,
}

/// Reads the likes of `bits 3, 9 of r4, after 2.000ms` as the first bit and what has it.
fn parse_machine_fault(fault: &str) -> Option<(u64, &str)> {
    let (bits, rest) = fault.strip_prefix("bit")?.split_once(" of ")?;
    Some((bits.split([' ', ',']).nth(1)?.parse().ok()?, rest.split(", ").next()?))
}

/// Reads the likes of `static 0x4040 bit 3 (table+12)`, `bit 3 of 0x2000` and `bit 3 of table+0xc`.
pub fn parse_memory_location(fault: &str) -> Option<MemoryFaultLocation<'_>> {
    let (area, address, variable) = if let Some((_, place)) = parse_machine_fault(fault) {
        let (name, address) = place.rsplit_once("0x")?;
        let variable = name.strip_suffix('+');
        (variable.unwrap_or("physical"), address, variable)
    } else {
        let (area, rest) = fault.split_once(" 0x")?;
        let (address, rest) = rest.split_once(' ')?;
        (area, address, rest.split_once('(').and_then(|(_, name)| Some(name.split_once('+')?.0)))
    };
    Some(MemoryFaultLocation { area, address: u64::from_str_radix(address, 16).ok()?, variable })
}

/// Reads the likes of ``rax bits 3,17 before `add rax,rcx` `` and `bit 3 of r4`.
pub fn parse_register_bit(fault: &str) -> Option<(&str, u64)> {
    parse_machine_fault(fault).map(|(bit, name)| (name, bit)).or_else(|| {
        let (name, rest) = fault.split_once(" bit")?;
        Some((name, rest.split([' ', ',']).nth(1)?.parse().ok()?))
    })
}

/// Reads an ending such as `at 1.5ms` or `after 2.000s`. A fault that then waits for a breakpoint has no known moment.
pub fn parse_time_us(fault: &str) -> Option<f64> {
    let (start, time) = fault.rsplit_once(' ')?;
    let is_moment = start.ends_with(" at") || (start.ends_with(", after") && !start.contains(", at "));
    let read = |(unit, size): (&str, f64)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * size);
    [("ns", 1e-3), ("µs", 1.0), ("ms", 1e3), ("s", 1e6)].into_iter().filter(|_| is_moment).find_map(read)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_tells_its_place() {
        for (fault, area, address, variable) in [
            ("static 0x4040 bits 3,9 (table+12), stuck at 1", "static", 0x4040, Some("table")),
            ("heap 0xff bit 0 at 2.0ms", "heap", 255, None),
            ("bits 1, 2 of 0x20, after 1.000s", "physical", 32, None),
            ("bit 1 of table+0xc, at main+0x4", "table", 12, Some("table")),
        ] {
            assert_eq!(parse_memory_location(fault), Some(MemoryFaultLocation { area, address, variable }));
        }
        assert_eq!(parse_register_bit("rax bits 3,17 before `add rax,rcx`"), Some(("rax", 3)));
        assert_eq!(parse_register_bit("flags bit 6 after `cmp al,1`"), Some(("flags", 6)));
        assert_eq!(parse_register_bit("bits 5, 6 of r9, at sum+0x6 (hit 2)"), Some(("r9", 5)));
    }

    #[test]
    fn only_a_fault_that_struck_by_the_clock_tells_its_moment() {
        let timed = ["heap 0xff bit 0 at 2.5ms", "bit 1 of r9, after 1.500s", "bit 1 of r9, after 80.000µs"];
        assert_eq!(timed.map(parse_time_us), [2500.0, 1.5e6, 80.0].map(Some));
        let others = ["heap 0xff bit 0, stuck at 1", "bit 1 of r9, at sum+0x6, after 1.500s", "read waits 5s"];
        assert_eq!(others.map(parse_time_us), [None; 3]);
    }
}
