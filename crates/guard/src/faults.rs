//! Bit flips that a program injects into itself. They happen only in an experiment, and take effect before the call
//! returns.

use crate::log::GuardLogLine;
use crate::marks::SEED;
use crate::pages;
use crate::regions::{ProcessMemoryLayout, Region};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

/// The address of the byte, and the number of the bit in it, that a requested fault has flipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flipped {
    pub address: usize,
    pub bit: u8,
}

/// What a process caches in order to flip its own bits quickly: its memory layout, and a way to see that it has
/// changed.
struct SelfBitFlipInjector {
    /// The process that opened `statm`. A forked child has to open the file again, since its descriptor still describes
    /// the parent.
    pid: u32,
    statm: File,
    layout: ProcessMemoryLayout,
    /// The total and the data size of the process, in pages, when the layout was read.
    page_counts: [u64; 2],
}

/// The process-wide state behind requested bit flips.
struct BitFlipInjectorState {
    /// How many random numbers have been drawn.
    draws: u64,
    injector: Option<SelfBitFlipInjector>,
}

static STATE: Mutex<BitFlipInjectorState> = Mutex::new(BitFlipInjectorState { draws: 0, injector: None });

/// Draws a random 61-bit number from which to pick a byte, and a bit from 0 to 7. The generator is SplitMix64.
fn random_byte_and_bit() -> (u64, u8) {
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    state.draws += 1;
    let mut mixed = SEED.unwrap_or(0).wrapping_add(state.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)] {
        mixed = (mixed ^ mixed >> shift).wrapping_mul(factor);
    }
    (mixed >> 3, (mixed & 7) as u8)
}

impl SelfBitFlipInjector {
    fn new() -> io::Result<Self> {
        let statm = File::open("/proc/self/statm")?;
        Ok(Self { pid: std::process::id(), statm, layout: ProcessMemoryLayout::default(), page_counts: [0; 2] })
    }

    /// Returns the process's memory layout. Reading it takes far longer than a flip, so it is cached while the size of
    /// the process stays the same.
    fn layout(&mut self) -> io::Result<&ProcessMemoryLayout> {
        let mut text = [0; 128];
        let length = self.statm.read_at(&mut text, 0)?;
        let field = |index| std::str::from_utf8(&text[..length]).ok()?.split(' ').nth(index)?.parse().ok();
        // Fields 0 and 5 of `statm` are the total size and the data size.
        let sizes = [0, 5].map(|index| field(index).unwrap_or(u64::MAX));
        if sizes != self.page_counts {
            self.layout = ProcessMemoryLayout::current()?;
            self.page_counts = sizes;
        }
        Ok(&self.layout)
    }

    /// Flips a given bit. The layout is consulted only if the first attempt fails, as it does on a read-only page.
    fn flip(&mut self, region_name: &str, flipped: Flipped) -> io::Result<Flipped> {
        let with_unprotect = |injector: &mut Self| {
            flip_and_log(region_name, flipped, injector.layout()?.read_only_protection(flipped.address))
        };
        flip_and_log(region_name, flipped, None).or_else(|_| self.retry_with_fresh_layout(with_unprotect))
    }

    /// Makes an attempt, and if it fails repeats it with a newly read layout, since mappings can change and still add
    /// up to the same size.
    fn retry_with_fresh_layout(&mut self, attempt: impl Fn(&mut Self) -> io::Result<Flipped>) -> io::Result<Flipped> {
        attempt(self).or_else(|_| {
            self.page_counts = [0; 2];
            attempt(self)
        })
    }
}

fn flip_and_log(
    region_name: &str,
    flipped @ Flipped { address, bit }: Flipped,
    protection: Option<i32>,
) -> io::Result<Flipped> {
    // The log line is built first, so that little is left to do once the flip may have broken the program.
    let line = flip_log_line(region_name, flipped);
    pages::flip(address, bit, protection)?;
    line.emit();
    Ok(flipped)
}

#[inline(never)]
fn flip_log_line(region_name: &str, Flipped { address, bit }: Flipped) -> GuardLogLine {
    GuardLogLine::new("flipped", region_name, format_args!("{address:#x} bit {bit}"))
}

/// Runs `action` with this process's injector, which is created if need be. Returns `None` outside an experiment.
fn with_injector<T>(action: impl FnOnce(&mut SelfBitFlipInjector) -> io::Result<T>) -> Option<io::Result<T>> {
    SEED.as_ref()?;
    let slot = &mut STATE.lock().unwrap_or_else(PoisonError::into_inner).injector;
    let kept = slot.take().filter(|injector| injector.pid == std::process::id());
    Some(kept.map_or_else(SelfBitFlipInjector::new, Ok).and_then(|injector| action(slot.insert(injector))))
}

/// Carries out a request for a bit flip. A request that fails is logged as missed, which fails the experiment.
fn run_flip_request(
    region_name: &str,
    action: impl FnOnce(&mut SelfBitFlipInjector) -> io::Result<Flipped>,
) -> Option<Flipped> {
    with_injector(action)?
        .inspect_err(|error| GuardLogLine::new("missed", region_name, format_args!("{error}")).emit())
        .ok()
}

/// Prepares for bit flips, so that the first is as quick as the later ones. Calling it is optional.
pub fn init() {
    // An error here will recur when a fault is requested, and is logged then.
    let _ = with_injector(|injector| {
        // A trial flip of a local byte pages in the code.
        let mut scratch = 0u8;
        let address = std::ptr::from_mut(&mut scratch).expose_provenance();
        std::hint::black_box(flip_log_line("rehearsal", Flipped { address, bit: 0 }));
        pages::flip(address, 0, None)?;
        // The layout is read twice, because the first reading can itself make the heap grow.
        injector.layout()?;
        injector.layout().map(drop)
    });
}

/// Flips a random bit in a region of the process's memory. Returns `None` outside an experiment, or if the flip failed.
///
/// As after a real fault, the program may do anything afterwards. In an experiment, Rust's safety guarantees end here.
#[inline(always)]
pub fn flip_in(region: Region) -> Option<Flipped> {
    let in_callers_frame = 0u8;
    SEED.and_then(|_| flip_in_region(region, std::ptr::from_ref(std::hint::black_box(&in_callers_frame)).addr()))
}

#[inline(never)]
fn flip_in_region(region: Region, stack_pointer: usize) -> Option<Flipped> {
    let (index, bit) = random_byte_and_bit();
    let attempt = |injector: &mut SelfBitFlipInjector| {
        let layout = injector.layout()?;
        let address = layout.pick_address(region, stack_pointer, index).ok_or(ErrorKind::AddrNotAvailable)?;
        flip_and_log(region.name(), Flipped { address, bit }, layout.read_only_protection(address))
    };
    run_flip_request(region.name(), |injector| injector.retry_with_fresh_layout(attempt))
}

/// Flips one bit of the byte at an address, which may be code. The result and the caveat are those of [`flip_in`].
pub fn flip_at(address: usize, bit: u8) -> Option<Flipped> {
    run_flip_request("address", |injector| match bit {
        0..8 => injector.flip("address", Flipped { address, bit }),
        _ => Err(io::Error::other(format!("a byte has bits 0 to 7, and no {bit}"))),
    })
}

/// Flips a random bit of a value, such as a message that is about to be sent. The result and the caveat are those of
/// [`flip_in`].
pub fn flip<T: ?Sized>(value: &mut T) -> Option<Flipped> {
    let size = size_of_val(value);
    flip_in_range(std::ptr::from_mut(value).expose_provenance(), size)
}

pub(crate) fn flip_in_range(start: usize, size: usize) -> Option<Flipped> {
    let (index, bit) = SEED.map(|_| random_byte_and_bit())?;
    run_flip_request("value", |injector| {
        let offset = (index as usize).checked_rem(size).ok_or_else(|| io::Error::other("it has no bytes"))?;
        injector.flip("value", Flipped { address: start.wrapping_add(offset), bit })
    })
}

/// Logs an invalid request for a flip as a missed fault.
pub(crate) fn reject_flip_request(why: String) -> Option<Flipped> {
    run_flip_request("region", |_| Err(io::Error::other(why)))
}
