//! Headless Chromium, driven through WebDriver. The benchmark uses it too.

#![allow(dead_code, reason = "the tests and the benchmark each use a part of it")]

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const CONTROL: char = '\u{e009}';
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const END: &str = "\u{e010}";
pub const HOME: &str = "\u{e011}";
pub const RIGHT: &str = "\u{e014}";

/// One exchange with a server on loopback. `head` is the request's line and its headers. Gives the status and the body.
pub fn exchange(port: u16, head: &str, body: &str) -> std::io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(Duration::from_secs(180)))?;
    stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    let mut reader = BufReader::new(stream);
    let lines: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = lines.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok());
    let status = lines.first().and_then(|line| line.split(' ').nth(1)?.parse().ok());
    Ok((status.unwrap_or(0), std::io::read_to_string(reader.take(length.unwrap_or(0)))?))
}

pub struct Browser {
    driver: Child,
    port: u16,
    session: String,
    home: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let (home, mut command) = (tempfile::tempdir().unwrap(), Command::new("chromedriver"));
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path());
        let mut driver = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map_while(Result::ok);
        let port =
            lines.find_map(|line| line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok());
        let mut browser =
            Self { driver, port: port.expect("chromedriver did not start"), session: String::new(), home };
        let arguments = [
            "--headless",
            // Its sandbox does not run as root, and it opens only the tests' own pages.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--hide-scrollbars",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        ];
        let wishes = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.ask("POST", "", json!({"capabilities": {"alwaysMatch": wishes}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.devtools("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser.look(1280, "light");
        browser
    }

    fn attempt(&self, method: &str, path: &str, body: Value) -> Result<Value, String> {
        let head = format!("{method} /session{}{path} HTTP/1.1\r\nHost: 127.0.0.1", self.session);
        let (status, answer) = exchange(self.port, &head, &body.to_string()).map_err(|error| error.to_string())?;
        let value = serde_json::from_str::<Value>(&answer).map_err(|_| answer)?["value"].take();
        if status == 200 { Ok(value) } else { Err(value["message"].to_string()) }
    }

    #[track_caller]
    fn ask(&self, method: &str, path: &str, body: Value) -> Value {
        self.attempt(method, path, body.clone()).unwrap_or_else(|error| panic!("{path} {body}: {error}"))
    }

    /// A command of the DevTools protocol.
    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.ask("POST", "/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// `scheme` is `light` or `dark`.
    pub fn look(&self, width: u32, scheme: &str) {
        let screen = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn visit(&self, url: &str) {
        self.ask("POST", "/url", json!({ "url": url }));
    }

    pub fn open(&self, file: &Path) {
        self.visit(&format!("file://{}", file.display()));
    }

    fn try_script(&self, body: &str) -> Result<Value, String> {
        let helpers = "const $ = (it) => document.querySelector(it), $$ = (it) => [...document.querySelectorAll(it)];";
        self.attempt("POST", "/execute/sync", json!({"script": format!("{helpers}\n{body}"), "args": []}))
    }

    /// The body of a function, in which `$` finds an element and `$$` all.
    #[track_caller]
    pub fn script(&self, body: &str) -> Value {
        self.try_script(body).unwrap_or_else(|error| panic!("{body}: {error}"))
    }

    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.script(&format!("return {expression}"))
    }

    /// Of all that match, a line each.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let texts = self.value(&format!("$$({}).map((it) => it.textContent).join('\\n')", json!(selector)));
        texts.as_str().unwrap().into()
    }

    /// Pages may come and go meanwhile. The limit only keeps a broken test from waiting for ever.
    #[track_caller]
    pub fn wait_for(&self, condition: &str) {
        let (start, script) =
            (Instant::now(), format!("return document.readyState == 'complete' && Boolean({condition})"));
        while self.try_script(&script) != Ok(Value::Bool(true)) {
            assert!(
                start.elapsed().as_secs() < 120,
                "never {condition} in:\n{}",
                self.value("document.body.innerText")
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Real key presses, which go to whatever has the focus.
    pub fn press(&self, keys: &str) {
        self.strike(keys.chars().flat_map(|key| [("keyDown", key), ("keyUp", key)]));
    }

    pub fn with_control(&self, keys: &str) {
        self.strike([("keyDown", CONTROL)].into_iter());
        self.press(keys);
        self.strike([("keyUp", CONTROL)].into_iter());
    }

    fn strike(&self, strokes: impl Iterator<Item = (&'static str, char)>) {
        let strokes = strokes.map(|(kind, key)| json!({"type": kind, "value": key}));
        self.ask(
            "POST",
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Value::from_iter(strokes)}]}),
        );
    }

    /// Presses Tab until such an element has the focus, and sees that the focus shows.
    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        self.wait_for(&format!("$({})", json!(selector)));
        let is_there = || self.value(&format!("document.activeElement.matches({})", json!(selector))) == true;
        for _ in (0..100).take_while(|_| !is_there()) {
            self.press(TAB);
        }
        assert!(is_there(), "Tab never comes to {selector}");
        assert_ne!(self.value("getComputedStyle(document.activeElement).outlineStyle"), "none", "{selector}");
    }

    /// What the console has of errors since the last time, such as breaches of the page's policy.
    pub fn errors(&self) -> Vec<String> {
        let entries = self.ask("POST", "/se/log", json!({"type": "browser"}));
        let severe = entries.as_array().unwrap().iter().filter(|entry| entry["level"] == "SEVERE");
        severe.map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.attempt("DELETE", "", json!({}));
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
