//! Stores the facts about a run, such as its command line and host, and the user's expectations of it.

use crate::file::ResultsFile;
use crate::rows::SqliteTypedQueryExt;
use crate::schema;
use anyhow::{Context, Result};
use rusqlite::{Connection, ToSql, Transaction, TransactionBehavior, params};
use serde::de::DeserializeOwned;

/// The name of the fact that holds the error with which a service experiment stopped.
pub(crate) const ERROR_FACT: &str = "error";

/// A table that holds a list of names and values for each variant.
pub(crate) struct ProvenanceTableSchema {
    name: &'static str,
    /// The columns of the name and of the value, separated by a comma.
    columns: &'static str,
}

pub(crate) const FACTS: ProvenanceTableSchema = ProvenanceTableSchema { name: "fact", columns: "name, value" };
const EXPECTATIONS: ProvenanceTableSchema = ProvenanceTableSchema { name: "expectation", columns: "condition, held" };

impl ProvenanceTableSchema {
    fn read<T: DeserializeOwned>(&self, connection: &Connection, variant: &str) -> Result<Vec<(String, T)>> {
        let Self { name, columns } = self;
        if !connection.table_exists(None, *name)? {
            return Ok(Vec::new());
        }
        connection.rows(&format!("SELECT {columns} FROM {name} WHERE variant = ? ORDER BY rowid"), [variant])
    }

    /// Replaces the variant's pairs, within the caller's transaction.
    pub fn store(&self, connection: &Connection, variant: &str, pairs: &[(String, impl ToSql)]) -> Result<()> {
        let Self { name, columns } = self;
        connection.execute_batch(schema::provenance::CREATE_IF_MISSING)?;
        connection.execute(&format!("DELETE FROM {name} WHERE variant = ?"), [variant])?;
        let mut insert = connection.prepare(&format!("INSERT INTO {name} (variant, {columns}) VALUES (?, ?, ?)"))?;
        for (key, value) in pairs {
            insert.execute(params![variant, key, value])?;
        }
        Ok(())
    }
}

impl ResultsFile {
    /// Stores a variant's facts unless it has some, so that a resumed campaign keeps the facts of its start.
    pub fn record_facts(&self, variant: &str, facts: &[(String, String)]) -> Result<()> {
        if self.facts(variant)?.is_empty() { self.replace_facts(variant, facts) } else { Ok(()) }
    }

    /// Stores a variant's facts in place of any that it has.
    pub fn replace_facts(&self, variant: &str, facts: &[(String, String)]) -> Result<()> {
        self.replace_pairs(&FACTS, variant, facts)
    }

    /// Reads the name and value of each fact about a variant, in the order in which they were stored.
    pub fn facts(&self, variant: &str) -> Result<Vec<(String, String)>> {
        FACTS.read(&self.connection, variant)
    }

    /// Stores each condition on the selected variant with whether it held. The file is not written if nothing changed.
    pub(crate) fn record_expectations(&self, expectations: &[(String, bool)]) -> Result<()> {
        if self.expectations(self.variant())? == expectations {
            return Ok(());
        }
        self.replace_pairs(&EXPECTATIONS, self.variant(), expectations)
    }

    /// Reads each condition that was checked on a variant, with whether it held.
    pub(crate) fn expectations(&self, variant: &str) -> Result<Vec<(String, bool)>> {
        EXPECTATIONS.read(&self.connection, variant)
    }

    fn replace_pairs(
        &self,
        table: &ProvenanceTableSchema,
        variant: &str,
        pairs: &[(String, impl ToSql)],
    ) -> Result<()> {
        let replace = || -> Result<()> {
            let transaction = Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?;
            table.store(&transaction, variant, pairs)?;
            Ok(transaction.commit()?)
        };
        replace().with_context(|| self.write_error_message())
    }
}
