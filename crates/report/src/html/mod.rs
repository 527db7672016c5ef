//! Renders a report as one self-contained HTML file. The `maud` templates escape all text that is put into them.

mod anomalies;
mod campaign;
mod charts;
mod document;
mod findings;
mod live_view;
mod overview;
mod page;
mod run;
mod sensors;
mod service;
mod timeline;
mod timeline_layout;
mod verdict;

pub use live_view::LiveRunHtmlView;
pub use page::{GENERATOR_META_TAG, HtmlPageLayout, badge, copyable, scrollable, section, table};
