//! The program's environment. It is the user's, but a results file keeps no value that could be a secret.

use models::CampaignSpec;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use tracer::SerializableOsString;

/// These change from one command or terminal to the next, and would move the stack. `*` stands for any ending.
#[rustfmt::skip]
const VOLATILE_VARIABLES: &[&str] = &[
    "_", "OLDPWD", "SHLVL", "SSH_*", "TMUX*", "STY", "WINDOW*", "TERM_SESSION_ID", "XDG_SESSION_*", "DBUS_*", "GPG_TTY",
    "INVOCATION_ID", "JOURNAL_STREAM", "SUDO_COMMAND", "GNOME_TERMINAL_*", "KONSOLE_*", "PYTEST_CURRENT_TEST",
    // And these from one host or task of a cluster to the next.
    "HOSTNAME", "SLURM*", "SBATCH_*", "PBS_*", "SGE_*", "LSB_*", "JOB_COMPLETION_INDEX", "KUBERNETES_*",
];

#[rustfmt::skip]
const NON_SECRET_VARIABLES: &[&str] = &[
    "PATH", "PWD", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE", "LC_*", "LD_*",
    "GLIBC_TUNABLES", "MALLOC_*", "OMP_*", "PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONUNBUFFERED",
    "PYTHONDONTWRITEBYTECODE", "RUST_BACKTRACE", "GZIP", "BZIP2", "XZ_OPT", "XZ_DEFAULTS", "POSIXLY_CORRECT",
];

fn matches_any(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| {
        pattern.strip_suffix('*').map_or(name == *pattern, |start| name.as_bytes().starts_with(start.as_bytes()))
    })
}

fn format_assignment(name: &OsStr, value: &OsStr) -> SerializableOsString {
    SerializableOsString::new(OsString::from_iter([name, "=".as_ref(), value]))
}

/// As `NAME=value`, in order of name.
pub fn current(spec: &CampaignSpec) -> Vec<SerializableOsString> {
    let mut variables: BTreeMap<_, _> =
        env::vars_os().filter(|(name, _)| !matches_any(name, VOLATILE_VARIABLES)).collect();
    variables.insert("PWD".into(), spec.directory.to_os_string());
    variables.extend(spec.variables.iter().map(|(name, value)| (name.into(), value.into())));
    variables.iter().map(|(name, value)| format_assignment(name, value)).collect()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredEnvVar {
    name: SerializableOsString,
    length: usize,
    value: Option<SerializableOsString>,
}

impl StoredEnvVar {
    /// The variables of `spec` are in the file anyway.
    pub fn from_assignment(assignment: &SerializableOsString, spec: &CampaignSpec) -> Self {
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

    fn known_value(&self) -> Option<OsString> {
        self.value
            .as_deref()
            .map(OsString::from)
            .or_else(|| env::var_os(&*self.name).filter(|value| value.len() == self.length))
    }

    /// A value that is lost gets a filler of its length, which is all that matters of one that the program ignores.
    pub fn restore(&self) -> SerializableOsString {
        format_assignment(&self.name, &self.known_value().unwrap_or_else(|| "x".repeat(self.length).into()))
    }

    pub fn name_if_lost(&self) -> Option<String> {
        self.known_value().is_none().then(|| self.name())
    }
}
