//! Finds known secrets, and pieces of them, in bytes.

use crate::discovery::precedes_password;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// The length of the shortest piece of a secret that is ever searched for.
pub(crate) const SEED_BYTES: usize = 4;

/// Passwords that products and tutorials ship with, and that are also ordinary words in commands and logs.
#[rustfmt::skip]
const COMMON_PASSWORDS: &[&str] = &[
    "postgres", "postgresql", "mysql", "mariadb", "redis", "valkey", "etcd", "mongo", "mongodb", "nats", "kafka",
    "rabbitmq", "cassandra", "elastic", "oracle", "minio", "nginx", "docker", "faultload", "tpcc", "root", "admin",
    "user", "guest", "default", "test", "testing", "example", "demo", "local", "localhost", "password", "passwd", "pass",
    "secret", "token", "server", "client", "database", "master", "replica", "primary", "node", "system", "service",
    "error", "fatal", "failed", "ready", "start", "trust", "none", "null", "true", "false",
];

/// Where a secret is replaced, which depends on how likely its bytes are to occur by chance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SecretMatchScope {
    /// Only where a password stands, as in `password=postgres`.
    PasswordPosition,
    /// Wherever it is not part of a longer word.
    WholeWord,
    /// Everywhere, and so are pieces of it.
    Anywhere,
}

/// One way in which a secret can be written.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SecretSpelling {
    pub bytes: Vec<u8>,
    pub scope: SecretMatchScope,
}

/// Whether bytes could be a word of prose or a number, once the punctuation around them is taken off.
pub(crate) fn is_plain_word(bytes: &[u8]) -> bool {
    let word = trim_punctuation(bytes);
    let all = |part: &[u8], test: fn(&u8) -> bool| part.iter().all(test);
    let is_lower_case_or_capitalised =
        all(word, u8::is_ascii_alphabetic) && all(word.get(1..).unwrap_or_default(), u8::is_ascii_lowercase);
    is_lower_case_or_capitalised || all(word, u8::is_ascii_uppercase) || all(word, u8::is_ascii_digit)
}

fn trim_punctuation(bytes: &[u8]) -> &[u8] {
    let is_text = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii();
    let start = bytes.iter().position(is_text).unwrap_or(0);
    &bytes[start..bytes.iter().rposition(is_text).map_or(0, |last| last + 1)]
}

/// Text that must stay readable, such as the names of nodes, in lower case.
#[derive(Clone, Default)]
pub(crate) struct PublicVocabulary(String);

impl PublicVocabulary {
    pub fn add(&mut self, text: &str) {
        self.0.extend([&text.to_lowercase(), "\n"]);
    }

    /// Whether bytes are a common password or occur in the public text, in any case.
    pub fn contains(&self, bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes).to_lowercase();
        COMMON_PASSWORDS.contains(&text.as_str()) || self.0.contains(&text)
    }
}

/// A place in one of the spellings of a [`SecretSearchIndex`].
struct SpellingOffset {
    spelling: usize,
    offset: usize,
}

/// The spellings of all known secrets, indexed so that a text is searched in one pass.
#[derive(Default)]
pub(crate) struct SecretSearchIndex {
    spellings: Vec<SecretSpelling>,
    /// Where each run of [`SEED_BYTES`] bytes occurs in the spellings that are searched for outside password positions.
    seeds: FxHashMap<[u8; SEED_BYTES], Vec<SpellingOffset>>,
    public: PublicVocabulary,
}

fn is_whole_word(text: &[u8], range: &Range<usize>) -> bool {
    let joins =
        |at: usize| at > 0 && text.get(at - 1..=at).is_some_and(|pair| pair.iter().all(u8::is_ascii_alphanumeric));
    !joins(range.start) && !joins(range.end)
}

/// Whether a text ends here, or goes on only with a sign that it was cut off, such as an ellipsis or a closing quote.
fn is_cut_before(rest: &[u8]) -> bool {
    matches!(rest, [] | [b'"' | b'\'' | b'\n' | 0, ..]) || rest.starts_with(b"...") || rest.starts_with("…".as_bytes())
}

/// Whether a text starts here, or has only a sign before it that it was cut off.
fn is_cut_after(before: &[u8]) -> bool {
    matches!(before, [] | [.., b'"' | b'\'' | b'\n']) || before.ends_with(b"...") || before.ends_with("…".as_bytes())
}

impl SecretSearchIndex {
    pub fn new(spellings: Vec<SecretSpelling>, public: PublicVocabulary) -> Self {
        let mut seeds = FxHashMap::<_, Vec<_>>::default();
        for (spelling, SecretSpelling { bytes, scope }) in spellings.iter().enumerate() {
            if *scope != SecretMatchScope::PasswordPosition {
                for (offset, seed) in bytes.array_windows().enumerate() {
                    seeds.entry(*seed).or_default().push(SpellingOffset { spelling, offset });
                }
            }
        }
        Self { spellings, seeds, public }
    }

    pub fn is_empty(&self) -> bool {
        self.spellings.is_empty()
    }

    /// Adds the range of each secret in a text to `found`. The ranges may overlap.
    pub fn find(&self, text: &[u8], found: &mut Vec<Range<usize>>) {
        for (start, seed) in text.array_windows::<SEED_BYTES>().enumerate() {
            for &SpellingOffset { spelling, offset } in self.seeds.get(seed).into_iter().flatten() {
                let spelling = &self.spellings[spelling];
                let began_earlier = start > 0 && offset > 0 && text[start - 1] == spelling.bytes[offset - 1];
                if began_earlier {
                    continue;
                }
                let length = text[start..].iter().zip(&spelling.bytes[offset..]).take_while(|(a, b)| a == b).count();
                if self.gives_away(spelling, offset, text, start..start + length) {
                    found.push(start..start + length);
                }
            }
        }
        for spelling in self.spellings.iter().filter(|spelling| spelling.scope == SecretMatchScope::PasswordPosition) {
            let places = text.windows(spelling.bytes.len()).enumerate().filter(|(_, bytes)| *bytes == spelling.bytes);
            let ranges = places.map(|(start, bytes)| start..start + bytes.len());
            found.extend(ranges.filter(|range| {
                let goes_on = text.get(range.end).is_some_and(u8::is_ascii_alphanumeric);
                !goes_on && precedes_password(&text[..range.start])
            }));
        }
    }

    /// Whether a range of a text, which equals the spelling from `offset` on, is the secret and not a coincidence.
    fn gives_away(&self, spelling: &SecretSpelling, offset: usize, text: &[u8], range: Range<usize>) -> bool {
        let piece = &text[range.clone()];
        if piece.len() == spelling.bytes.len() {
            return spelling.scope == SecretMatchScope::Anywhere
                || is_whole_word(text, &range)
                || precedes_password(&text[..range.start]);
        }
        if offset == 0 && is_cut_before(&text[range.end..]) && precedes_password(&text[..range.start]) {
            return true;
        }
        let starts_well = offset == 0 || is_cut_after(&text[..range.start]);
        let ends_well = offset + piece.len() == spelling.bytes.len() || is_cut_before(&text[range.end..]);
        let shortest = match (starts_well && ends_well, is_plain_word(piece)) {
            (true, false) => 5,
            (true, true) => 7,
            (false, false) => 8,
            (false, true) => 12,
        };
        piece.len() >= shortest && !self.public.contains(trim_punctuation(piece))
    }
}
