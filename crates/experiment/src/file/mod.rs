//! Experiment files: read, checked, and resolved into their variants before anything starts.

mod api_fault;
mod external;
pub mod fault;
pub mod hosts;
pub mod types;
mod validation;

pub use api_fault::PROVISIONING_HINT;
pub use spec::suggest_name;
pub use validation::Validator;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use results::{DEFAULT_VARIANT, SqlValidator};
use serde::Deserialize;
use spec::layout::HostLayout;
use spec::values::ScalarValue;
use spec::{ExperimentSource, ValidationError};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use types::{ExperimentConfig, VariantConfig};

pub const MAX_FILE_MIB: u64 = 1;
const MAX_VARIANTS: usize = 1000;
const EXECUTABLE_VAR: &str = "FAULTLOAD";

pub struct ExperimentFile {
    pub source: ExperimentSource,
    /// The whole path of the one that it is in.
    pub directory: PathBuf,
    /// Its `name`, or else that of the file or of its directory.
    pub name: String,
    /// At least one.
    pub variants: Vec<ExperimentVariant>,
}

/// The experiment as it is with one set of variables.
#[derive(Clone)]
pub struct ExperimentVariant {
    pub name: String,
    pub vars: BTreeMap<String, String>,
    pub expect: Vec<String>,
    pub(crate) experiment: ExperimentConfig,
    pub(crate) layout: HostLayout,
}

/// What has to be known before the rest can be read.
#[derive(Deserialize)]
struct VariableTables {
    #[serde(default)]
    vars: IndexMap<String, ScalarValue>,
    #[serde(default)]
    variants: IndexMap<String, VariantConfig>,
}

/// A JSON Schema, for editors.
pub fn schema() -> serde_json::Value {
    schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<ExperimentConfig>().to_value()
}

/// `*` in the pattern stands for any letters.
pub(crate) fn matches_wildcard(pattern: &str, name: &str) -> bool {
    regex::Regex::new(&format!("^{}$", regex::escape(pattern).replace(r"\*", ".*"))).is_ok_and(|it| it.is_match(name))
}

impl fault::Fault {
    pub(crate) fn is_in(&self, variant: &str) -> bool {
        self.variants.is_empty() || self.variants.iter().any(|pattern| matches_wildcard(pattern, variant))
    }
}

impl ExperimentConfig {
    fn read(source: &ExperimentSource, vars: &BTreeMap<String, String>) -> Result<Self, spec::ConfigError> {
        let mut root = source.root_table(vars)?;
        let workload = root.remove_table("workload")?.map(workload::Workload::from_table).transpose()?;
        Ok(Self { workload, ..root.deserialize()? })
    }

    fn layout(&self) -> HostLayout {
        let topology = self.network.as_ref().and_then(|network| network.transit_stub.as_ref());
        let stubs = topology.map(network::stub_names).unwrap_or_default();
        let workload =
            self.workload.as_ref().map(|workload| spec::layout::WorkloadHost { site: workload.site() });
        HostLayout::new(&self.nodes, workload, &stubs)
    }

    /// The name of the table that has its campaign, if it is one.
    fn campaign_table(&self) -> Option<&'static str> {
        self.program.as_ref().map(|_| "program").or(self.machine.as_ref().map(|_| "machine"))
    }

    pub(crate) fn sensor_names(&self) -> Vec<&str> {
        self.sensors.keys().map(String::as_str).collect()
    }

    pub(crate) fn measure_names(&self) -> Vec<&str> {
        self.measures.keys().map(String::as_str).collect()
    }
}

/// The standard benchmarks' programs are inside this one, wherever it is.
fn executable_var(source: &ExperimentSource) -> Result<Option<(String, String)>> {
    let executable = source.text.contains(EXECUTABLE_VAR).then(std::env::current_exe).transpose()?;
    Ok(executable.map(|path| (EXECUTABLE_VAR.to_owned(), path.display().to_string())))
}

impl ExperimentFile {
    /// `settings` go before the variables of the file and of its variants.
    pub fn load(path: &Path, settings: &[(String, String)]) -> Result<Self> {
        let path = if path.is_dir() { path.join("experiment.toml") } else { path.into() };
        let text = input::read_text(&path, MAX_FILE_MIB).with_context(|| format!("cannot read {}", path.display()))?;
        Self::from_text(path, &text, settings)
    }

    /// As if the file at `path` held this text.
    pub fn from_text(path: PathBuf, text: &str, settings: &[(String, String)]) -> Result<Self> {
        let directory = std::path::absolute(&path)?.parent().context("the file has no directory")?.canonicalize()?;
        let source = ExperimentSource::new(path, text.replace("\r\n", "\n"));
        let VariableTables { vars, mut variants } = source.deserialize(&BTreeMap::new())?;
        spec::require_at_most(MAX_VARIANTS, "variants", variants.len()).map_err(|error| source.locate_error(error))?;
        if variants.is_empty() {
            variants.insert(DEFAULT_VARIANT.into(), VariantConfig { vars: IndexMap::new(), expect: None });
        }
        let declared =
            || variants.values().flat_map(|variant| &variant.vars).chain(&vars).map(|(name, _)| name.clone());
        // A variable that the file does not mention may still be one that a script reads.
        for (name, _) in settings
            .iter()
            .filter(|(name, _)| !declared().any(|known| known == *name) && !source.text.contains(&format!("${name}")))
        {
            if let Some(advice) = input::did_you_mean(name, declared()) {
                bail!("--set: {} has no variable {name}; {advice}", source.path.display());
            }
        }
        let executable = executable_var(&source)?;
        let resolve = |(name, table): (&String, &VariantConfig)| {
            let own = vars.iter().chain(&table.vars).map(|(name, value)| (name.clone(), value.to_string()));
            ExperimentVariant::resolve(
                &source,
                &directory,
                name,
                executable.clone().into_iter().chain(own).chain(settings.iter().cloned()).collect(),
            )
        };
        let variants = variants.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        let stem = source.path.file_stem().filter(|stem| *stem != "experiment").or(directory.file_name());
        let name = variants[0].experiment.name.clone().unwrap_or(stem.unwrap_or_default().to_string_lossy().into());
        Ok(Self { source, directory, name, variants })
    }

    /// As an agent has it, with just the variant that is being run.
    pub(crate) fn from_assignment(assignment: &crate::remote::AgentAssignment) -> Result<Self> {
        let (source, directory) =
            (ExperimentSource::new(assignment.path.clone(), assignment.text.clone()), assignment.directory.clone());
        let fix = "share it, or copy it to the same path";
        ensure!(
            directory.is_dir() || !assignment.text.contains("EXPERIMENT_DIR"),
            "there is no {}; {fix}",
            directory.display()
        );
        let vars = executable_var(&source)?.into_iter().chain(assignment.vars.clone()).collect();
        let variants = vec![ExperimentVariant::resolve(&source, &directory, &assignment.variant, vars)?];
        Ok(Self { source, directory, name: "the experiment".into(), variants })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.source.path
    }

    pub fn is_same_file(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.source.path.canonicalize().is_ok_and(|own| own == path))
    }

    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// Keeps the variants that any of the patterns fits.
    pub fn retain_variants(&mut self, patterns: &[String]) -> Result<()> {
        let names = self.variants.iter().map(|variant| &*variant.name);
        if let Some(other) = patterns.iter().find(|pattern| !names.clone().any(|name| matches_wildcard(pattern, name)))
        {
            bail!("--variant: there is no {other}; {}", suggest_name(other, names));
        }
        self.variants
            .retain(|variant| patterns.is_empty() || patterns.iter().any(|it| matches_wildcard(it, &variant.name)));
        Ok(())
    }

    /// Those that its `needs` name.
    pub fn required_packages(&self) -> Vec<&str> {
        let needs = self.variants.iter().flat_map(|variant| variant.experiment.needs.keys());
        Vec::from_iter(needs.map(String::as_str).collect::<std::collections::BTreeSet<_>>())
    }

    /// Those that its `needs` name and this machine lacks.
    pub fn missing_packages(&self) -> Vec<&str> {
        let is_there = |it: &str| which::which(it).is_ok() || Path::new("/usr/sbin").join(it).exists();
        let needs = self.variants.iter().flat_map(|variant| &variant.experiment.needs);
        let missing =
            needs.filter(|(_, sign)| !sign.is_empty() && !is_there(sign)).map(|(package, _)| package.as_str());
        Vec::from_iter(missing.collect::<std::collections::BTreeSet<_>>())
    }

    /// For tables whose keys are another crate's. A mistake names its line.
    pub fn deserialize_as<T: serde::de::DeserializeOwned>(&self, variant: &ExperimentVariant) -> Result<T> {
        self.source.deserialize(&variant.vars)
    }

    /// An error that names the line of a key, such as `program/model`.
    pub fn error_at_key(&self, key: &str, message: String) -> anyhow::Error {
        self.source.locate_error(ValidationError { key: key.into(), message })
    }
}

impl ExperimentVariant {
    fn resolve(
        source: &ExperimentSource,
        directory: &Path,
        name: &str,
        vars: BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut experiment = ExperimentConfig::read(source, &vars).map_err(|error| source.add_line(error))?;
        let own = experiment.variants.get(name).and_then(|variant| variant.expect.clone());
        let key = if own.is_some() { format!("variants/{name}/expect") } else { "expect".into() };
        let expect = own.unwrap_or(experiment.expect.clone()).0;
        external::add_external_groups(&mut experiment, directory, &vars, source)
            .map_err(|error| source.locate_error(error))?;
        validation::validate_structure(&experiment, &vars, source).map_err(|error| source.locate_error(error))?;
        let (sensors, measures) = (experiment.sensor_names(), experiment.measure_names());
        let sql_validator = if experiment.campaign_table().is_some() {
            SqlValidator::for_campaign()
        } else {
            SqlValidator::for_service(&sensors, &measures)
        }?;
        let layout = experiment.layout();
        let validator = Validator {
            experiment: &experiment,
            keys: spec::KeyValidator { source, layout: &layout, variant: name, sql_validator },
        };
        validator.validate_all(&key, &expect).map_err(|error| source.locate_error(error))?;
        experiment.faults.iter_mut().enumerate().for_each(|(index, fault)| fault.position = Some(index));
        experiment.faults.retain(|fault| fault.is_in(name));
        for fault in &experiment.faults {
            let is_absent = |other: &&String| !experiment.faults.iter().any(|it| it.name.as_ref() == Some(other));
            if let Some(other) = fault.after.iter().chain(&fault.on_fault).find(is_absent) {
                let (key, message) = (
                    format!("faults/{}", fault.position.unwrap_or(0)),
                    format!("the variant {name} has this fault, and not {other} which it waits for"),
                );
                return Err(source.locate_error(ValidationError { key, message }));
            }
        }
        Ok(Self { name: name.into(), vars, expect, experiment, layout })
    }

    /// The keys of `[program]`, if the file holds a campaign.
    pub fn program(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.experiment.program.as_ref()
    }

    /// Likewise those of `[machine]`.
    pub fn machine(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.experiment.machine.as_ref()
    }

    pub fn is_campaign(&self) -> bool {
        self.experiment.campaign_table().is_some()
    }

    pub fn seed(&self) -> Option<u64> {
        self.experiment.seed
    }

    pub fn duration(&self) -> std::time::Duration {
        spec::values::duration_or_millis(self.experiment.duration, 0)
    }

    pub fn node_count(&self) -> usize {
        self.layout.nodes().len()
    }
}
