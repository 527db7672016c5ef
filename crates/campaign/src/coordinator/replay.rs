//! Runs one fault of a stored campaign again, on the plain path.

use super::recipe::Recipe;
use super::workers::{self, Worker};
use super::{Survey, places};
use crate::Text;
use crate::objects::Objects;
use crate::worker::protocol::Request;
use anyhow::{Context, Result, bail};
use results::{Divergence, Replayed, ResultsFile};
use sandbox::cgroup::Lease;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::thread;

/// A worker whose golden run is the campaign's.
fn prepare(file: &ResultsFile, debugger_socket: Option<OwnedFd>) -> Result<(Option<Lease>, Worker, Recipe)> {
    let (recipe, shown) = (Recipe::stored_in(file)?, file.path().display());
    if let Some(reason) = recipe.timed().filter(|_| debugger_socket.is_some()) {
        bail!("--gdb needs the instruction clock, but {reason}; replay without it");
    }
    let (mut hidden, whole) = (recipe.hidden.clone(), file.path().canonicalize()?);
    // To hide a file in a hidden directory would bring that back into view.
    if !hidden.iter().any(|path| whole.starts_with(path.path())) {
        hidden.push(Text::new(whole));
    }
    let lease = super::lease_for(&recipe.spec)?;
    let setup = recipe.setup(hidden, recipe.golden_timeout, &lease, 1);
    let survey = Survey::by(Worker::start(debugger_socket)?, &setup, workers::cores(None)?[0])?;
    if let Some(why) = recipe.mismatch(&survey) {
        bail!("cannot replay from {shown}: {why}; put things back as they were, or run the campaign again");
    }
    Ok((lease, survey.worker, recipe))
}

pub fn replay(file: &ResultsFile, id: u64) -> Result<Replayed> {
    let ((_lease, mut worker, recipe), objects) = (prepare(file, None)?, Objects::default());
    let report = worker.link.report(&Request::Replay(recipe.plan.order(id)))?;
    let row = places::located(&report, &objects);
    let spread = report.spread.into_iter().map(|it| Divergence {
        kind: it.kind,
        instructions_after: it.after,
        place: places::describe(&it.frame, &objects),
        what: it.what,
    });
    Ok(Replayed {
        row,
        instructions_after: report.instructions,
        spread: spread.collect(),
        differences: report.differences,
    })
}

/// Gives the terminal to gdb, with the run stopped at the faulted instruction. `announce` is called just before.
pub fn debug(file: &ResultsFile, id: u64, announce: impl FnOnce()) -> Result<()> {
    let gdb = which::which("gdb").context("--gdb needs gdb; install it, for example with: sudo apt install gdb")?;
    let directory = tempfile::tempdir()?;
    let socket = directory.path().join("gdb");
    let (_, Worker { process, mut link }, recipe) = prepare(file, Some(UnixListener::bind(&socket)?.into()))?;
    linux::process::catch_interrupts()?;
    announce();
    let order = recipe.plan.order(id);
    let server = thread::spawn(move || link.ask(&Request::Debug(order)).map(drop));
    let mut command = Command::new(gdb);
    // A large program takes a while to come to its fault, and the libraries are this machine's own.
    command.args(["-q", "-iex", "set sysroot /", "-iex", "set remotetimeout 3600", "-ex"]);
    command.arg(format!("target remote {}", socket.display())).args(["-ex", "x/i $pc", "--args"]);
    let ended = command.arg(executable(recipe.program.path())).current_dir(recipe.spec.directory.path()).status();
    let failed = server.is_finished().then(|| server.join().ok()?.err()).flatten();
    drop(process);
    ended.context("cannot run gdb")?;
    failed.map_or(Ok(()), Err)
}

/// What gdb must load: for a script, its interpreter.
fn executable(program: &Path) -> std::path::PathBuf {
    let interpreter = || {
        let content = linux::memory::Content::of(&std::fs::File::open(program).ok()?).ok()?;
        let line =
            String::from_utf8_lossy(content.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?).into_owned();
        which::which(line.split_whitespace().find(|word| !word.ends_with("/env") && !word.starts_with('-'))?).ok()
    };
    interpreter().unwrap_or_else(|| program.into())
}
