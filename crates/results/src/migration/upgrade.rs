//! Rewrites an older campaign file in the current format, so that rows can be added to it.

use super::current_schema::CurrentResultsSchema;
use super::derived_columns;
use crate::sqlite::{self, quote_identifier};
use rusqlite::{Connection, Result, TransactionBehavior};

/// Adds the tables, columns and views that a campaign file lacks, and fills the typed columns of a format-1 file.
/// This is one transaction, so a crash leaves the file as it was.
pub fn upgrade_campaign(connection: &mut Connection) -> Result<()> {
    let schema = CurrentResultsSchema::of_campaign()?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for table in &schema.tables {
        let stored = sqlite::stored_columns(&transaction, &table.name)?;
        if stored.is_empty() {
            transaction.execute_batch(&table.sql)?;
            continue;
        }
        for column in table.columns.iter().filter(|column| !stored.contains(&column.name)) {
            let (table, name) = (quote_identifier(&table.name), quote_identifier(&column.name));
            transaction.execute_batch(&format!("ALTER TABLE {table} ADD COLUMN {name} {}", column.declaration))?;
        }
    }
    if sqlite::read_format(&transaction)? == 1 {
        transaction.execute_batch(&derived_columns::fill_statement())?;
    }
    for view in &schema.views {
        transaction.execute_batch(&format!(
            "DROP VIEW IF EXISTS main.{}; {}",
            quote_identifier(&view.name),
            view.sql
        ))?;
    }
    sqlite::write_header(&transaction)?;
    transaction.commit()
}
