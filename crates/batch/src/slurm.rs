//! A job array whose indices are the shards' numbers. The nodes must see this machine's files, as they usually do.

use super::client::run_client;
use super::{BatchScheduler, BatchTaskStatus, TASK_COMMAND, format_shards, job_name};
use anyhow::{Context, Result, ensure};
use campaign::format_ranges;
use program::ShardCollector;
use std::collections::BTreeMap;
use std::fs;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

pub struct SlurmScheduler {
    job_name: String,
    /// For assignments and logs. It is where the program does not see it.
    directory: PathBuf,
    workers: usize,
    /// The user's, for `sbatch`.
    options: Vec<String>,
    /// How many bytes of each log have been read.
    log_offsets: BTreeMap<PathBuf, u64>,
}

fn path_to_str(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("Slurm cannot be given {}, as that is not UTF-8", path.display()))
}

impl SlurmScheduler {
    /// Fails if there is no Slurm to be had, which is best known before the golden run.
    pub fn check_available() -> Result<()> {
        run_client(Command::new("sbatch").arg("--version"), b"").map(drop)
    }

    pub fn new(campaign: &ShardCollector, workers: usize, options: Vec<String>) -> Result<Self> {
        let name = job_name(campaign, "");
        let directory = std::path::absolute(results::DEFAULT_DIRECTORY)?.join(&name);
        ensure!(
            !path_to_str(&directory)?.contains('\\'),
            "Slurm cannot write logs under a path with a backslash in it"
        );
        Ok(Self { job_name: name, directory, workers, options, log_offsets: BTreeMap::new() })
    }

    /// A client that picks the campaign's jobs, whatever filters the user has set for it.
    fn job_command(&self, client: &str) -> Command {
        let (mut command, prefix) = (Command::new(client), client.to_uppercase() + "_");
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(&prefix)) {
            command.env_remove(name);
        }
        command.args([format!("--name={}", self.job_name), format!("--user={}", nix::unistd::getuid())]);
        command
    }
}

impl BatchScheduler for SlurmScheduler {
    fn submit(&mut self, campaign: &ShardCollector, shards: &[u64]) -> Result<String> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
        let (assignment, all) =
            (self.directory.join(format!("{now}.json")), Vec::from_iter(1..=campaign.shard_count()));
        let content = campaign.assignment(&all)?;
        fs::create_dir_all(&self.directory)
            .and_then(|()| fs::write(&assignment, content))
            .with_context(|| format!("cannot write in {}", self.directory.display()))?;
        let script = format!(
            "#!/bin/sh\nexec {} {TASK_COMMAND} $((SLURM_ARRAY_TASK_ID - 1)) < {}\n",
            shlex::try_quote(path_to_str(&std::env::current_exe()?)?)?,
            shlex::try_quote(path_to_str(&assignment)?)?
        );
        let mut sbatch = Command::new("sbatch");
        // Of an option that is given twice the last counts, and those after the user's must hold.
        sbatch.args(["--ntasks=1", &format!("--cpus-per-task={}", self.workers)]).args(&self.options);
        sbatch.args(["--parsable", "--no-requeue", "--export=ALL", &format!("--job-name={}", self.job_name)]);
        let log = format!("{}/%a-%A.log", path_to_str(&self.directory)?.replace('%', "%%"));
        sbatch.args([
            format!("--array={}", format_ranges(shards)),
            format!("--output={log}"),
            format!("--error={log}"),
        ]);
        let (job, _) = run_client(&mut sbatch, script.as_bytes())?;
        Ok(format!("submitted {} as Slurm job {}", format_shards(shards), job.trim()))
    }

    fn poll(&mut self) -> Result<BatchTaskStatus> {
        let (lines, _) =
            run_client(self.job_command("squeue").args(["--all", "--array", "--noheader", "--format=%K %T"]), b"")?;
        let mut tasks = BatchTaskStatus::default();
        for (shard, state) in lines.lines().filter_map(|line| line.split_once(' ')) {
            tasks.active_shards.insert(shard.parse().with_context(|| format!("squeue lists a task {shard:?}"))?);
            tasks.running += usize::from(state == "RUNNING");
        }
        Ok(tasks)
    }

    fn read_logs(&mut self, take: &mut dyn FnMut(u64, &str) -> Result<()>) -> Result<()> {
        for path in fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let shard = || path.file_name()?.to_str()?.strip_suffix(".log")?.split_once('-')?.0.parse().ok();
            let Some(shard) = shard() else { continue };
            let log = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let (mut log, read, mut line) =
                (BufReader::new(log), self.log_offsets.entry(path).or_default(), Vec::new());
            log.seek(SeekFrom::Start(*read))?;
            // A line without its end is still being written.
            while log.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                *read += line.len() as u64;
                take(shard, String::from_utf8_lossy(&line).trim_end())?;
                line.clear();
            }
        }
        Ok(())
    }

    fn cancel(&mut self) -> Result<()> {
        run_client(&mut self.job_command("scancel"), b"")?;
        // A task that is just ending can keep its log there, which does no harm.
        let _ = fs::remove_dir_all(&self.directory).and_then(|()| fs::remove_dir(results::DEFAULT_DIRECTORY));
        Ok(())
    }
}
