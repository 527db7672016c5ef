//! DBench's attitude control system: five tasks in real time, which share the bus's buffers under semaphores.

mod control;
mod environment;
mod semaphore;
mod stress;
mod timing;

use crate::programs::{Outcome, choice};
use environment::{Body, Reading};
use semaphore::Semaphore;
use std::hint::black_box;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;
pub use stress::STRESSES;
use timing::{Task, now};

pub const STOP: &str = "stop";
/// Where the flight software takes orders for stress.
const ORDERS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7400);
const FAILED: &str = "failed: ";
/// How long the bus takes to fill the sensors' buffer, and a task to work from it.
const TRANSFER: Duration = Duration::from_millis(1);

static CMDATT: Task = Task::new(16.0);
static TRIAD: Task = Task::new(2.0);

/// The mutexes here stand for memory and hardware, and are never held for long. It is the semaphores that tasks obey.
static SENSORS: Semaphore = Semaphore::new(1);
static COMMANDS: Semaphore = Semaphore::new(1);
/// Empty while the bus is filling it.
static SENSOR_BUFFER: Mutex<Option<Reading>> = Mutex::new(None);
static COMMAND_BUFFER: Mutex<f64> = Mutex::new(0.0);
static GYRO_ERROR: Mutex<f64> = Mutex::new(0.0);
static BODY: Mutex<Body> = Mutex::new(Body::START);
static WORST_POINTING: Mutex<f64> = Mutex::new(0.0);
static TORN_READS: AtomicU64 = AtomicU64::new(0);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn body_now() -> MutexGuard<'static, Body> {
    let mut body = lock(&BODY);
    body.advance_to(now());
    body
}

fn simulate() {
    let error = body_now().pointing_error();
    let mut worst = lock(&WORST_POINTING);
    *worst = worst.max(error);
}

fn serve_bus() {
    SENSORS.holding(|| {
        *lock(&SENSOR_BUFFER) = None;
        thread::sleep(TRANSFER);
        let reading = body_now().read();
        *lock(&SENSOR_BUFFER) = Some(reading);
    });
    let command = COMMANDS.holding(|| *lock(&COMMAND_BUFFER));
    body_now().command = command;
}

/// A task that finds the buffer half filled does nothing in that period.
fn with_sensors(work: impl FnOnce(&Reading)) {
    SENSORS.holding(|| {
        let first = *lock(&SENSOR_BUFFER);
        thread::sleep(TRANSFER / 2);
        let last = *lock(&SENSOR_BUFFER);
        match first.filter(|first| last.is_some_and(|last| last.time == first.time)) {
            Some(reading) => work(&reading),
            None => drop(TORN_READS.fetch_add(1, Relaxed)),
        }
    })
}

fn steer() {
    with_sensors(|reading| {
        let command = control::command(reading, *lock(&GYRO_ERROR));
        COMMANDS.holding(|| *lock(&COMMAND_BUFFER) = command);
    })
}

fn find_attitude() {
    with_sensors(|reading| *lock(&GYRO_ERROR) = control::gyro_error(reading))
}

/// Scrubs memory a little at a time, and gives way in between.
fn scrub(memory: &[u64]) {
    for part in memory.chunks(4096) {
        black_box(black_box(part).iter().fold(0, |sum, word| sum ^ word));
        thread::yield_now();
    }
}

/// The sensors of the experiment read this line.
fn report() {
    let (time, pointing) = (now(), std::mem::take(&mut *lock(&WORST_POINTING)));
    let (misses, jitter) = (CMDATT.misses(time) + TRIAD.misses(time), 1e3 * CMDATT.take_jitter(time));
    println!("misses={misses} jitter_ms={jitter:.3} pointing_deg={pointing:.5} torn={}", TORN_READS.load(Relaxed));
}

pub fn fly() -> Outcome {
    let orders = UdpSocket::bind(ORDERS)?;
    *lock(&SENSOR_BUFFER) = Some(body_now().read());
    let tasks: [(&str, fn()); 6] = [
        ("environment", || Task::new(128.0).repeat(simulate)),
        ("unw", || Task::new(64.0).repeat(serve_bus)),
        ("cmdatt", || CMDATT.repeat(steer)),
        ("triad", || TRIAD.repeat(find_attitude)),
        ("back", || {
            let memory = vec![1; 1 << 17];
            Task::new(4.0).repeat(|| scrub(&memory))
        }),
        ("monitor", || Task::new(4.0).repeat(report)),
    ];
    for (name, task) in tasks {
        thread::Builder::new().name(name.into()).spawn(task)?;
    }
    let (mut running, mut buffer) = (None::<stress::Running>, [0; 64]);
    loop {
        let (length, sender) = orders.recv_from(&mut buffer)?;
        let answer = match &*String::from_utf8_lossy(&buffer[..length]) {
            STOP => running.take().map_or(Err("no stress is running".into()), stress::Running::stop),
            _ if running.is_some() => Err("another stress is still running".into()),
            name => {
                running = Some(choice("stress", name, &STRESSES)?.start()?);
                Ok(name.into())
            }
        };
        orders.send_to(answer.unwrap_or_else(|why| format!("{FAILED}{why}")).as_bytes(), sender)?;
    }
}

/// Has the flight software on this node start a stress or stop it, and prints what that says.
pub fn order(word: &str) -> Outcome {
    let (socket, mut buffer) = (UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?, [0; 256]);
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    let length =
        socket.connect(ORDERS).and_then(|()| socket.send(word.as_bytes())).and_then(|_| socket.recv(&mut buffer));
    let length = length.map_err(|error| format!("the satellite does not answer on this node: {error}"))?;
    let answer = String::from_utf8_lossy(&buffer[..length]);
    if let Some(why) = answer.strip_prefix(FAILED) {
        return Err(why.into());
    }
    println!("{answer}");
    Ok(())
}
