//! The command line of the benchmarks' programs. They are a hidden command of faultload, so they need no separate
//! installation.

use crate::arguments::{BenchmarkProgramResult, parse_choice, parse_number};
use crate::{ecu, fail_silent, fft_tmr, satellite};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

/// The name of the hidden faultload command that runs the benchmarks' programs.
pub const COMMAND: &str = "benchmark";
const USAGE: &str = "give one of these, as the files of faultload init do:
    fail-silent VARIANT CYCLES
    fft-tmr replica | voter REPLICAS | client
    satellite [start STRESS | stop]
    ecu loop|threads RPM PERIOD_US";

/// Runs the benchmark program that `arguments` select. They are the words after [`COMMAND`].
pub fn run(arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let words: Vec<_> = arguments.map(|word| word.to_string_lossy().into_owned()).collect();
    match dispatch(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("faultload: {COMMAND}: {error}");
            ExitCode::from(2)
        }
    }
}

fn dispatch(words: &[&str]) -> BenchmarkProgramResult {
    match *words {
        ["fail-silent", variant, cycles] => {
            let cycles = parse_number("the cycles", cycles, 1..=1_000_000)?;
            // The paper's machine halts at the first error that its hardware detects, so Rust must not retry after a
            // signal.
            guard::release_fatal_signals()?;
            parse_choice("variant", variant, &fail_silent::VARIANTS)?(cycles, &mut unbuffered_stdout()?)
        }
        ["fft-tmr", "replica"] => fft_tmr::replica::serve(),
        ["fft-tmr", "voter", replicas] => {
            fft_tmr::voter::serve(parse_choice("count of replicas", replicas, &[("1", 1), ("3", 3)])?)
        }
        ["fft-tmr", "client"] => fft_tmr::client::serve(),
        ["satellite"] => satellite::run_flight_software(),
        ["satellite", "start", stress] => {
            parse_choice("stress", stress, &satellite::STRESSES).and_then(|_| satellite::send_stress_command(stress))
        }
        ["satellite", "stop"] => satellite::send_stress_command(satellite::STOP),
        ["ecu", structure, speed, period] => {
            let speed = parse_number("the engine's speed", speed, 600..=5000)?;
            let period = parse_number("the control period", period, 100..=50_000)?;
            parse_choice("structure", structure, &ecu::STRUCTURES)?(
                speed as i32,
                period as i32,
                &mut unbuffered_stdout()?,
            )
        }
        _ => Err(USAGE.into()),
    }
}

/// Returns stdout without a buffer. As with an output port, whatever is written has left the program.
fn unbuffered_stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}
