//! The API through which a running experiment takes faults and questions from outside.

mod listener;

pub use listener::ControlListener;

use crate::faults;
use crate::runner::{RunContextRef, RunPhase};
use anyhow::Result;
use proxy::HttpApiError;
use serde_json::{Value, json};
use std::time::Duration;
use web::{HttpRequest, HttpResponse};

/// While a query runs, nothing is recorded and no trigger is looked at.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

type ControlApiResult = Result<Value, HttpApiError>;

pub fn start(context: RunContextRef, control_listener: &ControlListener, variant: &str) -> Result<()> {
    let (listener, token, variant) =
        (control_listener.listener.try_clone()?, control_listener.token.clone(), variant.to_owned());
    let answer = async move |request: HttpRequest| {
        let is_allowed = request.bearer.as_ref().is_some_and(|given| token.matches(given));
        let refusal = HttpApiError::new(401, "send the control file's token, as in Authorization: Bearer TOKEN");
        match if is_allowed { route(context, &variant, request).await } else { Err(refusal) } {
            Ok(value) => HttpResponse::json(200, value),
            Err(HttpApiError { status, text }) => {
                HttpResponse::json(status, json!({ "error": text, "status": status }))
            }
        }
    };
    context.spawn(async move { match web::serve(listener, "localhost", answer).await? {} });
    Ok(())
}

async fn route(
    context: RunContextRef,
    variant: &str,
    HttpRequest { method, path, body, .. }: HttpRequest,
) -> ControlApiResult {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let body = || {
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        serde_json::from_slice::<Value>(text)
            .map_err(|error| HttpApiError::new(400, format!("the body is not JSON: {error}")))
    };
    let index_of = |number: &str| {
        let index = number.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        index
            .filter(|&index| index < context.faults.all().len())
            .ok_or(HttpApiError::new(404, "there is no such fault"))
    };
    match (&*method, &*path) {
        ("GET", ["status"]) => Ok(status(context, variant)),
        ("GET", ["faults"]) => Ok((0..context.faults.all().len()).map(|index| fault_summary(context, index)).collect()),
        ("POST", ["faults"]) => add_fault(context, body()?).await,
        ("GET", ["faults", number]) => fault_details(context, index_of(number)?).await,
        ("DELETE", ["faults", number]) => cancel_fault(context, index_of(number)?).await,
        ("POST", ["query"]) => match body()?["sql"].as_str() {
            Some(sql) => query(context, sql.into()).await,
            None => Err(HttpApiError::new(400, "send the query as in {\"sql\": \"SELECT * FROM nodes\"}")),
        },
        _ => Err(HttpApiError::new(
            404,
            "there are GET /status, GET or POST /faults, GET or DELETE /faults/N, and POST /query",
        )),
    }
}

fn status(context: RunContextRef, variant: &str) -> Value {
    let (phase, (operations, ok)) = (*context.phase.borrow(), context.workload_control.counts());
    let node = |host: usize| {
        let (name, state) = (&*context.nodes[host].name, context.nodes[host].current_state());
        json!({ "node": name, "running": state.is_running, "ready": state.is_ready, "paused": state.pause_count > 0 })
    };
    json!({
        "variant": variant,
        "state": match phase { RunPhase::Starting => "starting", RunPhase::Measuring => "measuring", _ => "finishing" },
        "time_s": (phase > RunPhase::Starting).then(|| context.measured_s()),
        "duration_s": context.variant.duration().as_secs_f64(),
        "operations": operations,
        "ok": ok,
        "nodes": (0..context.variant.layout.nodes().len()).map(node).collect::<Value>(),
    })
}

fn fault_summary(context: RunContextRef, index: usize) -> Value {
    let entry = context.faults.get(index);
    let (fault, fault_status) = (&entry.fault, entry.status.borrow());
    let state = match (fault_status.is_done, fault_status.firing_ids.is_empty()) {
        (true, _) => "over",
        (false, true) => "waiting",
        (false, false) => "fired",
    };
    json!({
        "number": index + 1,
        "kind": fault.kind.name(),
        "name": fault.name,
        "from_outside": fault.is_from_outside,
        "state": state,
        "failures": fault_status.failures,
    })
}

/// With its rows of the `faults` view.
async fn fault_details(context: RunContextRef, index: usize) -> ControlApiResult {
    let (mut all, firings) =
        (fault_summary(context, index), context.faults.get(index).status.borrow().firing_ids.clone());
    let ids = firings.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
    let columns = "id, node, start_s, end_s, applied, evidence";
    all["hits"] = query(context, format!("SELECT {columns} FROM faults WHERE id IN ({ids})")).await?;
    Ok(all)
}

/// A fault that has failed is never answered with success.
async fn fault_outcome(context: RunContextRef, index: usize) -> ControlApiResult {
    let failures = context.faults.get(index).status.borrow().failures.join(" ");
    if failures.is_empty() { fault_details(context, index).await } else { Err(HttpApiError::new(422, failures)) }
}

async fn add_fault(context: RunContextRef, keys: Value) -> ControlApiResult {
    if *context.phase.borrow() != RunPhase::Measuring {
        return Err(HttpApiError::new(409, "faults are taken only while /status says measuring"));
    }
    let others = context.faults.all().into_iter().map(|entry| entry.fault.clone()).collect();
    let fault = context.variant.parse_api_fault(&keys, others).map_err(|error| HttpApiError::new(400, error))?;
    let has_trigger = fault.at.or(fault.every).or(fault.random).or(fault.wait).is_some()
        || [&fault.after, &fault.log_pattern(), &fault.on_fault, &fault.when].iter().any(|key| key.is_some());
    let index = context.faults.add(fault);
    context.spawn(faults::run(context, index));
    if !has_trigger {
        context.faults.get(index).wait_for_status(|it| it.is_done || !it.firing_ids.is_empty()).await;
    }
    fault_outcome(context, index).await
}

async fn cancel_fault(context: RunContextRef, index: usize) -> ControlApiResult {
    let entry = context.faults.get(index);
    if !entry.fault.is_from_outside {
        return Err(HttpApiError::new(409, "a fault of the file runs as the file says"));
    }
    entry.status.send_modify(|fault_status| fault_status.is_cancelled = true);
    entry.wait_for_status(|fault_status| fault_status.is_done).await;
    fault_outcome(context, index).await
}

async fn query(context: RunContextRef, sql: String) -> ControlApiResult {
    // A task of its own, so that the query is interrupted even if the client has gone.
    let task = tokio::task::spawn_local(async move { context.recorder.query_with_timeout(&sql, QUERY_TIMEOUT).await });
    let table =
        task.await.map_err(|error| HttpApiError::new(500, error))?.map_err(|error| HttpApiError::new(400, error))?;
    Ok(json!(results::to_json(&table)))
}
