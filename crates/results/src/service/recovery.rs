//! Tells a service that never recovered from one whose recovery the run was too short to see.
//!
//! A service that is still failing when the measured time ends might have recovered a moment later. It is said never
//! to have recovered only if the end of the run shows that: it does not answer although the faults are lifted, or the
//! node that fails its operations is down for good.

use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// Whether a service recovered from a fault: a value of the `recovery_status` columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RecoveryStatus {
    Recovered,
    /// The measured time ended before the service had recovered.
    NotObserved,
    /// The service was still failing at the end, and did not come back afterwards.
    Never,
}

/// Whether the end of a finished run shows that the failures which were still going on would have lasted.
const STAYS_DOWN_SQL: &str = "
SELECT finished AND (
    EXISTS (SELECT 1 FROM safety_violation WHERE variant = ?1 AND measure = 'unresponsive_nodes')
    OR EXISTS (SELECT 1 FROM latest WHERE variant = ?1 AND sensor = 'up' AND value = 0 AND node = (
        SELECT node FROM operation WHERE variant = ?1 AND outcome != 'ok' ORDER BY start_s DESC LIMIT 1))
) FROM service WHERE variant = ?1";

/// What was seen of the recovery from one firing of a fault.
#[derive(Clone, Copy)]
pub enum FiringRecovery {
    /// The service recovered; holds the seconds from the start of the fault.
    After(f64),
    /// The service had not recovered at the end; holds the seconds from the start of the fault to the last failure.
    StillFailingAfter(f64),
    /// No operation was due after the start of the fault.
    NoOperations,
}

/// Stores the recovery from each firing, which is given with its id, and the slowest recovery of the run.
pub fn store_recoveries(connection: &Connection, variant: &str, recoveries: &[(i64, FiringRecovery)]) -> Result<()> {
    if recoveries.is_empty() {
        return Ok(());
    }
    let stays_down: bool = connection.row(STAYS_DOWN_SQL, [variant])?;
    let mut slowest_s: Option<f64> = None;
    let mut longest_outage_s = 0f64;
    let mut has_never_recovered = false;
    for &(id, recovery) in recoveries {
        let (status, recovery_s) = match recovery {
            FiringRecovery::After(seconds) => {
                slowest_s = Some(slowest_s.unwrap_or(0.0).max(seconds));
                (RecoveryStatus::Recovered, Some(seconds))
            }
            FiringRecovery::StillFailingAfter(seconds) => {
                longest_outage_s = longest_outage_s.max(seconds);
                has_never_recovered |= stays_down;
                (if stays_down { RecoveryStatus::Never } else { RecoveryStatus::NotObserved }, None)
            }
            FiringRecovery::NoOperations => (RecoveryStatus::NotObserved, None),
        };
        connection.execute(
            "UPDATE fault SET recovery_s = ?, recovery_status = ? WHERE variant = ? AND id = ? AND applied",
            params![recovery_s, <&str>::from(status), variant, id],
        )?;
    }
    // An outage that the end cut short hides the other recoveries only once it has outlasted them all.
    let (status, recovery_s) = match slowest_s {
        _ if has_never_recovered => (RecoveryStatus::Never, None),
        Some(slowest_s) if slowest_s >= longest_outage_s => (RecoveryStatus::Recovered, Some(slowest_s)),
        _ => (RecoveryStatus::NotObserved, None),
    };
    connection.execute(
        "UPDATE service SET recovery_s = ?, recovery_status = ?, recovery_min_s = ? WHERE variant = ?",
        params![recovery_s, <&str>::from(status), longest_outage_s.max(slowest_s.unwrap_or(0.0)), variant],
    )?;
    Ok(())
}
