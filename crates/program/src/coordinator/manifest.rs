//! What a results file keeps of a program's campaign, so that it can be resumed, merged and replayed.

use super::environment::{self, StoredEnvVar};
use super::golden_run::{GoldenRunWithWorker, WorkerResources};
use super::inputs::HashedInputFile;
use crate::plan::CampaignPlan;
use crate::redaction::{self, CampaignSecrets};
use crate::worker::protocol::{GoldenProfile, WorkerSetup};
use anyhow::Result;
use campaign::{CampaignIdentityField, CampaignManifest};
use models::ProgramCampaignSpec;
use results::CampaignMetadata;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};
use tracer::SerializableOsString;

pub const CPU_MISMATCH_MESSAGE: &str =
    "the hosts' processors differ; show the program the same one on all, with --cpu x86-64-v3";

const CHANGED_FILES_MESSAGE: &str = "their golden runs read files that differ";
const CHANGED_VARIABLES_MESSAGE: &str = "their golden runs had variables that differ, which `env -i` avoids";
/// The files that name the host, and so differ between the hosts of a cluster.
const HOST_FILES: [&str; 5] =
    ["/etc/hostname", "/etc/hosts", "/etc/machine-id", "/etc/resolv.conf", "/etc/ld.so.cache"];

/// The stored settings, golden run and fault plan of a campaign on a program. In place of each secret from the
/// environment it has a reference to the variable, until [`Self::revealed`] is called.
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
    /// The further facts that identify the campaign, which a manifest of format 1 lacks.
    #[serde(default)]
    circumstances: Option<GoldenRunCircumstances>,
}

/// What can change a campaign's rows besides its options, its variables and the files that its program reads.
#[derive(Clone, Serialize, Deserialize)]
struct GoldenRunCircumstances {
    /// The id of the user who ran the campaign.
    user: u32,
    /// The files that `--check` and the server read, that the commands name, or that the program replaces.
    related_files: Vec<HashedInputFile>,
    /// The time of the golden run in seconds since 1970, which tells the files that have appeared since.
    made_at: i64,
}

fn by_path<'a>(files: impl Iterator<Item = &'a HashedInputFile>) -> Vec<(String, serde_json::Value)> {
    files.map(|file| (file.path.to_string_lossy().into_owned(), json!(file.hash))).collect()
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
        let show = |word: &SerializableOsString| {
            SerializableOsString::new(redaction::without_references(&word.to_string_lossy()))
        };
        let shown = ProgramCampaignSpec { command: spec.command.iter().map(show).collect(), ..spec.clone() };
        Ok(CampaignMetadata {
            variant: variant.into(),
            command: CampaignSecrets::new(&shown).redact(&shown.command_line()),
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
        // In timed mode a run may or may not get to read one of the machine's files, so each of those is compared only
        // if both shards have it. The same holds for everything that a manifest of format 1 lacks.
        let is_always_read = |path| !self.is_timed() || path == &self.program || Some(path) == spec.stdin.as_ref();
        let inputs = by_path(self.hashes.iter().filter(|input| is_always_read(&input.path)));
        let own_files = by_path(self.all_files().filter(|file| file.path.path().starts_with(spec.directory.path())));
        let other_files = by_path(self.all_files().filter(|file| !HOST_FILES.iter().any(|name| *file.path == **name)));
        let hashed_variables =
            self.environment.iter().filter_map(|variable| Some((variable.name(), json!(variable.hash()?))));
        let unless_format_1 = |message, entries: Vec<_>| match self.circumstances {
            Some(_) => CampaignIdentityField::named(message, entries),
            None => CampaignIdentityField::partial(message, entries),
        };
        let optional = |message, value: Option<u32>| {
            CampaignIdentityField::partial(message, value.map(|value| (String::new(), json!(value))))
        };
        let mut fields = vec![
            CampaignIdentityField::single("their seeds differ", json!(spec.seed)),
            CampaignIdentityField::single("their working directories differ", json!(spec.directory)),
            CampaignIdentityField::single("their commands or options differ", json!(spec)),
            CampaignIdentityField::single("only one is in timed mode", json!(self.is_timed())),
            optional("they were run by different users", self.circumstances.as_ref().map(|known| known.user)),
            CampaignIdentityField::named(CHANGED_FILES_MESSAGE, inputs),
            unless_format_1(CHANGED_FILES_MESSAGE, own_files),
            CampaignIdentityField::partial(CHANGED_FILES_MESSAGE, other_files),
            unless_format_1(CHANGED_VARIABLES_MESSAGE, hashed_variables.collect()),
            optional("their golden runs have different exit statuses", golden.exit_status.map(u32::from)),
        ];
        if !self.is_timed() {
            let variables =
                self.environment.iter().map(|variable| (variable.name(), json!(variable.length_and_value())));
            fields.extend([
                CampaignIdentityField::named(CHANGED_VARIABLES_MESSAGE, variables),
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
                plan.identity(),
            ),
        ]);
        fields
    }
}

fn stored_environment(setup: &WorkerSetup) -> Vec<StoredEnvVar> {
    setup.environment.iter().map(|assignment| StoredEnvVar::from_assignment(assignment, &setup.spec)).collect()
}

impl ProgramCampaignManifest {
    pub(super) fn new(GoldenRunWithWorker { setup, profile, plan, inputs, .. }: &GoldenRunWithWorker) -> Result<Self> {
        let manifest = Self {
            spec: setup.spec.clone(),
            program: setup.program.clone(),
            hidden: setup.hidden.clone(),
            golden_timeout: setup.golden_timeout,
            plan: plan.clone(),
            environment: stored_environment(setup),
            golden: GoldenProfile { related_files: Vec::new(), ..profile.clone() },
            hashes: inputs.hashes.clone(),
            circumstances: Some(GoldenRunCircumstances {
                user: nix::unistd::geteuid().as_raw(),
                related_files: inputs.related_hashes.clone(),
                made_at: SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64,
            }),
        };
        let secrets = CampaignSecrets::new(&setup.spec);
        Ok(Self { spec: secrets.conceal_spec(&setup.spec)?, ..secrets.conceal(&manifest)? })
    }

    /// Returns the manifest with its secrets taken back from the environment, or from a campaign file's `own_variables`.
    pub(super) fn revealed(&self, own_variables: &BTreeMap<String, String>) -> Result<Self> {
        redaction::reveal(self, own_variables)
    }

    /// Returns what options mean for this campaign, which keeps the defaults of the version that started it.
    pub(super) fn meaning_of(&self, spec: &ProgramCampaignSpec) -> ProgramCampaignSpec {
        if self.circumstances.is_some() { spec.clone() } else { spec.as_in_format_1() }
    }

    /// Returns whether the campaign was started with these options.
    pub(super) fn has_spec(&self, spec: &ProgramCampaignSpec) -> bool {
        // Both comparisons are needed, as a secret may have been replaced by another, or no longer count as one.
        let is_own =
            |other: Result<ProgramCampaignSpec>, own: &ProgramCampaignSpec| other.is_ok_and(|other| other == *own);
        is_own(CampaignSecrets::new(spec).conceal_spec(spec), &self.spec)
            || is_own(redaction::reveal(&self.spec, &spec.variables), spec)
    }

    fn all_files(&self) -> impl Iterator<Item = &HashedInputFile> {
        self.hashes.iter().chain(self.circumstances.iter().flat_map(|known| &known.related_files))
    }

    /// Lists the variables whose values this process does not have.
    pub(super) fn lost_variables(&self) -> Vec<String> {
        self.environment.iter().filter_map(|variable| variable.name_if_lost(&self.spec)).collect()
    }

    /// Explains how the user or the environment of a new golden run differs from the stored one's, if that is known.
    pub(super) fn environment_mismatch(&self, setup: &WorkerSetup) -> Option<String> {
        let user = self.circumstances.as_ref()?.user;
        if user != nix::unistd::geteuid().as_raw() {
            return Some(format!("it was run by another user, whose id is {user}"));
        }
        environment::describe_changes(&self.environment, &stored_environment(setup))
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
            environment: self.environment.iter().map(|variable| variable.restore(&self.spec)).collect(),
            hidden,
            golden_timeout,
            golden_status: None,
            is_stdin_trial: false,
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
        let (stored, current) = (&self.golden, &profiled.profile);
        self.file_mismatch(profiled).is_none()
            && stored.digest == current.digest
            && stored.exit_status.is_none_or(|status| Some(status) == current.exit_status)
    }

    /// Names a file that a new golden run found in another state than the stored one did.
    ///
    /// In exact mode the program reads the same files every time. Otherwise a file may be missing from either list by
    /// chance, and then counts only if it has been changed since the stored run.
    fn file_mismatch(&self, profiled: &GoldenRunWithWorker) -> Option<String> {
        let inputs = &profiled.inputs;
        let is_among = |files: &[HashedInputFile], file: &HashedInputFile| {
            files.binary_search_by_key(&&file.path, |other| &other.path).is_ok()
        };
        let current: BTreeMap<_, _> =
            inputs.hashes.iter().chain(&inputs.related_hashes).map(|file| (&file.path, file)).collect();
        let has_changed = |stored: &&HashedInputFile| match current.get(&stored.path) {
            _ if !self.is_timed() && is_among(&self.hashes, stored) && !is_among(&inputs.hashes, stored) => true,
            Some(file) => file != stored,
            None => HashedInputFile::read(&stored.path).ok().flatten().as_ref() != Some(*stored),
        };
        if let Some(file) = self.all_files().find(has_changed) {
            return Some(format!("{} has changed, or is no longer read", file.path.display()));
        }
        let is_new = |file: &&HashedInputFile| {
            let has_appeared = |known: &GoldenRunCircumstances| {
                !is_among(&known.related_files, file)
                    && file.path.path().metadata().is_ok_and(|metadata| metadata.ctime() >= known.made_at)
            };
            let is_exact_input = !self.is_timed() && is_among(&inputs.hashes, file);
            !is_among(&self.hashes, file) && (is_exact_input || self.circumstances.as_ref().is_some_and(has_appeared))
        };
        current
            .into_values()
            .find(is_new)
            .map(|file| format!("{} is now used, and was not before", file.path.display()))
    }

    /// Explains how a new golden run differs from the stored one, if the same fault ids would stand for other faults in
    /// it or be judged differently.
    pub(super) fn golden_mismatch(&self, profiled: &GoldenRunWithWorker) -> Option<String> {
        let (stored, current) = (&self.golden, &profiled.profile);
        if let Some(mismatch) = self.file_mismatch(profiled) {
            return Some(mismatch);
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
        let lost = self.lost_variables();
        let variables = if lost.is_empty() { String::new() } else { format!(", the values of {}", lost.join(" ")) };
        Some(format!(
            "the golden run now {difference} (it can depend on the processor, the user{variables} and the times of files)"
        ))
    }
}
