//! The program of Rela, Madeira and Silva's study of fail-silent behaviour. In each cycle six routines fill an array,
//! and the program outputs its CRC.

mod routines;

use crate::arguments::BenchmarkProgramResult;
use guard::{Detected, Flow, Handling, Protected, Watchdog};
use routines::{CELLS, MAX_PRIMES, NOT_FOUND};
use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::time::Duration;

/// A function that runs one variant of the fail-silent benchmark, given the number of cycles and the output file.
type FailSilentVariantFn = fn(u32, &mut File) -> BenchmarkProgramResult;

pub const VARIANTS: [(&str, FailSilentVariantFn); 6] = [
    ("base", |cycles, port| run_cycles(cycles, port, |cycle| Ok(format_crc_line(base(cycle))))),
    ("asserted", |cycles, port| run_cycles(cycles, port, asserted::<false>)),
    ("assert-locked", |cycles, port| run_cycles(cycles, port, asserted::<true>)),
    ("matmult", |cycles, port| run_cycles(cycles, port, matmult_only::<false>)),
    ("abft", |cycles, port| run_cycles(cycles, port, matmult_only::<true>)),
    ("hardened", hardened),
];

// The offset of each routine's results in the array. The random numbers come first.
const PRODUCT_OFFSET: usize = CELLS;
const SORTED_OFFSET: usize = PRODUCT_OFFSET + CELLS;
const FOUND_OFFSET: usize = SORTED_OFFSET + CELLS;
const PRIMES_OFFSET: usize = FOUND_OFFSET + 1;
const RESULT_WORDS: usize = PRIMES_OFFSET + MAX_PRIMES;
/// The offset of the string that the search looks for, which is the last four words of the searched text.
const NEEDLE_OFFSET: usize = FOUND_OFFSET - 4;

/// One line of the benchmark's output: a CRC as eight hexadecimal digits, and a newline.
type CrcOutputLine = [u8; 9];

fn format_crc_line(signature: u32) -> CrcOutputLine {
    let mut line = [b'\n'; 9];
    for (index, digit) in line[..8].iter_mut().enumerate() {
        *digit = b"0123456789abcdef"[(signature >> (28 - 4 * index)) as usize & 15];
    }
    line
}

#[inline(never)]
fn run_cycles(
    cycles: u32,
    port: &mut File,
    cycle: fn(&u32) -> Result<CrcOutputLine, Detected>,
) -> BenchmarkProgramResult {
    (0..cycles).try_for_each(|number| Ok(port.write_all(&cycle(&number)?)?))
}

/// Runs one cycle with no checks, and returns the CRC.
#[inline(never)]
fn base(cycle: &u32) -> u32 {
    let (mut results, random) = ([0; RESULT_WORDS], routines::alea(cycle));
    results[..PRODUCT_OFFSET].copy_from_slice(&random);
    routines::multiply(&random, &routines::transpose(&random), &mut results[PRODUCT_OFFSET..SORTED_OFFSET]);
    results[SORTED_OFFSET..FOUND_OFFSET].copy_from_slice(&random);
    routines::quicksort(&mut results[SORTED_OFFSET..FOUND_OFFSET]);
    results[FOUND_OFFSET] = routines::search(&results[..FOUND_OFFSET], &results[NEEDLE_OFFSET..FOUND_OFFSET]);
    // The unchecked sieve never returns an error.
    let _ = routines::sieve::<false>(&mut results[PRIMES_OFFSET..]);
    routines::crc(&results)
}

/// Runs one cycle with the paper's check for each routine. `LOCKED` adds a control-flow signature, which proves that
/// each check has run.
#[inline(never)]
fn asserted<const LOCKED: bool>(cycle: &u32) -> Result<CrcOutputLine, Detected> {
    fn step<const LOCKED: bool, T>(flow: &mut Flow, number: u32, outcome: Result<T, Detected>) -> Result<T, Detected> {
        if LOCKED { flow.step(number, outcome) } else { outcome }
    }
    let (mut results, flow) = ([0; RESULT_WORDS], &mut Flow::new());
    let random = step::<LOCKED, _>(flow, 1, guard::twice("alea", cycle, routines::alea))?;
    results[..PRODUCT_OFFSET].copy_from_slice(&random);

    let transposed = routines::transpose(&random);
    step::<LOCKED, _>(
        flow,
        2,
        routines::multiply_with_checksums(&random, &transposed, &mut results[PRODUCT_OFFSET..SORTED_OFFSET]),
    )?;

    results[SORTED_OFFSET..FOUND_OFFSET].copy_from_slice(&random);
    routines::quicksort(&mut results[SORTED_OFFSET..FOUND_OFFSET]);
    let is_in_order = |sorted: &[u32]| sorted.is_sorted_by(|earlier, later| earlier >= later);
    step::<LOCKED, _>(
        flow,
        3,
        guard::assert("the array is sorted", &results[SORTED_OFFSET..FOUND_OFFSET], is_in_order),
    )?;

    results[FOUND_OFFSET] = routines::search(&results[..FOUND_OFFSET], &results[NEEDLE_OFFSET..FOUND_OFFSET]);
    let is_there = |all: &[u32; RESULT_WORDS]| {
        let found = all[..FOUND_OFFSET].get(all[FOUND_OFFSET] as usize..);
        all[FOUND_OFFSET] == NOT_FOUND || found.is_some_and(|rest| rest.starts_with(&all[NEEDLE_OFFSET..FOUND_OFFSET]))
    };
    step::<LOCKED, _>(flow, 4, guard::assert("the string is where it was found", &results, is_there))?;

    step::<LOCKED, _>(flow, 5, routines::sieve::<true>(&mut results[PRIMES_OFFSET..]))?;
    let line = format_crc_line(step::<LOCKED, _>(flow, 6, guard::twice("crc", &results[..], routines::crc))?);
    if LOCKED { flow.verify(&[1, 2, 3, 4, 5, 6]).map(|()| line) } else { Ok(line) }
}

/// Runs one cycle of only the matrix product. If `CHECKED`, checksums protect the product, but not its factors or the
/// CRC.
#[inline(never)]
fn matmult_only<const CHECKED: bool>(cycle: &u32) -> Result<CrcOutputLine, Detected> {
    let (random, mut product) = (routines::alea(cycle), [0; CELLS]);
    match (routines::transpose(&random), CHECKED) {
        (transposed, true) => routines::multiply_with_checksums(&random, &transposed, &mut product)?,
        (transposed, false) => routines::multiply(&random, &transposed, &mut product),
    }
    Ok(format_crc_line(routines::crc(&product)))
}

/// Runs the cycles with end-to-end protection. Checks of single routines leave the data between them unprotected, so
/// this computes each whole cycle twice, and write-protects the first output while the second is computed.
#[inline(never)]
fn hardened(cycles: u32, port: &mut File) -> BenchmarkProgramResult {
    guard::catch_fatal_signals(Handling::Stop)?;
    let (watchdog, mut flow) = (Watchdog::start(Duration::from_secs(10))?, Flow::new());
    // Both executions read the same cycle number, so it is checked against a second counter that counts down.
    let (mut output, mut counters) = (Protected::new([0; 9])?, [0, cycles]);
    while black_box(&counters)[1] > 0 {
        let line = flow.step(1, output.twice("the cycle", &counters[0], |cycle| format_crc_line(base(cycle))))?;
        let adds_up = |&[done, left]: &[u32; 2]| done.checked_add(left) == Some(cycles);
        flow.step(2, guard::assert("the counters add up", &counters, adds_up))?;
        flow.verify(&[1, 2])?;
        port.write_all(&*line)?;
        counters = [counters[0] + 1, counters[1] - 1];
        watchdog.reset();
    }
    Ok(guard::assert("every cycle has run", &counters, |&counters| counters == [cycles, 0])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_change_no_result() {
        for cycle in 0..5 {
            let expected = format!("{:08x}\n", base(&cycle));
            assert_eq!(asserted::<false>(&cycle).unwrap(), expected.as_bytes());
            assert_eq!(asserted::<true>(&cycle).unwrap(), expected.as_bytes());
            assert_eq!(matmult_only::<true>(&cycle), matmult_only::<false>(&cycle));
        }
    }
}
