//! A Rust target for the instruction clock, which uses a randomly seeded hash map and unwinds from a panic.

use std::collections::HashMap;
use std::panic;

fn main() {
    let squares: HashMap<u32, u32> = (0..8).map(|number| (number, number * number)).collect();
    let caught = panic::catch_unwind(|| panic::resume_unwind(Box::new(squares[&7]))).unwrap_err();
    println!("{:?} {}", caught.downcast_ref::<u32>(), squares.values().sum::<u32>());
}
