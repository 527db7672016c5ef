//! The `faultload` executable. It parses the command line, calls the crates that do the work, and prints the results.

#![forbid(unsafe_code)]

mod commands;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    CliExitStatus, clean, compare, doctor, export, init, inject, judge, merge, proxy, query, replay, run, task,
    validate,
};
use std::process::ExitCode;

/// Measures how software behaves when things go wrong.
#[derive(Parser)]
#[command(name = "faultload", version, after_help = "Try: faultload inject -- gzip -c some-file")]
struct CliArgs {
    #[command(subcommand)]
    command: CliSubcommand,
}

/// The subcommands of faultload. The hidden ones are those with which faultload starts its own helper processes.
#[derive(Subcommand)]
enum CliSubcommand {
    Inject(Box<inject::InjectArgs>),
    Run(run::RunArgs),
    Search(commands::search::SearchArgs),
    Validate(validate::ValidateArgs),
    Init(init::InitArgs),
    Replay(replay::ReplayArgs),
    Query(query::QueryArgs),
    Report(commands::report::ReportArgs),
    Compare(compare::CompareArgs),
    Merge(merge::MergeShardsArgs),
    Judge(judge::JudgeHistoryArgs),
    Export(export::ExportHistoryArgs),
    Proxy(proxy::ProxyArgs),
    Ui(commands::ui::WebUiArgs),
    Doctor(doctor::DoctorArgs),
    Completions(commands::generate::ShellCompletionsArgs),
    Manual(commands::generate::ManPagesArgs),
    Clean(clean::CleanArgs),
    #[command(name = program::WORKER_COMMAND, hide = true)]
    Worker,
    #[command(name = batch::TASK_COMMAND, hide = true)]
    Task(task::ShardTaskArgs),
    #[command(name = search::TASK_COMMAND, hide = true)]
    SearchTask(task::ShardTaskArgs),
    #[command(name = agents::agent::COMMAND, hide = true)]
    Agent,
}

fn run() -> Result<CliExitStatus> {
    let words = proxy::translate_toxiproxy_command(std::env::args_os().collect());
    let arguments = CliArgs::try_parse_from(words).map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        _ => anyhow::anyhow!("{} (see --help)", commands::clap_error_summary(&error)),
    })?;
    match arguments.command {
        CliSubcommand::Inject(command) => command.run(),
        CliSubcommand::Run(command) => command.run(),
        CliSubcommand::Validate(command) => command.run(),
        CliSubcommand::Init(command) => command.run(),
        CliSubcommand::Replay(command) => command.run(),
        CliSubcommand::Query(command) => command.run(),
        CliSubcommand::Report(command) => command.run(),
        CliSubcommand::Compare(command) => command.run(),
        CliSubcommand::Merge(command) => command.run(),
        CliSubcommand::Task(command) => command.run_campaign(),
        CliSubcommand::Search(command) => command.run(),
        CliSubcommand::SearchTask(command) => command.run_search(),
        CliSubcommand::Judge(command) => command.run(),
        CliSubcommand::Export(command) => command.run(),
        CliSubcommand::Proxy(command) => command.run(),
        CliSubcommand::Ui(command) => command.run(),
        CliSubcommand::Doctor(command) => command.run(),
        CliSubcommand::Completions(command) => command.run(CliArgs::command()),
        CliSubcommand::Manual(command) => command.run(CliArgs::command()),
        CliSubcommand::Clean(command) => command.run(),
        CliSubcommand::Agent => agents::agent::serve().map(|()| CliExitStatus::Success),
        CliSubcommand::Worker => std::process::exit(program::serve()?),
    }
}

fn main() -> ExitCode {
    // A benchmark program starts before clap parses anything, since parsing would outweigh the benchmark's own work.
    if std::env::args_os().nth(1).is_some_and(|word| word == benchmarks::COMMAND) {
        return benchmarks::run(std::env::args_os().skip(2));
    }
    let status = run().unwrap_or_else(|error| {
        commands::print_error(&commands::command_line_redactor().redact(&format!("{error:#}")));
        CliExitStatus::CouldNotRun
    });
    ExitCode::from(status as u8)
}
