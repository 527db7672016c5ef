//! Takes scenarios through their steps with replies that are written by hand.

use crate::{Scenario, ScenarioSession, ScenarioStepConfig, ScenarioStepFailure};
use clients::http::ReceivedHttpResponse;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn compile(steps: Value) -> Result<Scenario, String> {
    let configs: Vec<ScenarioStepConfig> = serde_json::from_value(steps).unwrap();
    Scenario::compile(&configs, &Default::default(), vec!["number".into(), "text".into()])
        .map_err(|error| format!("{}: {}", error.key, error.message))
}

fn session(text: &str) -> ScenarioSession {
    ScenarioSession::new([("number".into(), json!(7)), ("text".into(), json!(text))])
}

fn reply(
    scenario: &Scenario,
    session: &mut ScenarioSession,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<(), ScenarioStepFailure> {
    let response = ReceivedHttpResponse { status: 200, media_type: String::new(), body: body.into() };
    let headers: Vec<_> = headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    scenario.steps[0].accept(session, &response, &headers)
}

fn request(scenario: &Scenario, step: usize, session: &ScenarioSession) -> String {
    String::from_utf8(scenario.steps[step].request(session, "shop").unwrap()).unwrap()
}

#[test]
fn a_value_is_encoded_for_the_place_where_it_stands() {
    let scenario = compile(json!([
        {"path": "/a/{{text}}", "json": {"n": "{{number}}", "t": ["<{{text}}>"]}},
        {"path": "/", "form": {"t": "{{text}}", "n": 1}},
        {"path": "/", "body": "{\"t\": \"{{text}}\", \"n\":{{number}}}", "headers": {"content-type": "application/json"}},
        {"path": "/", "headers": {"X": "{{text}}"}},
    ]))
    .unwrap();
    let session = session("\"&/ \r\n");
    let first = request(&scenario, 0, &session);
    assert!(first.starts_with("POST /a/%22%26%2F%20%0D%0A HTTP/1.1\r\n"), "{first}");
    assert!(first.ends_with("application/json\r\n\r\n{\"n\":7,\"t\":[\"<\\\"&/ \\r\\n>\"]}"), "{first}");
    assert!(request(&scenario, 1, &session).ends_with("\r\n\r\nt=%22%26%2F%20%0D%0A&n=1"));
    assert!(request(&scenario, 2, &session).ends_with("\r\n\r\n{\"t\": \"\\\"&/ \\r\\n\", \"n\":7}"));
    assert!(scenario.steps[3].request(&session, "shop").is_err());
}

#[test]
fn captured_values_and_cookies_reach_the_later_steps() {
    let capture = json!({"id": "$.id", "link": {"header": "Location"}, "word": {"pattern": "w(.)rd"}});
    let scenario = compile(json!([
        {"path": "/shop/login", "capture": capture},
        {"path": "{{link}}&id={{id}}&w={{word}}"},
        {"path": "/shopping"},
    ]))
    .unwrap();
    let mut session = session("");
    let cookies = ["a=1", "b=2; Path=/", "c=3", "c=; expires=Thu, 01-Jan-1970 00:00:01 GMT", "d=4; Max-Age=0", "a=5"];
    let mut headers = cookies.map(|cookie| ("set-cookie", cookie)).to_vec();
    headers.push(("location", "https://elsewhere/shop/x y?q#top"));
    reply(&scenario, &mut session, &headers, r#"{"id": 3, "word": 0}"#).unwrap();
    assert_eq!(
        request(&scenario, 1, &session),
        "GET /shop/x%20y?q&id=3&w=o HTTP/1.1\r\nHost: shop\r\nCookie: a=5; b=2\r\n\r\n"
    );
    assert!(request(&scenario, 2, &session).ends_with("Cookie: b=2\r\n\r\n"));
    let missing = reply(&scenario, &mut session, &headers, r#"{"id": null}"#);
    assert_eq!(missing, Err(ScenarioStepFailure::Content("the reply has no id to capture".into())));
}

#[test]
fn each_condition_holds_for_one_body_and_fails_for_another() {
    for (query, condition, right, wrong) in [
        ("$.a", json!("{{number}}"), r#"{"a": 7.0}"#, r#"{"a": 8}"#),
        ("$.a", json!("{{number}}"), r#"{"a": "7"}"#, "{}"),
        ("$.a", json!(7), r#"{"a": 7}"#, r#"{"a": "7"}"#),
        ("$", json!(9007199254740993u64), "9007199254740993", "9007199254740992"),
        ("$[*]", json!(true), "[false, true]", "[false]"),
        ("$[?@.id == {{number}}].n", json!(1), r#"[{"id": 7, "n": 1}]"#, r#"[{"id": 7, "n": 2}, {"n": 1}]"#),
        ("$.a", json!({"exists": true}), r#"{"a": 0}"#, "{}"),
        ("$.a", json!({"exists": false}), "{}", "not JSON"),
        ("$.a", json!({"exists": false}), "{}", r#"{"a": 0}"#),
        ("$[*]", json!({"count": 2}), "[1, 1]", "[1]"),
        ("$[*]", json!({"min": 2, "max": 3}), "[3, 2]", "[3, -5]"),
        ("$[*]", json!({"min": 2, "max": 3}), "[3]", r#"["2"]"#),
        ("$", json!({"matches": "^o"}), r#""ok""#, r#""no""#),
        ("$", json!({"equals": {"a": [1], "b": 2}}), r#"{"b": 2, "a": [1.0]}"#, r#"{"a": [1], "b": 2, "c": 3}"#),
    ] {
        let scenario = compile(json!([{"path": "/", "assert": {query: condition}}])).unwrap();
        assert_eq!(reply(&scenario, &mut session(""), &[], right), Ok(()), "{query} {condition}");
        assert!(reply(&scenario, &mut session(""), &[], wrong).is_err(), "{query} {condition}");
    }
}

#[test]
fn a_mistake_names_its_key() {
    for (steps, expected) in [
        (
            json!([{"path": "/{{numbr}}"}]),
            "steps/0: numbr is no parameter, and no earlier step captures it; did you mean number?",
        ),
        (json!([{"path": "/{{id}}", "capture": {"id": "$.id"}}]), "steps/0: id is no parameter"),
        (json!([{"path": "/", "assert": {"id": 1}}]), "steps/0/assert/id: id is no JSONPath"),
        (json!([{"path": "/", "assert": {"$": {"least": 1}}}]), "steps/0/assert/$: unknown field `least`"),
        (json!([{"path": "/", "repeat_at_end": true}]), "steps/0/repeat_at_end: the last step"),
    ] {
        let error = compile(steps).err().unwrap();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_write_is_acknowledged_by_the_last_step_that_changes_data_before_the_proof() {
    let scenario = compile(json!([
        {"path": "/login", "method": "POST", "capture": {"token": "$.token", "order": "$.id"}, "repeat_at_end": true},
        {"path": "/orders", "method": "POST"},
        {"path": "/catalogue"},
        {"path": "/orders/{{order}}", "headers": {"Authorization": "{{token}}"}, "repeat_at_end": true},
        {"path": "/logout", "method": "POST"},
    ]))
    .unwrap();
    let proof = scenario.proof.as_ref().unwrap();
    assert_eq!((proof.acknowledging_step, &proof.preparing_steps[..], proof.proving_step), (1, &[0][..], 3));
    let mut session = session("");
    reply(&scenario, &mut session, &[], r#"{"token": "secret", "id": 17}"#).unwrap();
    assert_eq!(proof.label(&session).unwrap(), "order 17");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_reply_adds_a_line_to_the_next_request(text in "(Path=|Expires=|http://|[a/;=?# é\r\n\"]){0,8}") {
        let steps = json!([{"path": "/", "capture": {"link": {"header": "Location"}}}, {"path": "{{link}}/{{link}}"}]);
        let (scenario, mut session) = (compile(steps).unwrap(), session(""));
        reply(&scenario, &mut session, &[("set-cookie", &text), ("location", &text)], "").unwrap();
        let request = request(&scenario, 1, &session);
        prop_assert_eq!(request.lines().next().unwrap().split(' ').count(), 3);
        prop_assert_eq!(request.matches(['\r', '\n']).count(), if request.contains("Cookie: ") { 8 } else { 6 });
    }
}

#[test]
fn a_captured_token_is_neither_quoted_nor_the_name_of_a_write() {
    const TOKEN: &str = "TOKbb574cf7a91";
    let body = format!(r#"{{"token": "{TOKEN}", "id": 17}}"#);
    let capture = json!({"token": "$.token", "order": "$.id"});
    let proof = json!({"path": "/{{token}}/{{order}}", "repeat_at_end": true});
    let scenario = compile(json!([{"path": "/", "capture": capture}, proof])).unwrap();
    let mut session = session("");
    reply(&scenario, &mut session, &[], &body).unwrap();
    assert_eq!(scenario.proof.unwrap().label(&session).unwrap(), "order 17");

    for step in [
        json!({"path": "/", "capture": capture, "contains": "welcome"}),
        json!({"path": "/", "capture": capture, "assert": {"$.token": 1}}),
        json!({"path": "/", "contains": "welcome"}),
    ] {
        let failure = reply(&compile(json!([step])).unwrap(), &mut session, &[], &body).unwrap_err();
        assert!(!format!("{failure:?}").contains(TOKEN), "{failure:?}");
    }
}

#[test]
fn the_write_itself_cannot_be_repeated_at_the_end() {
    let steps = |is_write_repeated: bool| {
        compile(json!([
            {"path": "/login", "form": {"user": "{{number}}"}},
            {"path": "/orders", "body": "", "capture": {"order": "$.id"}, "repeat_at_end": is_write_repeated},
            {"path": "/orders/{{order}}", "repeat_at_end": true},
            {"path": "/invoices/{{order}}", "repeat_at_end": true},
        ]))
    };
    assert!(steps(true).err().unwrap().starts_with("steps/1/repeat_at_end: repeating this step"));
    let scenario = steps(false).unwrap();
    let proof = scenario.proof.as_ref().unwrap();
    assert_eq!([0, 1, 2, 3].map(|index| proof.reads_write(&scenario, index)), [false, false, true, true]);
}
