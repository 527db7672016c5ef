//! Drives headless Chromium through WebDriver and the DevTools protocol. The report benchmark uses this too.

#![allow(dead_code, reason = "the tests and the benchmark each use a part of it")]

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// The longest wait for the browser or a page. It only keeps a broken test from hanging, and no test relies on it.
const TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_TAB_PRESSES: usize = 100;

// WebDriver's code points for the keys that have no character.
const CONTROL: char = '\u{e009}';
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const END: &str = "\u{e010}";
pub const HOME: &str = "\u{e011}";
pub const RIGHT: &str = "\u{e014}";

/// Sends one HTTP request to a server on loopback, and returns the status and the body of the response. `head` is the
/// request line and the headers, which go out exactly as given.
pub fn exchange(port: u16, head: &str, body: &str) -> std::io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    let mut reader = BufReader::new(stream);
    let lines: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = lines.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok());
    let status = lines.first().and_then(|line| line.split(' ').nth(1)?.parse().ok());
    Ok((status.unwrap_or(0), std::io::read_to_string(reader.take(length.unwrap_or(0)))?))
}

/// A headless Chromium with one tab, which is closed when this value is dropped.
pub struct Browser {
    driver: Child,
    port: u16,
    session: String,
    /// The home and temporary directory of the driver and the browser.
    home: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path());
        let mut driver = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map_while(Result::ok);
        let port =
            lines.find_map(|line| line.split_once("successfully on port ")?.1.trim_end_matches('.').parse().ok());
        let mut browser =
            Self { driver, port: port.expect("chromedriver did not start"), session: String::new(), home };
        let arguments = [
            "--headless",
            // Chromium's sandbox does not work as root, and the browser opens only the tests' own pages.
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--hide-scrollbars",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        ];
        let capabilities = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.command("POST", "", json!({"capabilities": {"alwaysMatch": capabilities}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.devtools("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser.emulate_screen(1280, "light");
        browser
    }

    fn try_command(&self, method: &str, path: &str, body: Value) -> Result<Value, String> {
        let head = format!("{method} /session{}{path} HTTP/1.1\r\nHost: 127.0.0.1", self.session);
        let (status, answer) = exchange(self.port, &head, &body.to_string()).map_err(|error| error.to_string())?;
        let value = serde_json::from_str::<Value>(&answer).map_err(|_| answer)?["value"].take();
        if status == 200 { Ok(value) } else { Err(value["message"].to_string()) }
    }

    #[track_caller]
    fn command(&self, method: &str, path: &str, body: Value) -> Value {
        self.try_command(method, path, body.clone()).unwrap_or_else(|error| panic!("{path} {body}: {error}"))
    }

    /// Runs a command of the DevTools protocol, and returns its result.
    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.command("POST", "/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// Emulates a screen with this width in pixels, and with the colour scheme `light` or `dark`.
    pub fn emulate_screen(&self, width: u32, scheme: &str) {
        let screen = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    pub fn visit(&self, url: &str) {
        self.command("POST", "/url", json!({ "url": url }));
    }

    pub fn open(&self, file: &Path) {
        self.visit(&format!("file://{}", file.display()));
    }

    fn try_script(&self, body: &str) -> Result<Value, String> {
        let helpers =
            "const $ = (css) => document.querySelector(css), $$ = (css) => [...document.querySelectorAll(css)];";
        self.try_command("POST", "/execute/sync", json!({"script": format!("{helpers}\n{body}"), "args": []}))
    }

    /// Runs the body of a JavaScript function in the page. In it, `$` finds one element and `$$` finds all that match.
    #[track_caller]
    pub fn script(&self, body: &str) -> Value {
        self.try_script(body).unwrap_or_else(|error| panic!("{body}: {error}"))
    }

    /// Evaluates a JavaScript expression in the page.
    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.script(&format!("return {expression}"))
    }

    /// Returns the text of all elements that match the CSS selector, one on each line.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let texts = self.value(&format!("$$({}).map((element) => element.textContent).join('\\n')", json!(selector)));
        texts.as_str().unwrap().into()
    }

    /// Waits until a JavaScript condition holds in a fully loaded page. The browser may change pages meanwhile.
    #[track_caller]
    pub fn wait_for(&self, condition: &str) {
        let start = Instant::now();
        let script = format!("return document.readyState == 'complete' && Boolean({condition})");
        while self.try_script(&script) != Ok(Value::Bool(true)) {
            assert!(start.elapsed() < TIMEOUT, "never {condition} in:\n{}", self.value("document.body.innerText"));
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Presses and releases each key in turn. The keys go to whichever element has the focus.
    pub fn press(&self, keys: &str) {
        self.send_key_events(keys.chars().flat_map(|key| [("keyDown", key), ("keyUp", key)]));
    }

    /// Presses keys while Ctrl is held down.
    pub fn press_with_control(&self, keys: &str) {
        self.send_key_events([("keyDown", CONTROL)].into_iter());
        self.press(keys);
        self.send_key_events([("keyUp", CONTROL)].into_iter());
    }

    fn send_key_events(&self, events: impl Iterator<Item = (&'static str, char)>) {
        let events = events.map(|(kind, key)| json!({"type": kind, "value": key}));
        self.command(
            "POST",
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Value::from_iter(events)}]}),
        );
    }

    /// Presses Tab until an element that matches the selector has the focus, and asserts that the focus is visible.
    #[track_caller]
    pub fn tab_to(&self, selector: &str) {
        self.wait_for(&format!("$({})", json!(selector)));
        let has_focus = || self.value(&format!("document.activeElement.matches({})", json!(selector))) == true;
        for _ in (0..MAX_TAB_PRESSES).take_while(|_| !has_focus()) {
            self.press(TAB);
        }
        assert!(has_focus(), "Tab never comes to {selector}");
        assert_ne!(self.value("getComputedStyle(document.activeElement).outlineStyle"), "none", "{selector}");
    }

    /// Returns the errors in the browser's console since the last call, such as violations of the content security
    /// policy.
    pub fn console_errors(&self) -> Vec<String> {
        let entries = self.command("POST", "/se/log", json!({"type": "browser"}));
        let severe = entries.as_array().unwrap().iter().filter(|entry| entry["level"] == "SEVERE");
        severe.map(|entry| entry["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // The browser may have crashed already, and a panic here would hide the failure of the test.
        let _ = self.try_command("DELETE", "", json!({}));
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
