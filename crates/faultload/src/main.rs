//! The command line: parse, call, print.

#![forbid(unsafe_code)]

mod commands;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};
use commands::{Status, doctor, inject, judge, query, replay};
use std::process::ExitCode;

/// Measures how software behaves when things go wrong.
#[derive(Parser)]
#[command(name = "faultload", version, after_help = "Try: faultload inject -- gzip -c some-file")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Inject(Box<inject::Inject>),
    Replay(replay::Replay),
    Query(query::Query),
    Judge(judge::Judge),
    Doctor(doctor::Doctor),
    #[command(name = campaign::WORKER_COMMAND, hide = true)]
    Worker,
}

fn run() -> Result<Status> {
    let arguments = Arguments::try_parse().map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        _ => {
            let text = error.to_string();
            let reason = text
                .lines()
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"));
            anyhow::anyhow!(
                "{} (see --help)",
                reason.flat_map(str::split_whitespace).skip(1).collect::<Vec<_>>().join(" ")
            )
        }
    })?;
    match arguments.command {
        Command::Inject(command) => command.run(),
        Command::Replay(command) => command.run(),
        Command::Query(command) => command.run(),
        Command::Judge(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Worker => std::process::exit(campaign::serve()?),
    }
}

fn main() -> ExitCode {
    let status = run().unwrap_or_else(|error| {
        eprintln!("faultload: {}", report::printable(&format!("{error:#}")));
        Status::CouldNotRun
    });
    ExitCode::from(status as u8)
}
