//! Views and columns have been added to format 1, and a file has only those of the version that made it.

use crate::{ResultsFile, SqlValidator};
use anyhow::Result;

impl ResultsFile {
    /// As [`focus`](Self::focus), but each view that the file lacks is there and empty, and each column NULL.
    pub fn select_variant_with_current_views(&mut self, variant: &str) -> Result<()> {
        self.select_variant(variant)?;
        let current =
            if self.is_service() { SqlValidator::for_service(&[], &[]) } else { SqlValidator::for_campaign() }?;
        for (view, columns) in current.views()? {
            let mut statement = self.connection.prepare("SELECT name FROM pragma_table_info(?, 'main')")?;
            let own = statement.query_map([&view], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
            let lacking = columns.iter().filter(|column| !own.contains(column));
            let nulls = lacking.map(|column| format!(r#"NULL AS "{column}""#)).collect::<Vec<_>>().join(", ");
            let rows = match () {
                () if nulls.is_empty() => continue,
                () if own.is_empty() => "WHERE 0".into(),
                () => format!(", * FROM main.{view} WHERE variant = '{}'", variant.replace('\'', "''")),
            };
            let sql = format!("DROP VIEW IF EXISTS temp.{view}; CREATE TEMP VIEW {view} AS SELECT {nulls} {rows}");
            self.connection.execute_batch(&sql)?;
        }
        Ok(())
    }
}
