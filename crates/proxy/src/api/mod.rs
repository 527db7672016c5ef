//! Toxiproxy's HTTP API, and rules beside its toxics.

mod bodies;
pub mod config;
mod metrics;
mod routes;

use crate::engine::{Engine, Proxies, Refusal};
use crate::web::{Request, Response};
use bodies::ProxyBody;
use routes::*;
use serde_json::json;

/// Clients choose between POST and PATCH by it.
const TOXIPROXY_VERSION: &str = "2.12.0";

pub async fn answer(engine: &Engine, request: Request) -> Response {
    route(engine, request).await.unwrap_or_else(|Refusal { status, text }| {
        Response::text(status, format!("{}\n", json!({ "error": text, "status": status })))
    })
}

/// Addresses to listen on are looked up here, where that holds up no connection.
async fn route(engine: &Engine, request: Request) -> Answer {
    let path: Vec<_> = request.path.iter().map(String::as_str).collect();
    match (&*request.method, &*path) {
        ("POST", ["proxies"]) => {
            let body: ProxyBody = bodies::parse(&request.body)?;
            let spec = body.check_request("").and_then(|()| body.spec())?;
            engine.call(move |proxies| create(proxies, spec, &body)).await
        }
        ("POST" | "PATCH", ["proxies", name]) if !name.is_empty() => {
            let (name, body) = (name.to_string(), bodies::parse::<ProxyBody>(&request.body));
            let change = body.and_then(|body| Ok((body.address()?, body)));
            let change = move |proxies: &mut Proxies| {
                let (listen, body) = proxies.get(&name).and(change)?;
                update(proxies, &name, listen, body)
            };
            engine.call(change).await
        }
        ("POST", ["populate"]) => {
            let entry = |(index, body): (usize, ProxyBody)| {
                body.check_request(&format!(" at proxy {}", index + 1))?;
                Ok((body.spec()?, body.enabled.unwrap_or(true)))
            };
            let bodies = bodies::parse::<Vec<ProxyBody>>(&request.body);
            match bodies.and_then(|bodies| bodies.into_iter().enumerate().map(entry).collect()) {
                Ok(entries) => engine.call(|proxies| Ok(populate(proxies, entries))).await,
                Err(refusal) => Ok(populated(Vec::new(), Err(refusal))),
            }
        }
        _ => engine.call(move |proxies| route_in_engine(proxies, &request)).await,
    }
}

fn route_in_engine(proxies: &mut Proxies, Request { method, path, body, .. }: &Request) -> Answer {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let (found, nothing) = (|value| Ok(Response::json(200, value)), Response::text(204, ""));
    let not_found = Ok(Response::text(404, "404 page not found\n"));
    match (&**method, &*path) {
        (_, [.., ""]) => not_found,
        ("GET", ["version"]) => {
            let body = format!("{{\"version\": \"{TOXIPROXY_VERSION}\"}}\n");
            Ok(Response { status: 200, content_type: "application/json;charset=utf-8", body })
        }
        ("GET", ["metrics"]) => {
            let content_type = "text/plain; version=0.0.4; charset=utf-8";
            Ok(Response { status: 200, content_type, body: metrics::render(proxies) })
        }
        ("POST", ["reset"]) => proxies.reset().map(|()| nothing),
        ("GET", ["proxies"]) => found(proxies.each().map(|proxy| (proxy.spec.name.clone(), describe(proxy))).collect()),
        ("GET", ["proxies", name]) => found(describe(proxies.get(name)?)),
        ("DELETE", ["proxies", name]) => proxies.delete(name).map(|()| nothing),
        ("GET", ["proxies", name, "toxics"]) => found(describe_toxics(proxies.get(name)?)),
        ("POST", ["proxies", name, "toxics"]) => add_toxic(proxies, name, body),
        ("GET", ["proxies", name, "toxics", toxic]) => {
            let toxics = &proxies.get(name)?.toxics;
            found(toxics[position(toxics, toxic)?].describe())
        }
        ("POST" | "PATCH", ["proxies", name, "toxics", toxic]) => update_toxic(proxies, name, toxic, body),
        ("DELETE", ["proxies", name, "toxics", toxic]) => {
            proxies.change_toxics(name, |toxics, _| Ok(toxics.remove(position(toxics, toxic)?))).map(|_| nothing)
        }
        ("GET", ["proxies", name, "rules"]) => found(describe_rules(proxies.get(name)?)),
        ("POST", ["proxies", name, "rules"]) => add_rule(proxies, name, body),
        ("GET", ["proxies", name, "rules", rule]) => found(describe_rule(proxies.rule(name, rule)?)),
        ("DELETE", ["proxies", name, "rules", rule]) => proxies.remove_rule(name, rule).map(|_| nothing),
        (_, ["version" | "metrics" | "reset" | "populate" | "proxies"] | ["proxies", _])
        | (_, ["proxies", _, "toxics" | "rules"] | ["proxies", _, "toxics" | "rules", _]) => {
            Ok(Response::text(405, ""))
        }
        _ => not_found,
    }
}
