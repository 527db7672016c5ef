//! Collects the secrets of a run, and works out the ways in which each can be written.

use crate::discovery::find_written_passwords;
use crate::escapes::EscapeSyntax;
use crate::names::{NameSecrecy, name_secrecy};
use crate::redactor::{REDACTED, SecretRedactor};
use crate::search::{PublicVocabulary, SEED_BYTES, SecretMatchScope, SecretSearchIndex, SecretSpelling, is_plain_word};
use crate::shapes::find_shaped_secrets;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The length from which a value that is not a plain word is unlikely to occur by chance.
const DISTINCTIVE_BYTES: usize = 8;

/// The passwords and tokens that a run has been given, from which a [`SecretRedactor`] is made.
#[derive(Clone, Default)]
pub struct KnownSecrets {
    /// Each value, with how sure its name made it that it is a secret.
    values: BTreeSet<(Vec<u8>, NameSecrecy)>,
    public: PublicVocabulary,
}

/// Whether a value switches something on or off, or says where a secret is kept, and so is no secret itself.
fn is_setting(value: &[u8]) -> bool {
    let path = Path::new(OsStr::from_bytes(value));
    let switches = ["", "0", "1", "true", "false", "yes", "no", "on", "off", "none", REDACTED];
    switches.iter().any(|switch| value.eq_ignore_ascii_case(switch.as_bytes())) || path.is_absolute() && path.exists()
}

/// Whether a variable is or holds a secret: by its name, or because its value has a password or a token in it.
pub fn is_secret(name: &str, value: &[u8]) -> bool {
    let mut known = KnownSecrets::default();
    known.add_variable(name, value);
    !known.values.is_empty()
}

/// The spellings of a value in base64, at each of the three offsets that it can have in a longer text, and in hexadecimal.
fn encodings(value: &[u8]) -> Vec<Vec<u8>> {
    let mut encoded = vec![STANDARD.encode(value)];
    for engine in [STANDARD_NO_PAD, URL_SAFE_NO_PAD] {
        for offset in 0..3usize {
            let text = engine.encode([&[0; 2][..offset], value].concat());
            // The characters at both ends also depend on the neighbouring bytes.
            encoded.push(text[(offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6].into());
        }
    }
    let hex: String = value.iter().map(|byte| format!("{byte:02x}")).collect();
    encoded.extend([hex.to_uppercase(), hex]);
    encoded.into_iter().filter(|text| text.len() >= 7).map(String::into_bytes).collect()
}

impl KnownSecrets {
    /// Adds a value that is certainly a secret.
    pub fn add_secret(&mut self, value: &[u8]) {
        if !value.is_empty() && value != REDACTED.as_bytes() {
            self.values.insert((value.into(), NameSecrecy::Certain));
        }
    }

    /// Adds a variable's value if its name says that it is a secret, and any password or token inside the value.
    pub fn add_variable(&mut self, name: &str, value: &[u8]) {
        let secrecy = name_secrecy(name);
        let is_count = secrecy == NameSecrecy::Possible && value.len() < 10 && value.iter().all(u8::is_ascii_digit);
        if secrecy != NameSecrecy::Public && !is_setting(value) && !is_count {
            // A header's value starts with its scheme, which is no secret.
            let schemes = [&b"Bearer "[..], b"Basic ", b"Token "];
            let credentials = schemes.iter().find_map(|scheme| value.strip_prefix(*scheme));
            self.values.insert((credentials.unwrap_or(value).into(), secrecy));
            self.add_basic_password(value);
        }
        self.add_text(&String::from_utf8_lossy(value));
    }

    /// Adds the password inside the value of an `Authorization` header of the Basic scheme.
    fn add_basic_password(&mut self, header: &[u8]) {
        let decoded = header.strip_prefix(b"Basic ").and_then(|encoded| STANDARD.decode(encoded).ok());
        if let Some(password) = decoded.as_ref().and_then(|pair| pair.splitn(2, |&byte| byte == b':').nth(1)) {
            self.add_secret(password);
        }
    }

    /// Adds the secrets among this process's environment variables.
    pub fn add_environment(&mut self) {
        for (name, value) in env::vars_os() {
            self.add_variable(&name.to_string_lossy(), value.as_bytes());
        }
    }

    /// Adds the secrets that a command line, script or configuration spells out, as in `--password x` or in a URL.
    pub fn add_text(&mut self, text: &str) {
        for range in find_shaped_secrets(text.as_bytes()) {
            let secret = &text.as_bytes()[range];
            self.add_secret(secret);
            if let Some(unescaped) = EscapeSyntax::Percent.unescape(secret) {
                self.add_secret(&unescaped.bytes);
            }
        }
        for password in find_written_passwords(text).into_iter().filter(|value| !is_setting(value.as_bytes())) {
            let is_header =
                ["Bearer", "Basic", "Token"].iter().any(|scheme| password.split(' ').next() == Some(scheme));
            if !is_header {
                self.add_secret(password.as_bytes());
            }
        }
    }

    /// Names text that must stay readable, such as a node's name. A secret that occurs in it is replaced only where it
    /// stands as a password.
    pub fn add_public_text(&mut self, text: &str) {
        self.public.add(text);
    }

    /// Like [`add_public_text`](Self::add_public_text) for the plain words of a text, such as a query. Anything in it
    /// that is unlikely to occur by chance stays a secret.
    pub fn add_public_words(&mut self, text: &str) {
        for word in text.split(|letter: char| !letter.is_alphanumeric()) {
            if word.len() < 12 && is_plain_word(word.as_bytes()) {
                self.public.add(word);
            }
        }
    }

    fn scope_of(&self, value: &[u8], secrecy: NameSecrecy) -> SecretMatchScope {
        let is_small_number = value.len() < 6 && value.iter().all(u8::is_ascii_digit);
        let is_distinctive = value.len() >= if is_plain_word(value) { 12 } else { DISTINCTIVE_BYTES };
        if value.len() < SEED_BYTES || is_small_number || self.public.contains(value) {
            SecretMatchScope::PasswordPosition
        } else if is_distinctive {
            SecretMatchScope::Anywhere
        } else if secrecy == NameSecrecy::Certain {
            SecretMatchScope::WholeWord
        } else {
            SecretMatchScope::PasswordPosition
        }
    }

    /// Builds the redactor for the secrets that have been added.
    pub fn into_redactor(self) -> SecretRedactor {
        let mut spellings = BTreeSet::new();
        for (value, secrecy) in self.values.iter().filter(|(value, _)| !value.is_empty()) {
            let scope = self.scope_of(value, *secrecy);
            spellings.insert(SecretSpelling { bytes: value.clone(), scope });
            if scope != SecretMatchScope::PasswordPosition {
                let scope = SecretMatchScope::Anywhere;
                spellings.extend(encodings(value).into_iter().map(|bytes| SecretSpelling { bytes, scope }));
            }
        }
        SecretRedactor::new(SecretSearchIndex::new(spellings.into_iter().collect(), self.public))
    }
}
