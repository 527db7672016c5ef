//! Loads an experiment file, and resolves each of its variants.

use super::config::VariantConfig;
use super::variant::ExperimentVariant;
use super::{environment, redaction};
use anyhow::{Context, Result, bail, ensure};
use faults::matches_wildcard;
use indexmap::IndexMap;
use results::DEFAULT_VARIANT;
use secrets::SecretRedactor;
use serde::{Deserialize, Serialize};
use spec::values::ScalarValue;
use spec::{ConfigKeyValidationError, ExperimentFileError, ExperimentSource, suggest_name};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The size limit of an experiment file.
pub const MAX_FILE_MIB: u64 = 1;
const MAX_VARIANTS: usize = 1000;
/// The variable that holds the path of this executable, which contains the standard benchmarks' programs.
const EXECUTABLE_VAR: &str = "FAULTLOAD";

/// What an experiment file is read for. Only a file that is to be run needs a `duration`.
#[derive(Clone, Copy, PartialEq)]
pub enum ExperimentPurpose {
    Run,
    Search,
    /// A search if the file has a `[search]` table, and otherwise a run.
    Either,
}

/// An experiment file that has been read, with each of its variants checked.
pub struct ExperimentFile {
    pub source: ExperimentSource,
    /// The absolute path of the file's `directory`, which by default is the one that holds the file.
    pub directory: PathBuf,
    /// The experiment's `name`, or else the name of the file or of its directory.
    pub name: String,
    /// The file's variants. A file that declares none has one default variant.
    pub variants: Vec<ExperimentVariant>,
    /// Replaces the passwords and tokens that any variant has been given.
    pub redactor: SecretRedactor,
}

/// All that another machine needs to resolve one variant of an experiment file for itself.
#[derive(Serialize, Deserialize)]
pub struct PortableExperimentVariant {
    path: PathBuf,
    text: String,
    directory: PathBuf,
    name: String,
    /// The values of the experiment file's variables, without the path of faultload, which each agent fills in itself.
    vars: BTreeMap<String, String>,
    inherited_vars: BTreeMap<String, String>,
}

/// The tables of an experiment file that declare variables. They are read first, to be expanded in the rest.
#[derive(Deserialize)]
struct ExperimentVariableTables {
    #[serde(default)]
    vars: IndexMap<String, ScalarValue>,
    #[serde(default)]
    variants: IndexMap<String, VariantConfig>,
}

/// The key of an experiment file that is read before any other, since paths and variables depend on it.
#[derive(Deserialize)]
struct ExperimentDirectoryKey {
    directory: Option<String>,
}

/// Finds the directory that the file's `directory` names, or else returns the one that holds the file.
fn named_directory(source: &ExperimentSource, own: &Path) -> Result<PathBuf> {
    // A file that cannot be read is reported later, with its secrets taken out of the message.
    let Ok(ExperimentDirectoryKey { directory: Some(path) }) = source.deserialize(&BTreeMap::new()) else {
        return Ok(own.into());
    };
    own.join(&path).canonicalize().ok().filter(|found| found.is_dir()).ok_or_else(|| {
        let message = format!("there is no directory {path}; give the one that has the experiment's own files");
        source.locate_error(ConfigKeyValidationError { key: "directory".into(), message })
    })
}

impl ExperimentVariableTables {
    /// Fails for a `--set` whose name is near that of a declared variable, and is not used in the file. Any other
    /// unknown name is allowed, since a script may read it.
    fn reject_misspelt_settings(&self, settings: &[(String, String)], source: &ExperimentSource) -> Result<()> {
        let declared = || self.variants.values().flat_map(|variant| variant.vars.keys()).chain(self.vars.keys());
        for (name, _) in settings {
            let is_known = declared().any(|known| known == name) || source.text.contains(&format!("${name}"));
            if !is_known && let Some(suggestion) = input::did_you_mean(name, declared().cloned()) {
                bail!("--set: {} has no variable {name}; {suggestion}", source.path.display());
            }
        }
        Ok(())
    }
}

/// The variables that faultload itself defines, as far as the file mentions them.
fn built_in_vars(source: &ExperimentSource) -> Result<BTreeMap<String, String>> {
    let mut vars = BTreeMap::new();
    if source.text.contains(EXECUTABLE_VAR) {
        vars.insert(EXECUTABLE_VAR.to_owned(), std::env::current_exe()?.display().to_string());
    }
    Ok(vars)
}

impl ExperimentFile {
    /// Reads a file, or the `experiment.toml` of a directory. The `settings` override the variables of the file and of
    /// its variants.
    pub fn load(path: &Path, settings: &[(String, String)], purpose: ExperimentPurpose) -> Result<Self> {
        let path = if path.is_dir() { path.join("experiment.toml") } else { path.into() };
        let text = input::read_text(&path, MAX_FILE_MIB).with_context(|| format!("cannot read {}", path.display()))?;
        Self::from_text(path, &text, settings, purpose)
    }

    /// Reads an experiment as if the file at `path` held this text.
    pub fn from_text(
        path: PathBuf,
        text: &str,
        settings: &[(String, String)],
        purpose: ExperimentPurpose,
    ) -> Result<Self> {
        let own_directory =
            std::path::absolute(&path)?.parent().context("the file has no directory")?.canonicalize()?;
        let mut source = ExperimentSource::new(path, text.replace("\r\n", "\n"));
        let directory = named_directory(&source, &own_directory)?;
        let secrets = redaction::written_secrets(&source, settings);
        let mut variants =
            Self::resolve_variants(&mut source, &directory, settings, purpose).map_err(|mut error| {
                if let Some(ExperimentFileError { message, .. }) = error.downcast_mut() {
                    secrets.clone().into_redactor().redact_in_place(message);
                }
                error
            })?;
        let redactor = redaction::redact_variants(secrets, &source, &mut variants);
        let stem = source.path.file_stem().filter(|stem| *stem != "experiment").or(own_directory.file_name());
        let name = variants[0].experiment.name.clone().unwrap_or(stem.unwrap_or_default().to_string_lossy().into());
        Ok(Self { source, directory, name, variants, redactor })
    }

    fn resolve_variants(
        source: &mut ExperimentSource,
        directory: &Path,
        settings: &[(String, String)],
        purpose: ExperimentPurpose,
    ) -> Result<Vec<ExperimentVariant>> {
        let mut tables: ExperimentVariableTables = source.deserialize(&BTreeMap::new())?;
        spec::require_at_most(MAX_VARIANTS, "variants", tables.variants.len())
            .map_err(|error| source.locate_error(error))?;
        if tables.variants.is_empty() {
            tables.variants.insert(DEFAULT_VARIANT.into(), VariantConfig::default());
        }
        tables.reject_misspelt_settings(settings, source)?;
        let built_in = built_in_vars(source)?;
        let is_set = |name: &str| built_in.contains_key(name) || settings.iter().any(|(set, _)| set == name);
        let is_in_a_variant = |name: &str| tables.variants.values().any(|variant| variant.vars.contains_key(name));
        environment::inherit_variables(source, directory, |name| {
            is_set(name) || tables.vars.contains_key(name) || is_in_a_variant(name)
        })?;
        let mut variants = Vec::new();
        for (name, variant) in &tables.variants {
            let mut written = built_in.clone();
            written
                .extend(tables.vars.iter().chain(&variant.vars).map(|(name, value)| (name.clone(), value.to_string())));
            written.extend(settings.iter().cloned());
            let mut vars = written.clone();
            for (name, value) in vars.iter_mut().filter(|(name, value)| value.contains('$') && !is_set(name)) {
                *value = environment::expand_declared_value(name, &written, directory)
                    .map_err(|error| source.locate_error(error))?;
            }
            variants.push(ExperimentVariant::resolve(source, directory, name, vars, purpose)?);
        }
        Ok(variants)
    }

    /// Packs one of the file's variants for a remote agent.
    pub(crate) fn to_portable(&self, variant: &ExperimentVariant) -> PortableExperimentVariant {
        let is_own_path = |value: &str| std::env::current_exe().is_ok_and(|own| own.as_os_str() == value);
        let mut vars = variant.vars.clone();
        vars.retain(|name, value| name != EXECUTABLE_VAR || !is_own_path(value));
        PortableExperimentVariant {
            path: self.source.path.clone(),
            text: self.source.text.clone(),
            directory: self.directory.clone(),
            name: variant.name.clone(),
            vars,
            inherited_vars: self.source.inherited_vars.clone(),
        }
    }

    /// Rebuilds the file on a remote agent's machine, with just the variant that is being run.
    pub(crate) fn from_portable(portable: PortableExperimentVariant) -> Result<Self> {
        let PortableExperimentVariant { path, text, directory, name, vars: given_vars, inherited_vars } = portable;
        ensure!(
            directory.is_dir() || !text.contains("EXPERIMENT_DIR"),
            "there is no {}; share it, or copy it to the same path",
            directory.display()
        );
        let mut source = ExperimentSource::new(path, text);
        source.inherited_vars = inherited_vars;
        let mut vars = built_in_vars(&source)?;
        vars.extend(given_vars);
        let mut variants = vec![ExperimentVariant::resolve(&source, &directory, &name, vars, ExperimentPurpose::Run)?];
        let redactor = redaction::redact_variants(redaction::written_secrets(&source, &[]), &source, &mut variants);
        Ok(Self { source, directory, name: "the experiment".into(), variants, redactor })
    }

    /// Whether `path` leads to this experiment file.
    pub fn is_same_file(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.source.path.canonicalize().is_ok_and(|own| own == path))
    }

    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// Keeps the variants whose name matches any of the patterns, or all if there is no pattern. Fails for a pattern
    /// that matches none.
    pub fn retain_variants(&mut self, patterns: &[String]) -> Result<()> {
        let names = self.variants.iter().map(|variant| &*variant.name);
        for pattern in patterns {
            if !names.clone().any(|name| matches_wildcard(pattern, name)) {
                bail!("--variant: there is no {pattern}; {}", suggest_name(pattern, names));
            }
        }
        if !patterns.is_empty() {
            self.variants.retain(|variant| patterns.iter().any(|pattern| matches_wildcard(pattern, &variant.name)));
        }
        Ok(())
    }

    /// The Debian packages that the experiment `needs`, in alphabetical order.
    pub fn required_packages(&self) -> Vec<&str> {
        self.packages_where(|_| true)
    }

    /// The Debian packages that the experiment `needs` and this machine lacks, in alphabetical order.
    pub fn missing_packages(&self) -> Vec<&str> {
        let is_installed = |file: &str| which::which(file).is_ok() || Path::new("/usr/sbin").join(file).exists();
        self.packages_where(|file| !file.is_empty() && !is_installed(file))
    }

    /// The packages in `needs` whose tell-tale program or file passes a test.
    fn packages_where(&self, test: impl Fn(&str) -> bool) -> Vec<&str> {
        let needs = self.variants.iter().flat_map(|variant| &variant.experiment.needs);
        let packages: BTreeSet<_> = needs.filter(|(_, file)| test(file)).map(|(package, _)| package.as_str()).collect();
        packages.into_iter().collect()
    }

    /// Builds an error that names the line of a key, such as `program/model`.
    pub fn error_at_key(&self, key: &str, message: String) -> anyhow::Error {
        self.source.locate_error(ConfigKeyValidationError { key: key.into(), message })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads an experiment in which fault N is on line N + 2, and comes after the fault `predecessors[N]`.
    fn read_chain(predecessors: &[Option<usize>]) -> Result<ExperimentFile> {
        let mut text = String::from("faults = [\n");
        for (index, predecessor) in predecessors.iter().enumerate() {
            let after = predecessor.map(|other| format!(", after = 'f{other}'")).unwrap_or_default();
            text += &format!("{{ kind = 'pause', target = 'web', name = 'f{index}'{after} }},\n");
        }
        text += "]\nduration = '1s'\nnodes.web.command = 'true'\n";
        ExperimentFile::from_text("x.toml".into(), &text, &[], ExperimentPurpose::Run)
    }

    #[test]
    fn faults_may_wait_in_any_order_and_a_cycle_is_blamed_on_its_first_fault() {
        read_chain(&[None, Some(0), Some(3), Some(1)]).unwrap();
        for (predecessors, blamed) in [
            (&[Some(0)][..], 0),
            (&[None, Some(3), Some(1), Some(2)], 1),
            (&[Some(2), Some(2), Some(3), Some(1)], 1),
            (&[Some(1), Some(2), Some(1)], 1),
        ] {
            let error: ExperimentFileError = read_chain(predecessors).err().unwrap().downcast().unwrap();
            assert_eq!((error.line, &*error.message), (blamed + 2, "this fault would wait for itself"));
        }
    }
}
