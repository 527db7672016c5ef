//! The finding in a sentence.

use super::{Detail, Report, Run};
use crate::words::{count, line, listed, percent, seconds, some};

impl Run {
    pub fn finding(&self) -> String {
        self.finding_about(&self.subject())
    }

    fn finding_about(&self, name: &str) -> String {
        let sentence = match () {
            () if self.is_service => self.of_service(name),
            () if self.injected() == 0.0 => format!("No fault was injected into {name}"),
            () => self.of_campaign(name),
        };
        sentence + if self.is_finished() { "." } else { "; the run is unfinished." }
    }

    fn of_campaign(&self, program: &str) -> String {
        let number = |column| self.summary.total(column);
        let faults = some(self.injected(), if self.borderlines.is_empty() { "fault" } else { "shortage" });
        let share = match (self.borderlines.is_empty(), number("silent") > 0.0) {
            (true, true) => format!(" ({})", percent(number("silent_rate"))),
            _ => String::new(),
        };
        let silent = if number("silent") > 0.0 { count(number("silent")) } else { "None".into() };
        let mut sentence =
            format!("{silent} of {faults}{share} made {program} give wrong results with no sign of trouble");
        if let Some(Detail::Campaign(campaign)) = &self.detail
            && let Some((place, _)) = campaign.functions.first().filter(|_| number("silent") > 1.0)
            && let Some((function, _)) = place.rsplit_once(" (").filter(|_| !place.starts_with("code without symbols"))
        {
            sentence += &format!(", most often in the function {}", line(function, 60));
        }
        let harms =
            [("damaged", "lost a file that was there before"), ("leaked", "let wrong bytes out before it stopped")];
        let harms = harms.iter().filter(|(mark, _)| number(mark) > 0.0);
        let harms: Vec<_> = harms.map(|(mark, what)| format!("{} {what}", count(number(mark)))).collect();
        if harms.is_empty() { sentence } else { format!("{sentence}; {}", listed(&harms)) }
    }

    /// The promises that a service broke.
    fn breaches(&self) -> Vec<String> {
        let counted = |column, verb: &str, noun| {
            self.summary.is(column).then(|| format!("{verb} {}", some(self.summary.total(column), noun)))
        };
        let breaches = [
            (self.summary.number("linearizable") == Some(0.0)).then(|| "was not linearizable".into()),
            counted("lost_writes", "lost", "acknowledged write"),
            counted("violations", "broke its data's rules in", "row"),
            counted("wrong", "gave", "wrong answer"),
        ];
        breaches.into_iter().flatten().collect()
    }

    fn of_service(&self, name: &str) -> String {
        let summary = &self.summary;
        let faults: Vec<_> = self.firings.iter().filter(|it| it.is("applied") && it.text("role") == "Fault").collect();
        let cause = match faults[..] {
            [] => "With no fault".into(),
            [only] => format!("With one {} fault on {}", only.text("kind"), line(&crate::service::victims(only), 60)),
            _ => format!("With {}", some(faults.len() as f64, "fault")),
        };
        if !self.is_finished() && !summary.is("seconds") {
            return format!("The measured time of {name} never began");
        }
        if !summary.is("operations") {
            return format!("{cause}, {name} ran for {} and got no operations", seconds(summary.total("seconds")));
        }
        let mut clauses = self.breaches();
        let operations = some(summary.total("operations"), "operation");
        clauses.push(format!("served {} of {operations}", percent(summary.total("availability"))));
        clauses.extend(match (summary.number("downtime_s"), summary.number("recovery_s")) {
            (Some(_), None) => Some("never recovered".into()),
            (_, Some(time)) if time > 0.0 => {
                Some(format!("recovered {} {}", if faults.len() > 1 { "within" } else { "after" }, seconds(time)))
            }
            _ => None,
        });
        format!("{cause}, {name} {}", listed(&clauses))
    }
}

impl Report {
    pub fn finding(&self) -> String {
        if let [only] = &self.runs[..] {
            // Nothing else names its variant, and the finding may hold for that one alone.
            return match only.summary.text("variant") {
                results::DEFAULT_VARIANT => only.finding(),
                variant => only.finding_about(&format!("{} ({})", only.subject(), line(variant, 60))),
            };
        }
        let (column, what) = match self.is_of_service() {
            true => ("availability", "availability"),
            false => ("silent_rate", "the share of faults that give wrong results with no sign of trouble"),
        };
        let mut figures: Vec<_> =
            self.runs.iter().filter_map(|run| Some((run.summary.number(column)?, line(&run.label, 80)))).collect();
        figures.sort_by(|one, other| one.0.total_cmp(&other.0));
        let range = figures.first().zip(figures.last()).map(|((least, lowest), (most, highest))| {
            match (percent(*least), percent(*most)) {
                (least, most) if least == most => format!("{what} is {least}"),
                (least, most) => format!("{what} goes from {least} in “{lowest}” to {most} in “{highest}”"),
            }
        });
        let broken: Vec<_> = self.runs.iter().filter(|run| !run.breaches().is_empty()).collect();
        let breach = broken.first().map(|run| {
            let others = if broken.len() > 1 {
                format!(" (and {} more broke a promise)", broken.len() - 1)
            } else {
                String::new()
            };
            format!("“{}” {}{others}", line(&run.label, 60), listed(&run.breaches()))
        });
        let unfinished = self.runs.iter().filter(|run| !run.is_finished()).count();
        let unfinished = (unfinished > 0).then(|| format!("{unfinished} did not finish"));
        let clauses: Vec<_> = [breach, range, unfinished].into_iter().flatten().collect();
        let clauses = if clauses.is_empty() { "none has a share to compare".into() } else { clauses.join("; ") };
        format!("In {} runs of {}, {clauses}.", self.runs.len(), self.title())
    }
}
