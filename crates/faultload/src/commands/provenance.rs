//! Collects the facts that someone else needs to repeat a run: its command line, its machine and its packages.
//!
//! A fact that this machine does not reveal is left out, and is never an error.

use experiment::ExperimentFile;
use results::ResultsFile;
use secrets::{KnownSecrets, SecretRedactor};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::SystemTime;
use std::{env, fs};

/// Returns the value on the first line of a file that starts with `key`.
fn read_file_field(path: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(key))?.trim_matches([' ', '\t', ':', '"']).into())
}

/// Lists those of the Debian packages that are installed, each with its version.
fn installed_versions(packages: &[&str]) -> Option<String> {
    let mut command = Command::new("dpkg-query");
    command.args(["--show", "--showformat", "${Package} ${Version}\n", "--"]).args(packages).stdin(Stdio::null());
    let listed = String::from_utf8(command.output().ok()?.stdout).ok()?;
    Some(listed.lines().filter(|line| !line.ends_with(' ')).collect::<Vec<_>>().join(", "))
}

/// Keeps the facts that have a value.
fn known_facts<const N: usize>(facts: [(&str, Option<String>); N]) -> Vec<(String, String)> {
    facts
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value.filter(|value| !value.is_empty())?)))
        .collect()
}

fn arguments() -> Vec<String> {
    env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
}

/// Builds the redactor for the secrets in faultload's environment and on its command line.
pub fn command_line_redactor() -> SecretRedactor {
    let arguments = arguments();
    let mut known = KnownSecrets::default();
    known.add_environment();
    known.add_text(&arguments.join(" "));
    for word in &arguments {
        let assignment = word.strip_prefix("--set=").unwrap_or(word).split_once('=');
        if let Some((name, value)) = assignment.filter(|(name, _)| !name.contains(['-', ' ', '/'])) {
            known.add_variable(name, value.as_bytes());
        }
    }
    known.into_redactor()
}

/// Formats the command line for a shell, without the secrets that any of the redactors knows.
fn redacted_invocation(redactors: &[&SecretRedactor]) -> Option<String> {
    let redact = |text: String| redactors.iter().fold(text, |text, redactor| redactor.redact(&text).into_owned());
    // Quoting can split a secret, and a common password is recognised only by the word before it.
    let words: Vec<_> = arguments().into_iter().map(redact).collect();
    shlex::try_join(["faultload"].into_iter().chain(words.iter().map(String::as_str))).ok().map(redact)
}

/// Returns the facts about the command itself. They are all that is known about a run on other machines.
pub fn invocation_facts() -> Vec<(String, String)> {
    command_facts(None)
}

fn command_facts(experiment: Option<&ExperimentFile>) -> Vec<(String, String)> {
    let own = command_line_redactor();
    let redactors: Vec<_> = experiment.map(|file| &file.redactor).into_iter().chain([&own]).collect();
    known_facts([
        ("invocation", redacted_invocation(&redactors)),
        ("directory", env::current_dir().ok().map(|path| path.display().to_string())),
        ("started", Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string())),
    ])
}

/// Records in the results file the error that stopped a run. The caller reports that error too, and the run stays
/// unfinished either way, so a failure to record it is ignored.
pub fn record_error(path: &Path, variant: &str, error: &anyhow::Error) {
    let _ = ResultsFile::open(path).and_then(|file| {
        file.replace_facts(
            variant,
            &[file.facts(variant)?, known_facts([("error", Some(format!("{error:#}")))])].concat(),
        )
    });
}

/// Returns the facts about a run on this machine: the command, the hardware, the system and the experiment file.
pub fn collect_facts(experiment: Option<&ExperimentFile>) -> Vec<(String, String)> {
    let kibibytes =
        read_file_field("/proc/meminfo", "MemTotal").and_then(|size| size.strip_suffix(" kB")?.parse::<f64>().ok());
    let packages = experiment.map(ExperimentFile::required_packages).filter(|packages| !packages.is_empty());
    let campaign = experiment.filter(|file| file.variants[0].is_campaign());
    let facts = [
        ("system", read_file_field("/etc/os-release", "PRETTY_NAME=")),
        ("kernel", read_file_field("/proc/sys/kernel/osrelease", "")),
        ("processor", read_file_field("/proc/cpuinfo", "model name")),
        ("cores", std::thread::available_parallelism().ok().map(|cores| cores.to_string())),
        ("memory", kibibytes.map(|size| format!("{:.1} GiB", size / f64::from(1 << 20)))),
        ("packages", packages.and_then(|packages| installed_versions(&packages))),
        ("target", campaign.and_then(|file| file.variants[0].machine()).map(|_| "machine".into())),
        // A service experiment has its name and its text in the `about` view.
        ("name", campaign.map(|file| file.name.clone())),
        ("experiment", campaign.map(|file| file.redactor.redact(file.text()).into())),
    ];
    [command_facts(experiment), known_facts(facts)].concat()
}
