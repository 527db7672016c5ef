//! Toxiproxy's HTTP API, extended with routes for message rules.

mod bodies;
pub mod config;
mod metrics;
mod routes;
mod warnings;

use crate::engine::{ProxyApiError, ProxyEngineHandle, ProxyRegistry, toxic_index};
use bodies::ProxyDefinition;
use routes::*;
use serde_json::json;
use std::path::Path;
use std::sync::Arc;
use tls::CertificateAuthority;
use warnings::RequestWarnings;
use web::{HttpRequest, HttpResponse};

/// The version of Toxiproxy that the API reports. Client libraries use it to choose between POST and PATCH.
pub const TOXIPROXY_VERSION: &str = "2.12.0";

/// The HTTP API in front of an engine.
pub struct ProxyApi {
    pub engine: ProxyEngineHandle,
    /// Whether a request is refused if a part of it would be ignored.
    pub is_strict: bool,
    /// The authority that signs the certificates of all proxies which were given none.
    pub authority: Arc<CertificateAuthority>,
}

impl ProxyApi {
    /// Answers one API request. An error becomes the JSON body that Toxiproxy would send.
    pub async fn handle_request(&self, request: HttpRequest) -> HttpResponse {
        self.route(request).await.unwrap_or_else(|ProxyApiError { status, text }| {
            HttpResponse::text(status, format!("{}\n", json!({ "error": text, "status": status })))
        })
    }

    /// Dispatches a request. Listen addresses are resolved here, outside the engine's thread, so that a slow DNS lookup
    /// delays no connection.
    async fn route(&self, request: HttpRequest) -> ApiResult {
        let path: Vec<_> = request.path.iter().map(String::as_str).collect();
        let mut warnings = RequestWarnings::new(self.is_strict);
        match (&*request.method, &*path) {
            ("POST", ["proxies"]) => {
                let body: ProxyDefinition = bodies::parse(&request.body)?;
                body.validate("")?;
                let proxy = body.to_new_proxy(&self.authority, Path::new(""), &mut warnings)?;
                self.engine.call(move |proxies| create_proxy(proxies, proxy, &warnings)).await
            }
            ("POST" | "PATCH", ["proxies", name]) if !name.is_empty() => {
                let name = name.to_string();
                let body = bodies::parse::<ProxyDefinition>(&request.body);
                let change = body.and_then(|body| Ok((body.listen_address()?, body)));
                let change = move |proxies: &mut ProxyRegistry| {
                    let (listen, body) = proxies.get(&name).and(change)?;
                    update_proxy(proxies, &name, listen, body, warnings)
                };
                self.engine.call(change).await
            }
            ("POST", ["populate"]) => {
                let entry = |(index, body): (usize, ProxyDefinition)| {
                    body.validate(&format!(" at proxy {}", index + 1))?;
                    body.to_new_proxy(&self.authority, Path::new(""), &mut warnings)
                };
                let bodies = bodies::parse::<Vec<ProxyDefinition>>(&request.body);
                match bodies.and_then(|bodies| bodies.into_iter().enumerate().map(entry).collect()) {
                    Ok(entries) => self.engine.call(|proxies| Ok(populate(proxies, entries, warnings))).await,
                    Err(api_error) => Ok(populate_response(Vec::new(), Err(api_error), &warnings)),
                }
            }
            ("GET", ["authority.pem"]) => Ok(HttpResponse::text(200, self.authority.certificate_pem())),
            _ => self.engine.call(move |proxies| route_in_engine(proxies, &request, warnings)).await,
        }
    }
}

/// Handles the routes that cannot block, on the engine's thread.
fn route_in_engine(
    proxies: &mut ProxyRegistry,
    HttpRequest { method, path, body, .. }: &HttpRequest,
    warnings: RequestWarnings,
) -> ApiResult {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let found = |value| Ok(HttpResponse::json(200, value));
    let no_content = HttpResponse::text(204, "");
    let not_found = Ok(HttpResponse::text(404, "404 page not found\n"));
    match (&**method, &*path) {
        (_, [.., ""]) => not_found,
        ("GET", ["version"]) => {
            let body = format!("{{\"version\": \"{TOXIPROXY_VERSION}\"}}\n");
            Ok(HttpResponse { status: 200, content_type: "application/json;charset=utf-8", body })
        }
        ("GET", ["metrics"]) => {
            let content_type = "text/plain; version=0.0.4; charset=utf-8";
            Ok(HttpResponse { status: 200, content_type, body: metrics::render(proxies) })
        }
        ("POST", ["reset"]) => proxies.reset().map(|()| no_content),
        ("GET", ["proxies"]) => {
            found(proxies.iter().map(|proxy| (proxy.spec.name.clone(), describe_proxy(proxy))).collect())
        }
        ("GET", ["proxies", name]) => found(describe_proxy(proxies.get(name)?)),
        ("DELETE", ["proxies", name]) => proxies.delete(name).map(|()| no_content),
        ("GET", ["proxies", name, "toxics"]) => found(describe_toxics(proxies.get(name)?)),
        ("POST", ["proxies", name, "toxics"]) => add_toxic(proxies, name, body, warnings),
        ("GET", ["proxies", name, "toxics", toxic]) => {
            let toxics = &proxies.get(name)?.toxics;
            found(toxics[toxic_index(toxics, toxic)?].to_json())
        }
        ("POST" | "PATCH", ["proxies", name, "toxics", toxic]) => update_toxic(proxies, name, toxic, body, warnings),
        ("DELETE", ["proxies", name, "toxics", toxic]) => proxies.remove_toxic(name, toxic).map(|_| no_content),
        ("GET", ["proxies", name, "rules"]) => found(describe_rules(proxies.get(name)?)),
        ("POST", ["proxies", name, "rules"]) => add_rule(proxies, name, body),
        ("GET", ["proxies", name, "rules", rule]) => found(describe_rule(proxies.rule(name, rule)?)),
        ("DELETE", ["proxies", name, "rules", rule]) => proxies.remove_rule(name, rule).map(|_| no_content),
        (_, ["authority.pem" | "version" | "metrics" | "reset" | "populate" | "proxies"] | ["proxies", _])
        | (_, ["proxies", _, "toxics" | "rules"] | ["proxies", _, "toxics" | "rules", _]) => {
            Ok(HttpResponse::text(405, ""))
        }
        _ => not_found,
    }
}
