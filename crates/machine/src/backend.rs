//! Implements the campaign framework's back end for a whole machine, and replays single faults.

use crate::injector::{MachineInjectionResult, MachineInjector, ProfiledMachine};
use crate::manifest::MachineManifest;
use crate::outcome::differences;
use crate::plan;
use crate::profile::MachineFaultTargets;
use crate::spec::MachineCampaignSpec;
use anyhow::{Context, Result, bail, ensure};
use campaign::{CampaignBackend, CampaignManifest, GoldenRunContext};
use results::{ReplayResult, ResultsFile};
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

/// The largest number of differing console lines that a replay lists.
const MAX_REPLAY_DIFFERENCES: usize = 1000;
/// The settings within a QEMU option that name a file for the guest, as in `-device loader,file=firmware.bin`.
const QEMU_FILE_SETTINGS: [&str; 8] =
    ["file", "file.filename", "filename", "romfile", "firmware", "kernel", "initrd", "dtb"];

/// The settings of a fault injection campaign on a QEMU guest or a hardware board.
#[derive(Clone)]
pub struct MachineCampaignBackend {
    pub spec: MachineCampaignSpec,
    /// The experiment's name, which default results files are called after.
    pub name: String,
}

/// A machine's golden run, with the hashes of the files that it was made from if the campaign is a shard.
pub struct MachineGoldenRun {
    machine: ProfiledMachine,
    input_hashes: BTreeMap<String, String>,
}

/// Lists the parts of one word of QEMU's command line that could name a file, starting with the whole word.
fn possible_file_names(word: &str) -> impl Iterator<Item = &str> {
    let settings = word.split(',').filter_map(|setting| setting.split_once('='));
    let values = settings.filter(|(key, _)| QEMU_FILE_SETTINGS.contains(key)).map(|(_, value)| value);
    std::iter::once(word).chain(values)
}

impl MachineCampaignBackend {
    /// Lists the names of the files that the machine may use. Some of the names belong to no file.
    fn possible_inputs(&self) -> impl Iterator<Item = PathBuf> {
        let config = &self.spec.config;
        let qemu_files = config.qemu.iter().flat_map(|word| possible_file_names(word)).map(PathBuf::from);
        qemu_files.chain(config.symbols.iter().map(PathBuf::from)).chain(config.disk.clone())
    }

    fn hash_inputs(&self) -> Result<BTreeMap<String, String>> {
        let mut hashes = BTreeMap::new();
        for name in self.possible_inputs() {
            let path = self.spec.directory.join(&name);
            if path.is_file() {
                let hash = File::open(&path).and_then(campaign::hash_file);
                let hash = hash.with_context(|| format!("cannot read {}", path.display()))?;
                hashes.insert(name.to_string_lossy().into_owned(), hash);
            }
        }
        Ok(hashes)
    }
}

impl CampaignBackend for MachineCampaignBackend {
    type Manifest = MachineManifest;
    type Resources = ();
    type GoldenRun = MachineGoldenRun;
    type Injector = MachineInjector;

    const OTHER_SETTINGS_MESSAGE: &str = "holds something else";
    const DURATION_INCLUDES_GOLDEN_RUN: bool = false;

    fn validate(&self, _is_sharded: bool) -> Result<()> {
        // The spec was validated when it was read, and every model of a machine can be sharded.
        Ok(())
    }

    fn results_name(&self) -> String {
        self.name.clone()
    }

    fn ensure_not_input(&self, out: &Path) -> Result<()> {
        let out = out.canonicalize()?;
        let is_out = |name: PathBuf| self.spec.directory.join(name).canonicalize().is_ok_and(|path| path == out);
        ensure!(!self.possible_inputs().any(is_out), "--out: the machine uses that file; choose another name");
        Ok(())
    }

    fn has_same_settings(&self, manifest: &MachineManifest) -> bool {
        manifest.spec == self.spec
    }

    fn acquire_resources(&self) -> Result<()> {
        Ok(())
    }

    fn make_golden_run(&self, (): (), context: GoldenRunContext) -> Result<MachineGoldenRun> {
        // A disk image can be large, so it is hashed only when a merge will need the hash.
        let input_hashes = if context.is_shard { self.hash_inputs()? } else { BTreeMap::new() };
        Ok(MachineGoldenRun { machine: ProfiledMachine::new(&self.spec)?, input_hashes })
    }

    fn resume_conflict(&self, golden_run: &mut MachineGoldenRun, manifest: &MachineManifest) -> Option<String> {
        if manifest.golden_output != golden_run.machine.golden.output {
            Some("is of a machine that printed something else".into())
        } else if !golden_run.input_hashes.is_empty() && manifest.input_hashes != golden_run.input_hashes {
            Some("is of a machine that was made from other files".into())
        } else {
            None
        }
    }

    fn plan(&self, MachineGoldenRun { machine, input_hashes }: &MachineGoldenRun) -> Result<MachineManifest> {
        let targets = MachineFaultTargets::discover(&machine.target, &machine.judge)?;
        Ok(MachineManifest {
            spec: self.spec.clone(),
            golden_output: machine.golden.output.clone(),
            golden_time: machine.golden.shortest_time,
            input_hashes: input_hashes.clone(),
            faults: plan::draw_faults(&self.spec.config, self.spec.seed, &machine.golden, &targets)?,
        })
    }

    fn injector(golden_run: MachineGoldenRun, manifest: MachineManifest) -> Result<MachineInjector> {
        Ok(MachineInjector { machine: golden_run.machine, faults: manifest.faults })
    }
}

/// Injects one fault of the selected variant again. `number` counts from 1 within that variant.
pub fn replay(file: &ResultsFile, number: u64) -> Result<ReplayResult> {
    let manifest = MachineManifest::load(file)?;
    let fault = manifest.faults.get(number as usize - 1).context("there is no such fault")?;
    let machine = ProfiledMachine::new(&manifest.spec)?;
    if let Some(difference) = differences(&manifest.golden_output, &machine.golden.output).next() {
        bail!("the machine has changed since the campaign: without a fault, {difference}");
    }
    let MachineInjectionResult { row, output } = machine.inject(number, fault)?;
    let differences = match row.difference {
        Some(_) => differences(&manifest.golden_output, &output).take(MAX_REPLAY_DIFFERENCES).collect(),
        None => Vec::new(),
    };
    let row = machine.source_line_resolver()(row);
    Ok(ReplayResult { row, instructions_after: None, spread: Vec::new(), differences, state_directory: None })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_file_that_is_named_inside_a_qemu_option_identifies_the_machine() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["kernel.elf", "flash.bin", "loaded.bin", "raw"] {
            std::fs::write(directory.path().join(name), name).unwrap();
        }
        let qemu =
            "qemu -kernel kernel.elf -drive format=raw,file=flash.bin,readonly=on -device loader,file=loaded.bin";
        let keys = json!({"qemu": Vec::from_iter(qemu.split(' ')), "end": "done"});
        let spec = serde_json::from_value(json!({"keys": keys, "directory": directory.path(), "seed": 1})).unwrap();
        let backend = MachineCampaignBackend { spec, name: "test".into() };
        assert_eq!(Vec::from_iter(backend.hash_inputs().unwrap().keys()), ["flash.bin", "kernel.elf", "loaded.bin"]);
        assert!(backend.ensure_not_input(&directory.path().join("flash.bin")).is_err());
    }
}
