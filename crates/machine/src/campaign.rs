//! A whole campaign: its results file, its workers, resuming it, and replaying one of its faults.

use crate::fault::MachineFault;
use crate::outcome::{ConsoleOutcomeJudge, differences};
use crate::plan;
use crate::profile::{MachineFaultTargets, MachineGoldenProfile};
use crate::run::MachineRun;
use crate::spec::MachineCampaignSpec;
use crate::target::TargetMachine;
use anyhow::{Context, Result, bail, ensure};
use results::{
    CampaignMetadata, GoldenRunCost, InjectionRecord, ReplayResult, ResultsDestination, ResultsFile, ResultsFileSeries,
};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};

const CAMPAIGN_NOTE: &str =
    "This is a whole machine. Its results are its console, and a crash is a panic, a reset or another sign of one.";

pub struct MachineCampaignJob {
    pub spec: MachineCampaignSpec,
    /// Of the experiment, for a new results file.
    pub name: String,
    pub variant: String,
    pub out: Option<PathBuf>,
    pub overwrite: bool,
    /// It is a further variant of the file at `out`.
    pub appends_variant: bool,
}

impl MachineCampaignJob {
    fn destination(&self) -> ResultsDestination {
        ResultsDestination {
            explicit_path: self.out.clone(),
            overwrite: self.overwrite,
            appends_variant: self.appends_variant,
            series: ResultsFileSeries::new(&self.name),
        }
    }
}

/// What the results file keeps, so that the campaign can be resumed and its faults replayed.
#[derive(Serialize, Deserialize)]
struct MachineCampaignManifest {
    machine: MachineCampaignSpec,
    golden: String,
    faults: Vec<MachineFault>,
}

impl MachineCampaignManifest {
    fn load(file: &ResultsFile) -> Option<Self> {
        serde_json::from_str(&file.manifest().ok()?).ok()
    }
}

pub(crate) fn interrupt_flag() -> &'static AtomicBool {
    static NEVER: AtomicBool = AtomicBool::new(false);
    static FLAG: LazyLock<&AtomicBool> = LazyLock::new(|| linux::process::catch_interrupts().unwrap_or(&NEVER));
    *FLAG
}

/// A machine that has made its golden run.
struct MachineInjector {
    target: TargetMachine,
    judge: ConsoleOutcomeJudge,
    golden: MachineGoldenProfile,
}

impl MachineInjector {
    fn new(spec: &MachineCampaignSpec) -> Result<Self> {
        let config = spec.config()?;
        let (judge, target) = (ConsoleOutcomeJudge::new(&config)?, TargetMachine::prepare(config, &spec.directory)?);
        Ok(Self { golden: MachineGoldenProfile::record(&target, &judge)?, target, judge })
    }

    /// Also gives the run's results.
    fn inject(&self, id: u64, fault: &MachineFault) -> Result<(InjectionRecord, String)> {
        let budget =
            self.target.config.timeout.map_or(4 * self.golden.times[1] + Duration::from_secs(2), |time| time.0);
        let mut machine_run = MachineRun::start(&self.target, &self.judge, budget)?;
        let row =
            machine_run.inject(id, fault, &self.target, &self.golden.results).with_context(|| format!("fault {id}"))?;
        Ok((row, self.judge.comparable_output(&machine_run.session.console.text)))
    }

    fn source_line_resolver(&self) -> impl Fn(&mut InjectionRecord) {
        let source = self.target.symbols.source_line_lookup();
        move |row| (row.file, row.line) = row.address.and_then(&source).unzip()
    }
}

pub struct PreparedMachineCampaign {
    injector: MachineInjector,
    faults: Vec<MachineFault>,
    file: ResultsFile,
    missing_ids: Vec<u64>,
}

/// The file in which this campaign has been begun, if there is one.
fn find_resumable(job: &MachineCampaignJob) -> Result<Option<(ResultsFile, MachineCampaignManifest)>> {
    let load = |path: &PathBuf| {
        let mut file = ResultsFile::open(path).ok()?;
        file.select_variant(&job.variant).ok()?;
        MachineCampaignManifest::load(&file)
            .filter(|manifest| manifest.machine == job.spec)
            .map(|manifest| (file, manifest))
    };
    let is_unfinished = |(file, manifest): &(ResultsFile, MachineCampaignManifest)| {
        file.missing_ids(manifest.faults.len() as u64).is_ok_and(|it| !it.is_empty())
    };
    let begun = job.destination().resume_candidates(&job.variant)?;
    match begun.first().filter(|_| job.out.is_some()) {
        None => Ok(begun.iter().filter_map(load).find(is_unfinished)),
        Some(path) => load(path).map(Some).with_context(|| {
            format!("{} holds something else; choose another --out, or replace it with --overwrite", path.display())
        }),
    }
}

fn create_results_file(
    job: &MachineCampaignJob,
    manifest: &MachineCampaignManifest,
    injector: &MachineInjector,
) -> Result<ResultsFile> {
    let config = &injector.target.config;
    let command = config.gdb.as_ref().map(|server| format!("the board at {server}"));
    let campaign = CampaignMetadata {
        variant: job.variant.clone(),
        command: command.map_or_else(|| shlex::try_join(config.qemu.iter().map(String::as_str)), Ok)?,
        seed: job.spec.seed,
        planned: manifest.faults.len() as u64,
        instructions: None,
        cost: GoldenRunCost { time: injector.golden.times[0], ..GoldenRunCost::default() },
        shortcuts: false,
        full_latency: false,
        repeatable: false,
        notes: CAMPAIGN_NOTE.into(),
        manifest: serde_json::to_string(manifest)?,
    };
    job.destination().create(&campaign)
}

impl PreparedMachineCampaign {
    pub fn new(job: &MachineCampaignJob) -> Result<Self> {
        let (config, out) = (job.spec.config()?, job.out.as_ref().and_then(|path| path.canonicalize().ok()));
        let used = config.qemu.iter().chain(&*config.symbols).map(PathBuf::from).chain(config.disk);
        let is_used =
            out.is_some() && used.into_iter().any(|path| job.spec.directory.join(path).canonicalize().ok() == out);
        ensure!(!is_used, "--out: the machine uses that file; choose another name");
        let (earlier, injector) = (find_resumable(job)?, MachineInjector::new(&job.spec)?);
        let (file, manifest) = match earlier {
            Some((mut file, manifest)) if manifest.golden == injector.golden.results => {
                file.lock_for_writing().map(|()| (file, manifest))?
            }
            Some((file, _)) if job.out.is_some() => {
                bail!(
                    "{} is of a machine that printed something else; choose another --out, or replace it with --overwrite",
                    file.path().display()
                )
            }
            _ => {
                let targets = MachineFaultTargets::discover(&injector.target, &injector.judge)?;
                let faults = plan::draw_faults(&injector.target.config, job.spec.seed, &injector.golden, &targets)?;
                let manifest = MachineCampaignManifest {
                    machine: job.spec.clone(),
                    golden: injector.golden.results.clone(),
                    faults,
                };
                (create_results_file(job, &manifest, &injector)?, manifest)
            }
        };
        let missing = file.missing_ids(manifest.faults.len() as u64)?.into_iter().flatten().collect();
        Ok(Self { injector, faults: manifest.faults, file, missing_ids: missing })
    }

    pub fn file(&self) -> &ResultsFile {
        &self.file
    }

    pub fn planned(&self) -> u64 {
        self.faults.len() as u64
    }

    pub fn remaining(&self) -> u64 {
        self.missing_ids.len() as u64
    }

    /// Until all are done or the user interrupts. `progress` is called after each.
    pub fn run(self, mut progress: impl FnMut()) -> Result<ResultsFile> {
        let Self { injector, faults, mut file, missing_ids: missing } = self;
        let cores = if injector.target.is_guest() { linux::process::allowed_cores()?.len() } else { 1 };
        let (workers, waiting) =
            (injector.target.config.j.unwrap_or(cores).min(missing.len()), Mutex::new(missing.into_iter()));
        let ((finished, rows), add_line) = (mpsc::channel(), injector.source_line_resolver());
        let work = |finished: mpsc::Sender<_>| {
            while let Some(id) = waiting.lock().ok().and_then(|mut ids| ids.next()) {
                let done = injector.inject(id, &faults[id as usize - 1]);
                if interrupt_flag().load(Ordering::Relaxed) || finished.send(done).is_err() {
                    break;
                }
            }
        };
        std::thread::scope(|scope| {
            std::iter::repeat_n(finished, workers).for_each(|finished| drop(scope.spawn(|| work(finished))));
            let mut committed = Instant::now();
            rows.into_iter().try_for_each(|done| {
                let (mut row, _) = done?;
                add_line(&mut row);
                file.add_injections(&[row], std::mem::replace(&mut committed, Instant::now()).elapsed())
                    .map(|()| progress())
            })
        })?;
        Ok(file)
    }
}

/// Whether the variant that is in focus is such a campaign.
pub fn is_machine_campaign(file: &ResultsFile) -> bool {
    MachineCampaignManifest::load(file).is_some()
}

/// `number` is the fault's within its variant, from 1.
pub fn replay(file: &ResultsFile, number: u64) -> Result<ReplayResult> {
    let manifest = MachineCampaignManifest::load(file).context("it is no campaign on a machine")?;
    let (fault, injector) = (
        manifest.faults.get(number as usize - 1).context("there is no such fault")?,
        MachineInjector::new(&manifest.machine)?,
    );
    if let Some(difference) = differences(&manifest.golden, &injector.golden.results).next() {
        bail!("the machine has changed since the campaign: without a fault, {difference}");
    }
    let (mut row, results) = injector.inject(number, fault)?;
    injector.source_line_resolver()(&mut row);
    let is_wrong = row.difference.is_some();
    let differences = differences(&manifest.golden, &results).filter(|_| is_wrong).take(1000).collect();
    Ok(ReplayResult { row, instructions_after: None, spread: Vec::new(), differences })
}
