//! Experiment files: read, checked, and resolved into their variants before anything starts.

mod checks;
mod existing;
pub mod fault;
pub mod hosts;
mod outside;
mod source;
pub mod types;
pub mod values;

pub use checks::{Checker, Verdict};
pub use outside::HOW_TO_PREPARE;
pub use source::advice;

use crate::layout::Layout;
use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use results::{DEFAULT_VARIANT, Rehearsal};
use serde::Deserialize;
use source::{Mistake, Source};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use types::{Experiment, VariantTable};
use values::Scalar;

pub const MOST_MIB: u64 = 1;
const MOST_VARIANTS: usize = 1000;
const TOOL: &str = "FAULTLOAD";

pub struct ExperimentFile {
    source: Source,
    /// The whole path of the one that it is in.
    pub directory: PathBuf,
    /// Its `name`, or else that of the file or of its directory.
    pub name: String,
    /// At least one.
    pub variants: Vec<Variant>,
}

/// The experiment as it is with one set of variables.
#[derive(Clone)]
pub struct Variant {
    pub name: String,
    pub vars: BTreeMap<String, String>,
    pub expect: Vec<String>,
    pub(crate) experiment: Experiment,
    pub(crate) layout: Layout,
}

/// What has to be known before the rest can be read.
#[derive(Deserialize)]
struct Variables {
    #[serde(default)]
    vars: IndexMap<String, Scalar>,
    #[serde(default)]
    variants: IndexMap<String, VariantTable>,
}

/// A JSON Schema, for editors.
pub fn schema() -> serde_json::Value {
    schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Experiment>().to_value()
}

/// `*` in the pattern stands for any letters.
pub(crate) fn fits(pattern: &str, name: &str) -> bool {
    regex::Regex::new(&format!("^{}$", regex::escape(pattern).replace(r"\*", ".*"))).is_ok_and(|it| it.is_match(name))
}

impl fault::Fault {
    pub(crate) fn is_in(&self, variant: &str) -> bool {
        self.variants.is_empty() || self.variants.iter().any(|pattern| fits(pattern, variant))
    }
}

impl Experiment {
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
fn tool_for(source: &Source) -> Result<Option<(String, String)>> {
    let tool = source.text.contains(TOOL).then(std::env::current_exe).transpose()?;
    Ok(tool.map(|path| (TOOL.to_owned(), path.display().to_string())))
}

impl ExperimentFile {
    /// `settings` go before the variables of the file and of its variants.
    pub fn load(path: &Path, settings: &[(String, String)]) -> Result<Self> {
        let path = if path.is_dir() { path.join("experiment.toml") } else { path.into() };
        let text = input::read_text(&path, MOST_MIB).with_context(|| format!("cannot read {}", path.display()))?;
        Self::of_text(path, &text, settings)
    }

    /// As if the file at `path` held this text.
    pub fn of_text(path: PathBuf, text: &str, settings: &[(String, String)]) -> Result<Self> {
        let directory = std::path::absolute(&path)?.parent().context("the file has no directory")?.canonicalize()?;
        let source = Source::new(path, text.replace("\r\n", "\n"));
        let Variables { vars, mut variants } = source.read(&BTreeMap::new())?;
        checks::at_most(MOST_VARIANTS, "variants", variants.len()).map_err(|mistake| source.explain(mistake))?;
        if variants.is_empty() {
            variants.insert(DEFAULT_VARIANT.into(), VariantTable { vars: IndexMap::new(), expect: None });
        }
        let declared =
            || variants.values().flat_map(|variant| &variant.vars).chain(&vars).map(|(name, _)| name.clone());
        // A variable that the file does not mention may still be one that a script reads.
        for (name, _) in settings
            .iter()
            .filter(|(name, _)| !declared().any(|known| known == *name) && !source.text.contains(&format!("${name}")))
        {
            if let Some(advice) = input::suggest(name, declared()) {
                bail!("--set: {} has no variable {name}; {advice}", source.path.display());
            }
        }
        let tool = tool_for(&source)?;
        let resolve = |(name, table): (&String, &VariantTable)| {
            let own = vars.iter().chain(&table.vars).map(|(name, value)| (name.clone(), value.to_string()));
            Variant::resolve(
                &source,
                &directory,
                name,
                tool.clone().into_iter().chain(own).chain(settings.iter().cloned()).collect(),
            )
        };
        let variants = variants.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        let stem = source.path.file_stem().filter(|stem| *stem != "experiment").or(directory.file_name());
        let name = variants[0].experiment.name.clone().unwrap_or(stem.unwrap_or_default().to_string_lossy().into());
        Ok(Self { source, directory, name, variants })
    }

    /// As an agent has it, with just the variant that is being run.
    pub(crate) fn of_part(part: &crate::remote::Part) -> Result<Self> {
        let (source, directory) = (Source::new(part.path.clone(), part.text.clone()), part.directory.clone());
        let fix = "share it, or copy it to the same path";
        ensure!(
            directory.is_dir() || !part.text.contains("EXPERIMENT_DIR"),
            "there is no {}; {fix}",
            directory.display()
        );
        let vars = tool_for(&source)?.into_iter().chain(part.vars.clone()).collect();
        let variants = vec![Variant::resolve(&source, &directory, &part.variant, vars)?];
        Ok(Self { source, directory, name: "the experiment".into(), variants })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.source.path
    }

    pub fn is_at(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.source.path.canonicalize().is_ok_and(|own| own == path))
    }

    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// Keeps the variants that any of the patterns fits.
    pub fn keep_variants(&mut self, patterns: &[String]) -> Result<()> {
        let names = self.variants.iter().map(|variant| &*variant.name);
        if let Some(other) = patterns.iter().find(|pattern| !names.clone().any(|name| fits(pattern, name))) {
            bail!("--variant: there is no {other}; {}", advice(other, names));
        }
        self.variants.retain(|variant| patterns.is_empty() || patterns.iter().any(|it| fits(it, &variant.name)));
        Ok(())
    }

    /// Those that its `needs` name.
    pub fn packages(&self) -> Vec<&str> {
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
    pub fn read_as<T: serde::de::DeserializeOwned>(&self, variant: &Variant) -> Result<T> {
        self.source.read(&variant.vars)
    }

    /// An error that names the line of a key, such as `program/model`.
    pub fn mistake(&self, key: &str, message: String) -> anyhow::Error {
        self.source.explain(Mistake { key: key.into(), message })
    }
}

impl Variant {
    fn resolve(source: &Source, directory: &Path, name: &str, vars: BTreeMap<String, String>) -> Result<Self> {
        let mut experiment: Experiment = source.read(&vars)?;
        let own = experiment.variants.get(name).and_then(|variant| variant.expect.clone());
        let key = if own.is_some() { format!("variants/{name}/expect") } else { "expect".into() };
        let expect = own.unwrap_or(experiment.expect.clone()).0;
        existing::add_groups(&mut experiment, directory, &vars, source).map_err(|mistake| source.explain(mistake))?;
        checks::outline(&experiment, &vars, source).map_err(|mistake| source.explain(mistake))?;
        let (sensors, measures) = (experiment.sensor_names(), experiment.measure_names());
        let rehearsal = if experiment.campaign_table().is_some() {
            Rehearsal::of_campaign()
        } else {
            Rehearsal::of_service(&sensors, &measures)
        }?;
        let layout = Layout::of(&experiment);
        let checker = Checker { source, experiment: &experiment, layout: &layout, variant: name, rehearsal };
        checker.all(&key, &expect).map_err(|mistake| source.explain(mistake))?;
        experiment.faults.iter_mut().enumerate().for_each(|(index, fault)| fault.position = Some(index));
        experiment.faults.retain(|fault| fault.is_in(name));
        for fault in &experiment.faults {
            let is_absent = |other: &&String| !experiment.faults.iter().any(|it| it.name.as_ref() == Some(other));
            if let Some(other) = fault.after.iter().chain(&fault.on_fault).find(is_absent) {
                let (key, message) = (
                    format!("faults/{}", fault.position.unwrap_or(0)),
                    format!("the variant {name} has this fault, and not {other} which it waits for"),
                );
                return Err(source.explain(Mistake { key, message }));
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
        values::or_millis(self.experiment.duration, 0)
    }

    pub fn node_count(&self) -> usize {
        self.layout.nodes().len()
    }
}
