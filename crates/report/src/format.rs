//! The forms that a report can take.

use crate::ResultsReport;

#[derive(Clone, Copy, PartialEq)]
pub enum ReportFormat {
    Html,
    Markdown,
    Json,
    Junit,
}

impl ReportFormat {
    pub const ALL: [Self; 4] = [Self::Html, Self::Markdown, Self::Json, Self::Junit];

    pub fn name(self) -> &'static str {
        ["html", "md", "json", "junit"][self as usize]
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
