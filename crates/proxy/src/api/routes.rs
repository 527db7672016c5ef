//! The handlers of the API's routes, and the JSON in their responses. They run on the engine's thread.

use super::bodies;
use super::bodies::{MalformedProxyApiBodyError, ProxyDefinition, ToxicRequestBody};
use crate::engine::{ProxyApiError, ProxyInstance, ProxyRegistry, ProxySpec};
use crate::toxics::ToxicConfig;
use interceptor::{MessageFaultRule, ProxyStreamDirection};
use serde_json::{Value, json};
use std::net::SocketAddr;
use web::HttpResponse;

/// The response to an API request, or the error to send in its place.
pub type ApiResult = Result<HttpResponse, ProxyApiError>;

/// Returns a rule's settings and counters as JSON.
pub fn describe_rule(rule: &MessageFaultRule) -> Value {
    let counts = rule.counts.get();
    let mut description = json!(rule.spec);
    description["matched"] = counts.matched.into();
    description["hits"] = counts.hits.into();
    description["missed"] = counts.missed.into();
    description
}

pub fn describe_rules(proxy: &ProxyInstance) -> Value {
    proxy.rules.iter().map(|rule| describe_rule(rule)).collect()
}

/// Returns a proxy's toxics as JSON, with the upstream ones first.
pub fn describe_toxics(proxy: &ProxyInstance) -> Value {
    let toxics_in = |direction| proxy.toxics.iter().filter(move |toxic| toxic.direction == direction);
    ProxyStreamDirection::BOTH.into_iter().flat_map(toxics_in).map(ToxicConfig::to_json).collect()
}

/// Returns a proxy as JSON. A proxy without a protocol has exactly the keys that it has in Toxiproxy.
pub fn describe_proxy(proxy: &ProxyInstance) -> Value {
    let ProxySpec { name, listen, upstream, protocol, .. } = &proxy.spec;
    let enabled = proxy.listener.is_some();
    let toxics = describe_toxics(proxy);
    let mut description =
        json!({ "name": name, "listen": listen, "upstream": upstream, "enabled": enabled, "toxics": toxics });
    if let Some(protocol) = protocol {
        description["protocol"] = protocol.name().into();
        description["traffic"] = json!(proxy.traffic);
        description["rules"] = describe_rules(proxy);
    }
    description
}

pub fn create_proxy(proxies: &mut ProxyRegistry, spec: ProxySpec, body: &ProxyDefinition) -> ApiResult {
    proxies.create(spec, body.enabled.unwrap_or(true))?;
    Ok(HttpResponse::json(201, describe_proxy(proxies.get(&body.name)?)))
}

pub fn update_proxy(
    proxies: &mut ProxyRegistry,
    name: &str,
    listen: Option<SocketAddr>,
    body: ProxyDefinition,
) -> ApiResult {
    let proxy = proxies.get(name)?;
    let mut spec = proxy.spec.clone();
    let is_enabled = body.enabled.unwrap_or(proxy.listener.is_some());
    body.validate_no_rules()?;
    if body.protocol.is_some_and(|protocol| protocol.0 != spec.protocol) {
        return Err(ProxyApiError::new(
            400,
            "a proxy's protocol cannot be changed; delete the proxy and make it again",
        ));
    }
    spec.listen = listen.unwrap_or(spec.listen);
    spec.upstream = body.upstream.unwrap_or(spec.upstream);
    proxies.update(spec, is_enabled)?;
    Ok(HttpResponse::json(200, describe_proxy(proxies.get(name)?)))
}

/// Creates or replaces each proxy, given with whether it is to be enabled, and stops at the first error. An existing
/// proxy with the same settings is left alone.
pub fn populate(proxies: &mut ProxyRegistry, entries: Vec<(ProxySpec, bool)>) -> HttpResponse {
    let mut done = Vec::new();
    let result = entries.into_iter().try_for_each(|(spec, is_enabled)| {
        let name = spec.name.clone();
        if !proxies.get(&name).is_ok_and(|proxy| proxy.spec == spec) {
            // This fails only if there is no proxy to replace.
            let _ = proxies.delete(&name);
            proxies.create(spec, is_enabled)?;
        }
        proxies.get(&name).map(|proxy| done.push(describe_proxy(proxy)))
    });
    populate_response(done, result)
}

/// Builds the response to `POST /populate`, which lists the proxies that were handled even after an error.
pub fn populate_response(done: Vec<Value>, result: Result<(), ProxyApiError>) -> HttpResponse {
    let done = Some(done).filter(|done| !done.is_empty());
    match result {
        Ok(()) => HttpResponse::json(201, json!({ "proxies": done })),
        Err(ProxyApiError { status, text }) => {
            HttpResponse::json(status, json!({ "error": text, "status": status, "proxies": done }))
        }
    }
}

pub fn toxic_index(toxics: &[ToxicConfig], name: &str) -> Result<usize, ProxyApiError> {
    toxics.iter().position(|toxic| toxic.name == name).ok_or(ProxyApiError::new(404, "toxic not found"))
}

/// Adds a toxic to a proxy. The error type is the caller's, since the config file's loader words its errors
/// differently.
pub fn add_toxic<E>(proxies: &mut ProxyRegistry, name: &str, body: &[u8]) -> Result<HttpResponse, E>
where
    E: From<ProxyApiError> + From<MalformedProxyApiBodyError>,
{
    proxies.change_toxics(name, |toxics, spec| {
        let body: ToxicRequestBody = bodies::parse(body)?;
        let toxic = body.to_toxic()?;
        if toxic_index(toxics, &toxic.name).is_ok() {
            return Err(ProxyApiError::new(409, "toxic already exists").into());
        } else if spec.is_udp() && toxic.kind.is_tcp_only() {
            return Err(ProxyApiError::new(
                400,
                format!("{} is for TCP, and this proxy is for UDP", toxic.kind.name()),
            )
            .into());
        }
        Ok(HttpResponse::json(200, toxics.push_mut(body.apply_to(toxic)?).to_json()))
    })
}

pub fn update_toxic(proxies: &mut ProxyRegistry, name: &str, toxic: &str, body: &[u8]) -> ApiResult {
    proxies.change_toxics(name, |toxics, _| {
        let index = toxic_index(toxics, toxic)?;
        toxics[index] = bodies::parse::<ToxicRequestBody>(body)?.apply_to(toxics[index].clone())?;
        Ok(HttpResponse::json(200, toxics[index].to_json()))
    })
}

pub fn add_rule(proxies: &mut ProxyRegistry, name: &str, body: &[u8]) -> ApiResult {
    proxies.get(name)?;
    let spec = bodies::parse_rule(body)?;
    let rule = spec.name.clone();
    proxies.add_rule(name, spec)?;
    Ok(HttpResponse::json(200, describe_rule(proxies.rule(name, &rule)?)))
}
