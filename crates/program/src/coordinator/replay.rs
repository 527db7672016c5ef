//! Injects one fault of a stored campaign again, in a run of its own without any shortcut.

use super::golden_run::{GoldenRunWithResources, GoldenRunWithWorker, WorkerResources};
use super::locations;
use super::manifest::ProgramCampaignManifest;
use super::workers::WorkerHandle;
use crate::worker::protocol::WorkerRequest;
use anyhow::{Context, Result, bail, ensure};
use campaign::CampaignManifest;
use results::{GoldenRunDivergence, ReplayResult, ResultsFile};
use stacks::Symbolizer;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::thread;
use tracer::SerializableOsString;

/// Has one worker make the stored campaign's golden run again, and fails if it comes out differently.
fn repeat_golden_run(
    file: &ResultsFile,
    manifest: &ProgramCampaignManifest,
    debugger_socket: Option<OwnedFd>,
) -> Result<GoldenRunWithResources> {
    let mut hidden = manifest.hidden.clone();
    let results_path = file.path().canonicalize()?;
    // Hiding a file inside a hidden directory would make that directory visible again.
    if !hidden.iter().any(|path| results_path.starts_with(path.path())) {
        hidden.push(SerializableOsString::new(results_path));
    }
    let resources = WorkerResources::acquire(&manifest.spec, Some(1))?;
    let setup = manifest.worker_setup(hidden, manifest.golden_timeout, &resources);
    let profiled = GoldenRunWithWorker::make(setup, &resources, debugger_socket)?;
    if let Some(mismatch) = manifest.golden_mismatch(&profiled) {
        let name = file.path().display();
        bail!("cannot replay from {name}: {mismatch}; put things back as they were, or run the campaign again");
    }
    Ok(GoldenRunWithResources { profiled, resources })
}

/// Injects fault `id` of the selected variant again, and traces how the fault spreads through the run. For a crash
/// state, it judges the state again and writes its files into the directory `target`, or else into a new temporary one.
pub fn replay(file: &ResultsFile, id: u64, target: Option<&Path>) -> Result<ReplayResult> {
    let mut manifest = ProgramCampaignManifest::load(file)?.revealed(&Default::default())?;
    ensure!(target.is_none() || manifest.spec.explores_crashes(), "--into is for the models kill and power-loss");
    let mut golden_run = repeat_golden_run(file, &manifest, None)?;
    golden_run.profiled.adopt_crash_plan(&mut manifest.plan)?;
    let request = WorkerRequest::Replay(manifest.plan.request_for(id));
    let report = *golden_run.profiled.worker.connection.request_report(&request)?;
    let mut symbolizer = Symbolizer::default();
    let row = locations::row_with_location(&report, &mut symbolizer);
    let divergences = report.divergences.into_iter().map(|divergence| GoldenRunDivergence {
        kind: divergence.kind,
        instructions_after: divergence.instructions_after,
        place: symbolizer.instruction(&divergence.frame).to_string(),
        what: divergence.description,
    });
    Ok(ReplayResult {
        row,
        instructions_after: report.instructions,
        spread: divergences.collect(),
        differences: report.differences,
        state_directory: export_crash_state(&manifest, &golden_run.profiled, id, target)?,
    })
}

/// Writes the files of crash state `id` into a directory, and returns its path. Other faults have no such files.
fn export_crash_state(
    manifest: &ProgramCampaignManifest,
    golden_run: &GoldenRunWithWorker,
    id: u64,
    target: Option<&Path>,
) -> Result<Option<String>> {
    let Some((plan, spool)) = manifest.plan.crash.as_ref().zip(golden_run.spool.as_ref()) else { return Ok(None) };
    let target = match target {
        Some(target) => {
            let name = target.display();
            let is_empty = fs::create_dir_all(target).and_then(|()| Ok(fs::read_dir(target)?.next().is_none()));
            let is_empty = is_empty.with_context(|| format!("--into: cannot make the directory {name}"))?;
            ensure!(is_empty, "--into: {name} is not empty; name a new directory");
            target.to_owned()
        }
        None => tempfile::Builder::new().prefix("faultload-state-").tempdir()?.keep(),
    };
    let hidden: Vec<_> = golden_run.setup.hidden.iter().map(|path| path.path().to_owned()).collect();
    plan.export(id, spool, manifest.spec.directory.path(), &hidden, &target.canonicalize()?)?;
    Ok(Some(target.display().to_string()))
}

/// Runs gdb on the terminal, attached to a run that is stopped at the instruction of fault `id`. `announce` is called
/// just before gdb starts.
pub fn debug(file: &ResultsFile, id: u64, announce: impl FnOnce()) -> Result<()> {
    let gdb = which::which("gdb").context("--gdb needs gdb; install it, for example with: sudo apt install gdb")?;
    let directory = tempfile::tempdir()?;
    let socket = directory.path().join("gdb");
    let manifest = ProgramCampaignManifest::load(file)?.revealed(&Default::default())?;
    ensure!(!manifest.spec.explores_crashes(), "--gdb has no run to stop in a crash state; replay without it");
    if let Some(reason) = manifest.timed_mode_reason() {
        bail!("--gdb needs the instruction clock, but {reason}; replay without it");
    }
    let golden_run = repeat_golden_run(file, &manifest, Some(UnixListener::bind(&socket)?.into()))?;
    let WorkerHandle { process, mut connection } = golden_run.profiled.worker;
    // Ctrl-C is meant for gdb, and must not end faultload.
    linux::process::catch_interrupts()?;
    announce();
    let request = WorkerRequest::Debug(manifest.plan.request_for(id));
    let server = thread::spawn(move || connection.request(&request));
    let mut command = Command::new(gdb);
    // A large program takes a while to reach its fault, and the libraries are this machine's own.
    command.args(["-q", "-iex", "set sysroot /", "-iex", "set remotetimeout 3600", "-ex"]);
    command.arg(format!("target remote {}", socket.display())).args(["-ex", "x/i $pc"]);
    command.current_dir(manifest.spec.directory.path());
    let gdb_status = command.status();
    // A worker that is still serving has not failed. It is ended next, and the error that this causes is no news.
    let server_result = server.is_finished().then(|| server.join());
    drop(process);
    gdb_status.context("cannot run gdb")?;
    match server_result {
        Some(Ok(Err(error))) => Err(error),
        _ => Ok(()),
    }
}
