//! The environment variables that the program runs with. They are the user's, but a results file keeps no value that
//! could be a secret.

use models::ProgramCampaignSpec;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use tracer::SerializableOsString;

/// Variables that the program does not get, because they vary between commands or terminals and would move its stack.
/// A `*` matches any suffix.
#[rustfmt::skip]
const VOLATILE_VARIABLES: &[&str] = &[
    "_", "OLDPWD", "SHLVL", "SSH_*", "TMUX*", "STY", "WINDOW*", "TERM_SESSION_ID", "XDG_SESSION_*", "DBUS_*", "GPG_TTY",
    "INVOCATION_ID", "JOURNAL_STREAM", "SUDO_COMMAND", "GNOME_TERMINAL_*", "KONSOLE_*", "PYTEST_CURRENT_TEST",
    // The following vary between the hosts or tasks of a cluster.
    "HOSTNAME", "SLURM*", "SBATCH_*", "PBS_*", "SGE_*", "LSB_*", "JOB_COMPLETION_INDEX", "KUBERNETES_*",
];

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

/// Returns the program's environment as `NAME=value` strings, sorted by name.
pub fn current(spec: &ProgramCampaignSpec) -> Vec<SerializableOsString> {
    let mut variables: BTreeMap<_, _> =
        env::vars_os().filter(|(name, _)| !matches_any(name, VOLATILE_VARIABLES)).collect();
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
}

impl StoredEnvVar {
    /// Converts a `NAME=value` string. The values of the spec's own variables are kept, as the file has them anyway.
    pub fn from_assignment(assignment: &SerializableOsString, spec: &ProgramCampaignSpec) -> Self {
        let mut parts = assignment.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let is_kept = matches_any(name, NON_SECRET_VARIABLES) || spec.variables.contains_key(&*name.to_string_lossy());
        Self {
            name: SerializableOsString::new(name),
            length: value.len(),
            value: is_kept.then(|| SerializableOsString::new(value)),
        }
    }

    pub fn name(&self) -> String {
        self.name.to_string_lossy().into_owned()
    }

    /// Returns the stored value, or else the value in this process's environment if that has the stored length.
    fn known_value(&self) -> Option<OsString> {
        self.value
            .as_deref()
            .map(OsString::from)
            .or_else(|| env::var_os(&*self.name).filter(|value| value.len() == self.length))
    }

    /// Rebuilds the `NAME=value` string. An unknown value is replaced by filler of the same length, since only the
    /// length matters for a variable that the program ignores.
    pub fn restore(&self) -> SerializableOsString {
        format_assignment(&self.name, &self.known_value().unwrap_or_else(|| "x".repeat(self.length).into()))
    }

    /// Returns the variable's name if its value cannot be restored.
    pub fn name_if_lost(&self) -> Option<String> {
        self.known_value().is_none().then(|| self.name())
    }
}
