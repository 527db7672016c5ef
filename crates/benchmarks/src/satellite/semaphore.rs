//! The semaphores by which the satellite's tasks synchronise.

use super::mutex::lock;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

/// Guards the buffer in which the bus delivers the sensors' readings.
pub static SENSOR_SEMAPHORE: CountingSemaphore = CountingSemaphore::new(1);
/// Guards the buffer from which the bus takes the reaction wheel's command.
pub static COMMAND_SEMAPHORE: CountingSemaphore = CountingSemaphore::new(1);

/// A counting semaphore. Like a POSIX semaphore it has no owner, and so can be misused in the same ways.
pub struct CountingSemaphore {
    count: Mutex<u64>,
    released: Condvar,
}

impl CountingSemaphore {
    pub const fn new(count: u64) -> Self {
        Self { count: Mutex::new(count), released: Condvar::new() }
    }

    /// Waits for a permit, and returns whether it got one before the timeout.
    pub fn acquire_timeout(&self, timeout: Duration) -> bool {
        let waited = self.released.wait_timeout_while(lock(&self.count), timeout, |count| *count == 0);
        let (mut count, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if *count == 0 {
            return false;
        }
        *count -= 1;
        true
    }

    pub fn release(&self) {
        *lock(&self.count) += 1;
        self.released.notify_one();
    }

    pub fn with_permit<T>(&self, work: impl FnOnce() -> T) -> T {
        while !self.acquire_timeout(Duration::from_secs(60)) {}
        let result = work();
        self.release();
        result
    }
}
