use super::{Status, print, print_json};
use anyhow::Result;
use campaign::Finding;
use clap::Args;

/// Shows what this machine allows, and the fix for what it doesn't
#[derive(Args)]
pub struct Doctor {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

fn describe(Finding { subject, works, required, detail, fix }: &Finding) -> String {
    let state = match (works, required) {
        (true, _) => "ok",
        (false, true) => "FAILED",
        (false, false) => "limited",
    };
    let fix = fix.as_ref().map(|fix| format!("{:17}fix: {fix}\n", "")).unwrap_or_default();
    format!("{state:8} {subject:7} {detail}\n{fix}")
}

impl Doctor {
    pub fn run(self) -> Result<Status> {
        let findings: Vec<_> = campaign::diagnose().into_iter().chain(testbed::diagnose()).collect();
        if self.json {
            print_json(&serde_json::json!(findings))?;
        } else {
            print(findings.iter().map(describe).collect::<String>())?;
        }
        Ok(if findings.iter().all(|finding| finding.works || !finding.required) {
            Status::Held
        } else {
            Status::CouldNotRun
        })
    }
}
