//! Connects to an SQL server, and performs the operations of a check or the user's own transactions.

use super::check_tables::CheckTable;
use super::invariants::InvariantQueries;
use super::isolation;
use super::user_transactions::{UserTransaction, UserTransactionMix};
use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{
    FatalWorkloadSetupError, OVERLAPPING_BURST, WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver,
};
use crate::parameters::FIRST_TRIAL_NUMBER;
use anyhow::{Error, Result, anyhow};
use clients::sql::{SqlDialect, SqlError, SqlErrorKind, SqlIsolationLevel, SqlLogin, SqlSession};
use results::service::{ConsistencyLevel, OperationAction, SafetyViolation, TransactionStep};
use rng::SeededRng;
use std::cell::Cell;
use std::io;
use std::time::Duration;
use tokio::time::Instant;

/// The first of the random streams of the user's transactions, one for each operation.
const RNG_STREAM: u64 = 1 << 58;
/// The greatest share of the operations that check an invariant, however low the rate is.
const MAX_INVARIANT_SHARE: f64 = 0.25;

/// What one operation of a workload with the user's own SQL does.
enum UserOperation<'a> {
    Transaction(&'a UserTransaction),
    /// Checks the invariant with this index.
    Invariant(usize),
}

/// The driver of the `postgres` and `mysql` workloads.
pub struct SqlWorkloadDriver {
    context: WorkloadDriverContext,
    dialect: SqlDialect,
    login: SqlLogin,
    isolation: Option<SqlIsolationLevel>,
    table: CheckTable,
    transactions: UserTransactionMix,
    invariants: InvariantQueries,
    /// The chance that an operation checks an invariant.
    invariant_share: f64,
    /// The weakest level that a target documents for the workload's transactions.
    claimed_consistency: Cell<Option<ConsistencyLevel>>,
}

fn to_result(outcome: Result<WorkloadOperationResult, SqlError>) -> WorkloadOperationResult {
    outcome.unwrap_or_else(|error| match error.kind {
        SqlErrorKind::Indeterminate => WorkloadOperationResult::Indeterminate(error.message),
        _ => WorkloadOperationResult::Rejected(error.message),
    })
}

impl SqlWorkloadDriver {
    pub fn new(
        context: &WorkloadDriverContext,
        dialect: SqlDialect,
        login: SqlLogin,
        isolation: Option<SqlIsolationLevel>,
        transactions: UserTransactionMix,
        invariants: InvariantQueries,
        invariant_interval: Duration,
    ) -> Self {
        let is_bank = matches!(context.mix, WorkloadOperationFamily::BankTransfers { .. });
        let checks_per_second = invariants.count() as f64 / invariant_interval.as_secs_f64();
        Self {
            context: context.clone(),
            dialect,
            login,
            isolation: isolation.or(is_bank.then(|| isolation::level_for_bank(dialect))),
            table: CheckTable::new(context, dialect),
            transactions,
            invariants,
            invariant_share: (checks_per_second / context.rate()).min(MAX_INVARIANT_SHARE),
            claimed_consistency: Cell::new(None),
        }
    }

    /// Chooses the operation with this number, and returns it with the generator of its parameters. Returns `None` if
    /// the user has given no transactions.
    fn user_operation(&self, number: u64) -> Option<(UserOperation<'_>, SeededRng)> {
        self.transactions.transactions.first()?;
        let mut rng = SeededRng::new(self.context.seed, RNG_STREAM + number);
        let operation = if self.has_invariants() && rng.chance(self.invariant_share) {
            UserOperation::Invariant(rng.below(self.invariants.count() as u64) as usize)
        } else {
            UserOperation::Transaction(self.transactions.choose(&mut rng)?)
        };
        Some((operation, rng))
    }

    /// Runs and commits a transaction of the user's. With the set check it also adds its number to the set, which
    /// reveals a lost commit.
    async fn commit_user_transaction(
        &self,
        session: &mut SqlSession,
        script: &UserTransaction,
        number: u64,
        mut rng: SeededRng,
    ) -> Result<(), SqlError> {
        let number = number as i64 + self.context.key_offset.get();
        let mut transaction = self.transactions.start(session, script, number, &mut rng).await?;
        if !script.is_read_only && self.context.mix == WorkloadOperationFamily::SetAdditions {
            transaction.query(&self.table.insertion(number)).await?;
        }
        transaction.commit().await
    }

    /// Runs each transaction of the user's once and rolls it back, so that a mistake in it stops the run at its start.
    async fn try_user_transactions(&self, session: &mut SqlSession) -> Result<()> {
        let mut rng = SeededRng::new(self.context.seed, RNG_STREAM - 1);
        for script in &self.transactions.transactions {
            match self.transactions.start(session, script, FIRST_TRIAL_NUMBER as i64, &mut rng).await {
                Ok(mut transaction) => transaction.roll_back().await,
                Err(error) if matches!(error.kind, SqlErrorKind::InvalidStatement | SqlErrorKind::MissingTable) => {
                    return Err(Error::new(error).context(format!("the transaction {}", script.name)));
                }
                // Other parameters, or another node, may do better.
                Err(_) => {}
            }
        }
        Ok(())
    }

    async fn prepare_node(&self, session: &mut SqlSession) -> Result<()> {
        if self.context.mix != WorkloadOperationFamily::Requests {
            self.table.create(session).await?;
        }
        match self.context.mix {
            WorkloadOperationFamily::ListTransactions { .. } if self.context.checks.consistency.is_none() => {
                let level = isolation::documented_consistency(session, self.dialect).await?;
                let weaker = self.claimed_consistency.get().filter(|&other| level.implies(other));
                self.claimed_consistency.set(weaker.or(Some(level)));
            }
            WorkloadOperationFamily::BankTransfers { count } => {
                let read = self.table.perform(session, OperationAction::ReadBalances).await.transpose()?;
                let is_open =
                    matches!(read, Some(WorkloadOperationResult::Balances(all)) if all.len() == count as usize);
                anyhow::ensure!(is_open, "the accounts have not arrived");
            }
            _ => {}
        }
        self.try_user_transactions(session).await?;
        self.invariants.require_all(session).await
    }
}

impl WorkloadProtocolDriver for SqlWorkloadDriver {
    type Connection = SqlSession;
    /// This stays well under the 100 connections that PostgreSQL allows by default.
    const DEFAULT_CONNECTIONS: usize = 32;
    /// An invariant may have to read large tables.
    const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

    fn burst_size(&self) -> u32 {
        if self.transactions.transactions.is_empty() { 1 } else { OVERLAPPING_BURST }
    }

    fn custom_action(&self, number: u64) -> Option<OperationAction> {
        Some(match self.user_operation(number)?.0 {
            UserOperation::Invariant(_) => OperationAction::Custom { name: "invariant", number, mark: None },
            UserOperation::Transaction(script) => OperationAction::Custom {
                name: script.name,
                number,
                mark: (!script.is_read_only).then_some(number as i64),
            },
        })
    }

    async fn connect(&self, node: usize) -> io::Result<SqlSession> {
        SqlSession::connect(self.dialect, self.context.server(node), &self.login, self.isolation).await
    }

    async fn is_usable(session: &mut SqlSession) -> bool {
        session.is_usable().await
    }

    async fn prepare(&self, session: &mut SqlSession, _: usize) -> Result<Option<String>> {
        let Err(error) = self.prepare_node(session).await else { return Ok(None) };
        let may_be_replica = self.context.layout.resolve(&self.context.keys.target).len() > 1;
        Err(match error.downcast_ref::<SqlError>().map(|error| error.kind) {
            // A replica may not have the tables and their rows yet.
            _ if may_be_replica => anyhow!("{error:#}"),
            Some(SqlErrorKind::InvalidStatement | SqlErrorKind::MissingTable) => {
                anyhow!(FatalWorkloadSetupError(format!("{error:#}")))
            }
            _ => error,
        })
    }

    async fn perform(
        &self,
        session: &mut SqlSession,
        node: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let OperationAction::Custom { number, .. } = action else {
            return Ok(to_result(self.table.perform(session, action).await.ok_or(io::ErrorKind::Unsupported)?));
        };
        let outcome = match self.user_operation(number).ok_or(io::ErrorKind::Unsupported)? {
            (UserOperation::Invariant(index), _) => {
                self.invariants.check(session, index, self.context.node_name(node), false).await
            }
            (UserOperation::Transaction(script), rng) => {
                let outcome = self.commit_user_transaction(session, script, number, rng).await;
                match &outcome {
                    Ok(()) => script.has_committed.set(true),
                    Err(error) => script.last_error.set(Some(error.message.clone())),
                }
                outcome
            }
        };
        Ok(to_result(outcome.map(|()| WorkloadOperationResult::Success)))
    }

    async fn transact(
        &self,
        session: &mut SqlSession,
        steps: &[TransactionStep],
    ) -> io::Result<WorkloadOperationResult> {
        Ok(to_result(self.table.transact(session, steps).await))
    }

    fn claimed_consistency(&self) -> ConsistencyLevel {
        self.claimed_consistency.get().unwrap_or(ConsistencyLevel::Serializable)
    }

    async fn read_set(&self, session: &mut SqlSession) -> Result<Vec<String>> {
        Ok(self.table.read_set(session).await?)
    }

    fn has_invariants(&self) -> bool {
        self.invariants.count() > 0
    }

    async fn check_invariants(&self, session: &mut SqlSession, node: usize) -> Result<()> {
        for index in 0..self.invariants.count() {
            self.invariants.check(session, index, self.context.node_name(node), true).await?;
        }
        Ok(())
    }

    fn invariant_violations(&self, origin: Instant) -> SafetyViolation {
        self.invariants.violation(origin)
    }

    /// An invariant holds easily if the transaction that could break it never commits.
    async fn conclude(&self, _: Instant) -> Result<()> {
        for script in self.transactions.transactions.iter().filter(|script| !script.has_committed.get()) {
            let name = script.name;
            match script.last_error.take() {
                Some(error) => {
                    self.context.recorder.note_inconclusive(format!("The transaction {name} never committed: {error}."))
                }
                None => self.context.recorder.note(format!("The transaction {name} never ran to its end.")),
            }
        }
        Ok(())
    }
}
