//! What holds for every page.

use crate::browser::Browser;
use crate::support::{TestEnvironment, skip_without};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use std::path::PathBuf;

/// As markup it would leave an element `#planted`, whether it were in an element, an attribute or a comment.
pub const MARKUP: &str = r#"--></script></title></textarea>"'><img id=planted src=x>&amp;"#;

/// The test has to return if there is none.
pub fn browser() -> Option<Browser> {
    (!skip_without("chromium") && !skip_without("chromedriver")).then(Browser::start)
}

impl Browser {
    /// `arguments` are as typed after `faultload report`.
    pub fn open_report(&self, env: &TestEnvironment, arguments: &str) {
        env.run(&format!("faultload report {arguments} --out report.html")).assert_success();
        self.open(&env.path("report.html"));
        assert_eq!(self.value("performance.getEntriesByType('resource').length"), 0, "it is not self-contained");
    }

    /// Light and dark, wide and narrow. If `SCREENSHOTS` names a directory, a picture of each goes there.
    #[track_caller]
    pub fn assert_looks_right(&self, page: &str) {
        for (width, scheme) in [(390, "dark"), (390, "light"), (1280, "dark"), (1280, "light")] {
            self.look(width, scheme);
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
        assert_eq!(self.errors(), [""; 0], "{page}");
    }

    /// That [`MARKUP`] can be read in each of these places, and has become an element nowhere.
    #[track_caller]
    pub fn assert_stays_text(&self, places: &[&str]) {
        assert_eq!(self.value("$$('#planted, main img, main script').length"), 0);
        for place in places {
            assert!(self.text(place).contains(MARKUP), "{place} has {}", self.text(place));
        }
    }
}
