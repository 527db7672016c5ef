//! Tests the framework with a back end that injects nothing and returns a row at once.

use crate::*;
use anyhow::{Result, ensure};
use results::{CampaignMetadata, DEFAULT_VARIANT, GoldenRunCost, InjectionRecord, ResultsFile};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::path::{Path, PathBuf};

const FAULT_COUNT: u64 = 10;

#[derive(Clone, Copy, Default)]
struct FakeCampaignBackend {
    seed: u64,
    golden_output: u64,
    failing_fault: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
struct FakeCampaignManifest {
    seed: u64,
    golden_output: u64,
}

impl CampaignManifest for FakeCampaignManifest {
    fn fault_count(&self) -> u64 {
        FAULT_COUNT
    }

    fn to_metadata(&self, variant: &str, serialized: String) -> Result<CampaignMetadata> {
        Ok(CampaignMetadata {
            variant: variant.into(),
            command: "fake".into(),
            seed: self.seed,
            planned: FAULT_COUNT,
            instructions: None,
            cost: GoldenRunCost::default(),
            shortcuts: false,
            full_latency: false,
            repeatable: true,
            notes: String::new(),
            manifest: serialized,
        })
    }

    fn identity_fields(&self) -> Vec<CampaignIdentityField> {
        vec![CampaignIdentityField::named("their outputs differ", [("stdout".into(), json!(self.golden_output))])]
    }
}

impl CampaignBackend for FakeCampaignBackend {
    type Manifest = FakeCampaignManifest;
    type Resources = ();
    type GoldenRun = Self;
    type Injector = Self;

    const OTHER_SETTINGS_MESSAGE: &str = "has another seed";
    const DURATION_INCLUDES_GOLDEN_RUN: bool = true;

    fn validate(&self, _is_sharded: bool) -> Result<()> {
        Ok(())
    }

    fn results_name(&self) -> String {
        "fake".into()
    }

    fn ensure_not_input(&self, _out: &Path) -> Result<()> {
        Ok(())
    }

    fn has_same_settings(&self, manifest: &FakeCampaignManifest) -> bool {
        manifest.seed == self.seed
    }

    fn acquire_resources(&self) -> Result<()> {
        Ok(())
    }

    fn make_golden_run(&self, (): (), _context: GoldenRunContext) -> Result<Self> {
        Ok(*self)
    }

    fn resume_conflict(&self, golden_run: &mut Self, manifest: &FakeCampaignManifest) -> Option<String> {
        (golden_run.golden_output != manifest.golden_output).then(|| "has another output".into())
    }

    fn plan(&self, golden_run: &Self) -> Result<FakeCampaignManifest> {
        Ok(FakeCampaignManifest { seed: self.seed, golden_output: golden_run.golden_output })
    }

    fn injector(golden_run: Self, _manifest: FakeCampaignManifest) -> Result<Self> {
        Ok(golden_run)
    }
}

impl CampaignFaultInjector for FakeCampaignBackend {
    type Request = u64;
    type Report = u64;
    type Worker = ();
    type PoolGuard = ();

    fn start_workers(&mut self, _fault_count: u64) -> Result<CampaignWorkerPool<(), ()>> {
        Ok(CampaignWorkerPool { workers: vec![()], guard: () })
    }

    fn requests(&self, ids: impl Iterator<Item = u64> + Send) -> impl Iterator<Item = u64> + Send {
        ids
    }

    fn inject(&self, (): &mut (), id: u64) -> Result<u64> {
        ensure!(self.failing_fault != Some(id), "fault {id} failed");
        Ok(id)
    }

    fn row_builder(&self) -> impl FnMut(u64) -> InjectionRecord {
        |id| InjectionRecord { id, ..InjectionRecord::default() }
    }
}

fn prepare(
    backend: FakeCampaignBackend,
    out: &Path,
    shard: Option<&str>,
) -> Result<PreparedCampaign<FakeCampaignBackend>> {
    let job = CampaignRunConfig {
        backend,
        shard: shard.map(|text| text.parse().unwrap()),
        out: Some(out.into()),
        overwrite: false,
        appends_variant: false,
        variant: DEFAULT_VARIANT.into(),
    };
    PreparedCampaign::new(&job, || {})
}

fn run(backend: FakeCampaignBackend, out: &Path, shard: Option<&str>) -> Result<ResultsFile> {
    prepare(backend, out, shard)?.run(|_| {})
}

#[track_caller]
fn assert_fails_with<T>(result: Result<T>, piece: &str) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    assert!(message.contains(piece), "{message}");
}

#[test]
fn a_failed_injection_keeps_the_earlier_rows_and_only_the_same_campaign_resumes() {
    let directory = tempfile::tempdir().unwrap();
    let out = directory.path().join("results.db");
    let backend = FakeCampaignBackend::default();
    assert_fails_with(run(FakeCampaignBackend { failing_fault: Some(4), ..backend }, &out, None), "fault 4 failed");

    assert_fails_with(
        prepare(FakeCampaignBackend { seed: 2, ..backend }, &out, None),
        "has another seed; choose another",
    );
    assert_fails_with(prepare(FakeCampaignBackend { golden_output: 2, ..backend }, &out, None), "has another output");
    assert_fails_with(prepare(backend, &out, Some("1/2")), "--overwrite");

    let resumed = prepare(backend, &out, None).unwrap();
    assert_eq!((resumed.planned(), resumed.remaining()), (FAULT_COUNT, 7));
    assert_eq!(resumed.run(|_| {}).unwrap().missing_ids(FAULT_COUNT).unwrap(), []);
}

#[test]
fn only_finished_shards_of_one_campaign_are_merged() {
    let directory = tempfile::tempdir().unwrap();
    let [first, second, other, out] = ["1.db", "2.db", "other.db", "out.db"].map(|name| directory.path().join(name));
    let merge = |paths: [&PathBuf; 2]| merge::<FakeCampaignManifest>(&paths.map(PathBuf::clone), &out, false);
    let backend = FakeCampaignBackend::default();
    run(backend, &first, Some("1/2")).unwrap();
    run(FakeCampaignBackend { golden_output: 2, ..backend }, &other, Some("2/2")).unwrap();
    assert_fails_with(merge([&first, &other]), "their outputs differ: stdout");

    assert_fails_with(run(FakeCampaignBackend { failing_fault: Some(8), ..backend }, &second, Some("2/2")), "fault 8");
    assert_fails_with(merge([&first, &second]), "(shard 2/2) lacks 2 of its faults");
    assert!(!out.exists());

    run(backend, &second, Some("2/2")).unwrap();
    assert_eq!(merge([&second, &first]).unwrap().missing_ids(FAULT_COUNT).unwrap(), []);
}
