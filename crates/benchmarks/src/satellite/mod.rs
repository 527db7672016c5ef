//! DBench's satellite attitude control system: five real-time tasks, which share the data bus's buffers under
//! semaphores.

mod control;
mod environment;
mod mutex;
mod semaphore;
mod stress;
mod timing;

use crate::arguments::{BenchmarkProgramResult, parse_choice};
use environment::{AttitudeSensorReading, SimulatedSatellite};
use mutex::lock;
use semaphore::{COMMAND_SEMAPHORE, SENSOR_SEMAPHORE};
use std::hint::black_box;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;
pub use stress::STRESSES;
use timing::{PeriodicRealTimeTask, now};

pub const STOP: &str = "stop";
/// The address at which the flight software listens for commands to start or stop a stress.
const STRESS_CONTROL_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7400);
const FAILURE_PREFIX: &str = "failed: ";
/// How long the bus takes to fill the sensors' buffer. A task takes half as long to read it.
const BUS_TRANSFER_TIME: Duration = Duration::from_millis(1);

static CMDATT: PeriodicRealTimeTask = PeriodicRealTimeTask::new(16.0);
static TRIAD: PeriodicRealTimeTask = PeriodicRealTimeTask::new(2.0);

// These mutexes stand for memory and hardware, and are never held for long. The tasks synchronise by the semaphores.
/// The latest sensor reading, or `None` while the bus is filling the buffer.
static SENSOR_BUFFER: Mutex<Option<AttitudeSensorReading>> = Mutex::new(None);
static COMMAND_BUFFER: Mutex<f64> = Mutex::new(0.0);
static GYRO_ERROR: Mutex<f64> = Mutex::new(0.0);
static SATELLITE: Mutex<SimulatedSatellite> = Mutex::new(SimulatedSatellite::INITIAL);
static MAX_POINTING_ERROR: Mutex<f64> = Mutex::new(0.0);
static TORN_READS: AtomicU64 = AtomicU64::new(0);

fn current_satellite() -> MutexGuard<'static, SimulatedSatellite> {
    let mut satellite = lock(&SATELLITE);
    satellite.advance_to(now());
    satellite
}

fn simulate() {
    let error = current_satellite().pointing_error();
    let mut worst = lock(&MAX_POINTING_ERROR);
    *worst = worst.max(error);
}

fn serve_bus() {
    SENSOR_SEMAPHORE.with_permit(|| {
        *lock(&SENSOR_BUFFER) = None;
        thread::sleep(BUS_TRANSFER_TIME);
        let reading = current_satellite().read_sensors();
        *lock(&SENSOR_BUFFER) = Some(reading);
    });
    let command = COMMAND_SEMAPHORE.with_permit(|| *lock(&COMMAND_BUFFER));
    current_satellite().wheel_command = command;
}

/// Runs `work` on the latest sensor reading. If the bus changes the buffer meanwhile, the task counts a torn read and
/// does nothing in this period.
fn with_sensors(work: impl FnOnce(&AttitudeSensorReading)) {
    SENSOR_SEMAPHORE.with_permit(|| {
        let first = *lock(&SENSOR_BUFFER);
        thread::sleep(BUS_TRANSFER_TIME / 2);
        let last = *lock(&SENSOR_BUFFER);
        match first.filter(|first| last.is_some_and(|last| last.time == first.time)) {
            Some(reading) => work(&reading),
            None => drop(TORN_READS.fetch_add(1, Relaxed)),
        }
    })
}

fn command_wheel() {
    with_sensors(|reading| {
        let command = control::wheel_command(reading, *lock(&GYRO_ERROR));
        COMMAND_SEMAPHORE.with_permit(|| *lock(&COMMAND_BUFFER) = command);
    })
}

fn estimate_attitude() {
    with_sensors(|reading| *lock(&GYRO_ERROR) = control::gyro_error(reading))
}

/// Scrubs memory a little at a time, and yields the processor in between.
fn scrub(memory: &[u64]) {
    for part in memory.chunks(4096) {
        black_box(black_box(part).iter().fold(0, |sum, word| sum ^ word));
        thread::yield_now();
    }
}

/// Prints the line from which the experiment's sensors take their values.
fn print_metrics() {
    let (time, pointing) = (now(), std::mem::take(&mut *lock(&MAX_POINTING_ERROR)));
    let (misses, jitter) = (CMDATT.deadline_misses(time) + TRIAD.deadline_misses(time), 1e3 * CMDATT.take_jitter(time));
    println!("misses={misses} jitter_ms={jitter:.3} pointing_deg={pointing:.5} torn={}", TORN_READS.load(Relaxed));
}

/// Starts the real-time tasks, and then serves commands to start and stop stresses.
pub fn run_flight_software() -> BenchmarkProgramResult {
    let control_socket = UdpSocket::bind(STRESS_CONTROL_ADDRESS)?;
    *lock(&SENSOR_BUFFER) = Some(current_satellite().read_sensors());
    let tasks: [(&str, fn()); 6] = [
        ("environment", || PeriodicRealTimeTask::new(128.0).run_forever(simulate)),
        ("unw", || PeriodicRealTimeTask::new(64.0).run_forever(serve_bus)),
        ("cmdatt", || CMDATT.run_forever(command_wheel)),
        ("triad", || TRIAD.run_forever(estimate_attitude)),
        ("back", || {
            let memory = vec![1; 1 << 17];
            PeriodicRealTimeTask::new(4.0).run_forever(|| scrub(&memory))
        }),
        ("monitor", || PeriodicRealTimeTask::new(4.0).run_forever(print_metrics)),
    ];
    for (name, task) in tasks {
        thread::Builder::new().name(name.into()).spawn(task)?;
    }
    let (mut running, mut buffer) = (None::<stress::RunningOsStressThreads>, [0; 64]);
    loop {
        let (length, sender) = control_socket.recv_from(&mut buffer)?;
        let answer = match &*String::from_utf8_lossy(&buffer[..length]) {
            STOP => running.take().map_or(Err("no stress is running".into()), stress::RunningOsStressThreads::stop),
            _ if running.is_some() => Err("another stress is still running".into()),
            name => {
                running = Some(parse_choice("stress", name, &STRESSES)?.start()?);
                Ok(name.into())
            }
        };
        control_socket.send_to(answer.unwrap_or_else(|why| format!("{FAILURE_PREFIX}{why}")).as_bytes(), sender)?;
    }
}

/// Tells the flight software on this node to start or stop a stress, and prints its answer.
pub fn send_stress_command(word: &str) -> BenchmarkProgramResult {
    let (socket, mut buffer) = (UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?, [0; 256]);
    socket.set_read_timeout(Some(Duration::from_secs(30)))?;
    let length = socket
        .connect(STRESS_CONTROL_ADDRESS)
        .and_then(|()| socket.send(word.as_bytes()))
        .and_then(|_| socket.recv(&mut buffer));
    let length = length.map_err(|error| format!("the satellite does not answer on this node: {error}"))?;
    let answer = String::from_utf8_lossy(&buffer[..length]);
    if let Some(why) = answer.strip_prefix(FAILURE_PREFIX) {
        return Err(why.into());
    }
    println!("{answer}");
    Ok(())
}
