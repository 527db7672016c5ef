//! Attributes each lost write to the fault that most likely destroyed it.
//!
//! A write is seldom lost when it is made: a crash destroys what came before it, however long ago. What a fault does
//! leave is an edge, after which writes survive again. So each streak of lost writes on a node is attributed to the
//! fault that is nearest in time to the streak's last write. A streak that lies apart from every fault is attributed
//! to none. If most lost writes do, the service loses writes by itself, and no fault is blamed for the rest either.

use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use rusqlite::Connection;
use serde::Deserialize;
use std::ops::Range;

/// Faults whose distances from the end of a streak differ by less than this count as equally near, and the one that
/// began last is taken. It is the crash, and not the long partition during which the crash came.
const TIE_SECONDS: f64 = 0.25;

/// A streak lies apart from a fault if more than this passes between them.
const MAX_GAP_SECONDS: f64 = 0.25;

/// A write that the service acknowledged.
#[derive(Deserialize)]
struct AcknowledgedWrite {
    workload: Option<String>,
    node: Option<String>,
    start_s: f64,
    is_lost: bool,
}

/// Lists, for each of the firings, when the writes that are attributed to it were lost. That is the start of the
/// firing, or the time of the write if it came later. The firings are in order of their start.
pub fn loss_times_by_firing(connection: &Connection, variant: &str, firings: &[Range<f64>]) -> Result<Vec<Vec<f64>>> {
    let has_losses = "SELECT ifnull(lost_writes, 0) > 0 FROM service WHERE variant = ?";
    let sql = "SELECT workload, node, start_s, mode IS 'lost' AS is_lost FROM operation
        WHERE variant = ? AND value NOTNULL AND (outcome = 'ok' OR mode IN ('late', 'lost')) ORDER BY workload, node, start_s";
    let writes = if connection.row(has_losses, [variant])? { connection.rows(sql, [variant])? } else { Vec::new() };
    Ok(attribute(&writes, firings))
}

fn attribute(writes: &[AcknowledgedWrite], firings: &[Range<f64>]) -> Vec<Vec<f64>> {
    let mut loss_times = vec![Vec::new(); firings.len()];
    for of_node in writes.chunk_by(|one, next| (&one.workload, &one.node) == (&next.workload, &next.node)) {
        let mut streaks = of_node.chunk_by(|one, next| one.is_lost == next.is_lost).peekable();
        while let Some(streak) = streaks.next() {
            let (first_s, last_s) = (streak[0].start_s, streak[streak.len() - 1].start_s);
            // The losses may have gone on until the next write that survived.
            let until_s = streaks.peek().map_or(f64::INFINITY, |survivors| survivors[0].start_s);
            let is_near = |firing: &Range<f64>| {
                firing.start <= until_s + MAX_GAP_SECONDS && first_s <= firing.end + MAX_GAP_SECONDS
            };
            if streak[0].is_lost
                && firings.iter().any(is_near)
                && let Some(cause) = nearest_firing(firings, last_s)
            {
                loss_times[cause].extend(streak.iter().map(|write| write.start_s.max(firings[cause].start)));
            }
        }
    }
    let attributed: usize = loss_times.iter().map(Vec::len).sum();
    if 2 * attributed < writes.iter().filter(|write| write.is_lost).count() {
        loss_times.fill(Vec::new());
    }
    loss_times
}

fn nearest_firing(firings: &[Range<f64>], time_s: f64) -> Option<usize> {
    let distance = |firing: &Range<f64>| (firing.start - time_s).max(time_s - firing.end).max(0.0);
    let least = firings.iter().map(distance).reduce(f64::min)?;
    firings.iter().rposition(|firing| distance(firing) <= least + TIE_SECONDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the losses of each firing, in ten seconds of ten writes a second to each of two nodes.
    fn counts(is_lost: impl Fn(&str, f64) -> bool, firings: &[Range<f64>]) -> Vec<usize> {
        let mut writes = Vec::new();
        for node in ["a", "b"] {
            for start_s in (0..100).map(|tenth| f64::from(tenth) / 10.0) {
                writes.push(AcknowledgedWrite {
                    workload: None,
                    node: Some(node.into()),
                    start_s,
                    is_lost: is_lost(node, start_s),
                });
            }
        }
        attribute(&writes, firings).iter().map(Vec::len).collect()
    }

    #[test]
    fn a_crash_answers_for_all_that_came_before_it_and_harmless_faults_for_nothing() {
        let is_lost = |node: &str, time_s| node == "a" && time_s < 5.0;
        assert_eq!(counts(is_lost, &[1.0..2.0, 5.0..6.0, 8.0..9.0]), [0, 50, 0]);
        assert_eq!(counts(is_lost, &[1.0..9.0, 5.0..6.0]), [0, 50]);
    }

    #[test]
    fn a_partition_answers_for_the_writes_during_it_and_just_after() {
        let is_lost = |node: &str, time_s| node == "b" && (2.0..4.5).contains(&time_s);
        assert_eq!(counts(is_lost, &[0.5..1.0, 2.0..4.0, 8.0..9.0]), [0, 25, 0]);
    }

    #[test]
    fn no_fault_answers_for_writes_that_are_lost_all_the_time() {
        assert_eq!(counts(|_, time_s| time_s.fract() == 0.0, &[2.0..2.5, 6.0..6.5]), [0, 0]);
    }

    #[test]
    fn each_power_loss_answers_for_its_own_writes() {
        let is_lost = |_: &str, time_s| (2.5..3.0).contains(&time_s) || (6.0..7.0).contains(&time_s);
        assert_eq!(counts(is_lost, &[3.0..4.0, 7.0..8.0]), [10, 20]);
        assert_eq!(counts(is_lost, &[]), [0; 0]);
    }
}
