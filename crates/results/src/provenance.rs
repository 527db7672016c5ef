//! Where a run came from and what was expected of it, for whoever reads its report. Older files have neither.

use crate::ResultsFile;
use anyhow::{Context, Result};
use rusqlite::{Connection, ToSql, Transaction, TransactionBehavior, params};

const TABLES: &str = "
CREATE TABLE IF NOT EXISTS fact (variant TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS expectation (variant TEXT NOT NULL, condition TEXT NOT NULL, held INTEGER NOT NULL);
CREATE VIEW IF NOT EXISTS facts AS SELECT name, value, variant FROM fact;
CREATE VIEW IF NOT EXISTS expectations AS SELECT condition, held, variant FROM expectation;
";

impl ResultsFile {
    /// Such as the machine and the command line. A campaign that resumes keeps those of its start.
    pub fn record_facts(&self, variant: &str, facts: &[(String, String)]) -> Result<()> {
        if self.facts(variant)?.is_empty() { self.replace_facts(variant, facts) } else { Ok(()) }
    }

    pub fn replace_facts(&self, variant: &str, facts: &[(String, String)]) -> Result<()> {
        self.replace_pairs("fact", variant, facts)
    }

    pub fn facts(&self, variant: &str) -> Result<Vec<(String, String)>> {
        self.read_pairs("fact", variant)
    }

    /// Each condition on the variant in focus, with whether it held.
    pub fn record_expectations(&self, expectations: &[(String, bool)]) -> Result<()> {
        if self.expectations(self.variant())? == expectations {
            return Ok(());
        }
        self.replace_pairs("expectation", self.variant(), expectations)
    }

    pub fn expectations(&self, variant: &str) -> Result<Vec<(String, bool)>> {
        self.read_pairs("expectation", variant)
    }

    fn read_pairs<T: rusqlite::types::FromSql>(&self, table: &str, variant: &str) -> Result<Vec<(String, T)>> {
        if !self.connection.table_exists(None, table)? {
            return Ok(Vec::new());
        }
        let mut statement =
            self.connection.prepare(&format!("SELECT * FROM {table} WHERE variant = ? ORDER BY rowid"))?;
        Ok(statement.query_map([variant], |row| Ok((row.get(1)?, row.get(2)?)))?.collect::<Result<_, _>>()?)
    }

    fn replace_pairs(&self, table: &str, variant: &str, pairs: &[(String, impl ToSql)]) -> Result<()> {
        let replace = || {
            let transaction = Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?;
            store_pairs(&transaction, table, variant, pairs)?;
            transaction.commit()
        };
        replace().with_context(|| format!("cannot write to {}", self.path().display()))
    }
}

/// In place of the variant's earlier ones.
pub(crate) fn store_pairs(
    connection: &Connection,
    table: &str,
    variant: &str,
    pairs: &[(String, impl ToSql)],
) -> rusqlite::Result<()> {
    connection.execute_batch(TABLES)?;
    connection.execute(&format!("DELETE FROM {table} WHERE variant = ?"), [variant])?;
    let insert = format!("INSERT INTO {table} VALUES (?, ?, ?)");
    pairs.iter().try_for_each(|(name, value)| connection.execute(&insert, params![variant, name, value]).map(drop))
}
