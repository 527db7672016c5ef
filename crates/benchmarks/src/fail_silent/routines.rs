//! The benchmark's six routines. None is inlined, so that the results name the routine that a fault hit.

use guard::Detected;
use std::hint::black_box;

pub const MATRIX_SIDE: usize = 24;
pub const CELLS: usize = MATRIX_SIDE * MATRIX_SIDE;
pub const SIEVE_LIMIT: usize = 4096;
/// Room for the primes below [`SIEVE_LIMIT`], of which there are slightly fewer.
pub const MAX_PRIMES: usize = 576;
pub const NOT_FOUND: u32 = u32::MAX;

/// Generates random numbers with a linear congruential generator. Only the upper half of its state is random enough to
/// use.
#[inline(never)]
pub fn alea(seed: &u32) -> [u32; CELLS] {
    let (mut numbers, mut state) = ([0; CELLS], *seed);
    for number in &mut numbers {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        *number = state >> 16;
    }
    numbers
}

#[inline(never)]
pub fn transpose(matrix: &[u32]) -> [u32; CELLS] {
    let mut transposed = [0; CELLS];
    for (row, cells) in matrix.chunks_exact(MATRIX_SIDE).enumerate() {
        for (column, &cell) in cells.iter().enumerate() {
            transposed[column * MATRIX_SIDE + row] = cell;
        }
    }
    transposed
}

/// Multiplies two matrices with no checks. For a fair comparison with the guard's product, it has the same loops, and
/// hides the size from the compiler too.
#[inline(never)]
pub fn multiply(left: &[u32], right: &[u32], product: &mut [u32]) {
    let side = black_box(MATRIX_SIDE);
    product.fill(0);
    for (result, factors) in product.chunks_exact_mut(side).zip(left.chunks_exact(side)) {
        for (&factor, row) in factors.iter().zip(right.chunks_exact(side)) {
            result.iter_mut().zip(row).for_each(|(cell, &term)| *cell = cell.wrapping_add(factor.wrapping_mul(term)));
        }
    }
}

#[inline(never)]
pub fn multiply_with_checksums(left: &[u32], right: &[u32], product: &mut [u32]) -> Result<(), Detected> {
    let side = black_box(MATRIX_SIDE);
    let checked = guard::Matrix::new(side, side, left).multiply(&guard::Matrix::new(side, side, right));
    checked.verify()?;
    product
        .chunks_exact_mut(MATRIX_SIDE)
        .zip(checked.rows())
        .for_each(|(destination, row)| destination.copy_from_slice(&row[..MATRIX_SIDE]));
    Ok(())
}

/// Sorts numbers in descending order.
#[inline(never)]
pub fn quicksort(numbers: &mut [u32]) {
    let Some(last) = numbers.len().checked_sub(1).filter(|&last| last > 0) else { return };
    numbers.swap(last / 2, last);
    let (pivot, mut larger) = (numbers[last], 0);
    for index in 0..last {
        if numbers[index] > pivot {
            numbers.swap(index, larger);
            larger += 1;
        }
    }
    numbers.swap(larger, last);
    quicksort(&mut numbers[..larger]);
    quicksort(&mut numbers[larger + 1..]);
}

/// Returns the index of the first occurrence of `wanted` in `text`, or [`NOT_FOUND`].
#[inline(never)]
pub fn search(text: &[u32], wanted: &[u32]) -> u32 {
    let is_match = |window: &[u32]| window.iter().zip(wanted).all(|(found, wanted)| found == wanted);
    text.windows(wanted.len()).position(is_match).map_or(NOT_FOUND, |index| index as u32)
}

/// Finds primes with the sieve of Eratosthenes. If `CHECKED`, it asserts an invariant of its loop variables after each
/// pass.
#[inline(never)]
pub fn sieve<const CHECKED: bool>(primes: &mut [u32]) -> Result<(), Detected> {
    let (mut is_composite, mut count) = ([false; SIEVE_LIMIT], 0);
    primes.fill(0);
    for candidate in 2..SIEVE_LIMIT {
        if is_composite[candidate] {
            continue;
        }
        let mut multiple = 2 * candidate;
        while multiple < SIEVE_LIMIT {
            is_composite[multiple] = true;
            multiple += candidate;
        }
        if CHECKED {
            guard::assert(
                "a pass ends on the first multiple past the limit",
                &[multiple, candidate],
                |&[end, step]| end.is_multiple_of(step) && (SIEVE_LIMIT..SIEVE_LIMIT + step).contains(&end),
            )?;
        }
        primes[count] = candidate as u32;
        count += 1;
    }
    Ok(())
}

static CRC_TABLE: [u32; 256] = {
    let (mut table, mut step) = ([0; 256], 0);
    while step < 256 * 8 {
        let (byte, is_first) = (step / 8, step % 8 == 0);
        let remainder = if is_first { byte as u32 } else { table[byte] };
        table[byte] = (remainder >> 1) ^ ((remainder & 1) * 0xedb8_8320);
        step += 1;
    }
    table
};

/// Computes the CRC-32 that Ethernet and zlib use.
#[inline(never)]
pub fn crc(words: &[u32]) -> u32 {
    let mut remainder = !0;
    for word in words {
        for byte in word.to_le_bytes() {
            remainder = (remainder >> 8) ^ CRC_TABLE[usize::from(remainder as u8 ^ byte)];
        }
    }
    !remainder
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_of_12345678_is_the_known_one() {
        assert_eq!(crc(&[*b"1234", *b"5678"].map(u32::from_le_bytes)), 0x9ae0_daaf);
    }

    #[test]
    fn the_sort_the_search_and_the_product_agree_with_plain_ones() {
        for seed in 0..20 {
            let numbers = alea(&seed);
            let (mut sorted, mut expected, mut product) = (numbers, numbers, [1; CELLS]);
            quicksort(&mut sorted);
            expected.sort_by(|one, other| other.cmp(one));
            assert_eq!(sorted, expected);
            assert_eq!([search(&numbers, &numbers[300..304]), search(&numbers, &[1 << 16])], [300, NOT_FOUND]);
            multiply(&numbers, &transpose(&numbers), &mut product);
            let term = |column: usize| numbers[MATRIX_SIDE + column].wrapping_mul(numbers[5 * MATRIX_SIDE + column]);
            assert_eq!(product[MATRIX_SIDE + 5], (0..MATRIX_SIDE).map(term).fold(0, u32::wrapping_add));
        }
    }

    #[test]
    fn the_sieve_finds_the_primes() {
        let mut primes = [1; MAX_PRIMES];
        sieve::<true>(&mut primes).unwrap();
        let expected = (2..SIEVE_LIMIT as u32).filter(|number| (2..*number).all(|factor| number % factor != 0));
        assert!(primes.into_iter().take_while(|&prime| prime > 0).eq(expected));
    }
}
