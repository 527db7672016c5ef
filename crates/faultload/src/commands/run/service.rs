//! Runs the variants of a service experiment, and shows how they get on.

use super::super::{Status, complain, expect, origin, print};
use super::{DEFAULT_SEED, Run};
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use results::ResultsFile;
use serde_json::json;
use testbed::{Door, ExperimentFile, Progress, Script};

pub fn run(command: &Run, file: &ExperimentFile) -> Result<Status> {
    testbed::check_means(file)?;
    file.variants.iter().try_for_each(cluster::hosts::check)?;
    let door = command.control.as_deref().map(Door::open).transpose()?;
    let results = testbed::create_results(file, command.out.as_deref(), command.overwrite)?;
    let (path, _lock, rounds) = (results.path().to_owned(), results.into_lock(), command.rounds(file));
    let shown = report::printable(&shlex::try_quote(&path.to_string_lossy())?);
    let (mut status, mut summaries) = (Status::Held, Vec::new());
    for round in &rounds {
        let seed = command.seed.or(round.variant.seed()).unwrap_or(DEFAULT_SEED).wrapping_add(round.offset);
        ResultsFile::open(&path)?.note_facts(&round.name, &origin::facts(Some(file)))?;
        let (_deployment, fleet) = cluster::hosts::deploy(round.variant, seed)?.unzip();
        let script = Script { file, variant: round.variant, name: &round.name, seed, out: &path, door: door.as_ref() };
        let ended = testbed::run(script, fleet, &mut display(&round.name, rounds.len()));
        let is_finished =
            ended.inspect_err(|error| origin::note_error(&path, &round.name, error)).with_context(|| {
                format!("{} stopped (its logs are in {shown})", if rounds.len() > 1 { &round.name } else { &file.name })
            })?;
        let mut results = ResultsFile::open(&path)?;
        results.focus(&round.name)?;
        let mut summary = report::summary_json(&results)?;
        if !command.json {
            print(report::service_text(&results)? + "\n")?;
        }
        let notes = results.query("SELECT note, fails FROM notes")?;
        summary["notes"] = json!(report::to_json(&notes));
        let objections: Vec<_> = (0..notes.rows.len()).filter(|&row| notes.number(row, "fails") == Some(1.0)).collect();
        objections.iter().take(20).for_each(|&row| complain(notes.text(row, "note").unwrap_or_default()));
        let conditions = if is_finished { &round.variant.expect[..] } else { &[] };
        if !expect(&results, conditions, &mut summary)? || !objections.is_empty() {
            status = Status::ExpectationFailed;
        }
        summaries.push(summary);
        if !is_finished {
            complain("interrupted; the results so far are kept");
            status = Status::Interrupted;
            break;
        }
    }
    if rounds.len() > 1 && status != Status::Interrupted && !command.json {
        command.print_comparison(&path).and_then(|()| print("\n"))?;
    }
    command.print_json(summaries, rounds.len())?;
    print(if command.json { String::new() } else { format!("Results  {shown}\n") }).map(|()| status)
}

fn display(name: &str, rounds: usize) -> impl FnMut(Progress) + use<> {
    let style = ProgressStyle::with_template("{prefix}{bar:30} {msg}").unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(1000).with_style(style).with_prefix(if rounds > 1 {
        report::printable(name) + " "
    } else {
        String::new()
    });
    move |progress| match progress {
        Progress::Starting { ready, nodes } => bar.set_message(format!("starting: {ready} of {nodes} nodes are ready")),
        Progress::Measuring { elapsed, duration, up, operations, ok } => {
            bar.set_position((1000.0 * elapsed.div_duration_f64(duration)) as u64);
            let load = if operations > 0 { format!(", {ok} of {operations} operations ok") } else { String::new() };
            bar.set_message(format!(
                "{:.1} of {:.1} s, {up} nodes up{load}",
                elapsed.as_secs_f64(),
                duration.as_secs_f64()
            ));
        }
        Progress::Finishing => bar.set_message("healing, and reading the data"),
        // Without a terminal, stderr is kept for what is wrong.
        Progress::News(line) => bar.println(report::printable(&line)),
        Progress::Done => bar.finish_and_clear(),
    }
}
