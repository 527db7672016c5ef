//! Helpers for error messages about mistakes in what users write.

/// The Jaro-Winkler similarity above which a name is worth suggesting.
const MIN_SIMILARITY: f64 = 0.8;
const MAX_SUGGESTIONS: usize = 3;

/// Suggests up to three known names that resemble one which was not found, as "did you mean a or b?".
pub fn did_you_mean(wanted: &str, known: impl Iterator<Item = String>) -> Option<String> {
    let similarity = |name: &str| {
        strsim::jaro_winkler(wanted, name.rsplit("::").next().unwrap_or(name)).max(strsim::jaro_winkler(wanted, name))
    };
    let mut near: Vec<_> =
        known.map(|name| (similarity(&name), name)).filter(|(score, _)| *score > MIN_SIMILARITY).collect();
    near.sort_by(|one, other| other.0.total_cmp(&one.0).then_with(|| one.1.cmp(&other.1)));
    near.dedup();
    let names: Vec<_> = near.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name).collect();
    (!names.is_empty()).then(|| format!("did you mean {}?", names.join(" or ")))
}

/// Extracts the reason from a regular expression's syntax error. The `regex` crate puts it on the last line, after
/// lines that show the pattern.
pub fn regex_error_reason(error: &impl ToString) -> String {
    error.to_string().rsplit("error: ").next().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_near_names_are_suggested() {
        let known = || ["multiply", "main", "printf"].map(String::from).into_iter();
        assert_eq!(did_you_mean("multipy", known()).unwrap(), "did you mean multiply?");
        assert_eq!(did_you_mean("zzz", known()), None);
    }
}
