//! A counting semaphore. Like the POSIX one it has no owner, and so can be misused in the same ways.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

pub struct Semaphore {
    count: Mutex<u64>,
    raised: Condvar,
}

impl Semaphore {
    pub const fn new(count: u64) -> Self {
        Self { count: Mutex::new(count), raised: Condvar::new() }
    }

    /// Whether it was taken in time.
    pub fn take_within(&self, patience: Duration) -> bool {
        let waited = self.raised.wait_timeout_while(super::lock(&self.count), patience, |count| *count == 0);
        let (mut count, _) = waited.unwrap_or_else(PoisonError::into_inner);
        count.checked_sub(1).map(|left| *count = left).is_some()
    }

    pub fn release(&self) {
        *super::lock(&self.count) += 1;
        self.raised.notify_one();
    }

    pub fn holding<T>(&self, work: impl FnOnce() -> T) -> T {
        while !self.take_within(Duration::from_secs(60)) {}
        let result = work();
        self.release();
        result
    }
}
