//! The forms that a report can take.

use crate::Report;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Html,
    Markdown,
    Json,
    Junit,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Html, Self::Markdown, Self::Json, Self::Junit];

    pub fn name(self) -> &'static str {
        ["html", "md", "json", "junit"][self as usize]
    }

    pub fn extension(self) -> &'static str {
        if self == Self::Junit { "xml" } else { self.name() }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name)
    }

    pub fn render(self, report: &Report) -> String {
        match self {
            Self::Html => report.html(),
            Self::Markdown => report.markdown(),
            Self::Json => format!("{:#}\n", report.json()),
            Self::Junit => report.junit(),
        }
    }
}
