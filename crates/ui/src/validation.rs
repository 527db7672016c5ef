//! The answer that `faultload validate` gives to the web page's editor.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use spec::ExperimentFileError;

/// The result of checking the text of an experiment file, in the form that the web page's editor shows.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct EditorValidationResult {
    pub is_valid: bool,
    /// A description of the experiment if it is valid, and otherwise its first mistake.
    pub message: String,
    /// The number of the line that has the mistake, if one line does.
    pub line: Option<usize>,
}

impl From<Result<String>> for EditorValidationResult {
    /// Takes the description of a valid experiment, or the error. The editor shows the file's path already, so the
    /// message about a line leaves it out.
    fn from(checked: Result<String>) -> Self {
        let error = match checked {
            Ok(description) => return Self { is_valid: true, message: description, line: None },
            Err(error) => error,
        };
        match error.downcast_ref() {
            Some(ExperimentFileError { line, message, .. }) => {
                Self { is_valid: false, message: format!("line {line}: {message}"), line: Some(*line) }
            }
            None => Self { is_valid: false, message: format!("{error:#}"), line: None },
        }
    }
}
