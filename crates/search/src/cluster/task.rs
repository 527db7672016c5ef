//! One task of a search on a cluster, which prints what it finds.

use super::{MESSAGE_PREFIX, SearchAssignment, TaskAssignment, TaskMessage};
use crate::local::{LocalSearch, SearchObserver};
use crate::setup::{SearchOptions, SearchSetup};
use crate::store::{JournalEntry, JournalEvent, SearchDirectory, StreamId};
use crate::summary::{SearchStatus, SearchSummary};
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use experiment::{ExperimentFile, ExperimentPurpose};
use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

/// The most bytes of a results file in one message.
const PART_BYTES: usize = 1 << 15;

fn print_message(message: &TaskMessage) -> Result<()> {
    Ok(std::io::stdout().write_all(&[MESSAGE_PREFIX.as_bytes(), &channel::encode(message)?].concat())?)
}

/// The observer of a task, whose progress the submitting command works out from its journal.
struct SilentObserver;

impl SearchObserver for SilentObserver {
    fn show(&mut self, _: &SearchSummary) -> Result<()> {
        Ok(())
    }

    fn announce(&mut self, _: &str) {}
}

/// Prints the results of each failure's example that has not been `sent`. While a failure is being shrunk, its first
/// example has to do, unless the task `has_ended`.
fn print_examples(
    directory: &SearchDirectory,
    stream: StreamId,
    sent: &mut BTreeSet<u64>,
    has_ended: bool,
) -> Result<()> {
    let failures =
        directory.journal.streams.get(&stream).into_iter().flat_map(|state| state.planner.failures.distinct());
    for shrinker in failures.map(|failure| &failure.shrinker).filter(|shrinker| shrinker.has_own_example()) {
        let run = shrinker.example().number;
        if (has_ended || shrinker.is_done() || shrinker.reproduction().runs == 0) && sent.insert(run) {
            let content = std::fs::read(directory.results_path(stream, run))?;
            for (part, offset) in content.chunks(PART_BYTES).zip((0..).step_by(PART_BYTES)) {
                print_message(&TaskMessage::Results {
                    stream,
                    run,
                    offset,
                    size: content.len(),
                    bytes: BASE64_STANDARD.encode(part),
                })?;
            }
        }
    }
    Ok(())
}

/// Runs the task with this index of a job's assignment. Returns false if it was interrupted.
pub fn serve_task(assignment: &str, index: usize) -> Result<bool> {
    let SearchAssignment { identity, path, text, variant, options, tasks } = serde_json::from_str(assignment)
        .context("cannot read the assignment; is this the same version of faultload?")?;
    let TaskAssignment { stream, time, inherited } =
        tasks.into_iter().nth(index).context("the assignment has no such task")?;
    // A container image has the experiment's files in its working directory, unless it has them at the same path.
    let path = if path.parent().is_some_and(Path::is_dir) { path } else { path.file_name().unwrap_or_default().into() };
    let mut file = ExperimentFile::from_text(path, &text, &options.settings, ExperimentPurpose::Search)?;
    file.variants.retain(|candidate| candidate.name == variant);
    let setup = SearchSetup::new(file, SearchOptions { time, ..options })?;
    let space = setup.probe_space()?;
    let scratch = tempfile::tempdir()?;
    let mut sent = BTreeSet::new();
    let mut forward = |entry: &JournalEntry, directory: &SearchDirectory| {
        let mut entry = entry.clone();
        // The task's own identity differs if its files are at another path.
        if let JournalEvent::Begun { identity: own, .. } = &mut entry.event {
            own.clone_from(&identity);
        }
        print_message(&TaskMessage::Entry(entry))?;
        print_examples(directory, stream, &mut sent, false)
    };
    let directory = SearchDirectory::open(scratch.path(), &setup, false)?;
    let summary =
        LocalSearch { setup: &setup, directory, stream, observer: &mut SilentObserver, on_entry: &mut forward }
            .run(space, inherited)?;
    print_examples(&SearchDirectory::open(scratch.path(), &setup, false)?, stream, &mut sent, true)?;
    let has_finished = summary.status == SearchStatus::Finished;
    if has_finished {
        print_message(&TaskMessage::Entry(JournalEntry {
            stream,
            event: JournalEvent::Finished { runs: summary.runs, seconds: time.as_secs_f64() },
        }))?;
    }
    Ok(has_finished)
}
