//! Runs the variants of a service experiment one after another, and shows their progress.

use super::args::{DEFAULT_SEED, RunArgs, VariantRun};
use crate::commands::conclusion::{CliExitStatus, conclude_service_run, print_interruption};
use crate::commands::output::{print, shell_path};
use crate::commands::provenance;
use anyhow::{Context, Result};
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
    let mut status = CliExitStatus::Success;
    let mut summaries = Vec::new();
    for variant_run in &variant_runs {
        let VariantRun { variant, name, seed_offset, .. } = variant_run;
        let seed = command.seed.or(variant.seed()).unwrap_or(DEFAULT_SEED).wrapping_add(*seed_offset);
        ResultsFile::open(&path)?.record_facts(name, &provenance::collect_facts(Some(file)))?;
        let (_deployment, agents) = agents::deploy(variant, seed)?.unzip();
        let config = ServiceRunConfig {
            file,
            variant,
            name,
            seed,
            results_path: &path,
            control_listener: control_listener.as_ref(),
        };
        let ran_to_end = experiment::run(config, agents, &mut progress_display(has_several_runs.then_some(name)))
            .inspect_err(|error| provenance::record_error(&path, name, error))
            .with_context(|| {
                format!("{} stopped (its logs are in {shown_path})", if has_several_runs { name } else { &file.name })
            })?;
        let (run_status, summary) = conclude(&path, variant_run, ran_to_end, !command.json)?;
        summaries.push(summary);
        status = status.max(run_status);
        if status == CliExitStatus::Interrupted {
            break;
        }
    }
    if has_several_runs && status != CliExitStatus::Interrupted && !command.json {
        command.print_comparison(&path)?;
        print("\n")?;
    }
    command.print_json(summaries, variant_runs.len())?;
    if !command.json {
        print(format!("Results  {shown_path}\n"))?;
    }
    Ok(status)
}

/// Returns the exit status and the JSON summary of one run. An interrupt counts even if the results file does not
/// show it, which happens when it came before the run's first record or after its last.
fn conclude(path: &Path, run: &VariantRun, ran_to_end: bool, should_print: bool) -> Result<(CliExitStatus, Json)> {
    let mut results = ResultsFile::open(path)?;
    results.select_variant(&run.name)?;
    if !ran_to_end && !results.variants()?.contains(&run.name) {
        let mut summary = report::summary_json(&results)?;
        summary["expectations"] = json!([]);
        print_interruption(&results);
        return Ok((CliExitStatus::Interrupted, summary));
    }
    let conditions = if ran_to_end { &run.variant.expect[..] } else { &[] };
    let (status, summary) = conclude_service_run(&results, conditions, should_print)?;
    if !ran_to_end && status != CliExitStatus::Interrupted {
        print_interruption(&results);
        return Ok((CliExitStatus::Interrupted, summary));
    }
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
        ServiceRunProgress::Finishing => bar.set_message("healing, and reading the data"),
        // The bar prints this only on a terminal. Anywhere else, stderr is kept for errors.
        ServiceRunProgress::Announcement(line) => bar.println(report::escape_control(&line)),
        ServiceRunProgress::Done => bar.finish_and_clear(),
    }
}
