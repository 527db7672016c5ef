//! What a results file keeps of a program's campaign, so that it can be resumed, merged and replayed.

use super::environment::StoredEnvVar;
use super::golden_run::{GoldenRunWithWorker, WorkerResources};
use super::inputs::HashedInputFile;
use crate::plan::CampaignPlan;
use crate::worker::protocol::{GoldenProfile, WorkerSetup};
use anyhow::Result;
use campaign::{CampaignIdentityField, CampaignManifest};
use models::ProgramCampaignSpec;
use results::CampaignMetadata;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::time::Duration;
use tracer::SerializableOsString;

pub const CPU_MISMATCH_MESSAGE: &str =
    "the hosts' processors differ; show the program the same one on all, with --cpu x86-64-v3";

/// The stored settings, golden run and fault plan of a campaign on a program.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProgramCampaignManifest {
    pub(super) spec: ProgramCampaignSpec,
    /// The path at which the command's executable was found.
    pub(super) program: SerializableOsString,
    /// The results files that were hidden from the program.
    pub(super) hidden: Vec<SerializableOsString>,
    pub(super) golden_timeout: Duration,
    pub(super) plan: CampaignPlan,
    environment: Vec<StoredEnvVar>,
    golden: GoldenProfile,
    /// The files that the golden run read, sorted by path.
    hashes: Vec<HashedInputFile>,
}

impl CampaignManifest for ProgramCampaignManifest {
    fn fault_count(&self) -> u64 {
        self.plan.total
    }

    fn to_metadata(&self, variant: &str, serialized: String) -> Result<CampaignMetadata> {
        let Self { spec, golden, plan, .. } = self;
        let mut notes = golden.notes.clone();
        if spec.timeout.is_some() {
            notes.push("With --timeout the machine's load can decide which runs count as hangs.".into());
        }
        if self.is_timed() && spec.cpu.is_some() {
            notes.push("In timed mode the program sees the real processor, despite --cpu.".into());
        }
        Ok(CampaignMetadata {
            variant: variant.into(),
            command: spec.command_line(),
            seed: spec.seed,
            planned: plan.total,
            instructions: golden.instructions,
            cost: golden.cost,
            shortcuts: spec.shortcuts,
            full_latency: spec.full_latency,
            repeatable: golden.is_deterministic && spec.timeout.is_none(),
            notes: notes.join("\n"),
            manifest: serialized,
        })
    }

    fn identity_fields(&self) -> Vec<CampaignIdentityField> {
        let Self { spec, golden, plan, .. } = self;
        // In timed mode a run may or may not get to read a file, so only the files that every run uses are compared.
        let is_compared = |path| !self.is_timed() || path == &self.program || Some(path) == spec.stdin.as_ref();
        let inputs = self.hashes.iter().filter(|input| is_compared(&input.path));
        let inputs = inputs.map(|input| (input.path.to_string_lossy().into_owned(), json!(input.hash)));
        let mut fields = vec![
            CampaignIdentityField::single("their seeds differ", json!(spec.seed)),
            CampaignIdentityField::single("their working directories differ", json!(spec.directory)),
            CampaignIdentityField::single("their commands or options differ", json!(spec)),
            CampaignIdentityField::single("only one is in timed mode", json!(self.is_timed())),
            CampaignIdentityField::named("their golden runs read files that differ", inputs),
        ];
        if !self.is_timed() {
            let variables = self.environment.iter().map(|variable| (variable.name(), json!(variable)));
            fields.extend([
                CampaignIdentityField::named(
                    "their golden runs had variables that differ, which `env -i` avoids",
                    variables,
                ),
                CampaignIdentityField::single(CPU_MISMATCH_MESSAGE, json!(golden.conditions.cpuid)),
            ]);
        }
        let instructions = golden.instructions.filter(|_| golden.is_deterministic);
        fields.extend([
            CampaignIdentityField::single("their golden runs have different results", json!(golden.digest)),
            CampaignIdentityField::single(
                "their golden runs take different numbers of instructions",
                json!(instructions),
            ),
            CampaignIdentityField::single(
                "their golden runs offer different faults; --on gives all shards one list",
                json!(plan),
            ),
        ]);
        fields
    }
}

impl ProgramCampaignManifest {
    pub(super) fn new(GoldenRunWithWorker { setup, profile, plan, inputs, .. }: &GoldenRunWithWorker) -> Self {
        let store = |assignment| StoredEnvVar::from_assignment(assignment, &setup.spec);
        Self {
            spec: setup.spec.clone(),
            program: setup.program.clone(),
            hidden: setup.hidden.clone(),
            golden_timeout: setup.golden_timeout,
            plan: plan.clone(),
            environment: setup.environment.iter().map(store).collect(),
            golden: profile.clone(),
            hashes: inputs.hashes.clone(),
        }
    }

    /// Builds the setup with which a worker repeats this campaign's golden run under the same conditions.
    pub(super) fn worker_setup(
        &self,
        hidden: Vec<SerializableOsString>,
        golden_timeout: Duration,
        resources: &WorkerResources,
    ) -> WorkerSetup {
        WorkerSetup {
            spec: self.spec.clone(),
            program: self.program.clone(),
            environment: self.environment.iter().map(StoredEnvVar::restore).collect(),
            hidden,
            golden_timeout,
            conditions: Some(self.golden.conditions.clone()),
            cgroups: resources.cgroups(),
            workers: resources.cores.len(),
        }
    }

    /// Returns the reason why the campaign runs in timed mode, or `None` if it counts instructions.
    pub(super) fn timed_mode_reason(&self) -> Option<&str> {
        self.golden.conditions.timed.as_ref().map(|timed| &*timed.reason)
    }

    fn is_timed(&self) -> bool {
        self.timed_mode_reason().is_some()
    }

    /// Returns whether this host's processor has the features that the golden run was shown.
    pub(super) fn is_cpu_compatible(&self) -> bool {
        self.golden.conditions.cpuid.matches_host_features()
    }

    /// Returns whether a new golden run read the same files and produced the same results as the stored one.
    pub(super) fn has_same_results(&self, profiled: &GoldenRunWithWorker) -> bool {
        let has_same_inputs = if self.is_timed() {
            !self.hashes.iter().any(|input| self.has_input_changed(input, profiled))
        } else {
            self.hashes == profiled.inputs.hashes
        };
        has_same_inputs && self.golden.digest == profiled.profile.digest
    }

    /// Returns whether a new golden run found other content in a file than the stored one did. A file that was not read
    /// counts as changed, except in timed mode, where a run may or may not get to read it.
    fn has_input_changed(&self, stored: &HashedInputFile, profiled: &GoldenRunWithWorker) -> bool {
        let current = &profiled.inputs.hashes;
        match current.binary_search_by_key(&&stored.path, |input| &input.path) {
            Ok(index) => current[index].hash != stored.hash,
            Err(_) => !self.is_timed(),
        }
    }

    /// Explains how a new golden run differs from the stored one, if the same fault ids would stand for other faults in
    /// it or be judged differently.
    pub(super) fn golden_mismatch(&self, profiled: &GoldenRunWithWorker) -> Option<String> {
        let (stored, current) = (&self.golden, &profiled.profile);
        if let Some(input) = self.hashes.iter().find(|input| self.has_input_changed(input, profiled)) {
            return Some(format!("{} has changed, or is no longer read", input.path.display()));
        }
        let difference = if !self.has_same_results(profiled) {
            "has other inputs or results".to_owned()
        } else if stored.is_deterministic
            && (stored.instructions != current.instructions || !self.plan.has_same_random_faults(&profiled.plan))
        {
            let [now, before] = [current, stored].map(|profile| profile.instructions.unwrap_or(0));
            format!("takes {now} instructions and not {before}")
        } else {
            return None;
        };
        let lost: Vec<_> = self.environment.iter().filter_map(StoredEnvVar::name_if_lost).collect();
        let variables = if lost.is_empty() { String::new() } else { format!(", the values of {}", lost.join(" ")) };
        Some(format!(
            "the golden run now {difference} (it can depend on the processor, the user{variables} and the times of files)"
        ))
    }
}
