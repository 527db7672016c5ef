//! Runs one fault of a stored campaign again, on the plain path.

use super::manifest::CampaignManifest;
use super::workers::WorkerHandle;
use super::{ProfiledGoldenRun, locations, workers};
use crate::worker::protocol::WorkerRequest;
use anyhow::{Context, Result, bail};
use results::{GoldenRunDivergence, ReplayResult, ResultsFile};
use sandbox::cgroup::CgroupLease;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::thread;
use tracer::SerializableOsString;
use tracer::objects::ElfCache;

/// A worker whose golden run is the campaign's.
fn prepare_worker(
    file: &ResultsFile,
    debugger_socket: Option<OwnedFd>,
) -> Result<(Option<CgroupLease>, WorkerHandle, CampaignManifest)> {
    let (manifest, shown) = (CampaignManifest::load(file)?, file.path().display());
    if let Some(reason) = manifest.timed_mode_reason().filter(|_| debugger_socket.is_some()) {
        bail!("--gdb needs the instruction clock, but {reason}; replay without it");
    }
    let (mut hidden, whole) = (manifest.hidden.clone(), file.path().canonicalize()?);
    // To hide a file in a hidden directory would bring that back into view.
    if !hidden.iter().any(|path| whole.starts_with(path.path())) {
        hidden.push(SerializableOsString::new(whole));
    }
    let lease = super::acquire_cgroup_lease(&manifest.spec)?;
    let setup = manifest.worker_setup(hidden, manifest.golden_timeout, &lease, 1);
    let profiled =
        ProfiledGoldenRun::with_worker(WorkerHandle::start(debugger_socket)?, &setup, workers::assign_cores(None)?[0])?;
    if let Some(why) = manifest.golden_mismatch(&profiled) {
        bail!("cannot replay from {shown}: {why}; put things back as they were, or run the campaign again");
    }
    Ok((lease, profiled.worker, manifest))
}

pub fn replay(file: &ResultsFile, id: u64) -> Result<ReplayResult> {
    let ((_lease, mut worker, manifest), objects) = (prepare_worker(file, None)?, ElfCache::default());
    let report = worker.connection.request_report(&WorkerRequest::Replay(manifest.plan.request_for(id)))?;
    let row = locations::row_with_location(&report, &objects);
    let divergences = report.divergences.into_iter().map(|it| GoldenRunDivergence {
        kind: it.kind,
        instructions_after: it.instructions_after,
        place: locations::describe_frame(&it.frame, &objects),
        what: it.description,
    });
    Ok(ReplayResult {
        row,
        instructions_after: report.instructions,
        spread: divergences.collect(),
        differences: report.differences,
    })
}

/// Gives the terminal to gdb, with the run stopped at the faulted instruction. `announce` is called just before.
pub fn debug(file: &ResultsFile, id: u64, announce: impl FnOnce()) -> Result<()> {
    let gdb = which::which("gdb").context("--gdb needs gdb; install it, for example with: sudo apt install gdb")?;
    let directory = tempfile::tempdir()?;
    let socket = directory.path().join("gdb");
    let (_, WorkerHandle { process, mut connection }, manifest) =
        prepare_worker(file, Some(UnixListener::bind(&socket)?.into()))?;
    linux::process::catch_interrupts()?;
    announce();
    let request = manifest.plan.request_for(id);
    let server = thread::spawn(move || connection.request(&WorkerRequest::Debug(request)).map(drop));
    let mut command = Command::new(gdb);
    // A large program takes a while to come to its fault, and the libraries are this machine's own.
    command.args(["-q", "-iex", "set sysroot /", "-iex", "set remotetimeout 3600", "-ex"]);
    command.arg(format!("target remote {}", socket.display())).args(["-ex", "x/i $pc", "--args"]);
    let ended =
        command.arg(executable_for_gdb(manifest.program.path())).current_dir(manifest.spec.directory.path()).status();
    let failed = server.is_finished().then(|| server.join().ok()?.err()).flatten();
    drop(process);
    ended.context("cannot run gdb")?;
    failed.map_or(Ok(()), Err)
}

/// What gdb must load: for a script, its interpreter.
fn executable_for_gdb(program: &Path) -> std::path::PathBuf {
    let interpreter = || {
        let content = linux::memory::MappedFile::map(&std::fs::File::open(program).ok()?).ok()?;
        let line =
            String::from_utf8_lossy(content.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?).into_owned();
        which::which(line.split_whitespace().find(|word| !word.ends_with("/env") && !word.starts_with('-'))?).ok()
    };
    interpreter().unwrap_or_else(|| program.into())
}
