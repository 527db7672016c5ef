//! Runs the variants of a campaign that is kept in an experiment file, into one results file.

use super::super::baseline::{BaselineArgs, FindingBaselines};
use super::super::conclusion::{CliExitStatus, conclude_campaign};
use super::super::inject::progress::{GOLDEN_RUN_MESSAGE, run_with_progress};
use super::super::output::print;
use super::super::provenance;
use super::args::RunArgs;
use anyhow::{Result, ensure};
use campaign::{CampaignBackend, CampaignRunConfig};
use experiment::ExperimentFile;

/// A campaign back end whose settings come from a table of an experiment file.
pub trait ExperimentFileCampaignBackend: CampaignBackend + Clone {
    /// The text that is shown while the campaign is being prepared.
    const PREPARING_MESSAGE: &str = GOLDEN_RUN_MESSAGE;

    /// Gives access to the campaign's seed, which `--repeat` raises for each repetition.
    fn seed_mut(&mut self) -> &mut u64;
}

/// Runs one campaign for each variant and repetition. `backends` has the settings of each variant, and
/// `baseline_args` has the baseline of each, or is empty.
pub fn run<Backend: ExperimentFileCampaignBackend>(
    command: &RunArgs,
    file: &ExperimentFile,
    backends: &[Backend],
    baseline_args: &[BaselineArgs],
) -> Result<CliExitStatus> {
    let runs = command.variant_runs(file);
    ensure!(
        command.shard.is_none() || runs.len() == 1,
        "--shard splits one campaign, and this would be {}; choose one with --variant, and use --seed in place of --repeat",
        runs.len()
    );
    let overwrites_experiment = command.out.as_deref().is_some_and(|out| file.is_same_file(out));
    ensure!(!overwrites_experiment, "--out: that is the experiment itself; choose another name");
    let mut baselines = FindingBaselines::default();
    for options in baseline_args {
        baselines.open(options, command.shard.is_some())?;
    }
    let prints_headings = runs.len() > 1 && !command.json;
    let mut out = command.out.clone();
    let mut worst_status = CliExitStatus::Success;
    let mut summaries = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let is_first = index == 0;
        if prints_headings {
            print(format!("{}Variant {}\n", if is_first { "" } else { "\n" }, report::escape_control(&run.name)))?;
        }
        let mut backend = backends[run.variant_index].clone();
        let seed = backend.seed_mut();
        *seed = seed.wrapping_add(run.seed_offset);
        let job = CampaignRunConfig {
            backend,
            shard: command.shard,
            out: out.clone(),
            overwrite: command.overwrite && is_first,
            appends_variant: !is_first,
            variant: run.name.clone(),
        };
        let results = run_with_progress(&job, Backend::PREPARING_MESSAGE, &provenance::collect_facts(Some(file)))?;
        // The later runs go to the file that the first one chose.
        out.get_or_insert_with(|| results.path().into());
        let checked = baselines.check(&baseline_args.get(run.variant_index).cloned().unwrap_or_default(), &results)?;
        let (status, summary) = conclude_campaign(&results, &run.variant.expect, &checked, !command.json)?;
        worst_status = worst_status.worst(status);
        summaries.push(summary);
        if status == CliExitStatus::Interrupted {
            break;
        }
    }
    if worst_status.has_all_results() && command.shard.is_none() {
        baselines.finish()?;
    }
    if let Some(path) = out.filter(|_| prints_headings && worst_status != CliExitStatus::Interrupted) {
        print("\n")?;
        command.print_comparison(&path)?;
    }
    command.print_json(summaries, runs.len())?;
    Ok(worst_status)
}
