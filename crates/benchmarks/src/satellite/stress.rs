//! DBench's stresses of the operating system, which run as extra threads in the flight software's process.

use super::semaphore::{COMMAND_SEMAPHORE, CountingSemaphore, SENSOR_SEMAPHORE};
use std::hint::black_box;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A kind of stress on the operating system: an action that a number of threads repeat until they are stopped.
#[derive(Clone, Copy)]
pub struct BenchmarkOsStressor {
    threads: usize,
    /// The name of what the action counts. The count is the evidence that the stress was applied.
    counter_label: &'static str,
    /// One round of the stress. It gets the thread's number, and returns how much to add to the count.
    action: fn(usize) -> u64,
}

pub const STRESSES: [(&str, BenchmarkOsStressor); 9] = [
    ("none", BenchmarkOsStressor { threads: 1, counter_label: "idle waits", action: |_| pause(10) }),
    (
        "hammer",
        BenchmarkOsStressor {
            threads: 8,
            counter_label: "requests for the sensors' semaphore",
            action: |_| SENSOR_SEMAPHORE.with_permit(|| 1),
        },
    ),
    (
        "many",
        BenchmarkOsStressor {
            threads: RING_THREADS,
            counter_label: "passes through other semaphores",
            action: pass_token,
        },
    ),
    (
        "hold",
        BenchmarkOsStressor {
            threads: 1,
            counter_label: "holds of 150 ms",
            action: |_| SENSOR_SEMAPHORE.with_permit(|| pause(150)) * pause(100),
        },
    ),
    (
        "release",
        BenchmarkOsStressor {
            threads: 1,
            counter_label: "releases of a semaphore that it did not hold",
            action: over_release,
        },
    ),
    ("deadlock", BenchmarkOsStressor { threads: 1, counter_label: "deadlocks", action: deadlock }),
    ("threads", BenchmarkOsStressor { threads: 4, counter_label: "threads started", action: start_threads }),
    (
        "memory",
        BenchmarkOsStressor {
            threads: 2,
            counter_label: "MiB mapped and filled",
            action: |_| black_box(vec![1u8; 64 << 20]).len() as u64 >> 20,
        },
    ),
    (
        "scheduling",
        BenchmarkOsStressor {
            threads: 32,
            counter_label: "busy loops",
            action: |_| (0..100_000).map(black_box).max().map_or(0, |_| 1),
        },
    ),
];

const RING_THREADS: usize = 32;
const ACQUIRE_TIMEOUT: Duration = Duration::from_millis(10);

static SHOULD_STOP: AtomicBool = AtomicBool::new(false);

/// Sleeps, and returns 1 so that it can serve as a counted action.
fn pause(milliseconds: u64) -> u64 {
    thread::sleep(Duration::from_millis(milliseconds));
    1
}

/// Passes tokens along this thread's share of a ring of semaphores, half of which start with a token.
fn pass_token(thread: usize) -> u64 {
    static RING: LazyLock<Vec<CountingSemaphore>> =
        LazyLock::new(|| (0..1024).map(|index| CountingSemaphore::new(index % 2)).collect());
    let share = (thread..RING.len()).step_by(RING_THREADS).take_while(|_| !SHOULD_STOP.load(Relaxed));
    share
        .filter(|&index| RING[index].acquire_timeout(ACQUIRE_TIMEOUT))
        .map(|index| RING[(index + 1) % RING.len()].release())
        .fold(0, |passes, ()| passes + 1)
}

/// Keeps releasing the sensors' semaphore without holding it, which lets two tasks in at once. The surplus permits are
/// taken back at the end.
fn over_release(_: usize) -> u64 {
    let mut surplus = 0;
    while !SHOULD_STOP.load(Relaxed) {
        SENSOR_SEMAPHORE.release();
        surplus += pause(10);
    }
    (0..surplus).filter(|_| SENSOR_SEMAPHORE.acquire_timeout(Duration::from_secs(10))).count() as u64
}

/// Takes the two semaphores in the opposite order to CMDATT, and gives up only when the stress ends. Returns 1 if it
/// was deadlocked then.
fn deadlock(_: usize) -> u64 {
    COMMAND_SEMAPHORE.with_permit(|| {
        let mut refusals = 0;
        while !SHOULD_STOP.load(Relaxed) {
            refusals += 1;
            if SENSOR_SEMAPHORE.acquire_timeout(ACQUIRE_TIMEOUT) {
                SENSOR_SEMAPHORE.release();
                refusals = 0;
                pause(1);
            }
        }
        u64::from(refusals > 10)
    })
}

fn start_threads(_: usize) -> u64 {
    let started: Vec<_> = (0..32).flat_map(|_| thread::Builder::new().spawn(|| pause(1))).collect();
    started.into_iter().flat_map(JoinHandle::join).sum()
}

/// The threads of an operating-system stress that is under way.
pub struct RunningOsStressThreads {
    counter_label: &'static str,
    threads: Vec<JoinHandle<()>>,
}

static ACTION_COUNT: AtomicU64 = AtomicU64::new(0);

impl BenchmarkOsStressor {
    pub fn start(self) -> io::Result<RunningOsStressThreads> {
        SHOULD_STOP.store(false, Relaxed);
        let work = move |number| {
            let mut count = 0;
            while !SHOULD_STOP.load(Relaxed) {
                count += (self.action)(number);
            }
            ACTION_COUNT.fetch_add(count, Relaxed);
        };
        let threads = (0..self.threads).map(|number| thread::Builder::new().spawn(move || work(number)));
        Ok(RunningOsStressThreads { counter_label: self.counter_label, threads: threads.collect::<io::Result<_>>()? })
    }
}

impl RunningOsStressThreads {
    /// Stops the stress, and returns a summary of what it did. It is an error if it did nothing.
    pub fn stop(self) -> Result<String, String> {
        SHOULD_STOP.store(true, Relaxed);
        self.threads.into_iter().try_for_each(JoinHandle::join).map_err(|_| "a thread of the stress has panicked")?;
        match ACTION_COUNT.swap(0, Relaxed) {
            0 => Err(format!("there were no {}", self.counter_label)),
            count => Ok(format!("{}: {count}", self.counter_label)),
        }
    }
}
