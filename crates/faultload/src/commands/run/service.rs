//! Runs the variants of a service experiment, and shows how they get on.

use super::super::{CliExitStatus, check_expectations, print, print_error, provenance};
use super::{DEFAULT_SEED, RunArgs};
use anyhow::{Context, Result};
use experiment::{ControlListener, ExperimentFile, RunConfig, RunProgress};
use indicatif::{ProgressBar, ProgressStyle};
use results::ResultsFile;
use serde_json::json;

pub fn run(command: &RunArgs, file: &ExperimentFile) -> Result<CliExitStatus> {
    experiment::check_host_requirements(file)?;
    file.variants.iter().try_for_each(agents::check_prerequisites)?;
    let control_listener = command.control.as_deref().map(ControlListener::open).transpose()?;
    let results = experiment::create_results(file, command.out.as_deref(), command.overwrite)?;
    let (path, _lock, rounds) = (results.path().to_owned(), results.into_lock(), command.variant_runs(file));
    let shown = report::escape_control(&shlex::try_quote(&path.to_string_lossy())?);
    let (mut status, mut summaries) = (CliExitStatus::Success, Vec::new());
    for variant_run in &rounds {
        let seed =
            command.seed.or(variant_run.variant.seed()).unwrap_or(DEFAULT_SEED).wrapping_add(variant_run.seed_offset);
        ResultsFile::open(&path)?.record_facts(&variant_run.name, &provenance::collect_facts(Some(file)))?;
        let (_deployment, fleet) = agents::deploy(variant_run.variant, seed)?.unzip();
        let script = RunConfig {
            file,
            variant: variant_run.variant,
            name: &variant_run.name,
            seed,
            results_path: &path,
            control_listener: control_listener.as_ref(),
        };
        let ended = experiment::run(script, fleet, &mut progress_display(&variant_run.name, rounds.len()));
        let is_finished = ended
            .inspect_err(|error| provenance::record_error(&path, &variant_run.name, error))
            .with_context(|| {
                format!(
                    "{} stopped (its logs are in {shown})",
                    if rounds.len() > 1 { &variant_run.name } else { &file.name }
                )
            })?;
        let mut results = ResultsFile::open(&path)?;
        results.select_variant(&variant_run.name)?;
        let mut summary = report::summary_json(&results)?;
        if !command.json {
            print(report::service_text(&results)? + "\n")?;
        }
        let notes = results.query("SELECT note, fails FROM notes")?;
        summary["notes"] = json!(report::to_json(&notes));
        let failing_notes: Vec<_> =
            (0..notes.rows.len()).filter(|&row| notes.number(row, "fails") == Some(1.0)).collect();
        failing_notes.iter().take(20).for_each(|&row| print_error(notes.text(row, "note").unwrap_or_default()));
        let conditions = if is_finished { &variant_run.variant.expect[..] } else { &[] };
        if !check_expectations(&results, conditions, &mut summary)? || !failing_notes.is_empty() {
            status = CliExitStatus::ExpectationFailed;
        }
        summaries.push(summary);
        if !is_finished {
            print_error("interrupted; the results so far are kept");
            status = CliExitStatus::Interrupted;
            break;
        }
    }
    if rounds.len() > 1 && status != CliExitStatus::Interrupted && !command.json {
        command.print_comparison(&path).and_then(|()| print("\n"))?;
    }
    command.print_json(summaries, rounds.len())?;
    print(if command.json { String::new() } else { format!("Results  {shown}\n") }).map(|()| status)
}

fn progress_display(name: &str, rounds: usize) -> impl FnMut(RunProgress) + use<> {
    let style = ProgressStyle::with_template("{prefix}{bar:30} {msg}").unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(1000).with_style(style).with_prefix(if rounds > 1 {
        report::escape_control(name) + " "
    } else {
        String::new()
    });
    move |progress| match progress {
        RunProgress::Starting { ready, nodes } => {
            bar.set_message(format!("starting: {ready} of {nodes} nodes are ready"))
        }
        RunProgress::Measuring { elapsed, duration, up, operations, ok } => {
            bar.set_position((1000.0 * elapsed.div_duration_f64(duration)) as u64);
            let load = if operations > 0 { format!(", {ok} of {operations} operations ok") } else { String::new() };
            bar.set_message(format!(
                "{:.1} of {:.1} s, {up} nodes up{load}",
                elapsed.as_secs_f64(),
                duration.as_secs_f64()
            ));
        }
        RunProgress::Finishing => bar.set_message("healing, and reading the data"),
        // Without a terminal, stderr is kept for what is wrong.
        RunProgress::Announcement(line) => bar.println(report::escape_control(&line)),
        RunProgress::Done => bar.finish_and_clear(),
    }
}
