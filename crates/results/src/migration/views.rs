//! Temporary views that present a file of any age with the current views and columns, without writing to it.

use super::current_schema::{CurrentResultsSchema, SchemaTableOrView};
use super::derived_columns;
use crate::sqlite::{self, quote_identifier, quote_text};
use rusqlite::{Connection, Result};
use std::collections::BTreeMap;
use std::sync::OnceLock;

/// Whether a results file holds a fault-injection campaign or a service experiment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResultsFileKind {
    Campaign,
    Service,
}

impl ResultsFileKind {
    /// The current schema for this kind of file. It is built once, since the web interface opens many files.
    fn current_schema(self) -> Result<&'static CurrentResultsSchema> {
        static CAMPAIGN: OnceLock<CurrentResultsSchema> = OnceLock::new();
        static SERVICE: OnceLock<CurrentResultsSchema> = OnceLock::new();
        let (cache, build): (_, fn() -> Result<CurrentResultsSchema>) = match self {
            Self::Campaign => (&CAMPAIGN, CurrentResultsSchema::of_campaign),
            Self::Service => (&SERVICE, CurrentResultsSchema::of_service),
        };
        if let Some(schema) = cache.get() {
            return Ok(schema);
        }
        let schema = build()?;
        Ok(cache.get_or_init(|| schema))
    }
}

/// The queries that stand in for the views that an older results file lacks, or has with fewer columns.
#[derive(Default)]
pub struct CompatibilityViews {
    queries: BTreeMap<String, String>,
}

impl CompatibilityViews {
    /// Compares a file's views with the current ones, and prepares a query for each that falls short.
    pub fn for_file(connection: &Connection, kind: ResultsFileKind, format: i32) -> Result<Self> {
        let mut queries = BTreeMap::new();
        for view in &kind.current_schema()?.views {
            // A view that was broken by hand must not make the others unreadable. A query on it reports the error.
            let Ok(stored) = sqlite::stored_columns(connection, &view.name) else { continue };
            if let Some(query) = stand_in_query(view, &stored, format) {
                queries.insert(view.name.clone(), query);
            }
        }
        Ok(Self { queries })
    }

    /// Whether the file has every current view and column itself.
    pub fn is_empty(&self) -> bool {
        self.queries.is_empty()
    }

    /// Replaces the connection's temporary views. Queries then see the rows of `variant`, or with `None` all rows.
    pub fn install(&self, connection: &Connection, variant: Option<&str>) -> Result<()> {
        let filter = variant.map(|variant| format!("WHERE variant = {}", quote_text(variant)));
        let mut views = sqlite::stored_views(connection)?;
        views.retain(|view| !self.queries.contains_key(view));
        for view in views.iter().chain(self.queries.keys()) {
            let name = quote_identifier(view);
            connection.execute_batch(&format!("DROP VIEW IF EXISTS temp.{name}"))?;
            let query = match (self.queries.get(view), &filter) {
                (Some(query), Some(filter)) => format!("SELECT * FROM ({query}) {filter}"),
                (Some(query), None) => query.clone(),
                (None, Some(filter)) => format!("SELECT * FROM main.{name} {filter}"),
                (None, None) => continue,
            };
            connection.execute_batch(&format!("CREATE TEMP VIEW {name} AS {query}"))?;
        }
        Ok(())
    }
}

/// Builds a query with the `stored` columns of a view and all that it lacks. Returns `None` if it lacks none.
fn stand_in_query(view: &SchemaTableOrView, stored: &[String], format: i32) -> Option<String> {
    let missing: Vec<_> =
        view.columns.iter().map(|column| &column.name).filter(|name| !stored.contains(name)).collect();
    if missing.is_empty() {
        return None;
    }
    let has_sentences = format == 1 && view.name == "injections";
    // The stored columns are named one by one, because another process may upgrade the file while it is open here.
    let stored_names: Vec<_> = stored.iter().map(|name| quote_identifier(name)).collect();
    let define = |name: &String| {
        let expression = derived_columns::expression(name).filter(|_| has_sentences).unwrap_or("NULL");
        format!("{expression} AS {}", quote_identifier(name))
    };
    let added = missing.into_iter().map(define).collect::<Vec<_>>().join(", ");
    Some(if stored.is_empty() {
        format!("SELECT {added} WHERE 0")
    } else {
        format!(
            "SELECT *, {added} FROM (SELECT {} FROM main.{})",
            stored_names.join(", "),
            quote_identifier(&view.name)
        )
    })
}
