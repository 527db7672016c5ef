//! Sums up the verdicts on the repeated runs of a service experiment, safety first.

use super::violations::{plain_clause, violation_clauses};
use digest::run::RunReport;
use humanize::{join_with_and, pluralize, sanitize_line};
use indexmap::IndexMap;
use results::ServiceVerdict;
use results::service::SafetyMeasure;

const MAX_LISTED_SEEDS: usize = 20;

/// The joint verdict on the runs of one variant of a service experiment.
pub struct VariantTally {
    pub name: String,
    /// The worst verdict on any of the runs.
    pub verdict: ServiceVerdict,
    /// What became of the runs, as in `4 of 8 runs lost writes (seeds 1, 3, 4, 8); 1 inconclusive`.
    pub text: String,
}

/// Removes the suffix, such as `#2`, that `--repeat` adds to the name of a variant.
pub fn strip_repeat_suffix(variant: &str) -> &str {
    variant.rsplit_once('#').filter(|(_, round)| round.parse::<u32>().is_ok()).map_or(variant, |(stem, _)| stem)
}

/// Sums up each variant among the runs of one results file.
pub fn tally_variants(runs: &[RunReport]) -> Vec<VariantTally> {
    let mut variants = IndexMap::<_, Vec<_>>::new();
    for run in runs {
        variants.entry(strip_repeat_suffix(&run.common.variant)).or_default().push(run);
    }
    variants.into_iter().map(|(name, runs)| tally_runs(name, &runs)).collect()
}

/// Sums up the runs of one variant.
pub fn tally_runs(name: &str, runs: &[&RunReport]) -> VariantTally {
    let verdict = runs.iter().map(|run| run.verdict.service_verdict()).min().unwrap_or(ServiceVerdict::Inconclusive);
    let text = if let [only] = runs { describe_single_run(only) } else { describe_repeats(runs) };
    VariantTally { name: name.into(), verdict, text }
}

fn describe_single_run(run: &RunReport) -> String {
    let clauses = violation_clauses(run);
    match run.verdict.service_verdict() {
        ServiceVerdict::Pass if !clauses.is_empty() => format!("{}, which is allowed", join_with_and(&clauses)),
        _ if !clauses.is_empty() => join_with_and(&clauses),
        ServiceVerdict::Fail => match run.verdict.failed_expectations().next() {
            Some(condition) => format!("{} does not hold", sanitize_line(condition, 200)),
            None => "failed with no safety violation".into(),
        },
        ServiceVerdict::Inconclusive if run.could_not_start() => "could not start".into(),
        ServiceVerdict::Inconclusive => "no safety violation, but not everything could be tested".into(),
        ServiceVerdict::Pass => "no safety violation".into(),
    }
}

fn describe_repeats(runs: &[&RunReport]) -> String {
    let select = |test: &dyn Fn(&RunReport) -> bool| Vec::from_iter(runs.iter().copied().filter(|run| test(run)));
    let has_verdict = |run: &RunReport, verdict| run.verdict.service_verdict() == verdict;
    let of_all = format!("of {}", pluralize(runs.len() as f64, "run"));
    let mut clauses = Vec::new();
    for measure in SafetyMeasure::ALL {
        let violators = select(&|run| run.has_violated(measure));
        if !violators.is_empty() {
            let is_allowed = violators.iter().all(|run| has_verdict(run, ServiceVerdict::Pass));
            let what = plain_clause(measure, violators.len() > 1);
            let remark = if is_allowed { ", which is allowed" } else { "" };
            clauses.push(format!("{} {of_all} {what} {}{remark}", violators.len(), list_seeds(&violators)));
        }
    }
    if clauses.is_empty() {
        let passed = select(&|run| has_verdict(run, ServiceVerdict::Pass)).len();
        clauses.push(format!("{passed} {of_all} passed, and none showed a safety violation"));
    }
    let failed = select(&|run| has_verdict(run, ServiceVerdict::Fail) && run.verdict.service.violations.is_empty());
    if !failed.is_empty() {
        clauses.push(format!("{} failed for another reason {}", failed.len(), list_seeds(&failed)));
    }
    let inconclusive = select(&|run| has_verdict(run, ServiceVerdict::Inconclusive));
    let unstarted = select(&RunReport::could_not_start);
    if !unstarted.is_empty() {
        let (all, seeds) = (inconclusive.len(), list_seeds(&unstarted));
        clauses.push(format!("{all} inconclusive, of which {} could not start {seeds}", unstarted.len()));
    } else if !inconclusive.is_empty() {
        clauses.push(format!("{} inconclusive {}", inconclusive.len(), list_seeds(&inconclusive)));
    }
    clauses.join("; ")
}

fn list_seeds(runs: &[&RunReport]) -> String {
    let seeds: Vec<_> = runs.iter().take(MAX_LISTED_SEEDS).map(|run| sanitize_line(&run.common.seed, 20)).collect();
    let more = if runs.len() > MAX_LISTED_SEEDS { ", …" } else { "" };
    format!("(seed{} {}{more})", if runs.len() > 1 { "s" } else { "" }, seeds.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_after_the_sign_is_a_repeat() {
        assert_eq!(["a#2", "c#", "a#b"].map(strip_repeat_suffix), ["a", "c#", "a#b"]);
    }
}
