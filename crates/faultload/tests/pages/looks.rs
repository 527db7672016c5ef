//! The checks that apply to every page: layout, accessibility, and the escaping of untrusted text.

use crate::browser::Browser;
use crate::support::{TestEnvironment, skip_without};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use std::path::PathBuf;

/// Text that would create an element `#planted` if it reached a page unescaped, whether in an element, an attribute or
/// a comment.
pub const MARKUP: &str = r#"--></script></title></textarea>"'><img id=planted src=x>&amp;"#;

/// Starts a browser, or reports the test as skipped and returns `None` if Chromium is not installed.
pub fn browser() -> Option<Browser> {
    (!skip_without("chromium") && !skip_without("chromedriver")).then(Browser::start)
}

impl Browser {
    /// Runs `faultload report` with these arguments, opens the HTML file, and asserts that it loads nothing else.
    pub fn open_report(&self, env: &TestEnvironment, arguments: &str) {
        env.run(&format!("faultload report {arguments} --out report.html")).assert_success();
        self.open(&env.path("report.html"));
        assert_eq!(self.value("performance.getEntriesByType('resource').length"), 0, "it is not self-contained");
    }

    /// Runs the checks of `looks.js` on the open page in light and dark, on a wide and a narrow screen. If the variable
    /// `SCREENSHOTS` names a directory, a screenshot of each is saved there.
    #[track_caller]
    pub fn assert_looks_right(&self, page: &str) {
        for (width, scheme) in [(390, "dark"), (390, "light"), (1280, "dark"), (1280, "light")] {
            self.emulate_screen(width, scheme);
            if let Some(directory) = std::env::var_os("SCREENSHOTS").map(PathBuf::from) {
                let height = self.value("Math.min(document.documentElement.scrollHeight, 12000)");
                let clip = json!({"x": 0, "y": 0, "width": width, "height": height, "scale": 1});
                let shot =
                    self.devtools("Page.captureScreenshot", json!({"clip": clip, "captureBeyondViewport": true}));
                let image = BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap();
                std::fs::write(directory.join(format!("{page}-{scheme}-{width}.png")), image).unwrap();
            }
            let problems = self.script(concat!(include_str!("looks.js"), "return globalThis.problems"));
            assert_eq!(problems, json!([]), "{page}, {scheme}, {width} wide");
        }
        assert_eq!(self.console_errors(), [""; 0], "{page}");
    }

    /// Asserts that [`MARKUP`] is visible as text under each CSS selector, and has not become an element anywhere.
    #[track_caller]
    pub fn assert_stays_text(&self, selectors: &[&str]) {
        assert_eq!(self.value("$$('#planted, main img, main script').length"), 0);
        for selector in selectors {
            assert!(self.text(selector).contains(MARKUP), "{selector} has {}", self.text(selector));
        }
    }
}
