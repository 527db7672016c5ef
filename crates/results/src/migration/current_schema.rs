//! Describes the current schema by creating it in memory, so that no list of its tables and columns is kept by hand.

use crate::{schema, sqlite};
use rusqlite::{Connection, Result};

/// A table or view of the current schema.
pub struct SchemaTableOrView {
    pub name: String,
    /// The `CREATE` statement that makes the table or view.
    pub sql: String,
    pub columns: Vec<SchemaColumn>,
}

/// A column of a table or view in the current schema.
pub struct SchemaColumn {
    pub name: String,
    /// The column's type and default value, as `ALTER TABLE ... ADD COLUMN` takes them.
    pub declaration: String,
}

/// The tables and views that a new results file has, in order of creation.
pub struct CurrentResultsSchema {
    pub tables: Vec<SchemaTableOrView>,
    pub views: Vec<SchemaTableOrView>,
}

impl CurrentResultsSchema {
    pub fn of_campaign() -> Result<Self> {
        Self::describe(schema::campaign::create)
    }

    /// Describes a service experiment's file without the columns for the user's own sensors and measures.
    pub fn of_service() -> Result<Self> {
        Self::describe(|connection| schema::service::create(connection, &[], &[]))
    }

    fn describe(create: impl FnOnce(&Connection) -> Result<()>) -> Result<Self> {
        let connection = sqlite::open_in_memory()?;
        create(&connection)?;
        Ok(Self { tables: list_objects(&connection, "table")?, views: list_objects(&connection, "view")? })
    }
}

fn list_objects(connection: &Connection, object_type: &str) -> Result<Vec<SchemaTableOrView>> {
    let mut objects = connection.prepare("SELECT name, sql FROM sqlite_schema WHERE type = ? ORDER BY rowid")?;
    let mut columns =
        connection.prepare("SELECT name, type || ifnull(' DEFAULT ' || dflt_value, '') FROM pragma_table_info(?)")?;
    let read_column = |row: &rusqlite::Row| Ok(SchemaColumn { name: row.get(0)?, declaration: row.get(1)? });
    let read_object = |row: &rusqlite::Row| {
        let name: String = row.get(0)?;
        let columns = columns.query_map([&name], read_column)?.collect::<Result<_>>()?;
        Ok(SchemaTableOrView { name, sql: row.get(1)?, columns })
    };
    objects.query_map([object_type], read_object)?.collect()
}
