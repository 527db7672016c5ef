//! The program's environment. It is the user's, but a results file keeps no value that could be a secret.

use crate::{Spec, Text};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// These change from one command or terminal to the next, and would move the stack. `*` stands for any ending.
#[rustfmt::skip]
const NOISE: &[&str] = &[
    "_", "OLDPWD", "SHLVL", "SSH_*", "TMUX*", "STY", "WINDOW*", "TERM_SESSION_ID", "XDG_SESSION_*", "DBUS_*", "GPG_TTY",
    "INVOCATION_ID", "JOURNAL_STREAM", "SUDO_COMMAND", "GNOME_TERMINAL_*", "KONSOLE_*", "PYTEST_CURRENT_TEST",
    // And these from one host or task of a cluster to the next.
    "HOSTNAME", "SLURM*", "SBATCH_*", "PBS_*", "SGE_*", "LSB_*", "JOB_COMPLETION_INDEX", "KUBERNETES_*",
];

#[rustfmt::skip]
const NO_SECRET: &[&str] = &[
    "PATH", "PWD", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE", "LC_*", "LD_*",
    "GLIBC_TUNABLES", "MALLOC_*", "OMP_*", "PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED", "PYTHONUNBUFFERED",
    "PYTHONDONTWRITEBYTECODE", "RUST_BACKTRACE", "GZIP", "BZIP2", "XZ_OPT", "XZ_DEFAULTS", "POSIXLY_CORRECT",
];

fn is_among(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| {
        pattern.strip_suffix('*').map_or(name == *pattern, |start| name.as_bytes().starts_with(start.as_bytes()))
    })
}

fn assignment(name: &OsStr, value: &OsStr) -> Text {
    Text::new(OsString::from_iter([name, "=".as_ref(), value]))
}

/// As `NAME=value`, in order of name.
pub fn current(spec: &Spec) -> Vec<Text> {
    let mut variables: BTreeMap<_, _> = env::vars_os().filter(|(name, _)| !is_among(name, NOISE)).collect();
    variables.insert("PWD".into(), spec.directory.to_os_string());
    variables.extend(spec.variables.iter().map(|(name, value)| (name.into(), value.into())));
    variables.iter().map(|(name, value)| assignment(name, value)).collect()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    name: Text,
    length: usize,
    value: Option<Text>,
}

impl Stored {
    /// The variables of `spec` are in the file anyway.
    pub fn of(assignment: &Text, spec: &Spec) -> Self {
        let mut parts = assignment.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let is_kept = is_among(name, NO_SECRET) || spec.variables.contains_key(&*name.to_string_lossy());
        Self { name: Text::new(name), length: value.len(), value: is_kept.then(|| Text::new(value)) }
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
    pub fn restore(&self) -> Text {
        assignment(&self.name, &self.known_value().unwrap_or_else(|| "x".repeat(self.length).into()))
    }

    pub fn name_if_lost(&self) -> Option<String> {
        self.known_value().is_none().then(|| self.name())
    }
}
