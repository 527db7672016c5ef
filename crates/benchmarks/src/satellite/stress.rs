//! DBench's stresses of the operating system, made by threads beside the flight software's.

use super::semaphore::Semaphore;
use super::{COMMANDS, SENSORS};
use std::hint::black_box;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Each of so many threads does this again and again. It is given its number, and says how often it struck.
#[derive(Clone, Copy)]
pub struct Stress {
    threads: usize,
    /// What is counted, as evidence.
    deed: &'static str,
    act: fn(usize) -> u64,
}

pub const STRESSES: [(&str, Stress); 9] = [
    ("none", Stress { threads: 1, deed: "idle waits", act: |_| pause(10) }),
    ("hammer", Stress { threads: 8, deed: "requests for the sensors' semaphore", act: |_| SENSORS.holding(|| 1) }),
    ("many", Stress { threads: RING_THREADS, deed: "passes through other semaphores", act: pass_token }),
    ("hold", Stress { threads: 1, deed: "holds of 150 ms", act: |_| SENSORS.holding(|| pause(150)) * pause(100) }),
    ("release", Stress { threads: 1, deed: "releases of a semaphore that it did not hold", act: release }),
    ("deadlock", Stress { threads: 1, deed: "deadlocks", act: deadlock }),
    ("threads", Stress { threads: 4, deed: "threads started", act: start_threads }),
    (
        "memory",
        Stress {
            threads: 2,
            deed: "MiB mapped and filled",
            act: |_| black_box(vec![1u8; 64 << 20]).len() as u64 >> 20,
        },
    ),
    (
        "scheduling",
        Stress { threads: 32, deed: "busy loops", act: |_| (0..100_000).map(black_box).max().map_or(0, |_| 1) },
    ),
];

const RING_THREADS: usize = 32;
const GLANCE: Duration = Duration::from_millis(10);

static IS_OVER: AtomicBool = AtomicBool::new(false);

fn pause(milliseconds: u64) -> u64 {
    thread::sleep(Duration::from_millis(milliseconds));
    1
}

/// Each thread serves its share of a ring of semaphores, in which half have a token.
fn pass_token(thread: usize) -> u64 {
    static RING: LazyLock<Vec<Semaphore>> =
        LazyLock::new(|| (0..1024).map(|index| Semaphore::new(index % 2)).collect());
    let own = (thread..RING.len()).step_by(RING_THREADS).take_while(|_| !IS_OVER.load(Relaxed));
    own.filter(|&index| RING[index].take_within(GLANCE))
        .map(|index| RING[(index + 1) % RING.len()].release())
        .fold(0, |passes, ()| passes + 1)
}

/// The surplus lets two tasks in at once. It is taken back at the end.
fn release(_: usize) -> u64 {
    let mut surplus = 0;
    while !IS_OVER.load(Relaxed) {
        SENSORS.release();
        surplus += pause(10);
    }
    (0..surplus).filter(|_| SENSORS.take_within(Duration::from_secs(10))).count() as u64
}

/// Takes the semaphores in the order opposite to CMDATT's, and gives up only when the stress ends.
fn deadlock(_: usize) -> u64 {
    COMMANDS.holding(|| {
        let mut refusals = 0;
        while !IS_OVER.load(Relaxed) {
            refusals += 1;
            if SENSORS.take_within(GLANCE) {
                SENSORS.release();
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

pub struct Running {
    deed: &'static str,
    threads: Vec<JoinHandle<()>>,
}

static DEEDS: AtomicU64 = AtomicU64::new(0);

impl Stress {
    pub fn start(self) -> io::Result<Running> {
        IS_OVER.store(false, Relaxed);
        let work = move |number| {
            let mut deeds = 0;
            while !IS_OVER.load(Relaxed) {
                deeds += (self.act)(number);
            }
            DEEDS.fetch_add(deeds, Relaxed);
        };
        let threads = (0..self.threads).map(|number| thread::Builder::new().spawn(move || work(number)));
        Ok(Running { deed: self.deed, threads: threads.collect::<io::Result<_>>()? })
    }
}

impl Running {
    /// Says what it did, which is an error if that is nothing.
    pub fn stop(self) -> Result<String, String> {
        IS_OVER.store(true, Relaxed);
        self.threads.into_iter().try_for_each(JoinHandle::join).map_err(|_| "a thread of the stress has panicked")?;
        match DEEDS.swap(0, Relaxed) {
            0 => Err(format!("there were no {}", self.deed)),
            deeds => Ok(format!("{}: {deeds}", self.deed)),
        }
    }
}
