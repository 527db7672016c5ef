//! Finds the files that can change a campaign's rows although the golden run of the program does not read them.

use ::timed::{TimedModeHangLimits, TimedModeRun};
use anyhow::Result;
use linux::memory::proc_fd_path;
use models::ProgramCampaignSpec;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tracer::SerializableOsString;
use tracer::kernel::{GoldenSandboxAccessLog, VirtualWallClock};
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The directories whose files are the machine's own state, which changes by itself.
const VOLATILE_DIRECTORIES: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/var/log"];
/// The characters at which a shell command is split into the words that may name files.
const WORD_SEPARATORS: &[u8] = b" \t\n;&|()<>'\"`=";

/// Lists the real files that a campaign's judging commands and server read, those that its commands name, and those that
/// the golden run replaces or removes. `golden` has the files that the golden run left.
pub fn find(
    spec: &ProgramCampaignSpec,
    launcher: &ProgramLauncher,
    golden: &SandboxedRunFiles,
    journal: &GoldenSandboxAccessLog,
    time_limit: Duration,
) -> Result<Vec<SerializableOsString>> {
    let mut files = journal.server_inputs.clone();
    let judging_commands = spec.comparison.check.iter().chain(&spec.comparison.state);
    for command in judging_commands.clone() {
        files.extend(files_read_by(command, launcher, golden, time_limit)?);
    }
    // A script that runs only after a failure is read by no golden run, but is named in a command.
    let shell_commands = judging_commands.chain(&spec.server).chain(&spec.server_ready).map(String::as_bytes);
    for command in shell_commands.chain(spec.command.iter().map(|word| word.as_bytes())) {
        let words = command.split(|byte| WORD_SEPARATORS.contains(byte)).chain([command]);
        files.extend(words.flat_map(|word| launcher.directory.join(OsStr::from_bytes(word)).canonicalize()));
    }
    // What a file held before decides whether a failed run has destroyed anything.
    files.extend(golden.tree.changes().into_keys());
    let is_volatile = |file: &PathBuf| {
        VOLATILE_DIRECTORIES.iter().any(|top| file.starts_with(top)) && !file.starts_with(&launcher.directory)
    };
    files.retain(|file| file.is_file() && !is_volatile(file) && !launcher.sandbox.is_hidden(file));
    Ok(files.into_iter().map(SerializableOsString::new).collect())
}

/// Traces one of the user's judging commands on a copy of the golden run's results, and returns what it opens.
fn files_read_by(
    command: &str,
    launcher: &ProgramLauncher,
    golden: &SandboxedRunFiles,
    time_limit: Duration,
) -> Result<BTreeSet<PathBuf>> {
    let initial_tree = launcher.new_tree()?;
    let exposed = [
        ("GOLDEN", golden.tree.outer_path(&launcher.directory)),
        ("BEFORE", initial_tree.outer_path(&launcher.directory)),
        ("GOLDEN_STDOUT", proc_fd_path(&*golden.stdout)),
    ];
    let shell = ProgramLauncher {
        program: "/bin/sh".into(),
        arguments: ["sh", "-c", command].map(SerializableOsString::new).into(),
        stdin_in_memory: Some(golden.copy(false)?.stdout),
        server: None,
        ..launcher.clone()
    };
    let files = SandboxedRunFiles::new(golden.tree.duplicate()?)?;
    let clock = VirtualWallClock::Running { since: Instant::now() };
    let mut run = TimedModeRun::start_in(files, &exposed, &shell, clock, Some(Default::default()), &())?;
    // The command's verdict is taken from its ordinary, untraced run.
    run.finish(&TimedModeHangLimits::without_golden(time_limit)?, &mut ())?;
    let journal = run.access_log.take().unwrap_or_default();
    let real_path = |path: PathBuf| {
        let below_exposed = |name: &str| path.strip_prefix(Path::new(sandbox::EXPOSED_FILES_DIR).join(name)).ok();
        below_exposed("GOLDEN").or(below_exposed("BEFORE")).map_or(path.clone(), |rest| launcher.directory.join(rest))
    };
    Ok(journal.opened.into_iter().chain(journal.objects).map(real_path).collect())
}
