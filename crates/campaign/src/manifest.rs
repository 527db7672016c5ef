//! The manifest is what a results file keeps so that its campaign can be resumed, merged and replayed.

use crate::shard::CampaignShard;
use anyhow::{Context, Result};
use results::{CampaignMetadata, ResultsFile};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

/// The largest number of differing entries that a merge conflict names.
const MAX_NAMED_DIFFERENCES: usize = 8;
const FINGERPRINT_HEX_DIGITS: usize = 32;

/// A back end's record of a campaign's settings, golden run and planned faults, which the results file keeps as a JSON
/// object. The framework adds the key `shard` to that object.
pub trait CampaignManifest: Clone + Serialize + DeserializeOwned {
    /// Returns the number of faults in the whole campaign. Their ids count from 1.
    fn fault_count(&self) -> u64;

    /// Describes the whole campaign for the results file. `serialized` is the manifest as the file is to store it.
    fn to_metadata(&self, variant: &str, serialized: String) -> Result<CampaignMetadata>;

    /// Lists everything that two shards must share to belong to one campaign. Only the first difference is reported, so
    /// causes should come before their effects.
    fn identity_fields(&self) -> Vec<CampaignIdentityField>;

    /// Takes over, during a merge, whatever only the manifest of `shard` knows about that shard's own faults.
    fn absorb_shard(&mut self, _shard: CampaignShard, _manifest: &Self) {}

    /// Reads the manifest of the variant that is selected in a results file.
    fn load(file: &ResultsFile) -> Result<Self> {
        parse_stored(file)
    }
}

/// One property that all shards of a campaign must agree on, such as the seed or the hashes of the input files.
#[derive(Serialize)]
pub struct CampaignIdentityField {
    /// The explanation that the user gets when two shards disagree.
    conflict_message: &'static str,
    /// The values to compare, by name. A property with a single value stores it under the empty name.
    entries: BTreeMap<String, Value>,
    /// Whether another shard may have entries that this one lacks, and the other way round.
    is_partial: bool,
}

impl CampaignIdentityField {
    /// Creates a property that is one value.
    pub fn single(conflict_message: &'static str, value: Value) -> Self {
        Self::named(conflict_message, [(String::new(), value)])
    }

    /// Creates a property that is a table of named values. A conflict lists the names whose values differ.
    pub fn named(conflict_message: &'static str, entries: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { conflict_message, entries: entries.into_iter().collect(), is_partial: false }
    }

    /// Creates a table of named values that a shard may know only in part. Only the names that two shards both have are
    /// compared.
    pub fn partial(conflict_message: &'static str, entries: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { is_partial: true, ..Self::named(conflict_message, entries) }
    }

    /// Explains how the property differs in another shard, if it does.
    fn conflict_with(&self, other: &Self) -> Option<String> {
        let all_names: BTreeSet<_> = self.entries.keys().chain(other.entries.keys()).map(String::as_str).collect();
        let differs = |name: &&str| match (self.entries.get(*name), other.entries.get(*name)) {
            (Some(own), Some(others)) => own != others,
            _ => !self.is_partial && !other.is_partial,
        };
        let names: Vec<_> = all_names.into_iter().filter(differs).take(MAX_NAMED_DIFFERENCES).collect();
        match names[..] {
            [] => None,
            [""] => Some(self.conflict_message.into()),
            _ => Some(format!("{}: {}", self.conflict_message, names.join(", "))),
        }
    }
}

/// Returns the BLAKE3 hash of a file's content in hexadecimal, which is how manifests identify input files.
pub fn hash_file(file: File) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_string())
}

fn parse_stored<T: DeserializeOwned>(file: &ResultsFile) -> Result<T> {
    serde_json::from_str(&file.manifest()?)
        .with_context(|| format!("cannot read the campaign in {}", file.path().display()))
}

/// Returns the shard that a results file holds, or `None` if it holds a whole campaign.
pub(crate) fn stored_shard(file: &ResultsFile) -> Result<Option<CampaignShard>> {
    #[derive(Deserialize)]
    struct ManifestShardField {
        shard: Option<CampaignShard>,
    }
    Ok(parse_stored::<ManifestShardField>(file)?.shard)
}

/// Describes a campaign, or one shard of it, for a new results file.
pub(crate) fn results_metadata<Manifest: CampaignManifest>(
    manifest: &Manifest,
    shard: Option<CampaignShard>,
    variant: &str,
) -> Result<CampaignMetadata> {
    #[derive(Serialize)]
    struct StoredManifest<'a, Manifest> {
        shard: Option<CampaignShard>,
        #[serde(flatten)]
        manifest: &'a Manifest,
    }
    let mut metadata = manifest.to_metadata(variant, serde_json::to_string(&StoredManifest { shard, manifest })?)?;
    if let Some(shard) = shard {
        let total = manifest.fault_count();
        metadata.planned = shard.fault_count(total);
        if !metadata.notes.is_empty() {
            metadata.notes.push('\n');
        }
        metadata.notes += &format!("This is shard {shard} of {total} faults; `faultload merge` joins the shards.");
    }
    Ok(metadata)
}

/// Explains why the rows of two manifests cannot be merged, or returns `None` if they can.
pub(crate) fn merge_conflict<Manifest: CampaignManifest>(first: &Manifest, second: &Manifest) -> Option<String> {
    let mut pairs = first.identity_fields().into_iter().zip(second.identity_fields());
    pairs.find_map(|(first, second)| first.conflict_with(&second))
}

/// Returns a hash that is equal for two manifests if they have no [`merge_conflict`].
pub(crate) fn fingerprint(manifest: &impl CampaignManifest) -> String {
    let whole_fields: Vec<_> = manifest.identity_fields().into_iter().filter(|field| !field.is_partial).collect();
    let identity = json!(whole_fields).to_string();
    blake3::hash(identity.as_bytes()).to_hex()[..FINGERPRINT_HEX_DIGITS].to_owned()
}
