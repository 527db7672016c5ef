//! Algorithm-based fault tolerance (ABFT): matrices with a checksum for each row and column, which the operations
//! preserve.

use crate::handling::{Detected, detected, report_masked};
use std::hint::black_box;

/// A number that can be an element of a checksummed [`Matrix`]. Integers wrap around, so their checksums are exact. The
/// checksums of `f64` have a tolerance for rounding.
pub trait Element: Copy + Default {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Returns the magnitude with which rounding errors grow. It is 0 for integers.
    fn size(self) -> f64;
    /// Returns whether two values are equal, or for floating point differ by no more than `slack`.
    fn is_near(self, other: Self, slack: f64) -> bool;
    /// Whether arithmetic on this type has rounding errors.
    const ROUNDS: bool;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Element for $type {
            #[inline] fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline] fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
            #[inline] fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline] fn size(self) -> f64 { 0.0 }
            #[inline] fn is_near(self, other: Self, _: f64) -> bool { self == other }
            const ROUNDS: bool = false;
        }
    )*};
}
integers!(i32, u32, i64, u64);

#[rustfmt::skip]
impl Element for f64 {
    #[inline] fn plus(self, other: Self) -> Self { self + other }
    #[inline] fn minus(self, other: Self) -> Self { self - other }
    #[inline] fn times(self, other: Self) -> Self { self * other }
    #[inline] fn size(self) -> f64 { self.abs() }
    #[inline] fn is_near(self, other: Self, slack: f64) -> bool { (self - other).abs() <= slack + f64::MIN_POSITIVE }
    const ROUNDS: bool = true;
}

/// A matrix with row and column checksums. An error in any operation is detected when its result, or anything computed
/// from that result, is [verified](Self::verify).
#[derive(Clone)]
pub struct Matrix<T> {
    rows: usize,
    columns: usize,
    /// The elements in row-major order. Each row ends with its checksum, and a last row holds the column checksums.
    cells: Vec<T>,
    /// An upper bound on the sum of the magnitudes in any row or column.
    norm: f64,
    /// The most by which rounding can have made a stored checksum differ from the sum of its cells.
    tolerance: f64,
}

impl<T: Element> Matrix<T> {
    /// Creates a matrix from its elements in row-major order. Panics unless there are `rows` times `columns` of them.
    pub fn new(rows: usize, columns: usize, elements: &[T]) -> Self {
        assert!(rows.checked_mul(columns) == Some(elements.len()), "{rows} by {columns} is not {}", elements.len());
        let mut cells = Vec::with_capacity((rows + 1) * (columns + 1));
        let mut sums = vec![T::default(); columns + 1];
        for row in (0..rows).map(|row| &elements[row * columns..][..columns]) {
            cells.extend_from_slice(row);
            cells.push(sum(row));
            add_to(&mut sums, row);
        }
        cells.append(&mut sums);
        let size = |row: usize, column: usize| elements[row * columns + column].size();
        let row_norms = (0..rows).map(|row| (0..columns).map(|column| size(row, column)).sum::<f64>());
        let column_norms = (0..columns).map(|column| (0..rows).map(|row| size(row, column)).sum());
        let norm = if T::ROUNDS { row_norms.chain(column_norms).fold(0.0, f64::max) } else { 0.0 };
        Self { rows, columns, cells, norm, tolerance: 0.0 }.with_rounding_tolerance(0)
    }

    /// Widens the tolerance for an operation that rounds each cell `roundings` times, and for the rounding of the
    /// checksums.
    fn with_rounding_tolerance(self, roundings: usize) -> Self {
        let slack = self.tolerance + 2.0 * f64::EPSILON * (roundings + self.rows + self.columns) as f64 * self.norm;
        Self { tolerance: slack, ..self }
    }

    /// Returns the rows, without their checksums.
    pub fn rows(&self) -> impl Iterator<Item = &[T]> {
        self.rows_with_checksums().take(self.rows).map(|line| &line[..self.columns])
    }

    fn rows_with_checksums(&self) -> std::slice::ChunksExact<'_, T> {
        self.cells.chunks_exact(self.columns + 1)
    }

    /// Returns the product of this matrix and `other`. Panics unless this has as many columns as `other` has rows.
    pub fn multiply(&self, other: &Self) -> Self {
        assert!(self.columns == other.rows, "{} columns do not fit {} rows", self.columns, other.rows);
        let mut cells = vec![T::default(); (self.rows + 1) * (other.columns + 1)];
        for (result, factors) in cells.chunks_exact_mut(other.columns + 1).zip(self.rows_with_checksums()) {
            for (&factor, line) in factors[..self.columns].iter().zip(other.rows_with_checksums()) {
                result.iter_mut().zip(line).for_each(|(cell, &term)| *cell = cell.plus(factor.times(term)));
            }
        }
        let norm = self.norm * other.norm;
        let tolerance = self.tolerance * other.norm + other.tolerance * self.norm;
        Self { rows: self.rows, columns: other.columns, cells, norm, tolerance }.with_rounding_tolerance(self.columns)
    }

    /// Returns the sum of this matrix and `other`. Panics unless both have the same shape.
    pub fn add(&self, other: &Self) -> Self {
        assert!((self.rows, self.columns) == (other.rows, other.columns), "the matrices have different shapes");
        let cells = self.cells.iter().zip(&other.cells).map(|(&one, &other)| one.plus(other)).collect();
        Self { cells, norm: self.norm + other.norm, tolerance: self.tolerance + other.tolerance, ..*self }
            .with_rounding_tolerance(1)
    }

    pub fn transpose(&self) -> Self {
        let cells =
            (0..=self.columns).flat_map(|column| self.rows_with_checksums().map(move |line| line[column])).collect();
        Self { rows: self.columns, columns: self.rows, cells, ..*self }
    }

    /// Returns the indices of the rows, and those of the columns, whose checksums are wrong.
    fn checksum_mismatches(&self) -> [Vec<usize>; 2] {
        let Self { rows, columns, tolerance: slack, .. } = *black_box(self);
        let mut wrong_rows = Vec::new();
        let mut sums = vec![T::default(); columns];
        for (row, line) in black_box(self).rows_with_checksums().take(rows).enumerate() {
            wrong_rows.extend((!sum(&line[..columns]).is_near(line[columns], slack)).then_some(row));
            add_to(&mut sums, line);
        }
        let stored = &self.cells[rows * (columns + 1)..];
        [wrong_rows, (0..columns).filter(|&column| !sums[column].is_near(stored[column], slack)).collect()]
    }

    /// Checks every row and column against its checksum. One that contains an infinity or a NaN fails the check.
    pub fn verify(&self) -> Result<(), Detected> {
        match self.checksum_mismatches().map(|wrong| wrong.len()) {
            [0, 0] => Ok(()),
            [rows, columns] => Err(detected("abft", format_args!("{rows} rows and {columns} columns lack their sums"))),
        }
    }

    /// Verifies the matrix, after correcting it if exactly one element is wrong. A correction is reported, but never
    /// stops the program.
    pub fn repair(&mut self) -> Result<(), Detected> {
        let [rows, columns] = self.checksum_mismatches();
        if let (&[row], &[column]) = (&rows[..], &columns[..]) {
            let line = &mut self.cells[row * (self.columns + 1)..][..=self.columns];
            line[column] = T::default();
            line[column] = line[self.columns].minus(sum(&line[..self.columns]));
            // The corrected element carries the rounding errors of its whole row, which its column's check has to
            // tolerate.
            self.tolerance *= 3.0;
            report_masked("abft", format_args!("row {row}, column {column} is repaired"));
        }
        self.verify()
    }
}

fn sum<T: Element>(cells: &[T]) -> T {
    cells.iter().fold(T::default(), |sum, &cell| sum.plus(cell))
}

fn add_to<T: Element>(sums: &mut [T], cells: &[T]) {
    sums.iter_mut().zip(cells).for_each(|(sum, &cell)| *sum = sum.plus(cell));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Handling, set_handling};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    fn elements<T: Element>(matrix: &Matrix<T>) -> Vec<T> {
        matrix.rows().flatten().copied().collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_product_is_right_and_any_flipped_element_is_found_and_repaired(
            [rows, inner, columns] in [1..6usize, 0..6, 1..6], pool in vec(any::<u32>(), 50), position: Index, bit in 0..32u32,
        ) {
            set_handling(Handling::GoOn);
            let (left, right) = (&pool[..rows * inner], &pool[25..][..inner * columns]);
            let mut product = Matrix::new(rows, inner, left).multiply(&Matrix::new(inner, columns, right));
            let term = |cell: usize, k: usize| left[cell / columns * inner + k].wrapping_mul(right[k * columns + cell % columns]);
            let expected: Vec<_> =
                (0..rows * columns).map(|cell| (0..inner).map(|k| term(cell, k)).fold(0, u32::wrapping_add)).collect();
            prop_assert_eq!((product.verify(), elements(&product)), (Ok(()), expected.clone()));
            let cell = position.index(rows * columns);
            product.cells[cell + cell / columns] ^= 1u32 << bit;
            prop_assert!(product.verify().is_err() && product.transpose().add(&product.transpose()).verify().is_err() == (bit < 31));
            prop_assert_eq!((product.repair(), elements(&product)), (Ok(()), expected));
        }

        #[test]
        fn rounding_is_never_taken_for_an_error(size in 1..9usize, pool in vec((-1.0..1.0, -20..20), 64)) {
            set_handling(Handling::GoOn);
            let pool: Vec<f64> = pool.into_iter().map(|(digits, power)| digits * 10f64.powi(power)).collect();
            let matrix = Matrix::new(size, size, &pool[..size * size]);
            let mut result = matrix.multiply(&matrix.transpose()).add(&matrix).multiply(&matrix);
            prop_assert!(result.verify().is_ok());
            result.cells[0] += 1e-11 * result.norm;
            prop_assert!(result.verify().is_err() && result.repair().is_ok());
        }
    }

    #[test]
    fn two_wrong_elements_are_beyond_repair() {
        set_handling(Handling::GoOn);
        let mut matrix = Matrix::new(2, 2, &[1, 2, 3, 4]);
        (matrix.cells[0], matrix.cells[4]) = (9, 9);
        assert_eq!(matrix.repair(), Err(Detected));
    }
}
