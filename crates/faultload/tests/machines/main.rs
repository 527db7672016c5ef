//! Runs campaigns on whole machines under QEMU.

#[path = "../support/mod.rs"]
mod support;

mod bare_metal;
mod linux;
mod shards;

use support::{TestEnvironment, TestResultsFile};

impl TestEnvironment {
    /// Runs a campaign whose `[machine]` table has these keys, asserts that it succeeds, and returns its results.
    #[track_caller]
    fn machine(&self, name: &str, keys: &str) -> TestResultsFile<'_> {
        self.write("machine.toml", format!("[machine]\n{keys}"));
        self.run(&format!("faultload run machine.toml --out ../results/{name}.db")).assert_success();
        self.results(&format!("../results/{name}.db"))
    }
}
