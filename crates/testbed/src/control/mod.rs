//! The API through which a running experiment takes faults and questions from outside.

mod door;

pub use door::Door;

use crate::director::{Act, Shared};
use crate::faults;
use anyhow::Result;
use proxy::Refusal;
use proxy::web::{self, Request, Response};
use serde_json::{Value, json};
use std::time::Duration;

/// While a query runs, nothing is recorded and no trigger is looked at.
const LONGEST_QUERY: Duration = Duration::from_secs(2);

type Answer = Result<Value, Refusal>;

pub fn start(stage: Shared, door: &Door, variant: &str) -> Result<()> {
    let (listener, token, variant) = (door.listener.try_clone()?, door.token.clone(), variant.to_owned());
    let answer = async move |request: Request| {
        let is_allowed = request.bearer.as_ref().is_some_and(|given| token.is(given));
        let refusal = Refusal::new(401, "send the control file's token, as in Authorization: Bearer TOKEN");
        match if is_allowed { route(stage, &variant, request).await } else { Err(refusal) } {
            Ok(value) => Response::json(200, value),
            Err(Refusal { status, text }) => Response::json(status, json!({ "error": text, "status": status })),
        }
    };
    stage.spawn(async move { match web::serve(listener, "localhost", answer).await? {} });
    Ok(())
}

async fn route(stage: Shared, variant: &str, Request { method, path, body, .. }: Request) -> Answer {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let body = || {
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        serde_json::from_slice::<Value>(text)
            .map_err(|error| Refusal::new(400, format!("the body is not JSON: {error}")))
    };
    let index_of = |number: &str| {
        let index = number.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        index.filter(|&index| index < stage.roster.all().len()).ok_or(Refusal::new(404, "there is no such fault"))
    };
    match (&*method, &*path) {
        ("GET", ["status"]) => Ok(status(stage, variant)),
        ("GET", ["faults"]) => Ok((0..stage.roster.all().len()).map(|index| outline(stage, index)).collect()),
        ("POST", ["faults"]) => begin(stage, body()?).await,
        ("GET", ["faults", number]) => describe(stage, index_of(number)?).await,
        ("DELETE", ["faults", number]) => lift(stage, index_of(number)?).await,
        ("POST", ["query"]) => match body()?["sql"].as_str() {
            Some(sql) => query(stage, sql.into()).await,
            None => Err(Refusal::new(400, "send the query as in {\"sql\": \"SELECT * FROM nodes\"}")),
        },
        _ => Err(Refusal::new(
            404,
            "there are GET /status, GET or POST /faults, GET or DELETE /faults/N, and POST /query",
        )),
    }
}

fn status(stage: Shared, variant: &str) -> Value {
    let (act, (operations, ok)) = (*stage.act.borrow(), stage.control.counts());
    let node = |host: usize| {
        let (name, state) = (&*stage.nodes[host].name, stage.nodes[host].now());
        json!({ "node": name, "running": state.is_running, "ready": state.is_ready, "paused": state.pauses > 0 })
    };
    json!({
        "variant": variant,
        "state": match act { Act::Starting => "starting", Act::Measuring => "measuring", _ => "finishing" },
        "time_s": (act > Act::Starting).then(|| stage.now()),
        "duration_s": stage.variant.duration().as_secs_f64(),
        "operations": operations,
        "ok": ok,
        "nodes": (0..stage.variant.layout.nodes().len()).map(node).collect::<Value>(),
    })
}

fn outline(stage: Shared, index: usize) -> Value {
    let entry = stage.roster.get(index);
    let (fault, standing) = (&entry.fault, entry.standing.borrow());
    let state = match (standing.is_done, standing.firings.is_empty()) {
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
        "failures": standing.failures,
    })
}

/// With its rows of the `faults` view.
async fn describe(stage: Shared, index: usize) -> Answer {
    let (mut all, firings) = (outline(stage, index), stage.roster.get(index).standing.borrow().firings.clone());
    let ids = firings.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
    let columns = "id, node, start_s, end_s, applied, evidence";
    all["hits"] = query(stage, format!("SELECT {columns} FROM faults WHERE id IN ({ids})")).await?;
    Ok(all)
}

/// A fault that has failed is never answered with success.
async fn outcome(stage: Shared, index: usize) -> Answer {
    let failures = stage.roster.get(index).standing.borrow().failures.join(" ");
    if failures.is_empty() { describe(stage, index).await } else { Err(Refusal::new(422, failures)) }
}

async fn begin(stage: Shared, keys: Value) -> Answer {
    if *stage.act.borrow() != Act::Measuring {
        return Err(Refusal::new(409, "faults are taken only while /status says measuring"));
    }
    let others = stage.roster.all().into_iter().map(|entry| entry.fault.clone()).collect();
    let fault = stage.variant.read_fault(&keys, others).map_err(|error| Refusal::new(400, error))?;
    let has_trigger = fault.at.or(fault.every).or(fault.random).or(fault.wait).is_some()
        || [&fault.after, &fault.log_pattern(), &fault.on_fault, &fault.when].iter().any(|key| key.is_some());
    let index = stage.roster.add(fault);
    stage.spawn(faults::run(stage, index));
    if !has_trigger {
        stage.roster.get(index).until(|it| it.is_done || !it.firings.is_empty()).await;
    }
    outcome(stage, index).await
}

async fn lift(stage: Shared, index: usize) -> Answer {
    let entry = stage.roster.get(index);
    if !entry.fault.is_from_outside {
        return Err(Refusal::new(409, "a fault of the file runs as the file says"));
    }
    entry.standing.send_modify(|standing| standing.is_lifted = true);
    entry.until(|standing| standing.is_done).await;
    outcome(stage, index).await
}

async fn query(stage: Shared, sql: String) -> Answer {
    // A task of its own, so that the query is interrupted even if the client has gone.
    let task = tokio::task::spawn_local(async move { stage.recorder.query_within(&sql, LONGEST_QUERY).await });
    let table = task.await.map_err(|error| Refusal::new(500, error))?.map_err(|error| Refusal::new(400, error))?;
    Ok(json!(results::to_json(&table)))
}
