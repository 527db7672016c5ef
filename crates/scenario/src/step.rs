//! One step of a scenario: its request, and the judgement of its reply.

use crate::assertion::JsonAssertion;
use crate::capture::ReplyCapture;
use crate::config::ScenarioStepConfig;
use crate::cookies::CookieJar;
use crate::reply::ScenarioReply;
use crate::request::{FORM_TYPE, JSON_TYPE, render_body, render_target};
use crate::template::{self, ScenarioValues};
use clients::http::{ReceivedHttpResponse, build_request, is_safe_method, is_token, is_valid_header};
use indexmap::IndexMap;
use serde_json::Value;
use spec::{ConfigKeyValidationError, require};

/// What one pass through a scenario has gathered so far: its values and its cookies.
#[derive(Clone)]
pub struct ScenarioSession {
    pub(crate) values: ScenarioValues,
    pub(crate) cookies: CookieJar,
}

impl ScenarioSession {
    /// Starts a pass with these parameters, and without cookies.
    pub fn new(parameters: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { values: parameters.into_iter().collect(), cookies: CookieJar::default() }
    }

    /// Replaces the values that have the name of a secret, such as a captured token, in a message.
    fn redact(&self, message: &str) -> String {
        let mut known = secrets::KnownSecrets::default();
        for (name, value) in &self.values {
            known.add_variable(name, template::as_text(value).as_bytes());
        }
        known.into_redactor().redact(message).into()
    }
}

/// Why a reply is not the one that its step expects.
#[derive(Debug, PartialEq)]
pub enum ScenarioStepFailure {
    Status(u16),
    /// An assertion is false, or a value to capture is missing; holds a description.
    Content(String),
}

/// A step whose keys have been checked.
pub struct ScenarioStep {
    /// What messages call the step.
    pub name: String,
    pub(crate) config: ScenarioStepConfig,
    method: String,
    /// The step's own headers, and those of the whole scenario that it does not replace.
    headers: Vec<(String, String)>,
    assertions: Vec<JsonAssertion>,
    pub(crate) captures: Vec<(String, ReplyCapture)>,
}

impl ScenarioStep {
    /// Checks a step's keys. An error has the path of its key within the step.
    pub(crate) fn compile(
        config: &ScenarioStepConfig,
        shared_headers: &IndexMap<String, String>,
    ) -> Result<Self, ConfigKeyValidationError> {
        let body_count = config.body.iter().count() + config.json.iter().count() + config.form.iter().count();
        require(body_count <= 1, "", "a step has at most one of body, json and form")?;
        let method = config.method.as_deref().unwrap_or(if body_count == 0 { "GET" } else { "POST" }).to_uppercase();
        require(is_token(&method), "method", "a method is one word, such as POST")?;
        let example = template::render(&config.path, &ScenarioValues::new(), |_| "/".into());
        require(
            example.starts_with('/') && example.bytes().all(|byte| byte.is_ascii_graphic()),
            "path",
            "a path starts with /, and has %20 and the like in place of spaces and other letters",
        )?;
        require(
            config.status.is_none_or(|status| (200..600).contains(&status)),
            "status",
            "a status is from 200 to 599",
        )?;

        let implied_type = config.json.as_ref().map(|_| JSON_TYPE).or(config.form.as_ref().map(|_| FORM_TYPE));
        let given = config.headers.iter().chain(shared_headers).map(|(name, value)| (name.as_str(), value.as_str()));
        let mut headers: Vec<(String, String)> = Vec::new();
        for (name, value) in given.chain(implied_type.map(|media_type| ("Content-Type", media_type))) {
            let message = format!("the header {name:?} needs a name of one word, and a value of one line");
            require(is_valid_header(name, value), "headers", message)?;
            if !headers.iter().any(|(known, _)| known.eq_ignore_ascii_case(name)) {
                headers.push((name.into(), value.into()));
            }
        }
        let at_key = |key: String| move |message| ConfigKeyValidationError { key, message };
        let assertions = config
            .assert
            .iter()
            .map(|(query, written)| JsonAssertion::compile(query, written).map_err(at_key(format!("assert/{query}"))));
        let captures = config.capture.iter().map(|(name, capture)| {
            Ok((name.clone(), ReplyCapture::compile(capture).map_err(at_key(format!("capture/{name}")))?))
        });
        Ok(Self {
            name: config.name.clone().unwrap_or_else(|| format!("{method} {}", config.path)),
            assertions: assertions.collect::<Result<_, _>>()?,
            captures: captures.collect::<Result<_, ConfigKeyValidationError>>()?,
            config: config.clone(),
            method,
            headers,
        })
    }

    /// Whether the step's method is one that HTTP defines as changing nothing.
    pub fn is_safe(&self) -> bool {
        is_safe_method(&self.method)
    }

    /// The names of the values that the request's path and body use.
    pub(crate) fn names_in_request(&self) -> Vec<String> {
        let ScenarioStepConfig { path, body, json, form, .. } = &self.config;
        let fields = form.iter().flat_map(IndexMap::values).map(ToString::to_string);
        let texts = [path.clone()].into_iter().chain(body.clone()).chain(fields);
        let in_json = json.iter().flat_map(template::names_in_json).map(String::from);
        texts.flat_map(|text| template::names_in(&text).map(String::from).collect::<Vec<_>>()).chain(in_json).collect()
    }

    pub(crate) fn names_in_headers(&self) -> impl Iterator<Item = &str> {
        self.headers.iter().flat_map(|(_, value)| template::names_in(value))
    }

    /// The names of the values that the reply is compared with.
    pub(crate) fn names_in_checks(&self) -> impl Iterator<Item = &str> {
        let in_texts = self.config.contains.iter().flat_map(|text| template::names_in(text));
        self.assertions.iter().flat_map(JsonAssertion::names).chain(in_texts)
    }

    /// Encodes the request. Fails if a captured value cannot stand in a header.
    pub fn request(&self, session: &ScenarioSession, host: &str) -> Result<Vec<u8>, String> {
        let ScenarioSession { values, cookies } = session;
        let target = render_target(&self.config.path, values);
        let rendered: Vec<_> =
            self.headers.iter().map(|(name, value)| (name.as_str(), template::render_plain(value, values))).collect();
        if let Some((name, _)) = rendered.iter().find(|(name, value)| !is_valid_header(name, value)) {
            return Err(format!("the value for the header {name} is not one line"));
        }
        let is_named = |wanted: &'static str| move |header: &&(&str, String)| header.0.eq_ignore_ascii_case(wanted);
        let content_type = rendered.iter().find(is_named("content-type")).map_or("", |header| &header.1);
        let body = render_body(&self.config, content_type, values);

        let (own_cookies, others): (Vec<_>, Vec<_>) = rendered.iter().partition(is_named("cookie"));
        let pairs = own_cookies.into_iter().map(|header| header.1.clone()).chain(cookies.pairs_for(&target));
        let cookie = pairs.collect::<Vec<_>>().join("; ");
        let mut headers: Vec<_> = others.into_iter().map(|(name, value)| (*name, value.as_str())).collect();
        headers.extend((!cookie.is_empty()).then_some(("Cookie", cookie.as_str())));
        Ok(build_request(&self.method, host, &target, &headers, body.as_deref()))
    }

    /// Judges the reply to [`request`](Self::request), and adds its cookies and its captured values to the session.
    pub fn accept(
        &self,
        session: &mut ScenarioSession,
        response: &ReceivedHttpResponse,
        headers: &[(String, String)],
    ) -> Result<(), ScenarioStepFailure> {
        let status = response.status;
        if !self.config.status.map_or((200..300).contains(&status), |expected| expected == u32::from(status)) {
            return Err(ScenarioStepFailure::Status(status));
        }
        let is_private = self.captures.iter().any(|(name, _)| secrets::is_secret_name(name));
        let reply = ScenarioReply::new(headers, &response.body, is_private);
        self.accept_content(session, &reply).map_err(|message| ScenarioStepFailure::Content(session.redact(&message)))
    }

    fn accept_content(&self, session: &mut ScenarioSession, reply: &ScenarioReply) -> Result<(), String> {
        let ScenarioSession { values, cookies } = session;
        for header in reply.headers("set-cookie") {
            cookies.store(header, &render_target(&self.config.path, values));
        }
        for text in self.config.contains.iter().map(|text| template::render_plain(text, values)) {
            if !reply.body.contains(&text) {
                return Err(format!("the body lacks {text:?}{}", reply.quotation()));
            }
        }
        self.assertions.iter().try_for_each(|assertion| assertion.check(reply, values))?;
        for (name, capture) in &self.captures {
            let value = capture.find(reply, values)?.ok_or_else(|| format!("the reply has no {name} to capture"))?;
            values.insert(name.clone(), value);
        }
        Ok(())
    }
}
