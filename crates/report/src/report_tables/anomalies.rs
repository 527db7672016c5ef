//! The words with which every format describes the anomalies of a history.

use digest::service_rows::HistoryAnomalyRow;
use humanize::{format_count, pluralize, sanitize_line};

const MAX_LINE_CHARS: usize = 1000;

/// The name of an anomaly, with that of its workload if there are several.
fn qualified_name(anomaly: &HistoryAnomalyRow) -> String {
    anomaly.workload.as_ref().map_or(anomaly.name.clone(), |workload| format!("{} in {workload}", anomaly.name))
}

/// Names an anomaly, counts it and says what it means.
pub fn anomaly_title(anomaly: &HistoryAnomalyRow) -> String {
    let HistoryAnomalyRow { count, forbidden, example, .. } = anomaly;
    let name = qualified_name(anomaly);
    let remark = if *forbidden { "" } else { ", which the level permits" };
    sanitize_line(
        &format!("{name}, {}{remark}: {}.", pluralize(*count as f64, "time"), example.meaning),
        MAX_LINE_CHARS,
    )
}

/// Explains each forbidden anomaly in a paragraph of plain text, and then names those that are permitted.
pub fn anomaly_paragraphs(anomalies: &[HistoryAnomalyRow]) -> Vec<String> {
    let paragraph = |anomaly: &HistoryAnomalyRow| {
        let lines =
            anomaly.example.lines().into_iter().map(|line| format!("  {}\n", sanitize_line(&line, MAX_LINE_CHARS)));
        format!("{}\n{}", anomaly_title(anomaly), String::from_iter(lines))
    };
    let (forbidden, permitted): (Vec<_>, Vec<_>) = anomalies.iter().partition(|anomaly| anomaly.forbidden);
    let mut paragraphs: Vec<_> = forbidden.into_iter().map(paragraph).collect();
    if !permitted.is_empty() {
        let names: Vec<_> =
            permitted.iter().map(|it| format!("{} ({})", qualified_name(it), format_count(it.count as f64))).collect();
        paragraphs.push(format!("Also seen, and permitted: {}.\n", sanitize_line(&names.join(", "), MAX_LINE_CHARS)));
    }
    paragraphs
}
