//! The environment variables that the program runs with. They are the user's, but a results file keeps no value that
//! could be a secret.

use models::ProgramCampaignSpec;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use tracer::SerializableOsString;

/// Variables that the program does not get, because they vary between commands, terminals or jobs. They would move its
/// stack, and make each job's campaign a different one. A `*` matches any suffix.
#[rustfmt::skip]
const VOLATILE_VARIABLES: &[&str] = &[
    "_", "OLDPWD", "SHLVL", "SSH_*", "TMUX*", "STY", "WINDOW*", "TERM_SESSION_ID", "XDG_SESSION_*", "DBUS_*", "GPG_TTY",
    "INVOCATION_ID", "JOURNAL_STREAM", "SUDO_COMMAND", "GNOME_TERMINAL_*", "KONSOLE_*", "PYTEST_CURRENT_TEST",
    "PS1", "PS2",
    // The following vary between the hosts or tasks of a cluster.
    "HOSTNAME", "SLURM*", "SBATCH_*", "PBS_*", "SGE_*", "LSB_*", "JOB_COMPLETION_INDEX", "KUBERNETES_*",
    "SRUN_*", "SALLOC_*", "OMPI_*", "PMI_*", "PMIX_*", "LSF_*", "_CONDOR_*", "AWS_BATCH_*", "BATCH_TASK_*", "AZ_BATCH_*",
    "CLOUD_RUN_TASK_*", "ECS_CONTAINER_METADATA_*", "JOB_ID", "POD_NAME", "POD_IP", "POD_UID", "PARALLEL_PID",
    "PARALLEL_SEQ", "PARALLEL_JOBSLOT", "PARALLEL_TMP", "SYSTEMD_EXEC_PID", "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK",
    // The following vary between the jobs of GitHub Actions, GitLab, CircleCI, Buildkite, Travis, Drone and Bitbucket.
    "GITHUB_*", "RUNNER_*", "ACTIONS_*", "ImageVersion", "CI_*", "GITLAB_USER_*", "CIRCLE_*",
    "BUILDKITE_*", "TRAVIS_*", "DRONE_*", "BITBUCKET_*",
    // The following vary between the jobs of Jenkins, TeamCity, CodeBuild and Azure Pipelines.
    "BUILD_ID", "BUILD_NUMBER", "BUILD_TAG", "BUILD_URL", "BUILD_DISPLAY_NAME", "JOB_NAME", "JOB_BASE_NAME", "JOB_URL",
    "JOB_DISPLAY_URL", "RUN_DISPLAY_URL", "RUN_ARTIFACTS_DISPLAY_URL", "RUN_CHANGES_DISPLAY_URL", "RUN_TESTS_DISPLAY_URL",
    "EXECUTOR_NUMBER", "NODE_NAME", "NODE_LABELS", "STAGE_NAME", "JENKINS_*", "HUDSON_*", "TEAMCITY_*", "CODEBUILD_*",
    "AGENT_ID", "AGENT_NAME", "AGENT_JOBNAME", "AGENT_MACHINENAME", "BUILD_BUILD*", "BUILD_CONTAINERID", "SYSTEM_JOB*",
    "SYSTEM_PHASE*", "SYSTEM_STAGE*", "SYSTEM_TASK*", "SYSTEM_PLANID", "SYSTEM_TIMELINEID", "SYSTEM_PIPELINESTARTTIME",
];

/// Variables that match [`VOLATILE_VARIABLES`], but are the same in every job.
const STABLE_VARIABLES: &[&str] = &["GITHUB_ACTIONS", "GITHUB_WORKSPACE", "CI_PROJECT_DIR"];

/// The variables that name a temporary directory, which some clusters make anew for each job.
const TEMPORARY_DIRECTORY_VARIABLES: &[&str] = &["TMPDIR", "TMP", "TEMP"];
const JOB_ID_VARIABLES: [&str; 5] = ["SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "PBS_JOBID", "JOB_ID", "LSB_JOBID"];

/// Variables that a scheduler, or the shell that starts a task, overwrites or drops. A `*` matches any suffix.
const REWRITTEN_IN_TASKS: &[&str] = &["ENVIRONMENT", "BASH_FUNC_*"];

const HASH_HEX_DIGITS: usize = 16;

/// Variables whose values are safe to store in a results file. A `*` matches any suffix.
#[rustfmt::skip]
const NON_SECRET_VARIABLES: &[&str] = &[
    "PATH", "PWD", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE", "LC_*", "LD_*",
    "GLIBC_TUNABLES", "MALLOC_*", "OMP_*", "PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONUNBUFFERED",
    "PYTHONDONTWRITEBYTECODE", "RUST_BACKTRACE", "GZIP", "BZIP2", "XZ_OPT", "XZ_DEFAULTS", "POSIXLY_CORRECT",
];

fn matches_any(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| {
        pattern.strip_suffix('*').map_or(name == *pattern, |prefix| name.as_bytes().starts_with(prefix.as_bytes()))
    })
}

fn format_assignment(name: &OsStr, value: &OsStr) -> SerializableOsString {
    SerializableOsString::new(OsString::from_iter([name, "=".as_ref(), value]))
}

fn is_volatile(name: &OsStr, value: &OsStr) -> bool {
    let names_this_job = || {
        let mut job_ids = JOB_ID_VARIABLES.into_iter().flat_map(env::var).filter(|id| !id.is_empty());
        job_ids.any(|id| value.to_string_lossy().contains(&id))
    };
    (matches_any(name, VOLATILE_VARIABLES) && !matches_any(name, STABLE_VARIABLES))
        || (matches_any(name, TEMPORARY_DIRECTORY_VARIABLES) && names_this_job())
}

/// Whether a batch task must have the same value of a variable as the command that submitted it. A shell may drop any
/// whose name it could not assign to.
pub fn must_reach_tasks(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !matches_any(name.as_ref(), REWRITTEN_IN_TASKS)
}

/// Returns the program's environment as `NAME=value` strings, sorted by name.
pub fn current(spec: &ProgramCampaignSpec) -> Vec<SerializableOsString> {
    let mut variables: BTreeMap<_, _> = env::vars_os().filter(|(name, value)| !is_volatile(name, value)).collect();
    variables.insert("PWD".into(), spec.directory.to_os_string());
    variables.extend(spec.variables.iter().map(|(name, value)| (name.into(), value.into())));
    variables.iter().map(|(name, value)| format_assignment(name, value)).collect()
}

/// An environment variable as a results file stores it, without its value if that could be a secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredEnvVar {
    name: SerializableOsString,
    /// The length of the value in bytes, which is stored even when the value is not.
    length: usize,
    value: Option<SerializableOsString>,
    /// A salted hash of the value, which a manifest of format 1 lacks.
    #[serde(default)]
    hash: Option<String>,
}

/// Hashes a variable's value. The salt is not random, because shards that never meet must arrive at the same hash. It
/// differs between directories, seeds and names, so no table of hashes serves for two of them.
fn salted_hash(name: &OsStr, value: &OsStr, spec: &ProgramCampaignSpec) -> String {
    let salt = [spec.directory.as_bytes(), &spec.seed.to_le_bytes(), name.as_bytes()].join(&0);
    let key = blake3::derive_key("faultload environment variable", &salt);
    blake3::keyed_hash(&key, value.as_bytes()).to_hex()[..HASH_HEX_DIGITS].to_owned()
}

impl StoredEnvVar {
    /// Converts a `NAME=value` string. The values of the spec's own variables are kept unless they are secrets.
    pub fn from_assignment(assignment: &SerializableOsString, spec: &ProgramCampaignSpec) -> Self {
        let mut parts = assignment.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let shown_name = name.to_string_lossy();
        let is_kept = (matches_any(name, NON_SECRET_VARIABLES) || spec.variables.contains_key(&*shown_name))
            && !secrets::is_secret(&shown_name, value.as_bytes());
        Self {
            name: SerializableOsString::new(name),
            length: value.len(),
            value: is_kept.then(|| SerializableOsString::new(value)),
            hash: Some(salted_hash(name, value, spec)),
        }
    }

    pub fn name(&self) -> String {
        self.name.to_string_lossy().into_owned()
    }

    pub fn hash(&self) -> Option<&str> {
        self.hash.as_deref()
    }

    /// Returns what manifests of every format know about the value: its length, and perhaps the value itself.
    pub fn length_and_value(&self) -> (usize, Option<&SerializableOsString>) {
        (self.length, self.value.as_ref())
    }

    /// Returns the stored value, or else the value in this process's environment if that is the one that was hashed.
    fn known_value(&self, spec: &ProgramCampaignSpec) -> Option<OsString> {
        let is_same = |value: &OsString| {
            value.len() == self.length && self.hash().is_none_or(|hash| hash == salted_hash(&self.name, value, spec))
        };
        self.value.as_deref().map(OsString::from).or_else(|| env::var_os(&*self.name).filter(is_same))
    }

    /// Rebuilds the `NAME=value` string. An unknown value is replaced by filler of the same length, since only the
    /// length matters for a variable that the program ignores.
    pub fn restore(&self, spec: &ProgramCampaignSpec) -> SerializableOsString {
        format_assignment(&self.name, &self.known_value(spec).unwrap_or_else(|| "x".repeat(self.length).into()))
    }

    /// Returns the variable's name if its value cannot be restored.
    pub fn name_if_lost(&self, spec: &ProgramCampaignSpec) -> Option<String> {
        self.known_value(spec).is_none().then(|| self.name())
    }
}

/// Describes how two environments differ, by the names of the variables alone. Returns `None` if they are the same.
pub fn describe_changes(stored: &[StoredEnvVar], current: &[StoredEnvVar]) -> Option<String> {
    const MAX_NAMED_VARIABLES: usize = 8;
    let [stored, current] = [stored, current].map(|variables| {
        variables.iter().map(|variable| (variable.name(), variable.hash())).collect::<BTreeMap<_, _>>()
    });
    let describe = |name: &String| match (stored.get(name), current.get(name)) {
        (None, _) => Some(format!("{name} is new")),
        (_, None) => Some(format!("{name} is no longer set")),
        (before, now) => (before != now).then(|| format!("{name} has changed")),
    };
    let names: BTreeSet<_> = stored.keys().chain(current.keys()).collect();
    let changes: Vec<_> = names.into_iter().filter_map(describe).take(MAX_NAMED_VARIABLES).collect();
    (!changes.is_empty()).then(|| format!("among the environment variables, {}", changes.join(", ")))
}
