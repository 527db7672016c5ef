//! A row of a view, by the names of its columns.

use anyhow::Result;
use results::{ResultsFile, to_json};
use serde_json::{Map, Value as Json};

#[derive(Clone, Default)]
pub struct NamedRow(pub Map<String, Json>);

impl NamedRow {
    pub fn query_all(file: &ResultsFile, sql: &str) -> Result<Vec<Self>> {
        Ok(to_json(&file.query(sql)?).into_iter().map(Self).collect())
    }

    /// For each variant, in the order in which they ran. `summary` reads every row, so all are asked for at once.
    pub fn summaries(file: &ResultsFile) -> Result<Vec<Self>> {
        let (mut all, order) =
            (Self::query_all(file, "SELECT * FROM main.summary JOIN main.about USING (variant)")?, file.variants()?);
        all.sort_by_cached_key(|summary| order.iter().position(|variant| variant == summary.text("variant")));
        Ok(all)
    }

    pub fn has_column(&self, column: &str) -> bool {
        self.0.contains_key(column)
    }

    pub fn number(&self, column: &str) -> Option<f64> {
        self.0.get(column)?.as_f64()
    }

    /// With 0 for NULL.
    pub fn number_or_zero(&self, column: &str) -> f64 {
        self.number(column).unwrap_or(0.0)
    }

    pub fn is_true(&self, column: &str) -> bool {
        self.number_or_zero(column) != 0.0
    }

    /// Empty for NULL.
    pub fn text(&self, column: &str) -> &str {
        self.0.get(column).and_then(Json::as_str).unwrap_or_default()
    }
}

impl From<&NamedRow> for Json {
    fn from(fields: &NamedRow) -> Self {
        fields.0.clone().into()
    }
}
