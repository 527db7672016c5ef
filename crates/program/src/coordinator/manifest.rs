//! What a results file keeps so that its campaign can be resumed and its faults replayed.

use super::{ProfiledGoldenRun, environment};
use crate::plan::CampaignPlan;
use crate::worker::protocol::{GoldenProfile, WorkerSetup};
use anyhow::{Context, Result};
use campaign::CampaignShard;
use models::CampaignSpec;
use results::{CampaignMetadata, ResultsFile};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use tracer::SerializableOsString;

pub const CPU_MISMATCH_MESSAGE: &str =
    "the hosts' processors differ; show the program the same one on all, with --cpu x86-64-v3";

#[derive(Clone, Serialize, Deserialize)]
pub struct CampaignManifest {
    /// The part of the campaign that the file has, if not all.
    #[serde(default)]
    pub shard: Option<CampaignShard>,
    pub spec: CampaignSpec,
    pub program: SerializableOsString,
    pub hidden: Vec<SerializableOsString>,
    pub golden_timeout: Duration,
    pub plan: CampaignPlan,
    environment: Vec<environment::StoredEnvVar>,
    golden: GoldenProfile,
    hashes: Vec<(SerializableOsString, String)>,
}

impl CampaignManifest {
    pub(super) fn new(setup: &WorkerSetup, profiled: &ProfiledGoldenRun, shard: Option<CampaignShard>) -> Self {
        Self {
            shard,
            spec: setup.spec.clone(),
            program: setup.program.clone(),
            hidden: setup.hidden.clone(),
            golden_timeout: setup.golden_timeout,
            environment: setup
                .environment
                .iter()
                .map(|variable| environment::StoredEnvVar::from_assignment(variable, &setup.spec))
                .collect(),
            plan: profiled.plan.clone(),
            golden: profiled.golden.clone(),
            hashes: profiled.inputs.hashes.clone(),
        }
    }

    /// What the results file is to say of it.
    pub fn to_campaign_record(&self, variant: &str) -> Result<CampaignMetadata> {
        let Self { spec, golden, shard, plan, .. } = self;
        let own_notes = [
            spec.timeout.map(|_| "With --timeout the machine's load can decide which runs count as hangs.".to_owned()),
            self.timed_mode_reason()
                .and(spec.cpu)
                .map(|_| "In timed mode the program sees the real processor, despite --cpu.".into()),
            shard.map(|shard| {
                format!("This is shard {shard} of {} faults; `faultload merge` joins the shards.", plan.total)
            }),
        ];
        Ok(CampaignMetadata {
            variant: variant.into(),
            command: spec.command_line(),
            seed: spec.seed,
            planned: shard.unwrap_or(CampaignShard::WHOLE).fault_count(plan.total),
            instructions: golden.instructions,
            cost: golden.cost,
            shortcuts: spec.shortcuts,
            full_latency: spec.full_latency,
            repeatable: golden.is_deterministic && spec.timeout.is_none(),
            notes: golden.notes.iter().cloned().chain(own_notes.into_iter().flatten()).collect::<Vec<_>>().join("\n"),
            manifest: serde_json::to_string(self)?,
        })
    }

    pub fn load(file: &ResultsFile) -> Result<Self> {
        serde_json::from_str(&file.manifest()?)
            .with_context(|| format!("cannot read the campaign in {}", file.path().display()))
    }

    /// For a survey that is to come out as this campaign's did.
    pub fn worker_setup(
        &self,
        hidden: Vec<SerializableOsString>,
        golden_timeout: Duration,
        lease: &Option<sandbox::cgroup::CgroupLease>,
        workers: usize,
    ) -> WorkerSetup {
        WorkerSetup {
            spec: self.spec.clone(),
            program: self.program.clone(),
            environment: self.environment.iter().map(environment::StoredEnvVar::restore).collect(),
            hidden,
            golden_timeout,
            conditions: Some(self.golden.conditions.clone()),
            cgroups: lease.iter().flat_map(|lease| lease.dirs.clone()).collect(),
            workers,
        }
    }

    /// Why the campaign is in timed mode, if it is.
    pub fn timed_mode_reason(&self) -> Option<&str> {
        self.golden.conditions.timed.as_ref().map(|timed| &*timed.reason)
    }

    pub fn is_cpu_compatible(&self) -> bool {
        self.golden.conditions.cpuid.matches_host_features()
    }

    /// All that two surveys must share for their rows to be those of one campaign, causes before their effects. Each
    /// is a table by name, with the words for a difference in it.
    fn identity_fields(&self) -> Vec<(&'static str, BTreeMap<String, Value>)> {
        let Self { spec, golden, plan, .. } = self;
        let whole = |value: Value| BTreeMap::from([(String::new(), value)]);
        let mut traits = vec![
            ("their seeds differ", whole(json!(spec.seed))),
            ("their working directories differ", whole(json!(spec.directory))),
            ("their commands or options differ", whole(json!(spec))),
            ("only one is in timed mode", whole(json!(self.timed_mode_reason().is_some()))),
        ];
        let is_exact = self.timed_mode_reason().is_none();
        // In timed mode a run may or may not come to read a file.
        let inputs = self
            .hashes
            .iter()
            .filter(|(path, _)| is_exact || *path == self.program || Some(path) == spec.stdin.as_ref());
        let inputs = inputs.map(|(path, hash)| (path.to_string_lossy().into_owned(), json!(hash)));
        traits.push(("their golden runs read files that differ", inputs.collect()));
        if is_exact {
            let variables = self.environment.iter().map(|variable| (variable.name(), json!(variable)));
            traits.push(("their golden runs had variables that differ, which `env -i` avoids", variables.collect()));
            traits.push((CPU_MISMATCH_MESSAGE, whole(json!(golden.conditions.cpuid))));
        }
        traits.push(("their golden runs have different results", whole(json!(golden.digest))));
        let instructions = golden.instructions.filter(|_| golden.is_deterministic);
        traits.push(("their golden runs take different numbers of instructions", whole(json!(instructions))));
        traits.push(("their golden runs offer different faults; --on gives all shards one list", whole(json!(plan))));
        traits
    }

    /// Why the rows of the two cannot be joined.
    pub fn merge_conflict(&self, other: &Self) -> Option<String> {
        let ((words, own), (_, others)) =
            self.identity_fields().into_iter().zip(other.identity_fields()).find(|(own, other)| own != other)?;
        let names =
            own.keys().chain(others.keys()).filter(|name| !name.is_empty() && own.get(*name) != others.get(*name));
        let names: Vec<_> = names.map(String::as_str).collect::<BTreeSet<_>>().into_iter().take(8).collect();
        Some(if names.is_empty() { words.into() } else { format!("{words}: {}", names.join(", ")) })
    }

    /// The same for two that have no [`disagreement`](Self::disagreement).
    pub fn fingerprint(&self) -> String {
        blake3::hash(json!(self.identity_fields()).to_string().as_bytes()).to_hex()[..32].to_owned()
    }

    pub(super) fn has_same_results(&self, profiled: &ProfiledGoldenRun) -> bool {
        let has_same_inputs = match self.timed_mode_reason() {
            Some(_) => !self.hashes.iter().any(|input| self.has_input_changed(input, profiled)),
            None => self.hashes == profiled.inputs.hashes,
        };
        has_same_inputs && self.golden.digest == profiled.golden.digest
    }

    /// In timed mode a run may or may not come to read a file.
    fn has_input_changed(&self, (path, hash): &(SerializableOsString, String), profiled: &ProfiledGoldenRun) -> bool {
        let now = &profiled.inputs.hashes;
        now.binary_search_by_key(&path, |(path, _)| path)
            .map_or(self.timed_mode_reason().is_none(), |index| now[index].1 != *hash)
    }

    /// Why the same ids would now be other faults, or be judged otherwise.
    pub(super) fn golden_mismatch(&self, profiled: &ProfiledGoldenRun) -> Option<String> {
        let (then, now) = (&self.golden, &profiled.golden);
        if let Some((path, _)) = self.hashes.iter().find(|input| self.has_input_changed(input, profiled)) {
            return Some(format!("{} has changed, or is no longer read", path.display()));
        }
        let how = if !self.has_same_results(profiled) {
            "has other inputs or results".to_owned()
        } else if then.is_deterministic
            && (then.instructions != now.instructions || !self.plan.has_same_random_faults(&profiled.plan))
        {
            format!("takes {} instructions and not {}", now.instructions.unwrap_or(0), then.instructions.unwrap_or(0))
        } else {
            return None;
        };
        let lost: Vec<_> = self.environment.iter().filter_map(environment::StoredEnvVar::name_if_lost).collect();
        let variables = if lost.is_empty() { String::new() } else { format!(", the values of {}", lost.join(" ")) };
        Some(format!(
            "the golden run now {how} (it can depend on the processor, the user{variables} and the times of files)"
        ))
    }
}
