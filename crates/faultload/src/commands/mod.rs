//! The subcommands, one in each file, and what they share: their output and the way from a verdict to an exit status.

pub mod clean;
pub mod compare;
mod conclusion;
pub mod doctor;
pub mod generate;
pub mod init;
pub mod inject;
pub mod judge;
pub mod merge;
mod output;
mod provenance;
pub mod proxy;
pub mod query;
pub mod replay;
pub mod report;
pub mod run;
pub mod task;
pub mod ui;
pub mod validate;

pub use conclusion::CliExitStatus;
use conclusion::conclude_campaign;
pub use output::{clap_error_summary, print_error};
use output::{print, print_json};

/// Whether all the conditions hold. Says which do not, and adds them all to the file and the `summary`.
fn check_expectations(
    file: &results::ResultsFile,
    conditions: &[String],
    summary: &mut serde_json::Value,
) -> anyhow::Result<bool> {
    let held = conditions.iter().map(|condition| file.expectation_holds(condition)).collect::<anyhow::Result<Vec<_>>>()?;
    file.record_expectations(&conditions.iter().cloned().zip(held.iter().copied()).collect::<Vec<_>>())?;
    let whose =
        if file.variant() == results::DEFAULT_VARIANT { String::new() } else { format!(" in {}", file.variant()) };
    for (condition, _) in conditions.iter().zip(&held).filter(|(_, held)| !**held) {
        print_error(&format!("expected {condition}, which does not hold{whose}"));
    }
    let described =
        conditions.iter().zip(&held).map(|(condition, held)| serde_json::json!({"condition": condition, "held": held}));
    summary["expectations"] = described.collect();
    Ok(!held.contains(&false))
}
