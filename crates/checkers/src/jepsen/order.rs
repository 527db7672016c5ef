//! Decides which operations of a Jepsen history came before which: by the order of its entries, or by their times.

use super::origin::{JepsenEntryPosition, JepsenOperationOrigin};
use anyhow::{Context, Result, bail, ensure};

/// What says whether an operation of a history completed before another was invoked.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum JepsenEntryOrder {
    /// The order of the entries, which their `:time` or `:index` must not contradict.
    #[default]
    Consistent,
    /// The order of the entries, whatever their times are.
    File,
    /// The `:time` of the entries.
    Time,
}

/// The two kinds of entry whose order among each other bears on linearizability.
#[derive(Clone, Copy)]
pub enum OrderedEntryKind {
    Invocation,
    Completion,
}

/// The entry with the highest reading of a clock so far.
#[derive(Clone, Copy)]
struct LatestReading {
    reading: i128,
    line: usize,
}

/// Finds an invocation and a completion whose readings of one clock are in the opposite order to their entries. Two
/// invocations or two completions may be in any order, since that changes no operation's precedence.
#[derive(Default)]
pub struct OrderReversalDetector {
    invocation: Option<LatestReading>,
    completion: Option<LatestReading>,
}

impl OrderReversalDetector {
    /// Takes the next entry, with its reading of the clock in the field `clock`.
    pub fn add(&mut self, kind: OrderedEntryKind, clock: &str, reading: i128, line: usize) -> Result<()> {
        let (same, other, [this_kind, other_kind]) = match kind {
            OrderedEntryKind::Invocation => (&mut self.invocation, self.completion, ["invocation", "completion"]),
            OrderedEntryKind::Completion => (&mut self.completion, self.invocation, ["completion", "invocation"]),
        };
        if let Some(other) = other.filter(|other| other.reading > reading) {
            bail!(
                "by its {clock}, this {this_kind} came before the {other_kind} on line {}, as when logs are joined end to \
                 end; give --order time to go by :time, or --order file to go by the lines",
                other.line
            );
        }
        if same.is_none_or(|latest| latest.reading < reading) {
            *same = Some(LatestReading { reading, line });
        }
        Ok(())
    }
}

/// Makes the entries' times the clock of the operations. Entries with equal times are concurrent.
pub(super) fn order_by_time(origins: &mut [JepsenOperationOrigin]) -> Result<()> {
    let time_of = |position: &JepsenEntryPosition| {
        position
            .scaled_time
            .with_context(|| format!("line {}: --order time needs a :time in every entry", position.line))
    };
    let positions = origins.iter().flat_map(|origin| [Some(&origin.invoked), origin.completed.as_ref()]);
    let mut times = positions.flatten().map(time_of).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    for JepsenOperationOrigin { invoked, completed, .. } in origins {
        for position in [Some(&mut *invoked), completed.as_mut()].into_iter().flatten() {
            let time = time_of(position)?;
            position.order = times.partition_point(|&other| other < time) as u64 + 1;
        }
        ensure!(
            completed.is_none_or(|completed| completed.order >= invoked.order),
            "line {}: by its :time, this operation completed before it was invoked; mend the times",
            invoked.line
        );
    }
    Ok(())
}
