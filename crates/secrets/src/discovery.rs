//! Recognises the places in a command line, script or configuration file where a password is written.

use crate::names::{NameSecrecy, name_secrecy};
use regex::Regex;
use std::sync::LazyLock;

/// A quoted string, or one word of a shell.
const VALUE: &str = r#"(?<value>"[^"\n]*"|'[^'\n]*'|[^\s"'`;&|<>,\\]+)"#;
const QUOTED_VALUE: &str = r#"(?<value>"[^"\n]*"|'[^'\n]*')"#;

/// Patterns with a group `value`. If one also has a group `name`, that name decides whether the value is a secret.
static PASSWORD_PLACES: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    // Only names that could be secret are matched, so that `OPTIONS="password=x"` does not hide the inner assignment.
    let name = r"(?<name>[[:word:].-]*(?i:pass|pw|secret|token|cred|key|auth|jwt|cookie|psk)[[:word:].-]*)";
    [
        format!(r"{name}={VALUE}"),
        format!(r#"{name}["']?[ \t]*[:=][ \t]*{QUOTED_VALUE}"#),
        format!(r#"(?m)(?:^|["'])[ \t]*{name}[ \t]*(?::| =)[ \t]+{VALUE}[ \t]*(?:$|["'])"#),
        format!(r"(?:^|\s)--{name}[ \t]+{VALUE}"),
        format!(r"\b(?:requirepass|masterauth)[ \t]+{VALUE}"),
        format!(r"(?i:\bpassword|\bidentified by)[ \t]+{QUOTED_VALUE}"),
        format!(r"\b(?:redis|valkey)-cli\b[^\n|;&]*? -a[ \t]+{VALUE}"),
        format!(r"\b(?:mysql|mariadb)[[:word:]-]* (?:[^\n|;&]*? )?-p{VALUE}"),
        format!(r#"\b(?:curl|etcdctl)\b[^\n|;&]*? (?:-u|--user)[ =]["']?[^\s:]*:{VALUE}"#),
    ]
    .iter()
    .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
    .collect()
});

/// The value of a literal without its quotes, or `None` for code, a reference to a variable, or the next option.
fn literal_value(written: &str) -> Option<&str> {
    if let Some(quoted) = written.strip_prefix(['"', '\'']) {
        let value = &quoted[..quoted.len() - 1];
        return (!value.starts_with(['$', '{'])).then_some(value);
    }
    (!written.starts_with(['$', '-', '{', '=']) && !written.contains(['(', '['])).then(|| written.trim_end_matches(')'))
}

/// Whether a value is too long and too mixed for a person to have chosen it as a name.
fn looks_generated(value: &str) -> bool {
    let has = |test: fn(&u8) -> bool| value.as_bytes().iter().any(test);
    value.len() >= 16 && has(u8::is_ascii_digit) && has(u8::is_ascii_alphabetic) && !value.contains([' ', '.', ':'])
}

/// Lists the passwords and tokens that a text assigns or passes to a command.
pub(crate) fn find_written_passwords(text: &str) -> Vec<&str> {
    let places = PASSWORD_PLACES.iter().flat_map(|pattern| pattern.captures_iter(text));
    places
        .filter_map(|place| {
            let value = literal_value(place.name("value")?.as_str())?;
            match place.name("name").map_or(NameSecrecy::Certain, |name| name_secrecy(name.as_str())) {
                NameSecrecy::Certain => Some(value),
                NameSecrecy::Possible => looks_generated(value).then_some(value),
                NameSecrecy::Public => None,
            }
        })
        .collect()
}

/// Whether what follows this text stands where a password does, as after `password = "`, `--token ` or `://user:`.
pub(crate) fn precedes_password(before: &[u8]) -> bool {
    /// The most bytes of a name and its separator that are looked at.
    const REACH: usize = 80;
    let before = String::from_utf8_lossy(&before[before.len().saturating_sub(REACH)..]);
    let up_to_name = before.trim_end_matches([' ', '\t', '=', ':', '"', '\'', '\\']);
    let separator = &before[up_to_name.len()..];
    let name = up_to_name.rsplit(|letter: char| !letter.is_ascii_alphanumeric() && !"_-".contains(letter)).next();
    let name = name.unwrap_or_default();
    let is_assigned = separator.contains(['=', ':']);
    match name_secrecy(name) {
        _ if separator.is_empty() => name == "-p",
        // A bare word before a blank is prose, as in "the token expired", unless it is a command or an option.
        NameSecrecy::Certain => is_assigned || separator.contains(['"', '\'']) || is_password_option(name),
        NameSecrecy::Possible => is_assigned || name == "AUTH",
        NameSecrecy::Public => name == "-a" || up_to_name.to_ascii_lowercase().ends_with("identified by"),
    }
}

fn is_password_option(name: &str) -> bool {
    name.starts_with('-') || matches!(name, "requirepass" | "masterauth")
}
