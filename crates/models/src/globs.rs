//! Glob patterns for files, as `--ignore` and `--path` take them.

use crate::CliOptionError;
use anyhow::Result;
use globset::{GlobBuilder, GlobSet};
use std::path::{Path, PathBuf};

/// A set of glob patterns for files, with the working directory that relative patterns start at.
#[derive(Clone)]
pub struct PathGlobs {
    directory: PathBuf,
    set: GlobSet,
}

impl PathGlobs {
    /// Compiles the patterns of `option`, which error messages name. Relative patterns start at `directory`.
    pub fn new(option: &'static str, patterns: &[String], directory: &Path) -> Result<Self> {
        Ok(Self::compile(option, patterns, directory)?)
    }

    /// Compiles the patterns like [`new`](Self::new), but returns a typed error.
    pub(crate) fn compile(option: &'static str, patterns: &[String], directory: &Path) -> Result<Self, CliOptionError> {
        let invalid =
            |text: &str, error: globset::Error| CliOptionError::sentence(option, format!("{text}: {}", error.kind()));
        let glob = |text: &String| {
            let pattern = text.trim_start_matches("./").trim_end_matches('/');
            let built = GlobBuilder::new(pattern).literal_separator(true).build();
            built.map_err(|error| invalid(text, error))
        };
        let globs = patterns.iter().map(glob).collect::<Result<Vec<_>, _>>()?;
        let set = GlobSet::new(globs).map_err(|error| invalid(&patterns.join(","), error))?;
        Ok(Self { directory: directory.into(), set })
    }

    pub fn is_empty(&self) -> bool {
        self.set.is_empty()
    }

    /// Returns a path relative to the working directory if it lies below that directory, and otherwise unchanged.
    pub fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.directory).ok().filter(|rest| !rest.as_os_str().is_empty()).unwrap_or(path)
    }

    /// Whether a pattern matches the base name, the relative path or the absolute path of a file, or of a directory
    /// that contains it. The working directory and its ancestors never match.
    pub fn matches(&self, path: &Path) -> bool {
        path.ancestors().take_while(|ancestor| !self.directory.starts_with(ancestor)).any(|ancestor| {
            [ancestor, self.relative(ancestor), Path::new(ancestor.file_name().unwrap_or_default())]
                .iter()
                .any(|form| self.set.is_match(form))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_covers_what_is_below_it_but_never_the_working_directory() {
        let patterns = ["*.log", "./cache/", "tmp", "/tmp/*"].map(String::from);
        let globs = PathGlobs::new("--ignore", &patterns, Path::new("/tmp/job")).unwrap();
        for (path, matches) in
            [("/tmp/job/a/b.log", true), ("/tmp/job/cache/x/y", true), ("/tmp/other", true), ("/tmp/job/out", false)]
        {
            assert_eq!(globs.matches(Path::new(path)), matches, "{path}");
        }
    }
}
