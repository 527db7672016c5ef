//! The text of an experiment file, from which tables are read and against which errors get their line numbers.

use crate::table::{ConfigError, ConfigScalar, ConfigTable};
use anyhow::Result;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

/// The path and the TOML text of an experiment file.
pub struct ExperimentSource {
    pub path: PathBuf,
    pub text: String,
    /// The values of the variables that the file refers to and takes from faultload's environment.
    pub inherited_vars: BTreeMap<String, String>,
    /// The parsed text, with no variable expanded.
    document: Result<ConfigTable, ConfigError>,
}

/// A mistake that validation found at one key of an experiment file.
pub struct ConfigKeyValidationError {
    /// The path of the key, such as `faults/2/target`.
    pub key: String,
    pub message: String,
}

impl ConfigKeyValidationError {
    /// Takes the key to be one within the table at this path.
    pub fn within(self, table: &str) -> Self {
        let key = format!("{table}/{}", self.key.trim_start_matches('/'));
        Self { key: key.trim_end_matches('/').into(), ..self }
    }
}

/// A mistake in an experiment file, with its path and line. The errors of [`ExperimentSource`] downcast to this type.
#[derive(Debug)]
pub struct ExperimentFileError {
    pub path: PathBuf,
    /// The line number, counted from 1.
    pub line: usize,
    pub message: String,
}

impl fmt::Display for ExperimentFileError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}: line {}: {}", self.path.display(), self.line, self.message)
    }
}

impl std::error::Error for ExperimentFileError {}

impl ExperimentSource {
    /// Parses the text. A syntax error is reported by the first attempt to read a table.
    pub fn new(path: PathBuf, text: String) -> Self {
        let document = ConfigTable::parse(&text);
        Self { path, text, inherited_vars: BTreeMap::new(), document }
    }

    /// The whole document, with the variables in its strings replaced by their values.
    pub fn root_table(&self, vars: &BTreeMap<String, String>) -> Result<ConfigTable, ConfigError> {
        let mut root = self.document.clone()?;
        root.expand_variables(&self.inherited_vars.clone().into_iter().chain(vars.clone()).collect())?;
        Ok(root)
    }

    /// The strings and integers of the document as they are written. There are none if it cannot be parsed.
    pub fn scalars(&self) -> Vec<ConfigScalar> {
        self.document.as_ref().map(ConfigTable::scalars).unwrap_or_default()
    }

    /// Deserialises the whole document, with its variables expanded. An error names its line.
    pub fn deserialize<T: DeserializeOwned>(&self, vars: &BTreeMap<String, String>) -> Result<T> {
        self.root_table(vars).and_then(ConfigTable::deserialize).map_err(|error| self.add_line(error))
    }

    /// The keys of the table at a path such as `nodes/web`. There are none if the path leads to no table.
    pub fn keys(&self, path: &str) -> Vec<String> {
        let table = self.document.as_ref().ok().and_then(|root| root.table_at(path));
        table.into_iter().flat_map(ConfigTable::keys).map(String::from).collect()
    }

    /// Puts the file's path and the mistake's line in front of an error.
    pub fn add_line(&self, error: ConfigError) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(error.offset()).filter(|&byte| byte == b'\n').count();
        anyhow::Error::new(ExperimentFileError { path: self.path.clone(), line, message: error.to_string() })
    }

    /// Turns a validation error into one that names the line of its key, or of the nearest table above that key.
    pub fn locate_error(&self, ConfigKeyValidationError { key, message }: ConfigKeyValidationError) -> anyhow::Error {
        self.add_line(match &self.document {
            Ok(root) => root.error_at_key(&key, message),
            Err(syntax_error) => syntax_error.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::values::ConfigDuration;
    use serde::Deserialize;

    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct SampleServerConfig {
        port: u16,
        name: Option<String>,
        command: Option<String>,
        #[serde(default)]
        optional: bool,
        timeout: Option<ConfigDuration>,
    }

    fn source(text: &str) -> ExperimentSource {
        ExperimentSource::new("x.toml".into(), text.into())
    }

    fn read(text: &str) -> Result<SampleServerConfig> {
        source(text).deserialize(&[("N".into(), "80".into()), ("YES".into(), "true".into())].into())
    }

    #[test]
    fn a_variable_becomes_the_type_that_its_key_needs_but_is_left_to_the_shell_in_a_command() {
        let server =
            read("port = '$N'\nname = '${N}$OTHER'\noptional = '$YES'\ntimeout = '${N}ms'\ncommand = 'echo $N'")
                .unwrap();
        assert_eq!((server.port, server.optional), (80, true));
        assert_eq!(server.timeout.unwrap().0.as_millis(), 80);
        assert_eq!((server.name.as_deref(), server.command.as_deref()), (Some("80$OTHER"), Some("echo $N")));
    }

    #[test]
    fn each_sort_of_mistake_names_its_line_and_the_fix() {
        for (text, expected) in [
            ("port = 1\nnme = 'a'", "line 2: unknown key nme; did you mean name?"),
            ("name = 'a'", "line 1: this table needs the key port"),
            ("\nport = '80'", "line 2: invalid type: string \"80\", expected a port, from 1 to 65535"),
            ("\nport = 70000", "line 2: invalid value: integer `70000`, expected a port, from 1 to 65535"),
            ("port = 1\n\ntimeout = 5", "line 3: 5 is not a time; write it with its unit"),
            ("port = 1\nname = ", "line 2: "),
        ] {
            let error = read(text).err().expect(text).to_string();
            assert!(error.starts_with(&format!("x.toml: {expected}")), "{error}");
        }
    }

    #[test]
    fn a_path_finds_its_table_and_the_line_of_the_nearest_key_that_exists() {
        let source = source("top = 1\n[[faults]]\na = 1\n[[faults]]\nb = 1\nc = 2");
        assert_eq!(source.keys(""), ["top", "faults"]);
        assert_eq!(source.keys("faults/1"), ["b", "c"]);
        assert!(source.keys("faults/1/missing").is_empty());
        let locate = |key: &str| {
            source.locate_error(ConfigKeyValidationError { key: key.into(), message: "no".into() }).to_string()
        };
        assert_eq!(
            ["faults/1/c", "faults/1/z", ""].map(locate),
            [6, 4, 1].map(|line| format!("x.toml: line {line}: no"))
        );
    }
}
