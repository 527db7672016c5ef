//! Threads book seats. Unless an argument mends it, the lock is released between reading the count and storing it.

use std::sync::Mutex;

fn book(booked: &Mutex<u32>, is_mended: bool) {
    if is_mended {
        *booked.lock().unwrap() += 1;
        return;
    }
    let seen = *booked.lock().unwrap();
    *booked.lock().unwrap() = seen + 1; // RACE
}

fn main() {
    let (booked, is_mended) = (Mutex::new(0), std::env::args().len() > 1);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| book(&booked, is_mended));
        }
    });
    println!("{}", booked.lock().unwrap());
}
