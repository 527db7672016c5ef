//! Decides from the name of a variable, key or option whether its value is a secret.

/// What a name says about its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NameSecrecy {
    Public,
    /// The name is used for secrets and for other things, as `KEY` and `AUTH` are.
    Possible,
    Certain,
}

/// Endings of a word that names a secret, as in `PGPASSWORD`.
#[rustfmt::skip]
const SECRET_ENDINGS: &[&str] = &[
    "password", "passwords", "passwd", "passphrase", "passcode", "pwd", "secret", "secrets", "token", "credential",
    "credentials", "creds", "apikey", "accesskey", "secretkey", "privatekey", "authkey", "authorization", "requirepass",
    "masterauth", "dbpass", "pgpass", "sshpass",
];

/// Whole words that name a secret.
const SECRET_WORDS: &[&str] = &["pass", "pw", "bearer", "jwt", "cookie", "psk"];

/// Whole words that often name something else.
const AMBIGUOUS_WORDS: &[&str] = &["key", "keys", "auth", "oauth", "pat", "pin", "salt", "signature", "sig", "webhook"];

/// Words that make the `key` after them a secret.
const KEY_QUALIFIERS: &[&str] =
    &["api", "access", "private", "auth", "license", "master", "signing", "encryption", "account", "app", "session"];

/// Last words of a name whose value only describes a secret, as in `PASSWORD_FILE`.
#[rustfmt::skip]
const DESCRIPTIVE_LAST_WORDS: &[&str] = &[
    "file", "path", "dir", "sock", "socket", "count", "size", "len", "length", "bytes", "bits", "ttl", "timeout",
    "lifetime", "rate", "limit", "method", "type", "mode", "plugin", "encryption", "algorithm", "user", "username",
    "name", "prefix", "enabled", "required", "host", "port", "space", "range", "stdin", "env",
];

/// Splits a name such as `dbPassword2` or `DB_PASSWORD` into words in lower case, without digits.
fn split_words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && previous.is_ascii_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_ascii_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
        previous = letter;
    }
    spaced.split_whitespace().map(String::from).collect()
}

pub(crate) fn name_secrecy(name: &str) -> NameSecrecy {
    let words = split_words(name);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let is_directory = matches!(name, "PWD" | "OLDPWD");
    if is_directory || words.last().is_none_or(|last| DESCRIPTIVE_LAST_WORDS.contains(last)) {
        return NameSecrecy::Public;
    }
    let names_a_secret =
        |word: &&str| SECRET_WORDS.contains(word) || SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending));
    let is_secret_key = |pair: &[&str]| pair[1] == "key" && KEY_QUALIFIERS.contains(&pair[0]);
    if words.iter().any(names_a_secret) || words.windows(2).any(is_secret_key) {
        NameSecrecy::Certain
    } else if words.iter().any(|word| AMBIGUOUS_WORDS.contains(word) || word.ends_with("key")) {
        NameSecrecy::Possible
    } else {
        NameSecrecy::Public
    }
}

/// Whether a variable, key or option of this name may hold a secret, as `PGPASSWORD`, `apiKey` and `--token` do.
pub fn is_secret_name(name: &str) -> bool {
    name_secrecy(name) != NameSecrecy::Public
}
