//! DBench's diesel control unit. Time is simulated, so that every run has the same trace of its actuators.

mod engine;
mod memory;
mod tasks;

use crate::programs::BenchmarkProgramResult;
use engine::SimulatedDieselEngine;
use memory::ENGINE_STATUS as STATUS;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::{process, thread};
use tasks::EcuControlTask;

/// In microseconds.
const RUN_DURATION_US: i32 = 200_000;

/// Takes the engine's speed and the control period.
type EcuVariantFn = fn(i32, i32, &mut File) -> BenchmarkProgramResult;

pub const STRUCTURES: [(&str, EcuVariantFn); 2] = [("loop", run_as_loop), ("threads", run_as_threads)];

/// Tasks are released by teeth and by the timer, and each runs to its end.
#[inline(never)]
fn run_simulation(
    speed: i32,
    period: i32,
    trace: &mut File,
    dispatch: &mut dyn FnMut(EcuControlTask) -> io::Result<()>,
) -> BenchmarkProgramResult {
    memory::boot(speed, period);
    let (mut engine, mut next_tick) = (SimulatedDieselEngine::new(speed), 0);
    // Every microsecond takes some work, so that faults are spread over time and not just over the tasks.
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

#[inline(never)]
fn run_as_loop(speed: i32, period: i32, trace: &mut File) -> BenchmarkProgramResult {
    run_simulation(speed, period, trace, &mut |task| {
        task.run();
        Ok(())
    })
}

/// Ends when its queue is closed.
#[inline(never)]
fn serve_task(task: EcuControlTask, mut releases: PipeReader, mut completions: PipeWriter) -> io::Result<()> {
    let mut message = [0];
    while releases.read(&mut message)? > 0 {
        task.run();
        completions.write_all(&message)?;
    }
    Ok(())
}

/// A thread for each task, with pipes as an operating system's message queues.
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
