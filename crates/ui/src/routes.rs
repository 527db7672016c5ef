//! Which page or action each request is for.

use crate::pages::{self, editor, live, reports, runs, sql};
use crate::{Site, gate};
use anyhow::{Context, Result};
use proxy::web::{Request, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

fn body<T: DeserializeOwned>(request: &Request) -> Result<T> {
    serde_json::from_slice(&request.body).context("the body is not the JSON that this takes")
}

async fn page(site: &Site, path: &[&str], request: &Request) -> Result<Response> {
    match path {
        [""] => runs::page(site).await,
        ["report"] => reports::page(site, request).await,
        ["edit"] => editor::page(site, request),
        ["live"] => Ok(live::page(site)),
        ["sql"] => sql::page(site, request).await,
        _ => Ok(pages::failure(site, 404, "There is no such page.")),
    }
}

async fn action(site: &Site, path: &[&str], request: &Request) -> Result<Value> {
    match (&*request.method, path) {
        ("POST", ["check"]) => editor::check(site, body(request)?).await,
        ("POST", ["save"]) => editor::save(site, body(request)?),
        ("POST", ["start"]) => live::start(site, body(request)?).await,
        ("POST", ["stop"]) => live::stop(site),
        ("GET", ["live"]) => live::parts(site).await,
        ("POST", ["faults"]) => live::trigger(site, body(request)?).await,
        ("DELETE", ["faults", number]) => live::lift(site, number.parse()?).await,
        _ => anyhow::bail!("there is no such action"),
    }
}

pub async fn answer(site: &Site, request: Request) -> Response {
    if !gate::admits(&request, &site.token) {
        return Response::text(
            401,
            "Open the address that `faultload ui` printed, with its token. Each start has a new one.\n",
        );
    }
    match &request.path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["api", path @ ..] => match action(site, path, &request).await {
            Ok(value) => Response::json(200, value),
            Err(error) => Response::json(400, json!({ "error": format!("{error:#}") })),
        },
        path if request.method == "GET" => {
            page(site, path, &request).await.unwrap_or_else(|error| pages::failure(site, 400, &format!("{error:#}")))
        }
        _ => Response::text(405, "Pages take only GET\n"),
    }
}
