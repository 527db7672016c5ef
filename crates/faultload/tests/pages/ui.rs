//! The web page of `faultload ui`, operated with the keyboard alone.

use crate::browser::{Browser, END, ENTER, exchange};
use crate::looks::{MARKUP, browser};
use crate::services::write_service_results;
use crate::support::{BackgroundCommand, TestEnvironment, assert_contains_all, skip_without, wait_until};
use serde_json::{Value, json};
use std::fs;

/// A running `faultload ui`, with the port and the access token that it printed.
struct UiServer {
    server: BackgroundCommand,
    port: u16,
    token: String,
}

impl UiServer {
    fn start(env: &TestEnvironment) -> Self {
        let server = env.spawn("faultload ui --port 0 > ../results/ui");
        let printed = env.root().join("results/ui");
        wait_until("it prints its address", || fs::read_to_string(&printed).is_ok_and(|text| text.ends_with('\n')));
        let printed = fs::read_to_string(printed).unwrap();
        let (port, token) = printed.split_once("http://127.0.0.1:").unwrap().1.trim().split_once("/?token=").unwrap();
        Self { server, port: port.parse().unwrap(), token: token.into() }
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}/?token={}", self.port, self.token)
    }

    /// Sends `request`, which is a method and a path. There and in the `headers`, `TOKEN` stands for the access token.
    fn send(&self, request: &str, headers: &[&str], body: &str) -> (u16, String) {
        let head = format!("{request} HTTP/1.1\r\n{}", headers.join("\r\n")).replace("TOKEN", &self.token);
        exchange(self.port, &head, body).unwrap()
    }

    fn get(&self, path: &str) -> (u16, String) {
        self.send(&format!("GET {path}"), &["Host: localhost", "Authorization: Bearer TOKEN"], "")
    }

    fn post(&self, action: &str, body: Value) -> (u16, String) {
        let headers = ["Host: localhost", "Authorization: Bearer TOKEN"];
        self.send(&format!("POST /api/{action}"), &headers, &body.to_string())
    }
}

impl Browser {
    /// Moves to a form field, and replaces its text by typing.
    fn fill(&self, selector: &str, text: &str) {
        self.tab_to(selector);
        self.press_with_control("a");
        self.press(text);
    }

    /// Moves to a link or a button, and presses Enter.
    fn activate(&self, selector: &str) {
        self.tab_to(selector);
        self.press(ENTER);
    }

    #[track_caller]
    fn wait_for_text(&self, selector: &str, text: &str) {
        self.wait_for(&format!("$({}).textContent.includes({})", json!(selector), json!(text)));
    }
}

#[test]
fn an_experiment_is_written_started_faulted_by_hand_and_reported() {
    let Some(browser) = browser().filter(|_| !skip_without("redis-server")) else { return };
    let mut env = TestEnvironment::new();
    env.drop_root();
    let ui = UiServer::start(&env);
    browser.visit(&ui.url());
    browser.assert_looks_right("ui-empty");
    browser.activate("a.primary");
    browser.wait_for_text("#verdict", "web-failover is valid");

    let experiment = format!(
        "name = 'cache'\nduration = '1h'\n[nodes.cache]\nready.port = 6379\n\
         command = '''cat <<'END'\n{MARKUP}\nEND\nexec redis-server --protected-mode no --save \"\" '''\n\
         [workload]\nkind = 'redis'\ntarget = 'cache'\nrate = 50\ntimeout = '5s'\n"
    );
    browser.fill("[name=path]", "cache.toml");
    browser.fill("textarea", "#");
    browser.devtools("Input.insertText", json!({"text": format!("\n{experiment}")}));
    browser.press("conections = 8");
    browser.wait_for_text("#verdict", "line 15: unknown key conections; did you mean connections");
    assert_eq!(browser.text(".error-line"), "15");
    browser.assert_looks_right("ui-editor");
    browser.activate("#to-line");
    browser.press("connections = 8");
    browser.wait_for_text("#verdict", "cache is valid");
    assert!(!env.path("cache.toml").exists());

    browser.activate("button[value=run]");
    // This gives a character for each bucket of the timeline so far: `#` if any operation succeeded, and else `_`.
    let shape = "JSON.parse($('.throughput output').dataset.readings).map((it) => parseFloat(it) ? '#' : '_').join('')";
    browser.wait_for(&format!("/#$/.test({shape}) && $('#targets option')"));
    browser.fill("#fault [name=length]", "soon");
    browser.press(ENTER);
    browser.wait_for_text("#trouble", "soon");
    assert_contains_all(&browser.console_errors().concat(), &["400"]);
    browser.fill("#fault [name=length]", &format!(" {ENTER}"));
    browser.wait_for(&format!("/#_+$/.test({shape}) && $('.hit').textContent == 'kill'"));
    browser.activate("[data-lift]");
    browser.wait_for(&format!("/#_+#+$/.test({shape})"));
    browser.wait_for_text("#faults", "over");
    browser.assert_stays_text(&["#logs"]);
    browser.assert_looks_right("ui-live");

    // The cursor keeps its place when the chart is redrawn.
    browser.tab_to(".timeline");
    browser.press(END);
    let steps = browser.value("$('.timeline').dataset.steps");
    browser.wait_for(&format!("$('.timeline').dataset.steps != {steps} && $('.timeline:focus output').textContent"));

    browser.activate("#stop");
    browser.wait_for_text("#state", "stopped");
    browser.activate("#report");
    browser.wait_for_text("h1", "With one kill fault on cache-1, cache served");
    assert_contains_all(&browser.text("[aria-label=Phases] tbody"), &["before", "during", "after"]);
    let results = env.results("faultload-results/cache-1.db");
    results.assert_each("faults", "kind = 'kill' AND applied AND end_s > start_s AND downtime_s > 0.1");
    browser.assert_looks_right("ui-report");
    ui.server.signal_and_wait("TERM").assert_success();
}

#[test]
fn a_search_is_started_watched_and_stopped_and_its_failure_is_opened() {
    let Some(browser) = browser() else { return };
    let env = TestEnvironment::new();
    env.write(
        "once.toml",
        "[nodes.a]\ncommand = 'mkdir lock || exit 1; echo up; exec sleep 999'\nready.log = 'up'\nverify = 'true'
        [search]\nfaults = 'kill'",
    );
    let ui = UiServer::start(&env);
    browser.visit(&ui.url());
    browser.activate(".files a");
    browser.wait_for_text("#verdict", "once is valid");
    browser.fill("[name=time]", "1h");
    browser.activate("button[value=search]");
    browser.wait_for_text("#search-headline", "A node could not start again");
    browser.activate("#stop");
    browser.wait_for_text("#state", "stopped");
    assert_contains_all(&browser.text("#picture"), &["kill on a-1", "Coverage"]);
    browser.assert_looks_right("ui-search");
    browser.activate("#picture a[href^='/report']");
    browser.wait_for("location.pathname == '/report' && $('main').textContent.includes('could not start again')");
}

#[test]
fn runs_are_listed_compared_and_queried_and_a_campaign_is_watched() {
    let Some(browser) = browser() else { return };
    let env = TestEnvironment::new();
    write_service_results(&env, "sound.db", &[("default", false)]);
    write_service_results(&env, "<img id=planted> & é.db", &[("default", true)]);
    env.write("sum.toml", format!("# {MARKUP}\r\n[program]\r\ncommand = ['cksum', 'sum.toml']\r\nn = 20\r\n"));
    env.write("Cargo.toml", "[package]");
    env.write("the-board.toml", "[machine]");
    env.write("the-shop.toml", "compose = 'shop.yml'");
    let ui = UiServer::start(&env);
    browser.visit(&ui.url());
    assert_eq!(browser.text(".files a"), "sum.toml\nthe-board.toml\nthe-shop.toml");
    browser.activate(".files a");
    browser.wait_for_text("#verdict", "sum is valid: a campaign");
    browser.assert_stays_text(&["textarea"]);
    browser.activate("button[value=run]");
    browser.wait_for_text("#state", "finished");
    assert_contains_all(&browser.text("#picture"), &["of 20 planned", "silent"]);
    browser.assert_looks_right("ui-campaign");

    browser.visit(&ui.url());
    assert_contains_all(
        &browser.text(".entries"),
        &["made cksum give", "was not linearizable", "<img id=planted> & é.db"],
    );
    browser.assert_looks_right("ui-runs");
    for file in ["[value^='<img']", "[value='sound.db']"] {
        browser.tab_to(file);
        browser.press(" ");
    }
    browser.activate("#compare");
    browser.wait_for_text("h1", "In 2 runs of store");
    browser.assert_stays_text(&[".log"]);
    let markdown = browser.value("fetch($('[download$=md]').href).then((it) => it.text())");
    assert_contains_all(markdown.as_str().unwrap(), &["## faultload: store", "read gave 798"]);

    browser.activate(".downloads .button");
    browser.fill("[name=sql]", "SELECT node, count(*), '=1+1' FROM operations WHERE outcome = 'failed'");
    browser.press_with_control(ENTER);
    browser.wait_for_text("#rows", "200=1+1");
    browser.assert_stays_text(&["#rows"]);
    let csv = browser.value("fetch($('[download$=csv]').href).then((it) => it.text())");
    assert!(csv.as_str().unwrap().ends_with(",200,'=1+1\n"), "{csv}");
    browser.assert_looks_right("ui-sql");
    browser.fill("[name=sql]", "DELETE FROM operation");
    browser.activate("#query button");
    browser.wait_for_text("[role=alert]", "results are never changed");
    browser.fill("[name=sql]", "SELECT * FROM nowhere");
    browser.activate("#query button");
    browser.wait_for("$('[role=alert]').textContent == 'no such table: nowhere'");
}

#[test]
fn nothing_is_served_without_the_token_or_to_another_host_or_page() {
    let env = TestEnvironment::new();
    let ui = UiServer::start(&env);
    let host = &*format!("Host: 127.0.0.1:{}", ui.port);
    let bearer = "Authorization: Bearer TOKEN";
    let same_origin = &*format!("Origin: http://127.0.0.1:{}", ui.port);
    let draft = json!({"path": "new.toml", "text": ""}).to_string();
    let refused: [(&str, &[&str], u16); 10] = [
        ("GET /", &[host], 401),
        ("GET /?token=", &[host], 401),
        ("GET /api/live?token=TOKEN0", &[host], 401),
        ("POST /api/save", &[host, same_origin, "Authorization: Bearer 00000000000000000000000000000000"], 401),
        ("POST /api/save?token=TOKEN", &[host, same_origin], 401),
        ("GET /?token=TOKEN", &["Host: rebound.example"], 403),
        ("GET /?token=TOKEN", &["Host: 127.0.0.1.rebound.example"], 403),
        ("POST /api/save", &[host, bearer, "Origin: http://other.example"], 403),
        ("POST /api/save", &[host, bearer, "Origin: http://127.0.0.1:1"], 403),
        ("POST /api/save", &[host, bearer, "Origin: null"], 403),
    ];
    for (request, headers, status) in refused {
        assert_eq!(ui.send(request, headers, &draft).0, status, "{request} {headers:?}");
    }
    assert!(!env.path("new.toml").exists());
    assert_eq!(ui.send("POST /api/save", &[host, bearer, same_origin], &draft).0, 200);
    assert!(env.path("new.toml").exists());
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    assert!(sockets.contains(&format!("0100007F:{:04X} 00000000:0000 0A", ui.port)), "it listens beyond loopback");
    env.assert_rejected(&format!("faultload ui --port {}", ui.port), &["choose another --port"]);
    env.assert_rejected("faultload ui nowhere", &["cannot enter nowhere"]);
}

#[test]
fn it_keeps_to_its_directory_overwrites_nothing_unseen_and_stops_its_run() {
    let env = TestEnvironment::new();
    let ui = UiServer::start(&env);
    write_service_results(&env, "../results/outside.db", &[("default", false)]);
    env.run("ln -s ../results link").assert_success();
    for directory in ["../results", "link", &env.root().join("results").display().to_string()] {
        assert_contains_all(&ui.get(&format!("/report?file={directory}/outside.db")).1, &["is not inside"]);
        assert_contains_all(
            &ui.post("save", json!({"path": format!("{directory}/a.toml"), "text": ""})).1,
            &["is not inside"],
        );
    }
    assert_contains_all(&ui.post("save", json!({"path": ".bashrc", "text": ""})).1, &["ends in .toml"]);

    let text = "duration = '10m'\n[nodes.idle]\ncommand = 'exec sleep 999'\n";
    env.write("idle.toml", "# mine\r\n");
    let save = |base: Value| ui.post("save", json!({"path": "idle.toml", "text": text, "base": base}));
    assert_contains_all(&save(Value::Null).1, &["is there already"]);
    assert_contains_all(&save(json!("# older\n")).1, &["has been changed"]);
    assert_eq!(ui.post("start", json!({"path": "idle.toml"})).0, 400);
    assert_eq!(save(json!("# mine\n")).0, 200);
    assert_eq!(fs::read_to_string(env.path("idle.toml")).unwrap(), text.replace('\n', "\r\n"));

    assert_eq!(ui.post("start", json!({"path": "idle.toml", "seed": "9"})).0, 200);
    assert_contains_all(&ui.post("start", json!({"path": "idle.toml"})).1, &["another run is going on"]);
    wait_until("it measures", || {
        serde_json::from_str::<Value>(&ui.get("/api/live").1).unwrap()["progress"].as_f64() > Some(0.0)
    });
    let endless = "WITH+RECURSIVE+n+AS+(SELECT+1+UNION+ALL+SELECT+1+FROM+n)+SELECT+count(*)+FROM+n";
    assert_contains_all(&ui.get(&format!("/sql?sql={endless}")).1, &["takes over 2s"]);
    ui.server.signal_and_wait("TERM").assert_success();
    wait_until("all have ended", || env.process_names().is_empty());
    env.results("faultload-results/idle-1.db").assert_each("about", "seed = '9' AND NOT finished");
}
