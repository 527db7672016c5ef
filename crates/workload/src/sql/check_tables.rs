//! The table of each consistency check, and the SQL of its operations.

use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{OPENING_BALANCE, WorkloadDriverContext, WorkloadOperationResult};
use clients::sql::{SqlDialect, SqlError, SqlErrorKind, SqlSession};
use results::service::{OperationAction, TransactionStep};
use std::ops::Range;

/// The table in which a workload keeps its set, registers, lists, accounts or counter. All but the set's have the
/// columns `key` and `value`.
pub struct CheckTable {
    context: WorkloadDriverContext,
    dialect: SqlDialect,
    name: String,
    /// The name of the column `key`, which is a reserved word in MySQL.
    key: &'static str,
}

/// Reads a list, which is stored as numbers with commas between them.
fn parse_list(text: Option<&str>) -> Option<Vec<i64>> {
    text.map_or(Some(Vec::new()), |text| text.split(',').map(|element| element.parse().ok()).collect())
}

impl CheckTable {
    pub fn new(context: &WorkloadDriverContext, dialect: SqlDialect) -> Self {
        let content = match context.mix {
            WorkloadOperationFamily::Registers { .. } => "register",
            WorkloadOperationFamily::ListTransactions { .. } => "list",
            WorkloadOperationFamily::BankTransfers { .. } => "account",
            WorkloadOperationFamily::CounterIncrements => "counter",
            _ => "set",
        };
        let key = if dialect == SqlDialect::Mysql { "`key`" } else { "key" };
        Self { context: context.clone(), dialect, name: format!("faultload_{content}{}", context.data_suffix), key }
    }

    /// Creates the table, with any accounts, unless it is there. A standby gets it from its primary, and fails until then.
    pub async fn create(&self, session: &mut SqlSession) -> Result<(), SqlError> {
        let Self { name, key, .. } = self;
        let columns = match (self.context.mix, self.dialect) {
            (WorkloadOperationFamily::SetAdditions, SqlDialect::Postgres) => "value bigint".into(),
            // Galera needs a primary key. It is not the value, so that a duplicate can be seen.
            (WorkloadOperationFamily::SetAdditions, SqlDialect::Mysql) => {
                "id bigint AUTO_INCREMENT PRIMARY KEY, value bigint".into()
            }
            (WorkloadOperationFamily::ListTransactions { .. }, _) => format!("{key} bigint PRIMARY KEY, value text"),
            _ => format!("{key} bigint PRIMARY KEY, value bigint"),
        };
        let mut statements = vec![format!("CREATE TABLE IF NOT EXISTS {name} ({columns})")];
        let accounts: Vec<_> =
            self.context.accounts().map(|account| format!("({account}, {OPENING_BALANCE})")).collect();
        if !accounts.is_empty() {
            let rows = accounts.join(", ");
            statements.push(match self.dialect {
                SqlDialect::Postgres => format!("INSERT INTO {name} VALUES {rows} ON CONFLICT DO NOTHING"),
                SqlDialect::Mysql => format!("INSERT IGNORE INTO {name} VALUES {rows}"),
            });
        }
        for statement in statements {
            match session.query(&statement).await {
                Err(error) if error.kind != SqlErrorKind::ReadOnly => return Err(error),
                _ => {}
            }
        }
        session.query_isolated(&format!("SELECT value FROM {name} LIMIT 1")).await.map(drop)
    }

    /// The statement that adds a member to the set.
    pub fn insertion(&self, member: i64) -> String {
        format!("INSERT INTO {} (value) VALUES ({member})", self.name)
    }

    pub async fn read_set(&self, session: &mut SqlSession) -> Result<Vec<String>, SqlError> {
        Ok(session.query(&format!("SELECT value FROM {}", self.name)).await?.into_first_column())
    }

    /// The statement that gives a key the value `initial` if it has none, and otherwise that of the expression `updated`.
    fn upsert(&self, key: i64, initial: &str, updated: &str) -> String {
        let clause = match self.dialect {
            SqlDialect::Postgres => "ON CONFLICT (key) DO UPDATE SET",
            SqlDialect::Mysql => "ON DUPLICATE KEY UPDATE",
        };
        format!("INSERT INTO {} VALUES ({key}, {initial}) {clause} value = {updated}", self.name)
    }

    fn selection(&self, key: i64) -> String {
        format!("SELECT value FROM {} WHERE {} = {key}", self.name, self.key)
    }

    fn update(&self, key: i64, value: i64) -> String {
        format!("UPDATE {} SET value = {value} WHERE {} = {key}", self.name, self.key)
    }

    /// Performs an operation of the check, or returns `None` if it is of another sort.
    pub async fn perform(
        &self,
        session: &mut SqlSession,
        action: OperationAction,
    ) -> Option<Result<WorkloadOperationResult, SqlError>> {
        let counter_key = self.context.key_offset.get();
        let sql = match action {
            OperationAction::Add(member) => self.insertion(member),
            OperationAction::Write { key, value } => self.upsert(key, &value.to_string(), &value.to_string()),
            OperationAction::Read { key, .. } => self.selection(key),
            OperationAction::Cas { key, from: Some(from), to, .. } => {
                format!("{} AND value = {from}", self.update(key, to))
            }
            OperationAction::Increment(delta) => {
                self.upsert(counter_key, &delta.to_string(), &format!("{}.value + {delta}", self.name))
            }
            OperationAction::ReadCounter(_) => self.selection(counter_key),
            OperationAction::Transfer { from, to, amount } => {
                return Some(self.transfer(session, from, to, amount).await);
            }
            OperationAction::ReadBalances => return Some(self.read_balances(session).await),
            _ => return None,
        };
        Some(session.query_isolated(&sql).await.map(|rows| match action {
            OperationAction::Read { .. } | OperationAction::ReadCounter(_) => {
                WorkloadOperationResult::from_register(rows.rows.first().map(|_| rows.first_cell().unwrap_or("NULL")))
            }
            OperationAction::Cas { .. } if rows.changed == 0 => WorkloadOperationResult::Declined,
            _ => WorkloadOperationResult::Success,
        }))
    }

    /// Reads both balances, and writes the new ones, as an application would. Only isolation keeps the total right.
    async fn transfer(
        &self,
        session: &mut SqlSession,
        from: i64,
        to: i64,
        amount: i64,
    ) -> Result<WorkloadOperationResult, SqlError> {
        // Taking the accounts in order keeps two writers from deadlocking.
        let mut changes = [(from, -amount), (to, amount)];
        changes.sort_unstable();
        let mut transaction = session.transaction();
        let mut updates = Vec::new();
        for (account, change) in changes {
            let rows = transaction.query(&self.selection(account)).await?;
            let refusal = match rows.first_cell().and_then(|cell| cell.parse::<i64>().ok()?.checked_add(change)) {
                Some(balance) if balance >= 0 || change > 0 => {
                    updates.push(self.update(account, balance));
                    continue;
                }
                Some(_) => WorkloadOperationResult::Declined,
                None => WorkloadOperationResult::Wrong(format!("account {account} has no balance")),
            };
            transaction.roll_back().await;
            return Ok(refusal);
        }
        for update in updates {
            transaction.query(&update).await?;
        }
        transaction.commit().await.map(|()| WorkloadOperationResult::Success)
    }

    async fn read_balances(&self, session: &mut SqlSession) -> Result<WorkloadOperationResult, SqlError> {
        let (Self { name, key, .. }, Range { start, end }) = (self, self.context.accounts());
        let mut transaction = session.transaction();
        let sql = format!("SELECT {key}, value FROM {name} WHERE {key} >= {start} AND {key} < {end}");
        let rows = transaction.query(&sql).await?.rows;
        transaction.commit().await?;
        let number = |row: &[Option<String>], column: usize| row.get(column)?.as_ref()?.parse().ok();
        let balances = rows.iter().map(|row| Some((number(row, 0)?, number(row, 1)))).collect::<Option<_>>();
        Ok(balances.map_or_else(
            || WorkloadOperationResult::Wrong("an account has no number".into()),
            WorkloadOperationResult::Balances,
        ))
    }

    /// Runs the steps as one transaction, with a statement for each.
    pub async fn transact(
        &self,
        session: &mut SqlSession,
        steps: &[TransactionStep],
    ) -> Result<WorkloadOperationResult, SqlError> {
        let mut transaction = session.transaction();
        let mut lists = Vec::new();
        for step in steps {
            match *step {
                TransactionStep::Append { key, value } => {
                    let appended = format!("concat({}.value, ',{value}')", self.name);
                    transaction.query(&self.upsert(key, &format!("'{value}'"), &appended)).await?;
                }
                TransactionStep::Read { key, .. } => {
                    let rows = transaction.query(&self.selection(key)).await?;
                    let Some(list) = parse_list(rows.first_cell()).filter(|_| rows.rows.len() <= 1) else {
                        transaction.roll_back().await;
                        return Ok(WorkloadOperationResult::Wrong(format!(
                            "list {key} holds {:?}",
                            rows.into_first_column()
                        )));
                    };
                    lists.push(list);
                }
            }
        }
        transaction.commit().await.map(|()| WorkloadOperationResult::Lists(lists))
    }
}
