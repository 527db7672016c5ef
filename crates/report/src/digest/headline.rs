//! The finding in a sentence.

use super::{ResultsReport, RunReport, RunReportDetail};
use crate::humanize::{format_count, format_percent, format_seconds, join_with_and, pluralize, sanitize_line};

impl RunReport {
    pub fn headline(&self) -> String {
        self.headline_for(&self.target_name())
    }

    fn headline_for(&self, name: &str) -> String {
        let sentence = match () {
            () if self.is_service => self.service_headline(name),
            () if self.injected() == 0.0 => format!("No fault was injected into {name}"),
            () => self.campaign_headline(name),
        };
        sentence + if self.is_finished() { "." } else { "; the run is unfinished." }
    }

    fn campaign_headline(&self, program: &str) -> String {
        let number = |column| self.summary.number_or_zero(column);
        let faults = pluralize(self.injected(), if self.borderlines.is_empty() { "fault" } else { "shortage" });
        let share = match (self.borderlines.is_empty(), number("silent") > 0.0) {
            (true, true) => format!(" ({})", format_percent(number("silent_rate"))),
            _ => String::new(),
        };
        let silent = if number("silent") > 0.0 { format_count(number("silent")) } else { "None".into() };
        let mut sentence =
            format!("{silent} of {faults}{share} made {program} give wrong results with no sign of trouble");
        if let Some(RunReportDetail::Campaign(campaign)) = &self.detail
            && let Some((place, _)) = campaign.functions.first().filter(|_| number("silent") > 1.0)
            && let Some((function, _)) = place.rsplit_once(" (").filter(|_| !place.starts_with("code without symbols"))
        {
            sentence += &format!(", most often in the function {}", sanitize_line(function, 60));
        }
        let harms =
            [("damaged", "lost a file that was there before"), ("leaked", "let wrong bytes out before it stopped")];
        let harms = harms.iter().filter(|(mark, _)| number(mark) > 0.0);
        let harms: Vec<_> = harms.map(|(mark, what)| format!("{} {what}", format_count(number(mark)))).collect();
        if harms.is_empty() { sentence } else { format!("{sentence}; {}", join_with_and(&harms)) }
    }

    /// The promises that a service broke.
    fn violated_guarantees(&self) -> Vec<String> {
        let counted = |column, verb: &str, noun| {
            self.summary
                .is_true(column)
                .then(|| format!("{verb} {}", pluralize(self.summary.number_or_zero(column), noun)))
        };
        let breaches = [
            (self.summary.number("linearizable") == Some(0.0)).then(|| "was not linearizable".into()),
            counted("lost_writes", "lost", "acknowledged write"),
            counted("violations", "broke its data's rules in", "row"),
            counted("wrong", "gave", "wrong answer"),
        ];
        breaches.into_iter().flatten().collect()
    }

    fn service_headline(&self, name: &str) -> String {
        let summary = &self.summary;
        let faults: Vec<_> =
            self.firings.iter().filter(|it| it.is_true("applied") && it.text("role") == "Fault").collect();
        let cause = match faults[..] {
            [] => "With no fault".into(),
            [only] => format!(
                "With one {} fault on {}",
                only.text("kind"),
                sanitize_line(&crate::service::format_targets(only), 60)
            ),
            _ => format!("With {}", pluralize(faults.len() as f64, "fault")),
        };
        if !self.is_finished() && !summary.is_true("seconds") {
            return format!("The measured time of {name} never began");
        }
        if !summary.is_true("operations") {
            return format!(
                "{cause}, {name} ran for {} and got no operations",
                format_seconds(summary.number_or_zero("seconds"))
            );
        }
        let mut clauses = self.violated_guarantees();
        let operations = pluralize(summary.number_or_zero("operations"), "operation");
        clauses.push(format!("served {} of {operations}", format_percent(summary.number_or_zero("availability"))));
        clauses.extend(match (summary.number("downtime_s"), summary.number("recovery_s")) {
            (Some(_), None) => Some("never recovered".into()),
            (_, Some(time)) if time > 0.0 => Some(format!(
                "recovered {} {}",
                if faults.len() > 1 { "within" } else { "after" },
                format_seconds(time)
            )),
            _ => None,
        });
        format!("{cause}, {name} {}", join_with_and(&clauses))
    }
}

impl ResultsReport {
    pub fn headline(&self) -> String {
        if let [only] = &self.runs[..] {
            // Nothing else names its variant, and the finding may hold for that one alone.
            return match only.summary.text("variant") {
                results::DEFAULT_VARIANT => only.headline(),
                variant => only.headline_for(&format!("{} ({})", only.target_name(), sanitize_line(variant, 60))),
            };
        }
        let (column, what) = match self.is_service() {
            true => ("availability", "availability"),
            false => ("silent_rate", "the share of faults that give wrong results with no sign of trouble"),
        };
        let mut figures: Vec<_> = self
            .runs
            .iter()
            .filter_map(|run| Some((run.summary.number(column)?, sanitize_line(&run.label, 80))))
            .collect();
        figures.sort_by(|one, other| one.0.total_cmp(&other.0));
        let range = figures.first().zip(figures.last()).map(|((least, lowest), (most, highest))| {
            match (format_percent(*least), format_percent(*most)) {
                (least, most) if least == most => format!("{what} is {least}"),
                (least, most) => format!("{what} goes from {least} in “{lowest}” to {most} in “{highest}”"),
            }
        });
        let broken: Vec<_> = self.runs.iter().filter(|run| !run.violated_guarantees().is_empty()).collect();
        let breach = broken.first().map(|run| {
            let others = if broken.len() > 1 {
                format!(" (and {} more broke a promise)", broken.len() - 1)
            } else {
                String::new()
            };
            format!("“{}” {}{others}", sanitize_line(&run.label, 60), join_with_and(&run.violated_guarantees()))
        });
        let unfinished = self.runs.iter().filter(|run| !run.is_finished()).count();
        let unfinished = (unfinished > 0).then(|| format!("{unfinished} did not finish"));
        let clauses: Vec<_> = [breach, range, unfinished].into_iter().flatten().collect();
        let clauses = if clauses.is_empty() { "none has a share to compare".into() } else { clauses.join("; ") };
        format!("In {} runs of {}, {clauses}.", self.runs.len(), self.title())
    }
}
