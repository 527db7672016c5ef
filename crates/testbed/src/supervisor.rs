//! The process under which one run of an experiment lives. When it ends, however that happens, so does all the rest.

use crate::control::Door;
use crate::director::{self, Progress, Script};
use crate::file::{ExperimentFile, Variant};
use crate::host::existing::{self, Custody};
use crate::host::{self, Born, Means};
use crate::{disk, faults};
use anyhow::{Result, anyhow, bail, ensure};
use linux::process::{self, Pid};
use results::{ResultsFile, Series};
use sandbox::cgroup::{self, Cgroup, Lease};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

/// What the variant's faults need of this machine. The error names the first fault that cannot be had.
fn acquire(file: &ExperimentFile, variant: &Variant) -> Result<(Means, Option<Lease>)> {
    let all = &variant.experiment.faults;
    let blame = |index: usize, error: anyhow::Error| {
        file.mistake(
            &format!("faults/{}", all[index].position.unwrap_or(index)),
            format!("this {} fault cannot be had here: {error:#}", all[index].kind.name()),
        )
    };
    let fuse = all.iter().position(|fault| faults::disk_for(fault).is_some());
    let fuse = fuse.map(|index| disk::open_fuse().map_err(|error| blame(index, error))).transpose()?;
    // A container or a unit has a group of its own.
    let hits_others = |fault| faults::reach(fault, &variant.layout).into_iter().any(|host| !variant.is_managed(host));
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
    let missing = file.missing_packages().join(" ");
    ensure!(
        missing.is_empty(),
        "{} needs programs that are not there; install them with: sudo apt install {missing}",
        file.name
    );
    file.variants.iter().try_for_each(|variant| existing::check(file, variant))?;
    cgroup::ask_for_scope(&controllers(&file.variants));
    file.variants.iter().try_for_each(|variant| acquire(file, variant).map(drop))
}

/// An empty results file for all the runs of an experiment.
pub fn create_results(file: &ExperimentFile, out: Option<&Path>, overwrite: bool) -> Result<ResultsFile> {
    let create = |path: &Path, replace| {
        let experiment = &file.variants[0].experiment;
        ResultsFile::create_for_service(path, &experiment.sensor_names(), &experiment.measure_names(), replace)
    };
    let Some(out) = out else { return Series::named(&file.name).add(|path| create(path, false)) };
    let shown = out.display();
    ensure!(!out.exists() || out.is_file(), "--out: {shown} is not a file; give the name of one, such as results.db");
    ensure!(!file.is_at(out), "--out: {shown} is the experiment itself; choose another name");
    ensure!(
        overwrite || !out.exists(),
        "{shown} is there already; choose another --out, or replace it with --overwrite"
    );
    create(out, overwrite)
}

/// Adds the run to the results at `out` under `name`, and measures it. Returns false if the user interrupted it.
///
/// The caller must have one thread, and must not have the results open. `show` is called in another process.
pub fn run(
    file: &ExperimentFile,
    variant: &Variant,
    name: &str,
    seed: u64,
    out: &Path,
    door: Option<&Door>,
    show: &mut dyn FnMut(Progress),
) -> Result<bool> {
    let mut variant = variant.clone();
    variant.experiment.is_controlled = door.is_some();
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
            let script = Script { file, variant, name, seed, out, door };
            let Err(error) = machine.and_then(|machine| supervise(machine, means, outside, script, show)) else {
                return 0;
            };
            // What a pipe can hold without a reader.
            let _ = (&complain).write_all(format!("{error:#}").chars().take(8000).collect::<String>().as_bytes());
            2
        })
    })?;
    let status = loop {
        if interrupted.load(Ordering::Relaxed) {
            process::send_signal(child, libc::SIGTERM)?;
        }
        if let Some(status) = process::wait_for(child, Duration::from_millis(100))? {
            break status;
        }
    };
    let given_back = custody.end();
    let mut results = ResultsFile::open(out)?;
    if results.variants()?.iter().any(|known| known == name) {
        results.focus(name).and_then(|()| results.measure())?;
        variant.experiment.measures.iter().try_for_each(|(name, sql)| results.add_measure(name, sql))?;
    }
    given_back?;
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
    script: Script,
    show: &mut dyn FnMut(Progress),
) -> Result<()> {
    // A socket for each host, and one for each operation under way.
    linux::privileges::set_limit(Pid::from_raw(0), libc::RLIMIT_NOFILE, 1 << 16)?;
    let hosts = host::make_hosts(machine, &means, script.variant, &script.file.directory, outside)?;
    director::direct(script, hosts, show)
}
