//! Routes each HTTP request to a page or to an API action.

use crate::pages::{editor, live, manual_faults, reports, runs, sql};
use crate::state::WebAppState;
use crate::{auth, pages};
use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use web::{HttpRequest, HttpResponse};

fn parse_body<T: DeserializeOwned>(request: &HttpRequest) -> Result<T> {
    serde_json::from_slice(&request.body).context("the body is not the JSON that this takes")
}

async fn route_page(app: &WebAppState, path: &[&str], request: &HttpRequest) -> Result<HttpResponse> {
    match path {
        [""] => runs::page(app).await,
        ["report"] => reports::page(app, request).await,
        ["edit"] => editor::page(app, request),
        ["live"] => Ok(live::page(app)),
        ["sql"] => sql::page(app, request).await,
        _ => Ok(pages::error_page(app, 404, "There is no such page.")),
    }
}

async fn route_api(app: &WebAppState, path: &[&str], request: &HttpRequest) -> Result<Value> {
    match (&*request.method, path) {
        ("POST", ["check"]) => editor::validate(app, parse_body(request)?).await,
        ("POST", ["save"]) => editor::save(app, parse_body(request)?),
        ("POST", ["start"]) => live::start(app, parse_body(request)?).await,
        ("POST", ["stop"]) => live::stop(app),
        ("GET", ["live"]) => live::page_updates(app).await,
        ("POST", ["faults"]) => manual_faults::trigger(app, parse_body(request)?).await,
        ("DELETE", ["faults", number]) => manual_faults::lift(app, number.parse()?).await,
        _ => anyhow::bail!("there is no such action"),
    }
}

/// Checks the access token and answers a request. An error becomes a JSON body under `/api`, and a page elsewhere.
pub async fn handle_request(app: &WebAppState, request: HttpRequest) -> HttpResponse {
    if !auth::is_authorized(&request, &app.token) {
        return HttpResponse::text(
            401,
            "Open the address that `faultload ui` printed, with its token. Each start has a new one.\n",
        );
    }
    match &request.path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["api", path @ ..] => match route_api(app, path, &request).await {
            Ok(value) => HttpResponse::json(200, value),
            Err(error) => HttpResponse::json(400, json!({ "error": format!("{error:#}") })),
        },
        path if request.method == "GET" => route_page(app, path, &request)
            .await
            .unwrap_or_else(|error| pages::error_page(app, 400, &format!("{error:#}"))),
        _ => HttpResponse::text(405, "Pages take only GET\n"),
    }
}
