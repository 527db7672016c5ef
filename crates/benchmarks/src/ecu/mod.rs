//! DBench's diesel engine control unit (ECU). Time is simulated, so that every run gives the same trace of the
//! actuators.

mod engine;
mod memory;
mod tasks;

use crate::arguments::BenchmarkProgramResult;
use engine::SimulatedDieselEngine;
use memory::ENGINE_STATUS as STATUS;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::{process, thread};
use tasks::EcuControlTask;

/// The simulated duration of a run, in microseconds.
const RUN_DURATION_US: i32 = 200_000;

/// A function that runs the control unit, given the engine's speed, the control period and the file for the trace.
type EcuVariantFn = fn(i32, i32, &mut File) -> BenchmarkProgramResult;

pub const STRUCTURES: [(&str, EcuVariantFn); 2] = [("loop", run_as_loop), ("threads", run_as_threads)];

/// Simulates the engine, and writes a line to `trace` for each injection. Crankshaft teeth and a timer release the
/// tasks, and `dispatch` runs each to completion.
#[inline(never)]
fn run_simulation(
    speed: i32,
    period: i32,
    trace: &mut File,
    dispatch: &mut dyn FnMut(EcuControlTask) -> io::Result<()>,
) -> BenchmarkProgramResult {
    memory::boot(speed, period);
    let (mut engine, mut next_tick) = (SimulatedDieselEngine::new(speed), 0);
    // Every microsecond takes some work, so that faults are spread over time and not only over the tasks.
    for time in 0..RUN_DURATION_US {
        engine.advance_to(time);
        if time == next_tick {
            next_tick += period;
            engine.update_sensors();
            [EcuControlTask::Fuel, EcuControlTask::RailPressure, EcuControlTask::Air]
                .into_iter()
                .try_for_each(&mut *dispatch)?;
        }
        if time != engine.next_tooth {
            continue;
        }
        engine.pass_tooth();
        [EcuControlTask::Tooth, EcuControlTask::AngleToTime].into_iter().try_for_each(&mut *dispatch)?;
        let [delay, length, duty, valves] =
            [&STATUS.injection_delay, &STATUS.injection_length, &STATUS.valve_duty, &STATUS.air_valves]
                .map(|word| word.get());
        if length != 0 {
            engine.inject_fuel(length);
            trace.write_all(
                format!("{time} us: inject after {delay} for {length}, valve {duty}, air {valves}\n").as_bytes(),
            )?;
        }
    }
    Ok(())
}

/// Runs the control unit with its tasks as plain function calls.
#[inline(never)]
fn run_as_loop(speed: i32, period: i32, trace: &mut File) -> BenchmarkProgramResult {
    run_simulation(speed, period, trace, &mut |task| {
        task.run();
        Ok(())
    })
}

/// Runs a task once for each message in its queue, until the queue is closed.
#[inline(never)]
fn serve_task(task: EcuControlTask, mut releases: PipeReader, mut completions: PipeWriter) -> io::Result<()> {
    let mut message = [0];
    while releases.read(&mut message)? > 0 {
        task.run();
        completions.write_all(&message)?;
    }
    Ok(())
}

/// Runs the control unit with a thread for each task. Pipes stand for an operating system's message queues.
#[inline(never)]
fn run_as_threads(speed: i32, period: i32, trace: &mut File) -> BenchmarkProgramResult {
    let mut queues = Vec::new();
    for task in EcuControlTask::ALL {
        let ((releases, release), (completion, completions)) = (io::pipe()?, io::pipe()?);
        thread::Builder::new().spawn(move || {
            if let Err(error) = serve_task(task, releases, completions) {
                eprintln!("a task's queue has failed: {error}");
                process::exit(2);
            }
        })?;
        queues.push((release, completion));
    }
    run_simulation(speed, period, trace, &mut |task| {
        let (release, completion) = &mut queues[task as usize];
        release.write_all(&[1]).and_then(|()| completion.read_exact(&mut [0]))
    })
}
