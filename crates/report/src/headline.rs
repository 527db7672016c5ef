//! The headline of a report, which gives its main finding in one sentence.

use crate::report_tables::campaign::describe_severities;
use crate::report_tables::service::format_targets;
use crate::results_report::ResultsReport;
use crate::verdict_text::{tally_variants, violation_clauses};
use digest::run::{CampaignOrServiceDigest, CampaignRunReport, RunReport, ServiceRunResults};
use humanize::{format_count, format_percent, format_seconds, join_with_and, pluralize, sanitize_line};
use results::VerdictStatus;
use results::service::RecoveryStatus;

fn campaign_headline(campaign: &CampaignRunReport, program: &str) -> String {
    let summary = &campaign.summary;
    if let Some(states) = &campaign.crash_states {
        let bad = if summary.silent > 0.0 { format_count(summary.silent) } else { "None".into() };
        let (all, event) = (pluralize(summary.faults, "state"), states.event());
        let sentence =
            format!("{bad} of the {all} that {event} can leave of {program}'s files have lost or damaged data");
        let has_findings = summary.findings_by_severity().any(|(_, count)| count > 0.0);
        return if has_findings { format!("Findings: {}. {sentence}", describe_severities(summary)) } else { sentence };
    }
    let Some(silent_share) = summary.share(summary.silent) else {
        return format!("No fault was injected into {program}");
    };
    let is_sampled = campaign.borderlines.is_empty();
    let faults = pluralize(summary.injected(), if is_sampled { "fault" } else { "shortage" });
    let silent = if summary.silent > 0.0 { format_count(summary.silent) } else { "None".into() };
    let mut sentence = format!("{silent} of {faults}");
    if is_sampled && summary.silent > 0.0 {
        sentence += &format!(" ({})", format_percent(silent_share.value));
    }
    sentence += &format!(" made {program} give wrong results with no sign of trouble");
    if summary.silent > 1.0
        && let Some(detail) = &campaign.detail
        && let Some((_, worst)) = detail.functions.first()
        && let Some(function) = &worst.function
    {
        sentence += &format!(", most often in the function {}", sanitize_line(function, 60));
    }
    let mut harms = Vec::new();
    if summary.damaged > 0.0 {
        harms.push(format!("{} lost a file that was there before", format_count(summary.damaged)));
    }
    if summary.leaked > 0.0 {
        harms.push(format!("{} let wrong bytes out before it stopped", format_count(summary.leaked)));
    }
    if !harms.is_empty() {
        sentence += &format!("; {}", join_with_and(&harms));
    }
    let statistics = campaign.detail.as_ref().map(|detail| &detail.statistics);
    let leads_with_findings = statistics.is_some_and(|statistics| statistics.has_calls || statistics.has_schedules);
    if leads_with_findings && summary.findings_by_severity().any(|(_, count)| count > 0.0) {
        return format!("Findings: {}. {sentence}", describe_severities(summary));
    }
    sentence
}

fn service_headline(run: &RunReport, service: &ServiceRunResults, name: &str) -> String {
    let summary = &service.summary;
    if !run.verdict.is_finished() && run.common.seconds == 0.0 {
        return format!("The measured time of {name} never began");
    }
    let faults: Vec<_> = service.firings.iter().filter(|firing| firing.applied && !firing.corrective).collect();
    let cause = match faults[..] {
        [] => "With no fault".into(),
        [only] => format!("With one {} fault on {}", only.kind, sanitize_line(&format_targets(only), 60)),
        _ => format!("With {}", pluralize(faults.len() as f64, "fault")),
    };
    let mut clauses = violation_clauses(run);
    let Some(availability) = summary.availability() else {
        clauses.extend([format!("ran for {}", format_seconds(run.common.seconds)), "got no operations".into()]);
        return format!("{cause}, {name} {}", join_with_and(&clauses));
    };
    let operations = pluralize(summary.operations, "operation");
    clauses.push(format!("served {} of {operations}", format_percent(availability.value)));
    let mut ending = "";
    match (summary.downtime_s, summary.recovery_s) {
        _ if summary.recovery_status == Some(RecoveryStatus::Never) => clauses.push("never recovered".into()),
        (Some(_), None) => ending = "; its recovery was not observed before the run ended",
        (_, Some(recovery_s)) if recovery_s > 0.0 => {
            let preposition = if faults.len() > 1 { "within" } else { "after" };
            clauses.push(format!("recovered {preposition} {}", format_seconds(recovery_s)));
        }
        _ => {}
    }
    format!("{cause}, {name} {}{ending}", join_with_and(&clauses))
}

/// Sums up a run in one sentence.
pub fn run_headline(run: &RunReport) -> String {
    headline_for(run, &run.target_name())
}

fn headline_for(run: &RunReport, name: &str) -> String {
    let sentence = match &run.kind {
        CampaignOrServiceDigest::Campaign(campaign) => campaign_headline(campaign, name),
        CampaignOrServiceDigest::Service(service) => service_headline(run, service, name),
    };
    sentence + if run.verdict.is_finished() { "." } else { "; the run is unfinished." }
}

/// Returns the share by which a headline compares runs: silent faults for a campaign, availability for a service.
fn main_share(run: &RunReport) -> Option<f64> {
    let estimate = match &run.kind {
        CampaignOrServiceDigest::Campaign(campaign) => campaign.summary.share(campaign.summary.silent),
        CampaignOrServiceDigest::Service(service) => service.summary.availability(),
    };
    Some(estimate?.value)
}

impl ResultsReport {
    /// Sums up all of the report's runs in one sentence.
    pub fn headline(&self) -> String {
        if let [only] = &self.runs[..] {
            // Nothing else in the report names the variant, and the finding may hold for that variant alone.
            return match &*only.common.variant {
                results::DEFAULT_VARIANT => run_headline(only),
                variant => headline_for(only, &format!("{} ({})", only.target_name(), sanitize_line(variant, 60))),
            };
        }
        if self.is_service()
            && self.runs.iter().all(|run| run.path == self.runs[0].path)
            && let [repeats] = &tally_variants(&self.runs)[..]
        {
            return format!("{}: {}.", self.title(), repeats.text);
        }
        let mut clauses = Vec::from_iter(self.violation_clause());
        clauses.extend(self.range_clause());
        let unfinished = self.runs.iter().filter(|run| !run.verdict.is_finished()).count();
        if unfinished > 0 {
            clauses.push(format!("{unfinished} did not finish"));
        }
        if let count @ 1.. = self.runs.iter().filter(|run| run.verdict.status == VerdictStatus::Inconclusive).count() {
            clauses.push(format!("{count} inconclusive"));
        }
        let clauses = if clauses.is_empty() { "none has a share to compare".into() } else { clauses.join("; ") };
        format!("In {} runs of {}, {clauses}.", self.runs.len(), self.title())
    }

    /// Names the first run that broke a safety guarantee, and counts the others that did.
    fn violation_clause(&self) -> Option<String> {
        let mut violators = self.runs.iter().filter_map(|run| {
            let violations = violation_clauses(run);
            (!violations.is_empty()).then_some((run, violations))
        });
        let (run, violations) = violators.next()?;
        let mut clause = format!("“{}” {}", sanitize_line(&run.label, 60), join_with_and(&violations));
        if let others @ 1.. = violators.count() {
            clause += &format!(" (and {others} more broke a promise)");
        }
        Some(clause)
    }

    /// Names the runs with the lowest and the highest main share.
    fn range_clause(&self) -> Option<String> {
        let measure = if self.is_service() {
            "availability"
        } else {
            "the share of faults that give wrong results with no sign of trouble"
        };
        let mut shares: Vec<_> = self.runs.iter().filter_map(|run| Some((main_share(run)?, &run.label))).collect();
        shares.sort_by(|(one, _), (other, _)| one.total_cmp(other));
        let shown = |&(share, label): &(f64, &String)| (format_percent(share), sanitize_line(label, 80));
        let (least, lowest) = shown(shares.first()?);
        let (most, highest) = shown(shares.last()?);
        Some(if least == most {
            format!("{measure} is {least}")
        } else {
            format!("{measure} goes from {least} in “{lowest}” to {most} in “{highest}”")
        })
    }
}
