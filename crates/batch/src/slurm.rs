//! Runs a campaign's shards as a Slurm job array, whose indices are the shards' numbers. The compute nodes must share
//! this machine's file system, as they usually do.

use crate::client::run_client;
use crate::job::BatchJob;
use crate::scheduler::{AssignmentBuilder, BatchJobStatus, ClusterScheduler, LogLineHandler, format_shards, job_name};
use anyhow::{Context, Result, ensure};
use campaign::format_ranges;
use std::collections::BTreeMap;
use std::fs;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

/// Submits and watches a campaign's tasks with Slurm's `sbatch`, `squeue` and `scancel`.
pub struct SlurmScheduler {
    job_name: String,
    task_command: &'static str,
    shard_count: u64,
    /// The directory for assignments and logs. It lies in the default results directory, which the program cannot see.
    directory: PathBuf,
    /// The number of workers in each task, and so of CPUs that each task asks for.
    workers: usize,
    /// The user's extra options for `sbatch`.
    options: Vec<String>,
    /// The number of bytes that have been read from each log file.
    log_offsets: BTreeMap<PathBuf, u64>,
}

fn path_to_str(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("Slurm cannot be given {}, as that is not UTF-8", path.display()))
}

impl SlurmScheduler {
    /// Fails if Slurm's client cannot be run. Calling it first spares the user a golden run that would be wasted.
    pub fn check_available() -> Result<()> {
        run_client(Command::new("sbatch").arg("--version"), b"").map(drop)
    }

    pub fn new<Job: BatchJob>(job: &Job, workers: usize, options: Vec<String>) -> Result<Self> {
        let name = job_name(job, "");
        let directory = std::path::absolute(results::DEFAULT_DIRECTORY)?.join(&name);
        ensure!(
            !path_to_str(&directory)?.contains('\\'),
            "Slurm cannot write logs under a path with a backslash in it"
        );
        Ok(Self {
            job_name: name,
            task_command: Job::TASK_COMMAND,
            shard_count: job.shard_count(),
            directory,
            workers,
            options,
            log_offsets: BTreeMap::new(),
        })
    }

    /// Builds a call of `squeue` or `scancel` that selects the campaign's jobs, without any filters that the user has
    /// set in environment variables.
    fn job_command(&self, client: &str) -> Command {
        let mut command = Command::new(client);
        let prefix = client.to_uppercase() + "_";
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(&prefix)) {
            command.env_remove(name);
        }
        command.args([format!("--name={}", self.job_name), format!("--user={}", nix::unistd::getuid())]);
        command
    }
}

impl ClusterScheduler for SlurmScheduler {
    fn submit(&mut self, shards: &[u64], assignment: AssignmentBuilder) -> Result<String> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
        let assignment_path = self.directory.join(format!("{now}.json"));
        // A task finds its shard by its array index, so the assignment lists all shards and not only the submitted
        // ones.
        let content = assignment(&Vec::from_iter(1..=self.shard_count))?;
        fs::create_dir_all(&self.directory)
            .and_then(|()| fs::write(&assignment_path, content))
            .with_context(|| format!("cannot write in {}", self.directory.display()))?;
        let script = format!(
            "#!/bin/sh\nexec {} {} $((SLURM_ARRAY_TASK_ID - 1)) < {}\n",
            shlex::try_quote(path_to_str(&std::env::current_exe()?)?)?,
            self.task_command,
            shlex::try_quote(path_to_str(&assignment_path)?)?
        );
        let mut sbatch = Command::new("sbatch");
        // The last occurrence of an option wins, so the user can override the first two options but not the later ones.
        sbatch.args(["--ntasks=1", &format!("--cpus-per-task={}", self.workers)]).args(&self.options);
        sbatch.args(["--parsable", "--no-requeue", "--export=ALL", &format!("--job-name={}", self.job_name)]);
        let log = format!("{}/%a-%A.log", path_to_str(&self.directory)?.replace('%', "%%"));
        sbatch.args([
            format!("--array={}", format_ranges(shards)),
            format!("--output={log}"),
            format!("--error={log}"),
        ]);
        let job = run_client(&mut sbatch, script.as_bytes())?.stdout;
        Ok(format!("submitted {} as Slurm job {}", format_shards(shards), job.trim()))
    }

    fn poll(&mut self) -> Result<BatchJobStatus> {
        let mut squeue = self.job_command("squeue");
        let lines = run_client(squeue.args(["--all", "--array", "--noheader", "--format=%K %T"]), b"")?.stdout;
        let mut tasks = BatchJobStatus::default();
        for (shard, state) in lines.lines().filter_map(|line| line.split_once(' ')) {
            tasks.active_shards.insert(shard.parse().with_context(|| format!("squeue lists a task {shard:?}"))?);
            tasks.running += usize::from(state == "RUNNING");
        }
        Ok(tasks)
    }

    fn read_logs(&mut self, on_line: LogLineHandler) -> Result<()> {
        // The directory does not exist before the first submission. A log that is missed leaves its shard unfinished.
        for path in fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let shard = || path.file_name()?.to_str()?.strip_suffix(".log")?.split_once('-')?.0.parse().ok();
            let Some(shard) = shard() else { continue };
            let log = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let mut log = BufReader::new(log);
            let offset = self.log_offsets.entry(path).or_default();
            log.seek(SeekFrom::Start(*offset))?;
            let mut line = Vec::new();
            // A line without a line break is still being written.
            while log.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                *offset += line.len() as u64;
                on_line(shard, String::from_utf8_lossy(&line).trim_end())?;
                line.clear();
            }
        }
        Ok(())
    }

    fn cancel(&mut self) -> Result<()> {
        run_client(&mut self.job_command("scancel"), b"")?;
        // Removal fails if a task that is just ending still has its log there, or if there are results. Neither
        // matters.
        let _ = fs::remove_dir_all(&self.directory).and_then(|()| fs::remove_dir(results::DEFAULT_DIRECTORY));
        Ok(())
    }
}
