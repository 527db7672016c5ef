//! The operations that the replicas compute, and the textbook formulas against which the client checks them.

use std::f64::consts::TAU;
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const POINTS: usize = 64;
const MATRIX_SIDE: usize = 8;
/// The number of operands of each operation. They form two vectors of `POINTS` numbers, which are real and imaginary
/// parts, or matrices in row-major order.
pub const OPERANDS: usize = 2 * POINTS;

/// The FFT's table of cosines and sines. It is long-lived state for memory faults to hit.
static TWIDDLES: [AtomicU64; POINTS] = [const { AtomicU64::new(0) }; POINTS];
/// The matrix of the transform. It is long-lived state for memory faults to hit.
static WEIGHTS: [AtomicU64; POINTS] = [const { AtomicU64::new(0) }; POINTS];

/// A numerical operation that a client of the FFT benchmark can ask the replicas for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FftBenchmarkOperation {
    Fft,
    Add,
    Dot,
    /// Multiplies the stored matrix by each group of `MATRIX_SIDE` operands.
    Transform,
    Multiply,
}

fn weight(cell: usize) -> f64 {
    1.0 / (1 + cell / MATRIX_SIDE + 2 * (cell % MATRIX_SIDE)) as f64
}

pub fn fill_tables() {
    for (index, (twiddle, stored)) in black_box(&TWIDDLES).iter().zip(black_box(&WEIGHTS)).enumerate() {
        let angle = -TAU * (index / 2) as f64 / POINTS as f64;
        twiddle.store(if index % 2 == 0 { angle.cos() } else { angle.sin() }.to_bits(), Relaxed);
        stored.store(weight(index).to_bits(), Relaxed);
    }
}

fn load_f64(table: &[AtomicU64], index: usize) -> f64 {
    f64::from_bits(table[index].load(Relaxed))
}

/// Computes a radix-2 FFT by decimation in time.
fn fft(real: &[f64], imaginary: &[f64]) -> Vec<f64> {
    let reversed = (0..POINTS).map(|index| index.reverse_bits() >> (usize::BITS - POINTS.ilog2()));
    let mut points: Vec<_> = reversed.map(|index| (real[index], imaginary[index])).collect();
    for half in (0..POINTS.ilog2()).map(|stage| 1 << stage) {
        for low in (0..POINTS).filter(|index| index & half == 0) {
            let turn = low % half * POINTS / half;
            let (cosine, sine, (a, b), (c, d)) =
                (load_f64(&TWIDDLES, turn), load_f64(&TWIDDLES, turn + 1), points[low], points[low + half]);
            let (c, d) = (c * cosine - d * sine, c * sine + d * cosine);
            (points[low], points[low + half]) = ((a + c, b + d), (a - c, b - d));
        }
    }
    points.iter().map(|point| point.0).chain(points.iter().map(|point| point.1)).collect()
}

fn dot(one: impl IntoIterator<Item = f64>, other: &[f64]) -> f64 {
    one.into_iter().zip(other).map(|(one, other)| one * other).sum()
}

impl FftBenchmarkOperation {
    pub const ALL: [Self; 5] = [Self::Fft, Self::Add, Self::Dot, Self::Transform, Self::Multiply];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fft => "fft",
            Self::Add => "add",
            Self::Dot => "dot",
            Self::Transform => "transform",
            Self::Multiply => "multiply",
        }
    }

    pub fn compute(self, operands: &[f64; OPERANDS]) -> Vec<f64> {
        let (left, right) = operands.split_at(POINTS);
        let stored_row = |row| (0..MATRIX_SIDE).map(move |column| load_f64(&WEIGHTS, row * MATRIX_SIDE + column));
        let column = |column| right.iter().skip(column).step_by(MATRIX_SIDE).copied();
        match self {
            Self::Fft => fft(left, right),
            Self::Add => left.iter().zip(right).map(|(one, other)| one + other).collect(),
            Self::Dot => vec![dot(left.iter().copied(), right)],
            Self::Transform => operands
                .chunks(MATRIX_SIDE)
                .flat_map(|part| (0..MATRIX_SIDE).map(move |row| dot(stored_row(row), part)))
                .collect(),
            Self::Multiply => left
                .chunks(MATRIX_SIDE)
                .flat_map(|row| (0..MATRIX_SIDE).map(move |index| dot(column(index), row)))
                .collect(),
        }
    }

    /// Computes the correct result from the operation's definition, without using the tables.
    pub fn expected(self, x: &[f64; OPERANDS]) -> Vec<f64> {
        let each = |results: usize, terms: usize, term: &dyn Fn(usize, usize) -> f64| {
            (0..results).map(|result| (0..terms).map(|k| term(result, k)).sum()).collect()
        };
        match self {
            Self::Fft => each(OPERANDS, POINTS, &|result, k| {
                let (sine, cosine) = (-TAU * (result * k % POINTS) as f64 / POINTS as f64).sin_cos();
                if result < POINTS {
                    x[k] * cosine - x[POINTS + k] * sine
                } else {
                    x[k] * sine + x[POINTS + k] * cosine
                }
            }),
            Self::Add => each(POINTS, 2, &|result, k| x[k * POINTS + result]),
            Self::Dot => each(1, POINTS, &|_, k| x[k] * x[POINTS + k]),
            Self::Transform => each(OPERANDS, MATRIX_SIDE, &|result, k| {
                weight(result % MATRIX_SIDE * MATRIX_SIDE + k) * x[result / MATRIX_SIDE * MATRIX_SIDE + k]
            }),
            Self::Multiply => each(POINTS, MATRIX_SIDE, &|result, k| {
                x[result / MATRIX_SIDE * MATRIX_SIDE + k] * x[POINTS + k * MATRIX_SIDE + result % MATRIX_SIDE]
            }),
        }
    }
}
