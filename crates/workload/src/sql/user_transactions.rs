//! The user's own transactions: their keys, the choice among them, and their statements with parameters filled in.

use crate::parameters::WorkloadParameters;
use clients::sql::{SqlDialect, SqlError, SqlErrorKind, SqlSession, SqlStatementTemplate, SqlTransaction};
use indexmap::IndexMap;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ScalarValue, StringList};
use spec::{ConfigKeyValidationError, require, suggest_name};
use std::cell::{Cell, OnceCell};
use std::collections::HashMap;

/// The values of the column `action` that have a meaning of their own.
const RESERVED_NAMES: [&str; 3] = ["invariant", "read", "scenario"];

/// One transaction of your own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UserTransactionConfig {
    /// The statements, with semicolons between them or as a list. :NAME stands for a parameter, or for a column in the
    /// first row of an earlier statement.
    sql: StringList,
    /// How often the transaction is chosen, relative to the others. The default is 1.
    weight: Option<u32>,
    /// Whether the transaction changes no data, so that there is no commit to look for at the end.
    #[serde(default)]
    read_only: bool,
}

/// A transaction of the user's, split into its statements.
pub struct UserTransaction {
    pub name: &'static str,
    weight: u64,
    pub is_read_only: bool,
    statements: Vec<SqlStatementTemplate>,
    /// Which columns of each statement have a numeric type. That is known once the statement has returned a row.
    numeric_columns: Vec<OnceCell<Vec<bool>>>,
    /// Whether the transaction has ever committed, and why it last did not.
    pub has_committed: Cell<bool>,
    pub last_error: Cell<Option<String>>,
}

/// All the transactions of the user's, with their parameters. There are none if the workload sends those of a check.
pub struct UserTransactionMix {
    pub transactions: Vec<UserTransaction>,
    parameters: WorkloadParameters,
    dialect: SqlDialect,
}

/// Splits the SQL, and drops a plain BEGIN and COMMIT around it, as a script of pgbench has them.
fn parse_statements(sql: &[String], dialect: SqlDialect) -> Result<Vec<SqlStatementTemplate>, &'static str> {
    let mut statements: Vec<_> =
        sql.iter().flat_map(|text| SqlStatementTemplate::parse_script(text, dialect)).collect();
    let is_one_of =
        |statement: &SqlStatementTemplate, texts: &[&str]| texts.contains(&&*statement.leading_words().join(" "));
    if statements.first().is_some_and(|first| is_one_of(first, &["BEGIN", "BEGIN TRANSACTION", "START TRANSACTION"])) {
        statements.remove(0);
    }
    statements.pop_if(|last| is_one_of(last, &["COMMIT", "END"]));
    let controls_transaction = |statement: &SqlStatementTemplate| {
        let words = statement.leading_words();
        let first = words.first().map_or("", String::as_str);
        ["BEGIN", "START", "COMMIT", "END", "ABORT"].contains(&first)
            || first == "ROLLBACK" && !words.contains(&"TO".into())
    };
    if statements.iter().any(controls_transaction) {
        return Err("the workload starts and ends each transaction itself; give its level in isolation");
    }
    if statements.is_empty() { Err("the transaction has no statement") } else { Ok(statements) }
}

impl UserTransactionMix {
    pub fn compile(
        configs: &IndexMap<String, UserTransactionConfig>,
        parameters: &WorkloadParameters,
        dialect: SqlDialect,
    ) -> Result<Self, ConfigKeyValidationError> {
        let mut transactions = Vec::new();
        for (name, UserTransactionConfig { sql, weight, read_only }) in configs {
            let table = format!("transactions/{name}");
            let message = format!("the operations of the workload's own are called {name}; choose another name");
            require(!RESERVED_NAMES.contains(&name.as_str()), &table, message)?;
            let key = format!("{table}/sql");
            let statements = parse_statements(sql, dialect)
                .map_err(|message| ConfigKeyValidationError { key: key.clone(), message: message.into() })?;
            // Only the server knows the columns that the later statements may use.
            let names = parameters.names();
            if let Some(unknown) = statements[0].parameters().find(|&used| !names.iter().any(|name| name == used)) {
                let suggestion = suggest_name(unknown, names.iter().map(String::as_str));
                require(false, &key, format!("there is no parameter {unknown}; {suggestion}"))?;
            }
            transactions.push(UserTransaction {
                // Each operation's record refers to the name, which a process needs until it ends.
                name: name.clone().leak(),
                weight: weight.unwrap_or(1).into(),
                is_read_only: *read_only,
                numeric_columns: vec![OnceCell::new(); statements.len()],
                statements,
                has_committed: Cell::new(false),
                last_error: Cell::new(None),
            });
        }
        transactions.retain(|transaction| transaction.weight > 0);
        require(configs.is_empty() || !transactions.is_empty(), "transactions", "every transaction has the weight 0")?;
        Ok(Self { transactions, parameters: parameters.clone(), dialect })
    }

    pub fn choose(&self, rng: &mut SeededRng) -> Option<&UserTransaction> {
        Some(rng.choose_weighted(&self.transactions, |transaction| transaction.weight)?.0)
    }

    /// Runs a transaction's statements, and leaves it to the caller to commit. `number` is the parameter of that name.
    pub async fn start<'a>(
        &self,
        session: &'a mut SqlSession,
        script: &UserTransaction,
        number: i64,
        rng: &mut SeededRng,
    ) -> Result<SqlTransaction<'a>, SqlError> {
        let literal = |(name, value): (String, ScalarValue)| match value {
            ScalarValue::Text(text) => (name, self.dialect.string_literal(&text)),
            ScalarValue::Bool(flag) => (name, flag.to_string()),
            number => (name, self.dialect.numeric_literal(Some(&number.to_string()))),
        };
        let parameters: HashMap<_, _> = self.parameters.draw(number, rng).into_iter().map(literal).collect();
        // A column is `None` if its query found no row.
        let mut columns = HashMap::<String, Option<String>>::new();
        let mut transaction = session.transaction();
        for (statement, numeric_columns) in script.statements.iter().zip(&script.numeric_columns) {
            let sql = match statement
                .render(|name| parameters.get(name).or_else(|| columns.get(name)?.as_ref()).map(String::as_str))
            {
                Ok(sql) => sql,
                Err(name) => {
                    transaction.roll_back().await;
                    return Err(if columns.contains_key(name) {
                        SqlError { kind: SqlErrorKind::RolledBack, message: format!("no row was found for :{name}") }
                    } else {
                        let message = format!(":{name} is no parameter, and no column of an earlier statement");
                        SqlError { kind: SqlErrorKind::InvalidStatement, message }
                    });
                }
            };
            let result = transaction.query(&sql).await?;
            if numeric_columns.get().is_none() && !result.rows.is_empty() {
                let found = transaction.numeric_columns(&sql, &result).await?;
                numeric_columns.get_or_init(|| found);
            }
            let literal = |index: usize, cell: Option<&str>| match cell {
                Some(text) if numeric_columns.get().and_then(|all| all.get(index)) != Some(&true) => {
                    self.dialect.string_literal(text)
                }
                _ => self.dialect.numeric_literal(cell),
            };
            for (index, name) in result.columns.into_iter().enumerate() {
                let cell = result.rows.first().and_then(|row| row.get(index));
                columns.insert(name, cell.map(|cell| literal(index, cell.as_deref())));
            }
        }
        Ok(transaction)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_begin_and_commit_around_the_statements_are_accepted() {
        let count = |sql: &str| parse_statements(&[sql.into()], SqlDialect::Postgres).map(|all| all.len()).ok();
        assert_eq!(count("begin; SELECT 1; SAVEPOINT a; ROLLBACK TO a; END; -- done"), Some(3));
        for sql in [
            "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1",
            "SELECT 1; COMMIT; SELECT 2",
            "SELECT 1; rollback",
            "BEGIN; COMMIT",
        ] {
            assert_eq!(count(sql), None, "{sql}");
        }
    }
}
