//! Gives an experiment file the variables of faultload's environment that it refers to outside shell commands.

use anyhow::Result;
use spec::{ConfigKeyValidationError, ConfigScalar, ExperimentSource, replace_variables, variable_names};
use std::collections::BTreeMap;
use std::env;
use std::path::Path;

/// The variables that differ from node to node, and so exist only in the commands that run on one.
const NODE_VARS: [&str; 6] = ["NODE", "NODE_GROUP", "NODE_INDEX", "NODE_IP", "NODE_DIR", "FAULTLOAD_SEED"];
/// The options with which a program takes a script, whose variables are its own.
const SCRIPT_OPTIONS: [&str; 3] = ["-c", "-ec", "-e"];
/// The most bytes that the value of one of the file's variables may grow to.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// The value that a name has outside the file. `directory` is the one that holds the file.
fn outside_value(name: &str, directory: &Path) -> Option<String> {
    match name {
        "EXPERIMENT_DIR" => Some(directory.display().to_string()),
        _ if NODE_VARS.contains(&name) || !name.contains(char::is_alphabetic) => None,
        _ => env::var(name).ok(),
    }
}

/// Whether a name is written as that of a variable is. Others, such as `$1` or `$set`, are commonly meant as text.
fn is_conventional_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_uppercase()) && !name.contains(char::is_lowercase)
}

fn unset_message(name: &str) -> String {
    if NODE_VARS.contains(&name) {
        return format!("${name} exists only in commands, as it differs from node to node");
    }
    format!(
        "${name} is not set; define it in [vars], with --set or in the environment, or put a text that has a $ of its own \
         into a variable"
    )
}

/// Whether an unknown variable in this value means something to whatever reads the value.
fn may_stay_unexpanded(scalar: &ConfigScalar, name: &str) -> bool {
    let is_path_in_node = scalar.key() == "path" && !scalar.keys[0].starts_with("workload") && name == "NODE_DIR";
    let is_regex_replacement = scalar.key() == "with";
    !is_conventional_name(name) || is_path_in_node || is_regex_replacement || scalar.keys == ["program", "command"]
}

/// Lets the file's keys see the variables that they refer to, and fails for one that is neither set nor `is_declared`.
pub fn inherit_variables(
    source: &mut ExperimentSource,
    directory: &Path,
    is_declared: impl Fn(&str) -> bool,
) -> Result<()> {
    let scalars = source.scalars();
    let is_program_word = |scalar: &ConfigScalar| scalar.keys == ["program", "command"];
    let runs_script = scalars.iter().any(|scalar| is_program_word(scalar) && SCRIPT_OPTIONS.contains(&&*scalar.text));
    // What is typed on a machine's console is usually for its own shell.
    let is_script =
        |scalar: &ConfigScalar| runs_script && is_program_word(scalar) || scalar.keys == ["machine", "input"];
    for scalar in scalars.iter().filter(|scalar| scalar.is_expanded() && !is_script(scalar)) {
        for name in variable_names(&scalar.text) {
            if let Some(value) = outside_value(name, directory) {
                source.inherited_vars.insert(name.into(), value);
            } else if !is_declared(name) && !may_stay_unexpanded(scalar, name) {
                return Err(source.add_line(scalar.error(unset_message(name))));
            }
        }
    }
    Ok(())
}

/// Expands the value that the file gives to the variable `own_name`, from its other `vars` and from the environment. A
/// variable that neither has stays as it is written, unless it is the whole value.
pub fn expand_declared_value(
    own_name: &str,
    vars: &BTreeMap<String, String>,
    directory: &Path,
) -> Result<String, ConfigKeyValidationError> {
    let text = &vars[own_name];
    let error = |message| ConfigKeyValidationError { key: format!("vars/{own_name}"), message };
    let mut added_bytes = 0;
    let expanded = replace_variables(text, |name| {
        let declared = vars.get(name).filter(|_| name != own_name);
        let declared = declared.map(|value| replace_variables(value, |inner| outside_value(inner, directory)));
        let value = declared.or_else(|| outside_value(name, directory))?;
        added_bytes += value.len();
        (added_bytes <= MAX_VALUE_BYTES).then_some(value)
    });
    if added_bytes > MAX_VALUE_BYTES {
        return Err(error("this variable expands to more than 1 MiB; keep such data in a file".into()));
    }
    let is_whole_value = |name: &&str| [format!("${name}"), format!("${{{name}}}")].contains(&expanded);
    match variable_names(text).next().filter(is_whole_value) {
        Some(name) if is_conventional_name(name) && !NODE_VARS.contains(&name) => {
            Err(error(format!("${name} is not set; set it in the environment, or give --set {own_name}=VALUE")))
        }
        _ => Ok(expanded),
    }
}
