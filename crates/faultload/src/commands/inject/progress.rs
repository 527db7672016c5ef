//! Runs a campaign on this machine, with a progress bar.

use anyhow::Result;
use campaign::{CampaignBackend, CampaignRunConfig, DispatchProgress, PreparedCampaign};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use results::ResultsFile;
use std::time::Duration;

/// The spinner's text while a program's campaign is being prepared.
pub const GOLDEN_RUN_MESSAGE: &str = "making the golden run";
pub const SPINNER_TICK: Duration = Duration::from_millis(200);
/// The number of faults that must be done before the remaining time is estimated.
const MIN_FAULTS_FOR_ESTIMATE: u64 = 10;

/// Creates a spinner that does not move yet, and that disappears when it is dropped.
pub fn spinner(message: &'static str) -> ProgressBar {
    ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear)
}

/// Starts or resumes a campaign, and runs it until it is done or interrupted. A new campaign records `facts` about its
/// origin. `preparing_message` is shown until the first fault is injected.
pub fn run_with_progress(
    job: &CampaignRunConfig<impl CampaignBackend>,
    preparing_message: &'static str,
    facts: &[(String, String)],
) -> Result<ResultsFile> {
    let bar = spinner(preparing_message);
    let prepared = PreparedCampaign::new(job, || bar.enable_steady_tick(SPINNER_TICK))?;
    prepared.file().record_facts(&job.variant, facts)?;
    let planned = prepared.planned();
    let done_before = planned - prepared.remaining();
    if done_before > 0 {
        let path = report::escape_control(&prepared.file().path().to_string_lossy());
        bar.suspend(|| eprintln!("resuming {path}, which has {done_before} of {planned} faults"));
    }
    bar.set_style(ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults{msg}")?);
    bar.set_message("");
    bar.set_length(planned);
    bar.set_position(done_before);
    bar.reset_elapsed();
    prepared.run(|DispatchProgress { faults_done, fraction_done }| {
        bar.set_position(done_before + faults_done);
        if faults_done >= MIN_FAULTS_FOR_ESTIMATE {
            let time_left = bar.elapsed().mul_f64((1.0 - fraction_done).max(0.0) / fraction_done);
            bar.set_message(format!(", about {} left", HumanDuration(time_left)));
        }
    })
}
