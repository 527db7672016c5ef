//! Sorts and sums pseudorandom numbers in rayon's thread pool.

use rayon::prelude::*;

fn main() {
    let count: u64 = std::env::args().nth(1).and_then(|count| count.parse().ok()).expect("a count");
    let mut numbers: Vec<u64> =
        (0..count).into_par_iter().map(|n| (n * n).wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    numbers.par_sort_unstable();
    let weighted = numbers.par_iter().enumerate().map(|(rank, number)| number.wrapping_mul(rank as u64));
    println!("{}", weighted.reduce(|| 0, u64::wrapping_add));
}
