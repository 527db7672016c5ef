//! The file formats in which a report can be written.

use crate::results_report::ResultsReport;

/// A file format in which a report can be written.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ReportFormat {
    Html,
    #[strum(serialize = "md")]
    Markdown,
    Json,
    Junit,
}

impl ReportFormat {
    pub const ALL: [Self; 4] = [Self::Html, Self::Markdown, Self::Json, Self::Junit];

    /// Returns the name by which `--format` selects this format.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn extension(self) -> &'static str {
        if self == Self::Junit { "xml" } else { self.name() }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name)
    }

    pub fn render(self, report: &ResultsReport) -> String {
        match self {
            Self::Html => report.html(),
            Self::Markdown => report.markdown(),
            Self::Json => format!("{:#}\n", report.json()),
            Self::Junit => report.junit(),
        }
    }
}
