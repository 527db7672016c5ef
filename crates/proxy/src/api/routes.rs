//! The handlers of the API's routes, and the JSON in their responses. They run on the engine's thread.

use super::bodies::{self, NewProxy, ProxyDefinition, ToxicRequestBody};
use super::warnings::RequestWarnings;
use crate::engine::{ProxyApiError, ProxyInstance, ProxyRegistry, ProxySpec, toxic_index};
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

/// Returns a proxy as JSON. A proxy without a protocol or TLS has exactly the keys that it has in Toxiproxy.
pub fn describe_proxy(proxy: &ProxyInstance) -> Value {
    let ProxySpec { name, listen, upstream, protocol, tls, .. } = &proxy.spec;
    let enabled = proxy.listener.is_some();
    let toxics = describe_toxics(proxy);
    let mut description =
        json!({ "name": name, "listen": listen, "upstream": upstream, "enabled": enabled, "toxics": toxics });
    if let Some(protocol) = protocol {
        description["protocol"] = protocol.name().into();
        description["rules"] = describe_rules(proxy);
    }
    if let Some(tls) = tls {
        description["tls"] = json!(tls.settings);
        description["tls_error"] = json!(proxy.tls_error);
    }
    if protocol.is_some() || tls.is_some() {
        description["traffic"] = json!(proxy.traffic);
    }
    description
}

/// Adds the faults of a request that creates a proxy. Each replaces one with the same name.
fn add_faults(proxies: &mut ProxyRegistry, proxy: NewProxy) -> Result<(), ProxyApiError> {
    let name = &proxy.spec.name;
    // Removing a fault fails only if there is none to replace.
    for toxic in &proxy.toxics {
        let _ = proxies.remove_toxic(name, &toxic.name);
    }
    for rule in &proxy.rules {
        let _ = proxies.remove_rule(name, &rule.name);
    }
    proxy.toxics.into_iter().try_for_each(|toxic| proxies.add_toxic(name, toxic))?;
    proxy.rules.into_iter().try_for_each(|rule| proxies.add_rule(name, rule))
}

/// Creates a proxy with all of its faults, or not at all. It listens only once it has them.
pub fn create_with_faults(proxies: &mut ProxyRegistry, proxy: NewProxy) -> Result<(), ProxyApiError> {
    let (spec, is_enabled) = (proxy.spec.clone(), proxy.enabled.unwrap_or(true));
    proxies.create(spec.clone(), false)?;
    let started = add_faults(proxies, proxy).and_then(|()| proxies.update(spec.clone(), is_enabled));
    started.or_else(|error| proxies.delete(&spec.name).and(Err(error)))
}

pub fn create_proxy(proxies: &mut ProxyRegistry, proxy: NewProxy, warnings: &RequestWarnings) -> ApiResult {
    let name = proxy.spec.name.clone();
    create_with_faults(proxies, proxy)?;
    Ok(HttpResponse::json(201, warnings.attach_to(describe_proxy(proxies.get(&name)?))))
}

pub fn update_proxy(
    proxies: &mut ProxyRegistry,
    name: &str,
    listen: Option<SocketAddr>,
    body: ProxyDefinition,
    mut warnings: RequestWarnings,
) -> ApiResult {
    let proxy = proxies.get(name)?;
    let mut spec = proxy.spec.clone();
    let is_enabled = body.enabled.unwrap_or(proxy.listener.is_some());
    if !body.rules.is_empty() {
        return Err(bodies::malformed("add rules one by one, with POST /proxies/NAME/rules"));
    } else if body.protocol.is_some_and(|protocol| protocol.0 != spec.protocol) {
        return Err(ProxyApiError::new(
            400,
            "a proxy's protocol cannot be changed; delete the proxy and make it again",
        ));
    } else if body.tls.as_ref().is_some_and(|key| key.settings().as_ref() != spec.tls.as_ref().map(|tls| &tls.settings))
    {
        return Err(ProxyApiError::new(400, "a proxy's tls cannot be changed; delete the proxy and make it again"));
    }
    body.check_fields(name, &mut warnings)?;
    if !body.name.is_empty() && body.name != name {
        warnings.add(format!("the proxy {name:?} keeps its name; to change that, delete it and make it again"))?;
    }
    // Client libraries send back the toxics that they were given.
    if !body.toxics.iter().all(|given| proxy.toxics.iter().any(|toxic| toxic.to_json() == *given)) {
        warnings.add(format!("the proxy {name:?} keeps its toxics; change them at /proxies/{name}/toxics"))?;
    }
    spec.listen = listen.unwrap_or(spec.listen);
    spec.upstream = body.upstream.unwrap_or(spec.upstream);
    proxies.update(spec, is_enabled)?;
    Ok(HttpResponse::json(200, warnings.attach_to(describe_proxy(proxies.get(name)?))))
}

/// Creates or replaces each proxy, and stops at the first error. An existing proxy with the same settings keeps its
/// connections and its faults.
pub fn populate(proxies: &mut ProxyRegistry, entries: Vec<NewProxy>, mut warnings: RequestWarnings) -> HttpResponse {
    let mut done = Vec::new();
    let result = entries.into_iter().try_for_each(|entry| {
        let name = entry.spec.name.clone();
        if let Some(same) = proxies.get(&name).ok().filter(|proxy| proxy.spec == entry.spec) {
            if entry.enabled.is_some_and(|enabled| enabled != same.listener.is_some()) {
                warnings
                    .add(format!("the proxy {name:?} exists and ignores \"enabled\"; change it at /proxies/{name}"))?;
            }
            add_faults(proxies, entry)?;
        } else {
            // This fails only if there is no proxy to replace.
            let _ = proxies.delete(&name);
            create_with_faults(proxies, entry)?;
        }
        proxies.get(&name).map(|proxy| done.push(describe_proxy(proxy)))
    });
    populate_response(done, result, &warnings)
}

/// Builds the response to `POST /populate`, which lists the proxies that were handled even after an error.
pub fn populate_response(
    done: Vec<Value>,
    result: Result<(), ProxyApiError>,
    warnings: &RequestWarnings,
) -> HttpResponse {
    let done = Some(done).filter(|done| !done.is_empty());
    match result {
        Ok(()) => HttpResponse::json(201, warnings.attach_to(json!({ "proxies": done }))),
        Err(ProxyApiError { status, text }) => {
            HttpResponse::json(status, json!({ "error": text, "status": status, "proxies": done }))
        }
    }
}

pub fn add_toxic(proxies: &mut ProxyRegistry, name: &str, body: &[u8], mut warnings: RequestWarnings) -> ApiResult {
    let proxy = proxies.get(name)?;
    let body: ToxicRequestBody = bodies::parse(body)?;
    let mut toxic = body.to_toxic()?;
    // Toxiproxy reports a name that is taken before a bad attribute.
    if toxic_index(&proxy.toxics, &toxic.name).is_err() {
        toxic = body.apply_to(toxic, &mut warnings)?;
    }
    let description = toxic.to_json();
    proxies.add_toxic(name, toxic)?;
    Ok(HttpResponse::json(200, warnings.attach_to(description)))
}

pub fn update_toxic(
    proxies: &mut ProxyRegistry,
    name: &str,
    toxic: &str,
    body: &[u8],
    mut warnings: RequestWarnings,
) -> ApiResult {
    proxies.change_toxics(name, |toxics| {
        let index = toxic_index(toxics, toxic)?;
        toxics[index] = bodies::parse::<ToxicRequestBody>(body)?.apply_to(toxics[index].clone(), &mut warnings)?;
        Ok(HttpResponse::json(200, warnings.attach_to(toxics[index].to_json())))
    })
}

pub fn add_rule(proxies: &mut ProxyRegistry, name: &str, body: &[u8]) -> ApiResult {
    proxies.get(name)?;
    let spec = bodies::with_default_name(bodies::parse(body)?);
    let rule = spec.name.clone();
    proxies.add_rule(name, spec)?;
    Ok(HttpResponse::json(200, describe_rule(proxies.rule(name, &rule)?)))
}
