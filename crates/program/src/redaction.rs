//! Keeps the secrets among the environment variables out of a campaign's rows, manifest and errors.
//!
//! Rows lose them for good. A manifest has to give the command back for `replay`, so there each is replaced by a
//! reference to its variable, such as `[redacted:API_TOKEN:0-40]` for the first 40 bytes of that variable's value.

use anyhow::{Context, Result};
use models::ProgramCampaignSpec;
use regex::{Captures, Regex};
use results::{FaultedRunStrategy, InjectionRecord, ShrunkInterleaving};
use secrets::{KnownSecrets, REDACTED, SecretRedactor};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::collections::BTreeMap;
use std::env;
use std::ops::Range;
use std::sync::LazyLock;

static VARIABLE_REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[redacted:([^:\[\]]+):(\d{1,7})-(\d{1,7})\]").expect("the pattern is valid"));

/// The length from which a value that mixes letters and digits is taken for a generated key, whatever its name.
const GENERATED_KEY_BYTES: usize = 16;

/// The secrets among the variables that faultload and a campaign's program have.
pub struct CampaignSecrets {
    /// The value of each variable that is or holds a secret.
    variables: BTreeMap<String, String>,
    /// Every variable, secret or not.
    environment: BTreeMap<String, String>,
    /// Finds the secrets of `variables`, and anything else that has the shape of a secret.
    variable_redactor: SecretRedactor,
    /// Also finds the passwords that the commands spell out, and values that merely look like keys.
    output_redactor: SecretRedactor,
}

fn looks_generated(value: &str) -> bool {
    value.len() >= GENERATED_KEY_BYTES
        && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=_-".contains(&byte))
        && !value.starts_with('/')
        && value.bytes().any(|byte| byte.is_ascii_digit())
        && value.bytes().any(|byte| byte.is_ascii_alphabetic())
}

/// Returns this process's environment, with a campaign file's own variables in place of those of the same name.
fn all_variables(own: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let inherited = env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    inherited.chain(own.clone()).collect()
}

/// Lists the ranges of a text that a redactor takes for secrets.
fn secret_ranges(redactor: &SecretRedactor, text: &str) -> Vec<Range<usize>> {
    let mut masked = text.as_bytes().to_vec();
    redactor.mask_bytes(&mut masked);
    let mut ranges = Vec::<Range<usize>>::new();
    for index in (0..masked.len()).filter(|&index| masked[index] != text.as_bytes()[index]) {
        match ranges.last_mut() {
            // An asterisk within a secret looks the same when it is masked.
            Some(last) if masked[last.end..index].iter().all(|&byte| byte == b'*') => last.end = index + 1,
            _ => ranges.push(index..index + 1),
        }
    }
    ranges
}

/// Returns a copy of a value in which `change` has been applied to every string.
fn map_strings<T: Serialize + DeserializeOwned>(value: &T, change: &dyn Fn(&str) -> String) -> Result<T> {
    fn visit(value: &mut Value, change: &dyn Fn(&str) -> String) {
        match value {
            Value::String(text) => *text = change(text),
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, change)),
            Value::Object(fields) => fields.values_mut().for_each(|field| visit(field, change)),
            _ => {}
        }
    }
    let mut json = serde_json::to_value(value)?;
    visit(&mut json, change);
    serde_json::from_value(json).context("a secret in the environment is also a word of faultload's; unset it")
}

/// Returns a copy of a value with the secrets back in place of the references to their variables. `own_variables` are
/// those of a campaign file. A secret whose variable is not set becomes filler of the same length.
pub fn reveal<T: Serialize + DeserializeOwned>(value: &T, own_variables: &BTreeMap<String, String>) -> Result<T> {
    let variables = all_variables(own_variables);
    let secret = |reference: &Captures| {
        let [start, end] = [2, 3].map(|group| reference[group].parse::<usize>().unwrap_or_default());
        let known = variables.get(&reference[1]).and_then(|value| value.get(start..end));
        known.map_or_else(|| "x".repeat(end.saturating_sub(start)), String::from)
    };
    map_strings(value, &|text| VARIABLE_REFERENCE.replace_all(text, secret).into_owned())
}

/// Replaces each reference to a variable by the plain mark of a secret, for text that people read.
pub fn without_references(text: &str) -> String {
    VARIABLE_REFERENCE.replace_all(text, REDACTED).into_owned()
}

impl CampaignSecrets {
    pub fn new(spec: &ProgramCampaignSpec) -> Self {
        Self::from_variables(all_variables(&spec.variables), spec)
    }

    fn from_variables(mut variables: BTreeMap<String, String>, spec: &ProgramCampaignSpec) -> Self {
        let mut known = KnownSecrets::default();
        known.add_public_words(&spec.directory.to_string_lossy());
        variables.iter().for_each(|(name, value)| known.add_variable(name, value.as_bytes()));
        let variable_redactor = known.clone().into_redactor();
        let is_part_of_path = |value: &str| spec.directory.to_string_lossy().contains(value);
        for value in variables.values().filter(|value| looks_generated(value) && !is_part_of_path(value)) {
            known.add_secret(value.as_bytes());
        }
        known.add_text(&spec.command_line());
        let commands = [&spec.server, &spec.server_ready, &spec.comparison.check, &spec.comparison.state];
        commands.into_iter().flatten().for_each(|command| known.add_text(command));
        let environment = variables.clone();
        variables.retain(|name, value| secrets::is_secret(name, value.as_bytes()));
        Self { variables, environment, variable_redactor, output_redactor: known.into_redactor() }
    }

    /// Replaces every secret in a text by a mark.
    pub fn redact(&self, text: &str) -> String {
        self.output_redactor.redact(text).into_owned()
    }

    /// Whether these bytes hold a secret.
    pub fn is_in(&self, bytes: &[u8]) -> bool {
        let mut masked = bytes.to_vec();
        self.output_redactor.mask_bytes(&mut masked);
        masked != bytes
    }

    /// Replaces every secret in the columns of a row that can hold what the program printed or named, and in the
    /// sentences that describe the run's `differences` from the golden run.
    pub fn redact_row(&self, row: &mut InjectionRecord, differences: &mut [String]) {
        row.stderr = row.stderr.as_deref().map(|stderr| self.without_environment_dump(stderr));
        // The description of a fault has text from the program only if it names a file.
        let fault = (row.path.is_some() || row.route == FaultedRunStrategy::Recorded).then_some(&mut row.fault);
        let calls = row.calls.iter_mut().flatten().map(|call| &mut call.call);
        let schedule = row.interleaving.iter_mut().flat_map(|ShrunkInterleaving { sentences, steps, .. }| {
            sentences.iter_mut().chain(steps.iter_mut().map(|step| &mut step.action))
        });
        let columns = [
            &mut row.stderr,
            &mut row.difference,
            &mut row.path,
            &mut row.mechanism,
            &mut row.site,
            &mut row.lost_file,
            &mut row.cause,
        ];
        for text in columns.into_iter().flatten().chain(fault).chain(calls).chain(schedule).chain(differences) {
            self.output_redactor.redact_in_place(text);
        }
    }

    /// Removes the value of every variable from a text that lists the environment, as the stack does that a wrong length
    /// makes a program print. A secret can have any name, and none of these values says anything about the fault.
    fn without_environment_dump(&self, text: &str) -> String {
        // A row has the replacement character in place of each zero byte.
        const SEPARATORS: [char; 2] = ['\u{fffd}', '\n'];
        let mut result = String::new();
        for (index, piece) in text.split_inclusive(SEPARATORS).enumerate() {
            let entry = piece.trim_end_matches(SEPARATORS);
            let starts_value = |(name, start): &(&str, &str)| {
                self.environment.get(*name).is_some_and(|value| !start.is_empty() && value.starts_with(start))
            };
            let is_cut_off = || {
                let ends_value =
                    self.environment.values().any(|value| value.ends_with(entry.rsplit('=').next().unwrap_or(entry)));
                index == 0 && !entry.is_empty() && piece.ends_with(SEPARATORS[0]) && ends_value
            };
            result += &match entry.split_once('=').filter(starts_value) {
                Some((name, _)) => format!("{name}={REDACTED}"),
                None if is_cut_off() => REDACTED.into(),
                None => entry.into(),
            };
            result += &piece[entry.len()..];
        }
        result
    }

    /// Returns a copy of a value in which each secret from a variable is replaced by a reference to that variable.
    pub fn conceal<T: Serialize + DeserializeOwned + Clone>(&self, value: &T) -> Result<T> {
        if self.variables.is_empty() { Ok(value.clone()) } else { map_strings(value, &|text| self.conceal_text(text)) }
    }

    /// Conceals a campaign's options. A secret variable of a campaign file is concealed however common its value is.
    pub fn conceal_spec(&self, spec: &ProgramCampaignSpec) -> Result<ProgramCampaignSpec> {
        let mut concealed = self.conceal(spec)?;
        for (name, value) in &mut concealed.variables {
            if let Some(secret) = self.variables.get(name) {
                *value = format!("[redacted:{name}:0-{}]", secret.len());
            }
        }
        Ok(concealed)
    }

    fn conceal_text(&self, text: &str) -> String {
        let (mut concealed, mut copied) = (String::new(), 0);
        for range in secret_ranges(&self.variable_redactor, text) {
            let Some(secret) = text.get(range.clone()) else { continue };
            let has_only_the_shape = || secret_ranges(&SecretRedactor::default(), text).contains(&range);
            concealed += &text[copied..range.start];
            concealed += &match self.references_to(secret) {
                Some(references) => references,
                // A password that the user typed into the command comes from no variable, and `replay` needs it.
                None if has_only_the_shape() => secret.into(),
                // An encoded secret cannot be put together again.
                None => REDACTED.into(),
            };
            copied = range.end;
        }
        concealed + &text[copied..]
    }

    /// Returns the references that spell a secret: to a part of one variable, or to whole ones in a row.
    fn references_to(&self, secret: &str) -> Option<String> {
        let containing =
            self.variables.iter().filter_map(|(name, value)| Some((value.len(), name, value.find(secret)?)));
        if let Some((_, name, start)) = containing.min() {
            return Some(format!("[redacted:{name}:{start}-{}]", start + secret.len()));
        }
        let (name, value) = self.variables.iter().find(|(_, value)| secret.starts_with(*value))?;
        Some(format!("[redacted:{name}:0-{}]{}", value.len(), self.references_to(&secret[value.len()..])?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_concealed_command_has_no_secret_and_comes_back_whole(
            token in "[a-z]{3}[0-9][A-Za-z0-9*é]{12,30}Z",
            password in "[A-Z][0-9][a-z0-9]{10}",
            other in "[ -~]{0,12}",
        ) {
            let variables = BTreeMap::from([
                ("TEST_TOKEN".to_owned(), token.clone()),
                ("TEST_URL".to_owned(), format!("postgres://app:{password}@db/shop")),
            ]);
            let secrets = CampaignSecrets::from_variables(variables.clone(), &ProgramCampaignSpec::default());
            let command = vec![format!("{other} {token}{token} {other}"), variables["TEST_URL"].clone(), password.clone()];
            let concealed = secrets.conceal(&command).unwrap();
            prop_assert!(!concealed.concat().contains(&token) && !concealed.concat().contains(&password));
            prop_assert_eq!(reveal(&concealed, &variables).unwrap(), command);
        }
    }
}
