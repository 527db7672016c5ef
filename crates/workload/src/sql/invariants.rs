//! The user's invariants, which are queries that must be true during the run and after it.

use crate::driver::FatalWorkloadSetupError;
use anyhow::{Result, ensure};
use clients::sql::{SqlDialect, SqlError, SqlErrorKind, SqlRows, SqlSession, SqlStatementTemplate};
use humanize::{pluralize, sanitize_line};
use results::service::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};
use spec::{ConfigKeyValidationError, require};
use std::cell::RefCell;
use tokio::time::Instant;

const MAX_QUOTED_CHARS: usize = 200;

/// One check at which an invariant was not true.
struct InvariantBreach {
    time: Instant,
    node: String,
    /// What the query returned.
    answer: String,
    is_at_end: bool,
}

struct InvariantQuery {
    sql: String,
    breaches: RefCell<Vec<InvariantBreach>>,
}

/// The invariants of a workload, with the checks at which they did not hold.
pub struct InvariantQueries(Vec<InvariantQuery>);

/// Describes an answer other than one row that starts with true, which MySQL writes as 1.
fn describe_breach(answer: &SqlRows) -> Option<String> {
    let [row] = &answer.rows[..] else { return Some(pluralize(answer.rows.len() as f64, "row")) };
    let value = match answer.first_cell() {
        Some("t" | "1") => return None,
        Some("f") => "false",
        other => other.unwrap_or("NULL"),
    };
    let others = answer.columns.iter().zip(row).skip(1);
    let others = others.map(|(name, cell)| format!(", with {name} = {}", cell.as_deref().unwrap_or("NULL")));
    Some(sanitize_line(&format!("{value}{}", others.collect::<String>()), MAX_QUOTED_CHARS))
}

impl InvariantQueries {
    pub fn compile(queries: &[String], dialect: SqlDialect) -> Result<Self, ConfigKeyValidationError> {
        for sql in queries {
            let statements = SqlStatementTemplate::parse_script(sql, dialect);
            let is_plain = matches!(&statements[..], [statement] if statement.parameters().next().is_none());
            require(is_plain, "invariant", "an invariant is one query, without parameters; give several as a list")?;
        }
        Ok(Self(queries.iter().map(|sql| InvariantQuery { sql: sql.clone(), breaches: RefCell::default() }).collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Fails unless every invariant holds. One that is false before the run would say nothing about the service.
    pub async fn require_all(&self, session: &mut SqlSession) -> Result<()> {
        for InvariantQuery { sql, .. } in &self.0 {
            let sql_line = sanitize_line(sql, MAX_QUOTED_CHARS);
            let answer = session.query_isolated(sql).await;
            let answer =
                answer.map_err(|error| anyhow::Error::new(error).context(format!("the invariant {sql_line}")))?;
            let breach = describe_breach(&answer);
            ensure!(
                breach.is_none(),
                FatalWorkloadSetupError(format!(
                    "the invariant {sql_line} gives {} before the run; it must return one row that starts with true, as \
                     SELECT count(*) = 0 FROM accounts WHERE balance < 0 does",
                    breach.unwrap_or_default()
                ))
            );
        }
        Ok(())
    }

    /// Runs the invariant with this index on a node, and notes if it does not hold.
    pub async fn check(
        &self,
        session: &mut SqlSession,
        index: usize,
        node: &str,
        is_at_end: bool,
    ) -> Result<(), SqlError> {
        let invariant = &self.0[index];
        let breach = match session.query_isolated(&invariant.sql).await {
            // The query worked before the run, so the data has become what it cannot be.
            Err(error) if error.kind == SqlErrorKind::InvalidData => {
                Some(format!("the error \"{}\"", sanitize_line(&error.message, MAX_QUOTED_CHARS)))
            }
            answer => describe_breach(&answer?),
        };
        if let Some(answer) = breach {
            let breach = InvariantBreach { time: Instant::now(), node: node.into(), answer, is_at_end };
            invariant.breaches.borrow_mut().push(breach);
        }
        Ok(())
    }

    /// Sums up the checks at which an invariant did not hold. `origin` is the start of the measured time.
    pub fn violation(&self, origin: Instant) -> SafetyViolation {
        let seconds = |breach: &InvariantBreach| breach.time.duration_since(origin).as_secs_f64();
        let (mut times_s, mut lines) = (Vec::new(), Vec::new());
        for InvariantQuery { sql, breaches } in &self.0 {
            let breaches = breaches.borrow();
            let Some(first) = breaches.first() else { continue };
            times_s.extend(breaches.iter().map(seconds));
            let ending = match breaches.iter().find(|breach| breach.is_at_end) {
                _ if first.is_at_end => "That was at the end.".into(),
                Some(last) => format!("At the end it gave {}.", last.answer),
                None => "It was not seen to be false at the end.".into(),
            };
            let (sql, time_s) = (sanitize_line(sql, MAX_QUOTED_CHARS), seconds(first));
            lines.push(format!("On {} at {time_s:.2} s, {sql} first gave {}. {ending}", first.node, first.answer));
        }
        let count = times_s.len() as u64;
        SafetyViolation {
            window: MeasuredTimeWindow::spanning(times_s),
            detail: Some(lines.join("\n")),
            ..SafetyViolation::new(SafetyMeasure::Violations, count)
        }
    }
}
