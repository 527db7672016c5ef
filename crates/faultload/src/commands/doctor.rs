//! The `doctor` command, which checks what this machine lets faultload do.

use super::{CliExitStatus, print, print_json};
use anyhow::Result;
use clap::Args;
use sandbox::DoctorFinding;

/// Shows what this machine allows, and the fix for what it doesn't
#[derive(Args)]
pub struct DoctorArgs {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

fn format_finding(DoctorFinding { subject, works, required, detail, fix }: &DoctorFinding) -> String {
    let state = match (works, required) {
        (true, _) => "ok",
        (false, true) => "FAILED",
        (false, false) => "limited",
    };
    let fix = fix.as_ref().map(|fix| format!("{:17}fix: {fix}\n", "")).unwrap_or_default();
    format!("{state:8} {subject:7} {detail}\n{fix}")
}

impl DoctorArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let findings: Vec<_> = program::diagnose().into_iter().chain(experiment::diagnose()).collect();
        if self.json {
            print_json(&serde_json::json!(findings))?;
        } else {
            print(findings.iter().map(format_finding).collect::<String>())?;
        }
        Ok(if findings.iter().all(|finding| finding.works || !finding.required) {
            CliExitStatus::Success
        } else {
            CliExitStatus::CouldNotRun
        })
    }
}
