//! Runs a campaign on this machine, with a progress bar, or with a line now and then if stderr is no terminal.

use anyhow::Result;
use campaign::{CampaignBackend, CampaignRunConfig, DispatchProgress, PreparedCampaign};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use results::ResultsFile;
use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// The spinner's text while a program's campaign is being prepared.
pub const GOLDEN_RUN_MESSAGE: &str = "making the golden run";
const SPINNER_TICK: Duration = Duration::from_millis(200);
/// The number of faults that must be done before the remaining time is estimated.
const MIN_FAULTS_FOR_ESTIMATE: u64 = 10;

/// The time until the first line about the progress. Each later line waits twice as long as the one before it.
const FIRST_LINE_DELAY: Duration = Duration::from_secs(15);
/// The longest time between two lines. Some CI services end a job that has printed nothing for ten minutes.
const MAX_LINE_DELAY: Duration = Duration::from_secs(240);

/// A thread that describes a hidden progress bar in lines of text, until this value is dropped.
pub struct ProgressLinePrinter {
    _stop: mpsc::Sender<()>,
}

impl ProgressLinePrinter {
    fn start(bar: &ProgressBar, mut delay: Duration, print: impl Fn(String) + Send + 'static) -> Self {
        let (stop, stopped) = mpsc::channel();
        let (bar, started) = (bar.clone(), Instant::now());
        thread::spawn(move || {
            while stopped.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
                let counts = bar.length().map(|length| format!("{} of {length} faults", bar.position()));
                let parts: Vec<_> = counts.into_iter().chain([bar.message()]).filter(|part| !part.is_empty()).collect();
                print(format!("after {} s: {}", started.elapsed().as_secs(), parts.join("; ")));
                delay = MAX_LINE_DELAY.min(2 * delay);
            }
        });
        Self { _stop: stop }
    }
}

/// Starts a thread that moves a spinner. If stderr is no terminal, it prints lines while the returned value lives.
#[must_use]
pub fn start_showing(bar: &ProgressBar) -> Option<ProgressLinePrinter> {
    bar.enable_steady_tick(SPINNER_TICK);
    // A log that cannot be written is no reason to stop the campaign.
    let print = |line| drop(writeln!(io::stderr(), "{line}"));
    bar.is_hidden().then(|| ProgressLinePrinter::start(bar, FIRST_LINE_DELAY, print))
}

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
    let mut _line_printer = None;
    let prepared = PreparedCampaign::new(job, || _line_printer = start_showing(&bar))?;
    prepared.file().record_facts(&job.variant, facts)?;
    let planned = prepared.planned();
    let done_before = planned - prepared.remaining();
    if done_before > 0 {
        let path = report::escape_control(&prepared.file().path().to_string_lossy());
        bar.suspend(|| eprintln!("resuming {path}, which has {done_before} of {planned} faults"));
    }
    bar.set_style(ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults  {msg}")?);
    bar.set_message("");
    bar.set_length(planned);
    bar.set_position(done_before);
    bar.reset_elapsed();
    prepared.run(|DispatchProgress { faults_done, fraction_done }| {
        bar.set_position(done_before + faults_done);
        if faults_done >= MIN_FAULTS_FOR_ESTIMATE {
            let time_left = bar.elapsed().mul_f64((1.0 - fraction_done).max(0.0) / fraction_done);
            bar.set_message(format!("about {} left", HumanDuration(time_left)));
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_tell_of_the_set_up_and_then_of_the_faults_and_end_with_their_printer() {
        let bar = ProgressBar::hidden().with_message(GOLDEN_RUN_MESSAGE);
        let (sender, lines) = mpsc::sync_channel(0);
        let printer =
            ProgressLinePrinter::start(&bar, Duration::from_millis(1), move |line| sender.send(line).unwrap());
        assert!(lines.recv().unwrap().ends_with(" s: making the golden run"));
        bar.set_message("about 1 minute left");
        bar.set_position(3);
        bar.set_length(10);
        assert!(lines.iter().nth(1).unwrap().ends_with(" s: 3 of 10 faults; about 1 minute left"));
        drop(printer);
        assert!(lines.iter().count() <= 1);
    }
}
