//! Finds the passwords and tokens that an experiment has been given.

use super::variant::ExperimentVariant;
use secrets::{KnownSecrets, SecretRedactor};
use spec::{ConfigScalar, ExperimentSource, variable_names};
use std::collections::{BTreeMap, BTreeSet};

fn is_query(scalar: &ConfigScalar) -> bool {
    scalar.keys[0] == "measures" || ["expect", "when", "until", "where"].contains(&scalar.key())
}

fn add_scalar(known: &mut KnownSecrets, scalar: &ConfigScalar) {
    let keys: Vec<_> = scalar.keys.iter().map(String::as_str).collect();
    let text = scalar.text.as_str();
    let is_reference = text.starts_with('$')
        && variable_names(text)
            .next()
            .is_some_and(|name| text.len() <= name.len() + 3 && !name.contains(char::is_lowercase));
    match keys[..] {
        _ if is_reference || is_query(scalar) => {}
        ["workload", "password"] | ["workloads", _, "password"] => known.add_secret(text.as_bytes()),
        [.., "vars" | "headers" | "env" | "json" | "form", name]
            if variable_names(text).next().is_none() || keys.contains(&"vars") =>
        {
            known.add_variable(name, text.as_bytes())
        }
        _ => known.add_text(text),
    }
}

/// Collects the secrets in faultload's environment, in the `settings` of the command line and in the file as it is written.
pub fn written_secrets(source: &ExperimentSource, settings: &[(String, String)]) -> KnownSecrets {
    let mut known = KnownSecrets::default();
    known.add_environment();
    for (name, value) in settings {
        known.add_variable(name, value.as_bytes());
    }
    for scalar in source.scalars() {
        add_scalar(&mut known, &scalar);
    }
    for (_, comment) in
        source.text.lines().filter_map(|line| line.trim_start().split_once('#').filter(|(code, _)| code.is_empty()))
    {
        known.add_text(comment);
    }
    known
}

/// Adds the secrets that show only once the variables are expanded, and builds the redactor. It then redacts the
/// variants' queries, so that one which looks for a secret finds what stands in its place.
pub fn redact_variants(
    mut known: KnownSecrets,
    source: &ExperimentSource,
    variants: &mut [ExperimentVariant],
) -> SecretRedactor {
    let mut seen: BTreeSet<_> = source.scalars().into_iter().map(|scalar| (scalar.keys, scalar.text)).collect();
    let mut vars = BTreeMap::<_, BTreeSet<_>>::new();
    for variant in variants.iter() {
        // The variant has been read from this very table, so there is no error.
        for scalar in source.root_table(&variant.vars).map(|table| table.scalars()).unwrap_or_default() {
            if seen.insert((scalar.keys.clone(), scalar.text.clone())) {
                add_scalar(&mut known, &scalar);
            }
        }
        for (name, value) in &variant.vars {
            vars.entry(name).or_default().insert(value);
        }
        known.add_public_text(&variant.name);
    }
    for (name, value) in vars.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value))) {
        known.add_variable(name, value.as_bytes());
    }
    // Words that the file itself searches for must stay as they are, but not those that a variable has put there.
    for scalar in source.scalars().iter().filter(|scalar| is_query(scalar)) {
        known.add_public_words(&scalar.text);
    }
    for host in variants.iter().take(1).flat_map(|variant| &variant.layout.hosts) {
        known.add_public_text(&host.name);
    }
    let redactor = known.into_redactor();
    for variant in variants {
        for sql in variant.expect.iter_mut().chain(variant.experiment.measures.values_mut()) {
            *sql = redactor.redact_sql_strings(sql);
        }
    }
    redactor
}
