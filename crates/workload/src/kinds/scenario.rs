//! The `scenario` workload: each operation takes one user through a series of HTTP requests. A step that is repeated at
//! the end of the run tells which of the acknowledged writes a node still has, which the set check then judges.

use super::http::judge_unexpected_status;
use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use crate::parameters::{FIRST_TRIAL_NUMBER, NUMBER, WorkloadParameters};
use ::scenario::{Scenario, ScenarioSession, ScenarioStep, ScenarioStepConfig, ScenarioStepFailure, WriteProof};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clients::http::round_trip_with_headers;
use clients::stream::BufferedTcpStream;
use futures_util::future::try_join_all;
use indexmap::IndexMap;
use proxy::ProxyProtocol;
use results::service::OperationAction;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::{ExperimentKeyValidator, ValidationResult};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::rc::Rc;
use tokio::time::Instant;

/// The first of the random streams of the parameters, one for each pass through the scenario.
const RNG_STREAM: u64 = 1 << 58;
/// How many connections to one node repeat steps at the end of the run, unless `connections` allows fewer.
const PROOF_CONNECTIONS: usize = 8;

/// A workload in which each operation is a series of HTTP requests, with assertions on their replies.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ScenarioWorkload {
    /// The requests of one operation, in order.
    steps: Vec<ScenarioStepConfig>,
    /// More headers for the request of each step.
    #[serde(default)]
    headers: IndexMap<String, String>,
    /// The values that steps use as {{NAME}}. They are drawn anew for each operation.
    #[serde(default)]
    parameters: WorkloadParameters,
}

impl WorkloadKindBehavior for ScenarioWorkload {
    fn default_port(&self, uses_tls: bool) -> u16 {
        super::http::default_port(uses_tls)
    }

    fn fixed_operation_mix(&self) -> Option<WorkloadOperationFamily> {
        let proves_writes = self.steps.iter().any(ScenarioStepConfig::is_repeated_at_end);
        Some(if proves_writes { WorkloadOperationFamily::SetAdditions } else { WorkloadOperationFamily::Requests })
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        self.parameters.validate()?;
        Scenario::compile(&self.steps, &self.headers, self.parameters.names()).map(drop)
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Http)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let scenario = Scenario::compile(&self.steps, &self.headers, self.parameters.names());
        let driver = ScenarioDriver {
            context: context.clone(),
            scenario: scenario.map_err(|error| anyhow!(error.message))?,
            parameters: self.parameters.clone(),
            trials: Cell::new(0),
            writes: RefCell::default(),
            proved: RefCell::default(),
        };
        new_generator(driver, context)
    }
}

/// A connection to one node, which is made again if the server closes it between two steps.
struct ScenarioConnection {
    stream: BufferedTcpStream,
    node: usize,
}

/// Why a step did not succeed.
enum ScenarioStepError {
    /// The request could not be sent.
    NotSent(io::Error),
    /// The connection broke before the whole reply had come.
    Broken(io::Error),
    Reply(ScenarioStepFailure),
}

impl ScenarioStepError {
    fn describe(&self, step: &ScenarioStep) -> String {
        match self {
            Self::NotSent(error) | Self::Broken(error) => format!("{}: {error}", step.name),
            Self::Reply(ScenarioStepFailure::Status(status)) => format!("{}: status {status}", step.name),
            Self::Reply(ScenarioStepFailure::Content(description)) => format!("{}: {description}", step.name),
        }
    }

    /// Whether the server has answered, and does not have what the step asks for.
    fn denies_data(&self) -> bool {
        matches!(self, Self::Reply(ScenarioStepFailure::Content(_) | ScenarioStepFailure::Status(..300 | 404 | 410)))
    }

    /// The result of an operation that ends at this step. `has_written` is whether an earlier step has changed data.
    fn to_result(&self, step: &ScenarioStep, has_written: bool) -> WorkloadOperationResult {
        use WorkloadOperationResult::{Indeterminate, Rejected, Wrong};
        let detail = self.describe(step);
        let judged = match self {
            Self::NotSent(_) => Rejected(detail),
            Self::Broken(error) if error.kind() == io::ErrorKind::InvalidData => Wrong(detail),
            Self::Broken(_) if step.is_safe() => Rejected(detail),
            Self::Broken(_) => Indeterminate(detail),
            Self::Reply(ScenarioStepFailure::Status(status)) => {
                judge_unexpected_status(*status, step.is_safe(), detail)
            }
            Self::Reply(ScenarioStepFailure::Content(_)) => Wrong(detail),
        };
        match judged {
            Rejected(detail) if has_written => Indeterminate(detail),
            judged => judged,
        }
    }
}

/// Takes operations through the steps of a scenario, and looks for their writes at the end of the run.
struct ScenarioDriver {
    context: WorkloadDriverContext,
    scenario: Scenario,
    parameters: WorkloadParameters,
    /// How many passes through the scenario have been made before the measured time.
    trials: Cell<u64>,
    /// The session of each operation whose write was acknowledged, by the operation's number.
    writes: RefCell<BTreeMap<u64, ScenarioSession>>,
    /// The nodes and the numbers of the writes that the final phase has found, and need not ask for again.
    proved: RefCell<HashSet<(usize, u64)>>,
}

impl ScenarioDriver {
    fn new_session(&self, number: u64) -> ScenarioSession {
        let mut rng = SeededRng::new(self.context.seed, RNG_STREAM + number);
        let values = self.parameters.draw(number as i64 + self.context.key_offset.get(), &mut rng);
        ScenarioSession::new(values.into_iter().map(|(name, value)| (name, serde_json::json!(value))))
    }

    async fn run_step(
        &self,
        connection: &mut ScenarioConnection,
        step: &ScenarioStep,
        session: &mut ScenarioSession,
    ) -> Result<(), ScenarioStepError> {
        let request = step.request(session, &self.context.http_host(connection.node));
        let request =
            request.map_err(|description| ScenarioStepError::Reply(ScenarioStepFailure::Content(description)))?;
        if !connection.stream.is_usable() {
            *connection = self.connect(connection.node).await.map_err(ScenarioStepError::NotSent)?;
        }
        let mut headers = Vec::new();
        let response = round_trip_with_headers(&mut connection.stream, &request, Some(&mut headers)).await;
        connection.stream.is_closing |= response.is_err();
        step.accept(session, &response.map_err(ScenarioStepError::Broken)?, &headers).map_err(ScenarioStepError::Reply)
    }

    /// Goes through all the steps. `on_write` gets the session after each step from which the write can be looked for.
    async fn run_pass(
        &self,
        connection: &mut ScenarioConnection,
        number: u64,
        mut on_write: impl FnMut(&ScenarioSession),
    ) -> WorkloadOperationResult {
        let mut session = self.new_session(number);
        let mut has_written = false;
        for (index, step) in self.scenario.steps.iter().enumerate() {
            if let Err(error) = self.run_step(connection, step, &mut session).await {
                let reads_write =
                    self.scenario.proof.as_ref().is_some_and(|proof| proof.reads_write(&self.scenario, index));
                if error.denies_data() && (reads_write || (has_written && self.scenario.uses_capture(index))) {
                    return WorkloadOperationResult::Wrong(error.describe(step));
                }
                return error.to_result(step, has_written);
            }
            has_written |= !step.is_safe();
            if self
                .scenario
                .proof
                .as_ref()
                .is_some_and(|proof| (proof.acknowledging_step..proof.proving_step).contains(&index))
            {
                has_written = true;
                on_write(&session);
            }
        }
        WorkloadOperationResult::Success
    }

    /// Repeats the steps that prove a write. Fails if the service says neither that it has the write nor that it has not.
    async fn has_write(
        &self,
        connection: &mut ScenarioConnection,
        proof: &WriteProof,
        mut session: ScenarioSession,
    ) -> Result<bool> {
        for &index in proof.preparing_steps.iter().chain([&proof.proving_step]) {
            let step = &self.scenario.steps[index];
            match self.run_step(connection, step, &mut session).await {
                Ok(()) => {}
                Err(error) if error.denies_data() && proof.reads_write(&self.scenario, index) => return Ok(false),
                Err(error @ ScenarioStepError::Reply(ScenarioStepFailure::Status(300..=399 | 401 | 403))) => {
                    bail!(
                        "{}; if the session has ended, give the step that logs in repeat_at_end too",
                        error.describe(step)
                    )
                }
                Err(error) => bail!(error.describe(step)),
            }
        }
        Ok(true)
    }
}

impl WorkloadProtocolDriver for ScenarioDriver {
    type Connection = ScenarioConnection;

    fn requests_per_operation(&self) -> u32 {
        self.scenario.steps.len() as u32
    }

    fn custom_action(&self, number: u64) -> Option<OperationAction> {
        Some(OperationAction::Custom { name: "scenario", number, mark: Some(number as i64) })
    }

    async fn connect(&self, node: usize) -> io::Result<ScenarioConnection> {
        Ok(ScenarioConnection { stream: BufferedTcpStream::connect(self.context.server(node)).await?, node })
    }

    async fn is_usable(connection: &mut ScenarioConnection) -> bool {
        connection.stream.is_usable()
    }

    /// Goes through the scenario once, and then proves its write, which a later step must not have undone.
    async fn prepare(&self, connection: &mut ScenarioConnection, _: usize) -> Result<Option<String>> {
        let number = FIRST_TRIAL_NUMBER + self.trials.replace(self.trials.get() + 1);
        let mut written = None;
        self.run_pass(connection, number, |session| written = Some(session.clone())).await.require_success()?;
        if let Some((proof, session)) = self.scenario.proof.as_ref().zip(written) {
            let is_there = self.has_write(connection, proof, session).await.context("with repeat_at_end")?;
            ensure!(
                is_there,
                "the step with repeat_at_end fails when it is repeated; does a later step undo the write?"
            );
        }
        Ok(None)
    }

    async fn perform(
        &self,
        connection: &mut ScenarioConnection,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let OperationAction::Custom { number, .. } = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let keep = |session: &ScenarioSession| drop(self.writes.borrow_mut().insert(number, session.clone()));
        Ok(self.run_pass(connection, number, keep).await)
    }

    fn acknowledged_write(&self, action: OperationAction) -> Option<String> {
        let OperationAction::Custom { number, .. } = action else { return None };
        let label = self.scenario.proof.as_ref()?.label(self.writes.borrow().get(&number)?);
        Some(label.unwrap_or_else(|| format!("{NUMBER} {number}")))
    }

    /// The numbers of the acknowledged writes that the node has.
    async fn read_set(&self, connection: &mut ScenarioConnection) -> Result<Vec<String>> {
        let (node, proof) = (connection.node, self.scenario.proof.as_ref().context("no step is repeated")?);
        let numbers: Vec<_> = self.writes.borrow().keys().copied().collect();
        let is_proved = |&number: &u64| self.proved.borrow().contains(&(node, number));
        let unproved: Vec<_> = numbers.iter().copied().filter(|number| !is_proved(number)).collect();
        let prove_all = async |share: &[u64]| {
            let mut connection = self.connect(node).await?;
            for &number in share {
                let session = self.writes.borrow()[&number].clone();
                if self.has_write(&mut connection, proof, session).await? {
                    self.proved.borrow_mut().insert((node, number));
                }
            }
            anyhow::Ok(())
        };
        // A server that handles one connection at a time would never get to the others while this one is open.
        connection.stream.close().await;
        let connections = PROOF_CONNECTIONS.min(self.context.keys.connections.unwrap_or(usize::MAX));
        try_join_all(unproved.chunks(unproved.len().div_ceil(connections).max(1)).map(&prove_all)).await?;
        let as_member = |number: u64| (number as i64 + self.context.key_offset.get()).to_string();
        Ok(numbers.into_iter().filter(is_proved).map(as_member).collect())
    }

    /// A service that has lost its data may give out the same ids again, and a later write then stands in for a lost one.
    async fn conclude(&self, _: Instant) -> Result<()> {
        let Some(proof) = &self.scenario.proof else { return Ok(()) };
        let (writes, mut seen) = (self.writes.borrow(), HashSet::new());
        let repeats = writes.values().filter(|session| !seen.insert(proof.identity(&self.scenario, session))).count();
        if repeats > 0 {
            self.context.recorder.note_inconclusive(format!(
                "The step {} cannot tell {repeats} of the acknowledged writes from earlier ones, which may be lost. Send \
                 {{{{{NUMBER}}}}} with the write, and have that step assert it.",
                self.scenario.steps[proof.proving_step].name
            ));
        }
        Ok(())
    }
}
