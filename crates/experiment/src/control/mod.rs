//! The control API: the HTTP interface through which a running experiment takes faults and queries from outside.

mod listener;

pub use listener::ControlApiListener;

use crate::file::parse_api_fault;
use crate::injection::{FaultScheduler, RegisteredRunFault};
use crate::nodes::NodeHandle;
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use anyhow::Result;
use proxy::ProxyApiError;
use serde_json::{Value, json};
use std::rc::Rc;
use std::time::Duration;
use web::{HttpAuthToken, HttpRequest, HttpResponse};

/// How long a client's query may take. While it runs, nothing is recorded and no trigger's query is answered.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// The JSON body of a successful answer of the control API, or an error with its HTTP status.
type ControlApiResult<T = Value> = Result<T, ProxyApiError>;

/// Serves the control API in the background, for as long as the run lasts.
pub fn start(scheduler: Rc<FaultScheduler>, control_listener: &ControlApiListener, run_name: &str) -> Result<()> {
    let listener = control_listener.listener.try_clone()?;
    let api = ControlApiHandler {
        scheduler: scheduler.clone(),
        token: control_listener.token.clone(),
        run_name: run_name.into(),
    };
    let answer = async move |request: HttpRequest| match api.route(request).await {
        Ok(value) => HttpResponse::json(200, value),
        Err(ProxyApiError { status, text }) => HttpResponse::json(status, json!({ "error": text, "status": status })),
    };
    scheduler.run().spawn(async move { match web::serve(listener, "localhost", answer).await? {} });
    Ok(())
}

/// Answers the requests to the control API of one run.
struct ControlApiHandler {
    scheduler: Rc<FaultScheduler>,
    token: HttpAuthToken,
    /// The name of the run in the `variant` column of the results.
    run_name: String,
}

impl ControlApiHandler {
    fn run(&self) -> &ExperimentRunContext {
        self.scheduler.run()
    }

    async fn route(&self, HttpRequest { method, path, body, bearer, .. }: HttpRequest) -> ControlApiResult {
        if !bearer.is_some_and(|given| self.token.matches(&given)) {
            return Err(ProxyApiError::new(401, "send the control file's token, as in Authorization: Bearer TOKEN"));
        }
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        match (&*method, &*path) {
            ("GET", ["status"]) => Ok(self.status()),
            ("GET", ["faults"]) => Ok(self.scheduler.registry.all().iter().map(|entry| fault_summary(entry)).collect()),
            ("POST", ["faults"]) => self.add_fault(&parse_body(&body)?).await,
            ("GET", ["faults", number]) => self.fault_details(&*self.find_fault(number)?).await,
            ("DELETE", ["faults", number]) => self.cancel_fault(&*self.find_fault(number)?).await,
            ("POST", ["query"]) => match parse_body(&body)?["sql"].as_str() {
                Some(sql) => self.query(sql.into()).await,
                None => Err(ProxyApiError::new(400, "send the query as in {\"sql\": \"SELECT * FROM nodes\"}")),
            },
            _ => Err(ProxyApiError::new(
                404,
                "there are GET /status, GET or POST /faults, GET or DELETE /faults/N, and POST /query",
            )),
        }
    }

    /// Finds a fault by its number in a request's path, which counts from 1.
    fn find_fault(&self, number: &str) -> ControlApiResult<Rc<RegisteredRunFault>> {
        let index = number.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let entry = index.and_then(|index| self.scheduler.registry.get(index));
        entry.ok_or_else(|| ProxyApiError::new(404, "there is no such fault"))
    }

    fn status(&self) -> Value {
        let run = self.run();
        let (operations, ok) = run.workload.counts();
        let nodes = &self.scheduler.injector.nodes[..run.variant.node_count()];
        let node_status = |node: &NodeHandle| {
            let state = node.current_state();
            let is_paused = state.pause_count > 0;
            json!({ "node": node.name, "running": state.is_running, "ready": state.is_ready, "paused": is_paused })
        };
        let state = match run.clock.phase() {
            ServiceRunPhase::Starting => "starting",
            ServiceRunPhase::Measuring => "measuring",
            ServiceRunPhase::Draining | ServiceRunPhase::Recovering => "finishing",
        };
        json!({
            "variant": self.run_name,
            "state": state,
            "time_s": run.clock.has_measurement_begun().then(|| run.clock.measured_s()),
            "duration_s": run.variant.duration().as_secs_f64(),
            "operations": operations,
            "ok": ok,
            "nodes": nodes.iter().map(node_status).collect::<Value>(),
        })
    }

    /// Describes a fault, together with its rows of the `faults` view.
    async fn fault_details(&self, entry: &RegisteredRunFault) -> ControlApiResult {
        let mut details = fault_summary(entry);
        let ids = entry.status.borrow().firing_ids.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
        let columns = "id, node, start_s, end_s, applied, evidence";
        details["hits"] = self.query(format!("SELECT {columns} FROM faults WHERE id IN ({ids})")).await?;
        Ok(details)
    }

    /// Answers a request that has added or cancelled a fault. A fault that has failed is never answered with success.
    async fn fault_outcome(&self, entry: &RegisteredRunFault) -> ControlApiResult {
        let failures = entry.status.borrow().failures.join(" ");
        if failures.is_empty() { self.fault_details(entry).await } else { Err(ProxyApiError::new(422, failures)) }
    }

    /// Adds a fault to the run. If it has no trigger, the answer waits until the fault has been applied.
    async fn add_fault(&self, keys: &Value) -> ControlApiResult {
        if self.run().clock.phase() != ServiceRunPhase::Measuring {
            return Err(ProxyApiError::new(409, "faults are taken only while /status says measuring"));
        }
        let earlier_faults = self.scheduler.registry.all().iter().map(|entry| entry.fault.clone()).collect();
        let fault = parse_api_fault(&self.run().variant, keys, earlier_faults)
            .map_err(|error| ProxyApiError::new(400, error))?;
        let entry = self.scheduler.add(fault);
        if entry.fault.schedule.is_immediate() {
            entry.wait_for_status(|status| status.is_done || !status.firing_ids.is_empty()).await;
        }
        self.fault_outcome(&entry).await
    }

    /// Stops a fault that came through the API from firing, and waits until it has been undone.
    async fn cancel_fault(&self, entry: &RegisteredRunFault) -> ControlApiResult {
        if !entry.fault.origin.is_api {
            return Err(ProxyApiError::new(409, "a fault of the file runs as the file says"));
        }
        entry.status.send_modify(|status| status.is_cancelled = true);
        entry.wait_for_status(|status| status.is_done).await;
        self.fault_outcome(entry).await
    }

    async fn query(&self, sql: String) -> ControlApiResult {
        let recorder = self.run().recorder.clone();
        // The query gets a task of its own, so that it is interrupted in time even if the client has gone.
        let task = tokio::task::spawn_local(async move { recorder.query_with_timeout(&sql, QUERY_TIMEOUT).await });
        let outcome = task.await.map_err(|error| ProxyApiError::new(500, error))?;
        let table = outcome.map_err(|error| ProxyApiError::new(400, error))?;
        Ok(json!(results::to_json(&table)))
    }
}

/// Parses a request's body as JSON, after a byte order mark if it has one.
fn parse_body(body: &[u8]) -> ControlApiResult {
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(text).map_err(|error| ProxyApiError::new(400, format!("the body is not JSON: {error}")))
}

/// Describes a fault and its state, without its rows.
fn fault_summary(entry: &RegisteredRunFault) -> Value {
    let fault = &entry.fault;
    let status = entry.status.borrow();
    let state = if status.is_done {
        "over"
    } else if status.firing_ids.is_empty() {
        "waiting"
    } else {
        "fired"
    };
    json!({
        "number": entry.index + 1,
        "kind": fault.kind.name(),
        "name": fault.name(),
        "from_outside": fault.origin.is_api,
        "state": state,
        "failures": status.failures,
    })
}
