//! The command line: parse, call, print.

#![forbid(unsafe_code)]

mod commands;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use commands::{Status, clean, compare, doctor, init, inject, judge, merge, proxy, query, replay, run, task, validate};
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
    Run(run::Run),
    Validate(validate::Validate),
    Init(init::Init),
    Replay(replay::Replay),
    Query(query::Query),
    Report(commands::report::Report),
    Compare(compare::Compare),
    Merge(merge::Merge),
    Judge(judge::Judge),
    Proxy(proxy::Proxy),
    Ui(commands::ui::Ui),
    Doctor(doctor::Doctor),
    Completions(commands::generate::Completions),
    Manual(commands::generate::Manual),
    Clean(clean::Clean),
    #[command(name = campaign::WORKER_COMMAND, hide = true)]
    Worker,
    #[command(name = cluster::jobs::TASK_COMMAND, hide = true)]
    Task(task::Task),
    #[command(name = cluster::hosts::agent::COMMAND, hide = true)]
    Agent,
}

fn run() -> Result<Status> {
    let arguments = Arguments::try_parse().map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        _ => anyhow::anyhow!("{} (see --help)", commands::one_line(&error)),
    })?;
    match arguments.command {
        Command::Inject(command) => command.run(),
        Command::Run(command) => command.run(),
        Command::Validate(command) => command.run(),
        Command::Init(command) => command.run(),
        Command::Replay(command) => command.run(),
        Command::Query(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Merge(command) => command.run(),
        Command::Task(command) => command.run(),
        Command::Judge(command) => command.run(),
        Command::Proxy(command) => command.run(),
        Command::Ui(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Completions(command) => command.run(Arguments::command()),
        Command::Manual(command) => command.run(Arguments::command()),
        Command::Clean(command) => command.run(),
        Command::Agent => cluster::hosts::agent::serve().map(|()| Status::Held),
        Command::Worker => std::process::exit(campaign::serve()?),
    }
}

fn main() -> ExitCode {
    // Before any parsing, which would outweigh a benchmark's own work.
    if std::env::args_os().nth(1).is_some_and(|word| word == benchmarks::COMMAND) {
        return benchmarks::run(std::env::args_os().skip(2));
    }
    let status = run().unwrap_or_else(|error| {
        commands::complain(&format!("{error:#}"));
        Status::CouldNotRun
    });
    ExitCode::from(status as u8)
}
