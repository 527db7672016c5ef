//! The process under which one run of an experiment lives. When it ends, however that happens, so does all the rest.

use crate::director::{self, Progress, Script};
use crate::file::{ExperimentFile, Variant};
use crate::host::existing::{self, Custody};
use crate::host::{self, Born, Means};
use crate::remote::{CONTROLLER, Entry, Fleet, Part, Role, Troupe, Tunnel, Understudy};
use crate::{disk, faults};
use anyhow::{Result, anyhow, bail, ensure};
use linux::process::{self, Pid};
use results::{ResultsFile, Series};
use sandbox::cgroup::{self, Cgroup, Lease};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

/// After Ctrl-C, for fetching what the agents have.
const TIME_TO_GATHER: Duration = Duration::from_secs(60);

/// What the variant's faults need of this machine. The error names the first fault that cannot be had.
fn acquire(file: &ExperimentFile, variant: &Variant) -> Result<(Means, Option<Lease>)> {
    let all = &variant.experiment.faults;
    let blame = |index: usize, error: anyhow::Error| {
        file.mistake(
            &format!("faults/{}", all[index].position.unwrap_or(index)),
            format!("this {} fault cannot be had here: {error:#}", all[index].kind.name()),
        )
    };
    let reach = |fault| faults::reach(fault, &variant.layout).into_iter().filter(|&host| variant.layout.is_here(host));
    let fuse = all.iter().position(|fault| faults::disk_for(fault).is_some() && reach(fault).next().is_some());
    let fuse = fuse.map(|index| disk::open_fuse().map_err(|error| blame(index, error))).transpose()?;
    // A container or a unit has a group of its own.
    let hits_others = |fault| reach(fault).any(|host| !variant.is_managed(host));
    let lease = all.iter().position(|fault| faults::controller_for(fault).is_some() && hits_others(fault));
    let lease =
        lease.map(|index| Lease::take(&controllers([variant])).map_err(|error| blame(index, error))).transpose()?;
    let cgroup = lease.as_ref().map(|lease| Cgroup::open(&lease.homes)).transpose()?;
    Ok((Means { cgroup, fuse }, lease))
}

fn controllers<'a>(variants: impl IntoIterator<Item = &'a Variant>) -> Vec<cgroup::Controller> {
    let faults = variants.into_iter().flat_map(|variant| &variant.experiment.faults);
    Vec::from_iter(faults.filter_map(faults::controller_for).collect::<std::collections::BTreeSet<_>>())
}

/// Fails if a fault needs more than this machine gives. It may start the tool again, in a scope that gives more.
pub fn check_means(file: &ExperimentFile) -> Result<()> {
    // Each agent checks its own machine.
    if file.variants[0].hosts().is_some() {
        return Ok(());
    }
    check_packages(file)?;
    file.variants.iter().try_for_each(|variant| existing::check(file, variant))?;
    cgroup::ask_for_scope(&controllers(&file.variants));
    file.variants.iter().try_for_each(|variant| acquire(file, variant).map(drop))
}

fn check_packages(file: &ExperimentFile) -> Result<()> {
    let missing = file.missing_packages().join(" ");
    ensure!(
        missing.is_empty(),
        "{} needs programs that are not there; install them with: sudo apt install {missing}",
        file.name
    );
    Ok(())
}

/// An empty results file for all the runs of an experiment.
pub fn create_results(file: &ExperimentFile, out: Option<&Path>, overwrite: bool) -> Result<ResultsFile> {
    let create = |path: &Path, replace| {
        let experiment = &file.variants[0].experiment;
        ResultsFile::create_for_service(path, &experiment.sensor_names(), &experiment.measure_names(), replace)
    };
    let Some(out) = out else { return Series::named(&file.name).add(|path| create(path, false)) };
    ensure!(!file.is_at(out), "--out: {} is the experiment itself; choose another name", out.display());
    results::Out::check(out, overwrite).and_then(|()| create(out, overwrite))
}

/// Adds the run to the script's results, and measures it. Returns false if the user interrupted it. A variant with
/// `[hosts]` needs its `fleet`.
///
/// The caller must have one thread, and must not have the results open. `show` is called in another process.
pub fn run(script: Script, fleet: Option<Fleet>, show: &mut dyn FnMut(Progress)) -> Result<bool> {
    let Script { name, out, .. } = script;
    let (mut variant, (interruption, interrupt)) = (script.variant.clone(), io::pipe()?);
    variant.experiment.is_controlled = script.door.is_some();
    fleet.iter().for_each(|fleet| variant.layout.spread(&fleet.machine_of, CONTROLLER, &fleet.delays[CONTROLLER]));
    let script = Script { variant: &variant, ..script };
    let role = fleet.map_or(Role::Alone, |fleet| Role::Controller(Troupe::new(fleet, script, interruption)));
    let ended = perform(script, role, Some(interrupt).filter(|_| variant.hosts().is_some()), show);
    let measured = measure(out, name, &variant);
    ended.and_then(|ended| measured.map(|()| ended))
}

/// As far as the run has come, if it has begun.
fn measure(out: &Path, name: &str, variant: &Variant) -> Result<()> {
    let mut results = ResultsFile::open(out)?;
    if results.variants()?.iter().any(|known| known == name) {
        results.focus(name).and_then(|()| results.measure())?;
        variant.experiment.measures.iter().try_for_each(|(name, sql)| results.add_measure(name, sql))?;
    }
    Ok(())
}

/// An agent's share of a run, until the controller closes the `line` or is lost. The caller must have one thread.
pub fn play_part(part: Part, mut line: &UnixStream, tunnel: Arc<dyn Tunnel>) -> Result<()> {
    let play = || {
        let mut file = ExperimentFile::of_part(&part)?;
        file.variants[0].experiment.is_controlled = part.is_controlled;
        file.variants[0].layout.spread(&part.machine_of, part.machine, &part.delays);
        check_packages(&file)?;
        // Its own rules read their samples there.
        let directory = tempfile::Builder::new().prefix("faultload-agent").tempdir()?;
        let (out, variant) = (&directory.path().join("results.db"), &file.variants[0]);
        drop(create_results(&file, Some(out), false)?);
        let role = Role::Agent(Understudy::new(variant, line.try_clone()?, tunnel)?.into());
        let script = Script { file: &file, variant, name: &part.variant, seed: part.seed, out, door: None };
        perform(script, role, None, &mut |_| {}).map(drop)
    };
    play().inspect_err(|error| {
        let _ = writeln!(line, "{}", serde_json::json!([Entry::Failed(format!("{error:#}"))]));
    })
}

/// Returns false if the user interrupted it. With a pipe to `interrupt` it by, it is given time to end by itself.
fn perform(
    script: Script,
    role: Role,
    interrupt: Option<io::PipeWriter>,
    show: &mut dyn FnMut(Progress),
) -> Result<bool> {
    let (file, mut variant) = (script.file, script.variant.clone());
    let (means, _lease) = acquire(file, &variant)?;
    let interrupted = process::catch_interrupts()?;
    let (custody, outside) = Custody::take(file, &mut variant, &means)?;
    let (variant, (complaint, complain)) = (&variant, io::pipe()?);
    process::hold_child_signals()?;
    let parent = Pid::this();
    let child = process::fork(move || {
        // Should the tool have been killed just now, nothing would end the run.
        if nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).is_err() || Pid::parent() != parent {
            return 2;
        }
        sandbox::enter_unsealed(|machine| {
            let script = Script { variant, ..script };
            let Err(error) = machine.and_then(|machine| supervise(machine, means, outside, (script, role), show))
            else {
                return 0;
            };
            // What a pipe can hold without a reader.
            let _ = (&complain).write_all(format!("{error:#}").chars().take(8000).collect::<String>().as_bytes());
            2
        })
    })?;
    let mut last_moment = None;
    let status = loop {
        if interrupted.load(Ordering::Relaxed) {
            let is_asked = || interrupt.as_ref().is_some_and(|mut pipe| pipe.write_all(b"!").is_ok());
            if *last_moment.get_or_insert_with(|| Instant::now() + TIME_TO_GATHER * u32::from(is_asked()))
                <= Instant::now()
            {
                process::send_signal(child, libc::SIGTERM)?;
            }
        }
        if let Some(status) = process::wait_for(child, Duration::from_millis(100))? {
            break status;
        }
    };
    custody.end()?;
    match io::read_to_string(complaint)? {
        _ if status.success() => Ok(true),
        reason if !reason.is_empty() => Err(anyhow!(reason)),
        _ if interrupted.load(Ordering::Relaxed) => Ok(false),
        _ => bail!("the experiment was killed; is the machine out of memory?"),
    }
}

fn supervise(
    machine: sandbox::Host,
    means: Means,
    outside: BTreeMap<usize, Born>,
    (script, role): (Script, Role),
    show: &mut dyn FnMut(Progress),
) -> Result<()> {
    // A socket for each host, and one for each operation under way.
    linux::privileges::set_limit(Pid::from_raw(0), libc::RLIMIT_NOFILE, 1 << 16)?;
    let hosts = host::make_hosts(machine, &means, script.variant, &script.file.directory, outside)?;
    director::direct(script, hosts, role, show)
}
