//! Runs the variants of a service experiment one after another, and shows their progress.

use super::args::{DEFAULT_SEED, RunArgs, VariantRun};
use crate::commands::conclusion::{CliExitStatus, announce_service_verdict, print_interruption, print_service_run};
use crate::commands::output::{print, print_error, shell_path};
use crate::commands::provenance;
use anyhow::{Result, anyhow};
use experiment::{ControlApiListener, ExperimentFile, ServiceRunConfig, ServiceRunProgress};
use indicatif::{ProgressBar, ProgressStyle};
use results::ResultsFile;
use serde_json::{Value as Json, json};
use std::path::Path;

/// The number of steps in the progress bar.
const PROGRESS_STEPS: u64 = 1000;

pub fn run(command: &RunArgs, file: &ExperimentFile) -> Result<CliExitStatus> {
    experiment::check_host_requirements(file)?;
    for variant in &file.variants {
        agents::check_prerequisites(variant)?;
    }
    let control_listener = command.control.as_deref().map(ControlApiListener::open).transpose()?;
    let results = experiment::create_results(file, command.out.as_deref(), command.overwrite)?;
    let path = results.path().to_owned();
    // A run forks, so the database must be closed. The lock keeps other runs away from the file meanwhile.
    let _lock = results.into_lock();
    let shown_path = shell_path(&path)?;
    let variant_runs = command.variant_runs(file);
    let has_several_runs = variant_runs.len() > 1;
    let results_line = format!("Results  {shown_path}\n\n");
    let mut status = CliExitStatus::Success;
    let mut summaries = Vec::new();
    let mut stopped_runs_by_variant = vec![0; file.variants.len()];
    for variant_run in &variant_runs {
        let VariantRun { variant, variant_index, name, seed_offset } = variant_run;
        let seed = command.seed.or(variant.seed()).unwrap_or(DEFAULT_SEED).wrapping_add(*seed_offset);
        ResultsFile::open(&path)?.record_facts(name, &provenance::collect_facts(Some(file)))?;
        let config = ServiceRunConfig {
            file,
            variant,
            name,
            seed,
            results_path: &path,
            control_listener: control_listener.as_ref(),
        };
        let ending = match deploy_and_run(config, has_several_runs.then_some(name)) {
            Ok(true) => ServiceRunEnding::Complete,
            Ok(false) => ServiceRunEnding::Interrupted,
            Err(error) => {
                let error = anyhow!("{}", file.redactor.redact(&format!("{error:#}")));
                provenance::record_error(&path, name, &error);
                let label = if has_several_runs { name } else { &file.name };
                let error = error.context(format!("{label} stopped (its logs are in {shown_path})"));
                // Without a record of the run there is nothing to go on with, and its own error says the most.
                if judge_stopped_run(config).is_err() || command.repeat == 1 {
                    return Err(error);
                }
                print_error(&format!("{error:#}"));
                stopped_runs_by_variant[*variant_index] += 1;
                ServiceRunEnding::Stopped
            }
        };
        let footer = if has_several_runs { "" } else { &results_line };
        let (run_status, summary) = conclude(&path, variant_run, ending, (!command.json).then_some(footer))?;
        summaries.push(summary);
        status = status.worst(run_status);
        if has_several_runs && !command.json {
            print("\n")?;
        }
        if status == CliExitStatus::Interrupted {
            break;
        }
    }
    command.print_json(summaries, variant_runs.len())?;
    if has_several_runs && !command.json {
        if status != CliExitStatus::Interrupted {
            command.print_comparison(&path)?;
            print("\n")?;
        }
        print(results_line + &report::joint_verdict_text(&mut ResultsFile::open(&path)?)?)?;
    }
    // A variant that stops every time has a mistake in it, and is not merely flaky.
    if status == CliExitStatus::NoVerdict && stopped_runs_by_variant.contains(&command.repeat) {
        return Ok(CliExitStatus::CouldNotRun);
    }
    Ok(status)
}

/// How one run of a service experiment ended.
#[derive(Clone, Copy, PartialEq)]
enum ServiceRunEnding {
    Complete,
    Interrupted,
    /// An error stopped the run, such as a node that could not start.
    Stopped,
}

/// Carries out one run, on other machines if the file has any. Returns false if the user interrupted it.
fn deploy_and_run(config: ServiceRunConfig, shown_name: Option<&String>) -> Result<bool> {
    let (_deployment, agents) = agents::deploy(config.variant, config.seed)?.unzip();
    experiment::run(config, agents, &mut progress_display(shown_name))
}

/// Gives a run that an error stopped its row and its verdict in the results file.
fn judge_stopped_run(config: ServiceRunConfig) -> Result<()> {
    experiment::register_run(config)?;
    let mut results = ResultsFile::open(config.results_path)?;
    results.select_variant(config.name)?;
    results.judge(&config.variant.expect).map(drop)
}

/// Judges one run, and returns its exit status and its summary as JSON. With a `footer`, it prints the summary for a
/// person, the footer and the verdict. An interrupt counts even if the results file does not show it, which happens
/// when it came before the run's first record or after its last.
fn conclude(
    path: &Path,
    run: &VariantRun,
    ending: ServiceRunEnding,
    footer: Option<&str>,
) -> Result<(CliExitStatus, Json)> {
    let mut results = ResultsFile::open(path)?;
    results.select_variant(&run.name)?;
    if ending == ServiceRunEnding::Interrupted && !results.variants()?.contains(&run.name) {
        let mut summary = report::summary_json(&results)?;
        summary["expectations"] = json!([]);
        print_interruption(&results);
        print(footer.unwrap_or_default())?;
        return Ok((CliExitStatus::Interrupted, summary));
    }
    let verdict = results.judge(&run.variant.expect)?;
    let mut summary = report::summary_json(&results)?;
    summary["expectations"] = json!(verdict.expectations);
    if ending == ServiceRunEnding::Interrupted && verdict.is_finished() {
        print_interruption(&results);
    }
    match footer {
        Some(footer) => print_service_run(&results, &verdict, footer)?,
        None => announce_service_verdict(&results, &verdict)?,
    }
    let status = match ending {
        ServiceRunEnding::Complete => CliExitStatus::from(&verdict),
        ServiceRunEnding::Interrupted => CliExitStatus::Interrupted,
        ServiceRunEnding::Stopped => verdict.service_verdict().into(),
    };
    Ok((status, summary))
}

/// Returns the callback that draws a run's progress bar, with the variant's name before it if one is given.
fn progress_display(variant_name: Option<&String>) -> impl FnMut(ServiceRunProgress) + use<> {
    let style = ProgressStyle::with_template("{prefix}{bar:30} {msg}").expect("the template is valid");
    let prefix = variant_name.map(|name| report::escape_control(name) + " ").unwrap_or_default();
    let bar = ProgressBar::new(PROGRESS_STEPS).with_style(style).with_prefix(prefix);
    move |progress| match progress {
        ServiceRunProgress::Starting { ready, nodes } => {
            bar.set_message(format!("starting: {ready} of {nodes} nodes are ready"))
        }
        ServiceRunProgress::Measuring { elapsed, duration, up, operations, ok } => {
            bar.set_position((PROGRESS_STEPS as f64 * elapsed.div_duration_f64(duration)) as u64);
            let load = if operations > 0 { format!(", {ok} of {operations} operations ok") } else { String::new() };
            bar.set_message(format!(
                "{:.1} of {:.1} s, {up} nodes up{load}",
                elapsed.as_secs_f64(),
                duration.as_secs_f64()
            ));
        }
        ServiceRunProgress::Finishing => bar.set_message("lifting the faults, and checking the service"),
        ServiceRunProgress::Settling { reason, time_left } => {
            bar.set_message(format!("{reason}; {} s left to settle", time_left.as_secs()))
        }
        // The bar prints this only on a terminal. Anywhere else, stderr is kept for errors.
        ServiceRunProgress::Announcement(line) => bar.println(report::escape_control(&line)),
        ServiceRunProgress::Done => bar.finish_and_clear(),
    }
}
