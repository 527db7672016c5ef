//! What each request does, in the engine's thread.

use super::bodies::{self, ProxyBody, ToxicBody};
use crate::engine::{Proxies, Proxy, ProxySpec, Refusal};
use crate::rules::Rule;
use crate::toxics::Toxic;
use crate::way::Way;
use crate::web::Response;
use serde_json::{Value, json};
use std::net::SocketAddr;

pub type Answer = Result<Response, Refusal>;

pub fn describe_rule(rule: &Rule) -> Value {
    let (mut all, counts) = (json!(rule.spec), rule.counts.get());
    (all["matched"], all["hits"], all["missed"]) = (counts.matched.into(), counts.hits.into(), counts.missed.into());
    all
}

pub fn describe_rules(proxy: &Proxy) -> Value {
    proxy.rules.iter().map(|rule| describe_rule(rule)).collect()
}

pub fn describe_toxics(proxy: &Proxy) -> Value {
    let of = |way| proxy.toxics.iter().filter(move |toxic| toxic.way == way);
    Way::BOTH.into_iter().flat_map(of).map(Toxic::describe).collect()
}

/// A proxy without a protocol looks just as it does in Toxiproxy.
pub fn describe(proxy: &Proxy) -> Value {
    let ProxySpec { name, listen, upstream, protocol, .. } = &proxy.spec;
    let (enabled, toxics) = (proxy.listener.is_some(), describe_toxics(proxy));
    let mut all = json!({ "name": name, "listen": listen, "upstream": upstream, "enabled": enabled, "toxics": toxics });
    if let Some(protocol) = protocol {
        (all["protocol"], all["traffic"]) = (protocol.name().into(), json!(proxy.traffic));
        all["rules"] = describe_rules(proxy);
    }
    all
}

pub fn create(proxies: &mut Proxies, spec: ProxySpec, body: &ProxyBody) -> Answer {
    proxies.create(spec, body.enabled.unwrap_or(true))?;
    Ok(Response::json(201, describe(proxies.get(&body.name)?)))
}

pub fn update(proxies: &mut Proxies, name: &str, listen: Option<SocketAddr>, body: ProxyBody) -> Answer {
    let proxy = proxies.get(name)?;
    let (mut spec, is_enabled) = (proxy.spec.clone(), body.enabled.unwrap_or(proxy.listener.is_some()));
    body.check_no_rules()?;
    if body.protocol.is_some_and(|protocol| protocol.0 != spec.protocol) {
        return Err(Refusal::new(400, "a proxy's protocol cannot be changed; delete the proxy and make it again"));
    }
    (spec.listen, spec.upstream) = (listen.unwrap_or(spec.listen), body.upstream.unwrap_or(spec.upstream));
    proxies.update(spec, is_enabled)?;
    Ok(Response::json(200, describe(proxies.get(name)?)))
}

/// A proxy that is there already, just so, is left as it is.
pub fn populate(proxies: &mut Proxies, entries: Vec<(ProxySpec, bool)>) -> Response {
    let mut done = Vec::new();
    let ended = entries.into_iter().try_for_each(|(spec, is_enabled)| {
        let name = spec.name.clone();
        if !proxies.get(&name).is_ok_and(|proxy| proxy.spec == spec) {
            let _ = proxies.delete(&name);
            proxies.create(spec, is_enabled)?;
        }
        proxies.get(&name).map(|proxy| done.push(describe(proxy)))
    });
    populated(done, ended)
}

pub fn populated(done: Vec<Value>, ended: Result<(), Refusal>) -> Response {
    let done = Some(done).filter(|done| !done.is_empty());
    match ended {
        Ok(()) => Response::json(201, json!({ "proxies": done })),
        Err(Refusal { status, text }) => {
            Response::json(status, json!({ "error": text, "status": status, "proxies": done }))
        }
    }
}

pub fn position(toxics: &[Toxic], name: &str) -> Result<usize, Refusal> {
    toxics.iter().position(|toxic| toxic.name == name).ok_or(Refusal::new(404, "toxic not found"))
}

pub fn add_toxic(proxies: &mut Proxies, name: &str, body: &[u8]) -> Answer {
    proxies.change_toxics(name, |toxics, spec| {
        let body: ToxicBody = bodies::parse(body)?;
        let toxic = body.toxic()?;
        if position(toxics, &toxic.name).is_ok() {
            return Err(Refusal::new(409, "toxic already exists"));
        } else if spec.is_udp() && toxic.kind.needs_a_stream() {
            return Err(Refusal::new(400, format!("{} is for TCP, and this proxy is for UDP", toxic.kind.name())));
        }
        Ok(Response::json(200, toxics.push_mut(body.applied_to(toxic)?).describe()))
    })
}

pub fn update_toxic(proxies: &mut Proxies, name: &str, toxic: &str, body: &[u8]) -> Answer {
    proxies.change_toxics(name, |toxics, _| {
        let index = position(toxics, toxic)?;
        toxics[index] = bodies::parse::<ToxicBody>(body)?.applied_to(toxics[index].clone())?;
        Ok(Response::json(200, toxics[index].describe()))
    })
}

pub fn add_rule(proxies: &mut Proxies, name: &str, body: &[u8]) -> Answer {
    proxies.get(name)?;
    let spec = bodies::rule(body)?;
    let rule = spec.name.clone();
    proxies.add_rule(name, spec)?;
    Ok(Response::json(200, describe_rule(proxies.rule(name, &rule)?)))
}
