//! Tests that write small results files through the crate's own interface, and read them back.

mod measures;
mod migration;
mod service_checks;
mod service_verdict;
mod typed_rows;
mod verdict;

use crate::service::*;
use crate::*;
use std::path::PathBuf;
use std::time::Duration;
use tempfile::TempDir;

/// A results file in a temporary directory.
struct TempResultsFile {
    file: ResultsFile,
    path: PathBuf,
    _directory: TempDir,
}

fn campaign_metadata(variant: &str, planned: u64) -> CampaignMetadata {
    CampaignMetadata {
        variant: variant.into(),
        command: "subject".into(),
        seed: 1,
        planned,
        instructions: Some(1000),
        cost: GoldenRunCost::default(),
        shortcuts: true,
        full_latency: false,
        repeatable: true,
        notes: String::new(),
        manifest: "{}".into(),
    }
}

impl TempResultsFile {
    fn new(create: impl FnOnce(&PathBuf) -> anyhow::Result<ResultsFile>) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("results.db");
        Self { file: create(&path).unwrap(), path, _directory: directory }
    }

    /// Makes a campaign that plans `planned` faults, and has a row for each of the outcomes.
    fn campaign(planned: u64, outcomes: &[InjectionOutcome]) -> Self {
        let mut test = Self::new(|path| ResultsFile::create(path, &campaign_metadata(DEFAULT_VARIANT, planned), false));
        test.add_outcomes(outcomes);
        test
    }

    fn add_outcomes(&mut self, outcomes: &[InjectionOutcome]) {
        let row = |(&outcome, id)| InjectionRecord { id, outcome, ..InjectionRecord::default() };
        self.file.add_injections(&Vec::from_iter(outcomes.iter().zip(1..).map(row)), Duration::ZERO).unwrap();
    }

    /// Makes a service experiment of ten seconds from its records, and computes its measures.
    fn service(check: Option<ConsistencyCheckKind>, records: impl IntoIterator<Item = ServiceEventRecord>) -> Self {
        let mut test = Self::new(|path| ResultsFile::create_for_service(path, &[], &[], false));
        let metadata = ServiceRunMetadata {
            variant: DEFAULT_VARIANT,
            name: "store",
            seed: 1,
            experiment: "",
            vars: "{}".into(),
            duration_s: 10.0,
            check,
            nodes: Vec::new(),
        };
        test.file.add_service(&metadata).unwrap();
        for record in [ServiceEventRecord::MeasuredSeconds(10.0)].into_iter().chain(records) {
            test.file.record(record).unwrap();
        }
        test.file.commit().unwrap();
        test.file.compute_measures().unwrap();
        test
    }
}

/// Makes an operation that is sent when it is due, and takes 10 ms.
fn operation(
    start_s: f64,
    action: OperationAction,
    outcome: OperationOutcome,
    mode: Option<OperationFailureMode>,
) -> ServiceEventRecord {
    ServiceEventRecord::Operation(WorkloadOperationRow {
        start_s,
        sent_s: Some(start_s),
        latency_ms: 10.0,
        node: None,
        outcome,
        mode,
        action,
        data: Default::default(),
        detail: None,
    })
}
