//! The address ranges of the process's code, static data, heap and stack.

use crate::system::{self, LoadedElfSegment};
use std::io;
use std::ops::Range;

const PAGE_SIZE: usize = 4096;
/// A mapping just above an inaccessible one of up to this size is taken for a thread's stack, and not for heap.
const MAX_STACK_GUARD_BYTES: usize = 64 << 10;

/// A part of the process's memory in which a random bit can be flipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// The instructions of the program, without those of its shared libraries.
    Code,
    /// The program's writable variables.
    Static,
    /// Anonymous writable memory that is neither a stack nor static data.
    Heap,
    /// The frames of the calling thread.
    Stack,
}

impl Region {
    pub const ALL: [Self; 4] = [Self::Code, Self::Static, Self::Heap, Self::Stack];

    pub fn name(self) -> &'static str {
        match self {
            Self::Code => "code",
            Self::Static => "static",
            Self::Heap => "heap",
            Self::Stack => "stack",
        }
    }
}

/// A snapshot of the process's own mappings, sorted into the regions in which bits can be flipped.
#[derive(Default)]
pub struct ProcessMemoryLayout {
    code: Vec<Range<usize>>,
    statics: Vec<Range<usize>>,
    heap: Vec<Range<usize>>,
    /// All writable mappings, any of which may hold a thread's stack.
    writable: Vec<Range<usize>>,
    /// The private read-only mappings, each with whether it is executable.
    read_only: Vec<(Range<usize>, bool)>,
}

impl ProcessMemoryLayout {
    pub fn current() -> io::Result<Self> {
        let maps = std::fs::read("/proc/self/maps")?;
        Ok(Self::from_maps(
            &String::from_utf8_lossy(&maps),
            &system::loaded_segments(),
            system::initial_stack_pointer(),
        ))
    }

    fn from_maps(maps: &str, segments: &[LoadedElfSegment], first_stack_pointer: usize) -> Self {
        let mut layout = Self::default();
        let mut guard_end = 0;
        for (mut range, protection, name) in maps.lines().filter_map(parse_maps_line) {
            if protection.starts_with("rw") {
                let is_heap = name == "[heap]" || name.is_empty() || name.starts_with("[anon");
                if is_heap && range.start != guard_end {
                    layout.heap.push(range.clone());
                }
                // The arguments and the environment lie above the initial stack pointer, and are not part of the stack.
                if range.contains(&first_stack_pointer) {
                    range.end = first_stack_pointer;
                }
                layout.writable.push(range);
            } else if matches!(protection, "r--p" | "r-xp") {
                layout.read_only.push((range, protection == "r-xp"));
            } else if protection.starts_with("---") && range.len() <= MAX_STACK_GUARD_BYTES {
                guard_end = range.end;
            }
        }
        for LoadedElfSegment { range, is_main_executable, is_code } in segments {
            if *is_main_executable && *is_code {
                layout.code.push(range.clone());
            } else if *is_main_executable {
                layout.statics.extend(layout.writable.iter().filter_map(|mapped| overlap(mapped, range)));
            }
            let outside = [0..range.start, range.end.next_multiple_of(PAGE_SIZE)..usize::MAX];
            let rest = layout.heap.iter().flat_map(|heap| outside.iter().filter_map(|part| overlap(heap, part)));
            layout.heap = rest.collect();
        }
        layout
    }

    /// Returns the `mprotect` flags of an address if it is read-only, and so has to be made writable for a flip.
    pub fn read_only_protection(&self, address: usize) -> Option<libc::c_int> {
        let &(_, is_code) = self.read_only.iter().find(|(range, _)| range.contains(&address))?;
        Some(libc::PROT_READ | if is_code { libc::PROT_EXEC } else { 0 })
    }

    /// Picks the address of one of a region's bytes, uniformly if `draw` is random. Returns `None` for an empty region.
    pub fn pick_address(&self, region: Region, stack_pointer: usize, draw: u64) -> Option<usize> {
        let stack =
            self.writable.iter().find(|mapped| mapped.contains(&stack_pointer)).map(|mapped| stack_pointer..mapped.end);
        let ranges = match region {
            Region::Code => &self.code[..],
            Region::Static => &self.statics,
            Region::Heap => &self.heap,
            Region::Stack => stack.as_slice(),
        };
        let mut index = (draw as usize).checked_rem(ranges.iter().map(Range::len).sum())?;
        for range in ranges {
            if index < range.len() {
                return Some(range.start + index);
            }
            index -= range.len();
        }
        None
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Option<Range<usize>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|both| !both.is_empty())
}

/// Returns the address range, the permissions and the first word of the name in a line of `/proc/self/maps`.
fn parse_maps_line(line: &str) -> Option<(Range<usize>, &str, &str)> {
    let mut words = line.split_ascii_whitespace();
    let (start, end) = words.next()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some((range, words.next()?, words.nth(3).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn each_region_has_its_own_bytes_and_no_others() {
        let maps = "1000-2000 r-xp 0 8:1 5 /bin/a b\n2000-3000 r--p 0 8:1 5 /bin/a b\n3000-4000 rw-p 0 8:1 5 /bin/a b\n\
            4000-6000 rw-p 0 0:0 0\n7000-8000 rw-p 0 0:0 0 [heap]\n8000-9000 ---p 0 0:0 0\n9000-a000 rw-p 0 0:0 0\n\
            b000-c000 rw-p 0 0:0 0\nd000-e000 rw-p 0 0:0 0 [stack]\n";
        let segment = |range, is_program, is_code| LoadedElfSegment { range, is_main_executable: is_program, is_code };
        let segments = [
            segment(0x1000..0x1800, true, true),
            segment(0x2800..0x4100, true, false),
            segment(0xb000..0xb010, false, false),
        ];
        let layout = ProcessMemoryLayout::from_maps(maps, &segments, 0xd800);
        let all = |region, pointer| {
            (0..0x4000).filter_map(|draw| layout.pick_address(region, pointer, draw)).collect::<BTreeSet<_>>()
        };
        assert_eq!(all(Region::Code, 0), (0x1000..0x1800).collect());
        assert_eq!(all(Region::Static, 0), (0x3000..0x4100).collect());
        assert_eq!(all(Region::Heap, 0), (0x5000..0x6000).chain(0x7000..0x8000).collect());
        assert_eq!(all(Region::Stack, 0xd400), (0xd400..0xd800).collect());
        assert_eq!(all(Region::Stack, 0x9f00), (0x9f00..0xa000).collect());
        assert_eq!(all(Region::Stack, 0x10), BTreeSet::new());
    }
}
