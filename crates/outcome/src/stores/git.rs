//! Reads and compares the content of git repositories: their refs, index and settings, and whether every object that
//! those need is sound. The reading is done by git itself, inside the sandbox.

use super::condition::{DataStoreAssessment, DataStoreCondition};
use crate::shell::SandboxedShellCommand;
use anyhow::Result;
use linux::memory::proc_fd_path;
use sha1::{Digest, Sha1};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// Prints a line for each entry of the repository `$1`, with a tab between its value and its name. It fails if any part
/// cannot be read. The user's own variables and settings must not redirect git or make it run other programs. A stash
/// is listed by its trees, since its message is git's own.
const LIST_CONTENT: &str = r#"
command -v git > /dev/null || { echo "git is not installed" >&2; exit 127; }
unset $(git rev-parse --local-env-vars)
export LC_ALL=C GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null GIT_DIR="$1" GIT_NO_LAZY_FETCH=1
git() { command git -c core.fsmonitor=false -c core.quotePath=false "$@"; }
set -e
for name in HEAD MERGE_HEAD; do
    if [ -f "$1/$name" ]; then read -r value < "$1/$name" || :; printf '%s\t%s\n' "$value" "$name"; fi
done
git for-each-ref --format='%(objectname)%09%(refname)'
stashes=
if [ -f "$1/logs/refs/stash" ]; then stashes=$(git log --walk-reflogs --format=%H refs/stash -- || :); fi
for stash in $stashes; do printf 'kept\tstash %s\n' "$(git log --no-walk=unsorted --format=%T $stash $stash^@ | xargs)"; done
echo '[stash]'
if [ -n "$stashes" ]; then git ls-tree -r refs/stash; fi
echo '[index]'
git ls-files --stage
echo '[config]'
git config --local --list
git fsck --no-dangling --no-progress >&2
"#;

/// The settings in which git records its own format and what it has found out about the file system.
/// It adapts to any of their values.
const PROBED_SETTINGS: [&str; 5] =
    ["core.repositoryformatversion", "core.filemode", "core.symlinks", "core.ignorecase", "core.precomposeunicode"];

/// Whether a directory is a repository's own, such as `.git` or a bare repository.
pub fn is_repository(directory: &Path) -> bool {
    directory.join("HEAD").is_file() && directory.join("objects").is_dir() && directory.join("refs").is_dir()
}

/// Whether a file in a repository's directory is one that git manages. `relative` is its path from that directory.
pub fn is_managed_file(relative: &Path) -> bool {
    let is_users_hook =
        relative.parent() == Some(Path::new("hooks")) && relative.extension() != Some("sample".as_ref());
    !is_users_hook && !relative.starts_with("lfs") && !relative.starts_with("annex")
}

/// The name of the object in which git stores a file with this content.
pub fn blob_name(content: &[u8]) -> String {
    let hash = Sha1::new().chain_update(format!("blob {}\0", content.len())).chain_update(content).finalize();
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The name of one thing that a git repository records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum GitEntryName {
    Ref(String),
    IndexedFile(String),
    /// A file of the latest stash.
    StashedFile(String),
    Setting(String),
}

impl std::fmt::Display for GitEntryName {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Ref(name) => write!(output, "{name}"),
            Self::IndexedFile(path) => write!(output, "{path} in the index"),
            Self::StashedFile(path) => write!(output, "{path} in the stash"),
            Self::Setting(key) => write!(output, "the setting {key}"),
        }
    }
}

/// The refs, index entries and settings of a git repository in which `git fsck` finds nothing wrong.
#[derive(Debug, Default, PartialEq)]
pub struct GitRepositoryContent {
    /// The values under each name. A setting may have several, and so has a file with a merge conflict.
    entries: BTreeMap<GitEntryName, Vec<String>>,
}

impl GitRepositoryContent {
    /// Reads the repository in `directory` of a copy of a run's files. The inner error says why git cannot read it.
    pub fn read(
        launcher: &ProgramLauncher,
        scratch: &SandboxedRunFiles,
        directory: &Path,
        timeout: Duration,
    ) -> Result<Result<Self, String>> {
        let command = SandboxedShellCommand {
            script: LIST_CONTENT,
            arguments: &[directory],
            exposed_paths: &[],
            reads_run_stdout: false,
            timeout,
        };
        let output = command.run(launcher, scratch)?;
        Ok(match output.status {
            None => Err(format!("git did not read it within {timeout:?}")),
            Some(status) if !status.success() => Err(format!("git cannot read all of it{}", output.last_message)),
            Some(_) => Ok(Self::parse(&String::from_utf8_lossy(&fs::read(proc_fd_path(&output.stdout))?))),
        })
    }

    fn parse(listing: &str) -> Self {
        let mut content = Self::default();
        let mut lines = listing.lines();
        let mut read_section = |next_heading: &str, entry_name: fn(String) -> GitEntryName| {
            let section = lines.by_ref().take_while(|&line| line != next_heading);
            for (value, name) in section.filter_map(|line| line.split_once('\t')) {
                content.add(entry_name(name.into()), value);
            }
        };
        read_section("[stash]", GitEntryName::Ref);
        read_section("[index]", GitEntryName::StashedFile);
        read_section("[config]", GitEntryName::IndexedFile);
        content.entries.remove(&GitEntryName::Ref("refs/stash".into()));
        for (key, value) in lines.map(|line| line.split_once('=').unwrap_or((line, ""))) {
            if !PROBED_SETTINGS.contains(&key) {
                content.add(GitEntryName::Setting(key.into()), value);
            }
        }
        content
    }

    fn add(&mut self, name: GitEntryName, value: &str) {
        self.entries.entry(name).or_default().push(value.into());
    }

    /// Whether the index or the latest stash has `content` for the file at `relative` in the working tree, so that git
    /// can restore it.
    pub fn can_restore(&self, relative: &Path, content: &[u8]) -> bool {
        let object = blob_name(content);
        let names =
            [GitEntryName::IndexedFile, GitEntryName::StashedFile].map(|name| name(relative.to_string_lossy().into()));
        names.iter().filter_map(|name| self.entries.get(name)).flatten().any(|value| value.contains(&object))
    }

    /// Compares the content after a faulted run with the content before and after the golden run. Git changes one ref
    /// at a time, so a repository in which only some have changed is in a normal state.
    pub fn assess(&self, old: &Self, new: &Self) -> DataStoreAssessment {
        let differing: Vec<_> = (new.entries.keys().chain(self.entries.keys()))
            .filter(|name| self.entries.get(name) != new.entries.get(name))
            .collect();
        // A command such as `git rebase` moves `HEAD` and changes the index on its way, and may stop there.
        let is_lost = |name: &&&GitEntryName| match (old.entries.get(name), new.entries.get(name)) {
            (Some(_), Some(_)) if !self.entries.contains_key(name) => true,
            (Some(old), Some(new)) => old == new && matches!(name, GitEntryName::Ref(name) if name != "HEAD"),
            (None, Some(commit)) if matches!(name, GitEntryName::Ref(_)) && !self.entries.contains_key(name) => {
                // The ref is being renamed, and has neither name.
                old.entries.iter().any(|(old_name, value)| {
                    value == commit && !new.entries.contains_key(old_name) && !self.entries.contains_key(old_name)
                })
            }
            _ => false,
        };
        let lost = differing.iter().find(is_lost);
        let Some(&name) = lost.or(differing.first()) else { return DataStoreAssessment::EXPECTED };
        let description = match (self.entries.get(name), new.entries.get(name)) {
            (Some(actual), Some(new)) => format!("has {name} as {}, not {}", actual.join(", "), new.join(", ")),
            (Some(_), None) => format!("should not have {name}"),
            (None, _) => format!("lacks {name}"),
        };
        let condition = if lost.is_some() { DataStoreCondition::Destroyed } else { DataStoreCondition::Recoverable };
        DataStoreAssessment::new(condition, description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use DataStoreCondition::*;

    fn with_refs(refs: &[(&str, &str)]) -> GitRepositoryContent {
        let lines: String = refs.iter().map(|(name, value)| format!("{value}\trefs/heads/{name}\n")).collect();
        GitRepositoryContent::parse(&lines)
    }

    #[test]
    fn refs_may_lag_but_none_may_be_lost() {
        let old = with_refs(&[("main", "1"), ("side", "2")]);
        let new = with_refs(&[("main", "3"), ("side", "2"), ("added", "4")]);
        let condition = |refs| with_refs(refs).assess(&old, &new).condition;
        assert_eq!(condition(&[("main", "3"), ("side", "2"), ("added", "4")]), Expected);
        assert_eq!(condition(&[("main", "1"), ("side", "2"), ("added", "4")]), Recoverable);
        assert_eq!(condition(&[("main", "3"), ("added", "4")]), Destroyed);
        assert_eq!(condition(&[("main", "3"), ("side", "1"), ("added", "4")]), Destroyed);
    }

    #[test]
    fn a_file_can_be_restored_only_if_the_index_has_its_content() {
        let listing = "[stash]\n[index]\n100644 ce013625030ba8dba906f756967f9e9ca394464a 0\tdocs/a\n[config]\ncore.filemode=true\n";
        let content = GitRepositoryContent::parse(listing);
        assert_eq!(content.entries.len(), 1);
        assert!(content.can_restore(Path::new("docs/a"), b"hello\n"));
        assert!(!content.can_restore(Path::new("docs/a"), b"edited\n"));
    }
}
