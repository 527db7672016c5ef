//! Finds the secrets that their shape alone gives away.

use regex::bytes::Regex;
use std::ops::Range;
use std::sync::LazyLock;

/// Patterns that each have one group, which is the secret. None matches a reference such as `$PASSWORD`.
const SHAPES: &[&str] = &[
    // The password of a URL.
    r#"://[^\s:/@"'<>]*:([^\s/"'<>$\[{][^\s/"'<>]*)@"#,
    r#"(?i:authorization)\\?["']?[ \t]*[:=][ \t]*\\?["']?(?i:bearer|basic|token|apikey)[ \t]+([\w.~+/=-]+)"#,
    // The tokens of GitHub, GitLab, Slack, AWS, Google, Stripe, npm, PyPI, Hugging Face, Vault and model providers.
    r"\b(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abeprs]-[A-Za-z0-9-]{10,})",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|npm_[A-Za-z0-9]{36})",
    r"\b(pypi-AgE[\w-]{30,}|hf_[A-Za-z0-9]{30,}|hv[sb]\.[\w-]{24,}|sk-[\w-]{32,})",
    // A JSON Web Token.
    r"\b(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*([A-Za-z0-9+/=][A-Za-z0-9+/=\s\\]{15,})",
];

static ANY_SHAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("(?-u){}", SHAPES.join("|"))).expect("the patterns are valid"));

/// Finds the passwords of URLs, the credentials of `Authorization` headers, well-known kinds of token and private keys.
pub(crate) fn find_shaped_secrets(text: &[u8]) -> Vec<Range<usize>> {
    // Nearly every text has none, and this test allocates nothing.
    if !ANY_SHAPE.is_match(text) {
        return Vec::new();
    }
    ANY_SHAPE.captures_iter(text).filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.range())).collect()
}
