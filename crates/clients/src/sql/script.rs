//! Splits a user's SQL into statements, and finds the parameters in them, which are written as in pgbench: `:name`.

use super::dialect::SqlDialect;

/// A piece of a statement.
#[derive(Clone, Debug, PartialEq)]
pub enum SqlStatementPart {
    Text(String),
    /// The name of a parameter, without its colon.
    Parameter(String),
}

/// One SQL statement, without its semicolon and the comments before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SqlStatementTemplate(pub Vec<SqlStatementPart>);

/// What the text at some position of a script starts with.
#[derive(PartialEq)]
enum SqlTokenKind {
    CommentOrSpace,
    Semicolon,
    Parameter,
    Other,
}

fn word_length(text: &str) -> usize {
    text.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(text.len())
}

/// The length up to the end of the first `closing` after `start`, or of the whole text if there is none.
fn length_through(text: &str, start: usize, closing: &str) -> usize {
    text[start..].find(closing).map_or(text.len(), |at| start + at + closing.len())
}

/// The length of the quoted text at the start. A doubled quote reads as two such texts, which does no harm.
fn quoted_length(text: &str, has_escapes: bool) -> usize {
    let bytes = text.as_bytes();
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if has_escapes && bytes[at] == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}

/// The kind and the length of the token at the start of a text that is not empty.
fn next_token(text: &str, dialect: SqlDialect) -> (SqlTokenKind, usize) {
    use SqlTokenKind::{CommentOrSpace, Other, Parameter, Semicolon};
    let is_mysql = dialect == SqlDialect::Mysql;
    match text.as_bytes() {
        [b';', ..] => (Semicolon, 1),
        [first, ..] if first.is_ascii_whitespace() => (CommentOrSpace, 1),
        // MySQL needs a space after the dashes, so that `1--1` is a sum.
        [b'-', b'-', next, ..] if is_mysql && !next.is_ascii_whitespace() => (Other, 1),
        [b'-', b'-', ..] => (CommentOrSpace, length_through(text, 2, "\n")),
        [b'#', ..] if is_mysql => (CommentOrSpace, length_through(text, 1, "\n")),
        // These comments hold hints and code.
        [b'/', b'*', b'+' | b'!', ..] => (Other, length_through(text, 2, "*/")),
        [b'/', b'*', ..] => (CommentOrSpace, length_through(text, 2, "*/")),
        [b'\'' | b'"', ..] => (Other, quoted_length(text, is_mysql)),
        [b'`', ..] if is_mysql => (Other, quoted_length(text, false)),
        [b'E' | b'e', b'\'', ..] if !is_mysql => (Other, 1 + quoted_length(&text[1..], true)),
        [b'$', ..] if !is_mysql && text[1 + word_length(&text[1..])..].starts_with('$') => {
            let tag = &text[..2 + word_length(&text[1..])];
            (Other, length_through(text, tag.len(), tag))
        }
        [b':', b':', ..] => (Other, 2),
        [b':', b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => (Parameter, 1 + word_length(&text[1..])),
        _ => (Other, word_length(text).max(text.chars().next().map_or(1, char::len_utf8))),
    }
}

impl SqlStatementTemplate {
    /// Splits a script at its semicolons. Those in strings, in quoted names and in comments do not count.
    pub fn parse_script(mut script: &str, dialect: SqlDialect) -> Vec<Self> {
        let mut statements = vec![Self::default()];
        while !script.is_empty() {
            let (kind, length) = next_token(script, dialect);
            let token;
            (token, script) = script.split_at(length);
            let last = statements.len() - 1;
            let parts = &mut statements[last].0;
            match (kind, parts.last_mut()) {
                (SqlTokenKind::Semicolon, _) => statements.push(Self::default()),
                (SqlTokenKind::CommentOrSpace, None) => {}
                (SqlTokenKind::Parameter, _) => parts.push(SqlStatementPart::Parameter(token[1..].into())),
                (_, Some(SqlStatementPart::Text(text))) => text.push_str(token),
                _ => parts.push(SqlStatementPart::Text(token.into())),
            }
        }
        statements.retain(|statement| !statement.0.is_empty());
        statements
    }

    pub fn parameters(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| if let SqlStatementPart::Parameter(name) = part { Some(&**name) } else { None })
    }

    /// The statement's words in capitals, up to its first parameter or comment.
    pub fn leading_words(&self) -> Vec<String> {
        let Some(SqlStatementPart::Text(text)) = self.0.first() else { return Vec::new() };
        let words = text.split_whitespace().take_while(|word| word_length(word) > 0);
        words.map(|word| word[..word_length(word)].to_uppercase()).collect()
    }

    /// Puts the literal of each parameter in its place. Fails with the name of one that has none.
    pub fn render<'a, 'b>(&'a self, literal_of: impl Fn(&str) -> Option<&'b str>) -> Result<String, &'a str> {
        let mut sql = String::new();
        for part in &self.0 {
            sql += match part {
                SqlStatementPart::Text(text) => text,
                SqlStatementPart::Parameter(name) => literal_of(name).ok_or(name.as_str())?,
            };
        }
        Ok(sql)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use SqlDialect::{Mysql, Postgres};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn render_all(script: &str, dialect: SqlDialect) -> Vec<String> {
        let statements = SqlStatementTemplate::parse_script(script, dialect);
        statements.iter().map(|statement| statement.render(|_| Some("?")).unwrap()).collect()
    }

    #[test]
    fn only_code_has_parameters_and_semicolons() {
        let script =
            "-- :a;\nSELECT :a::text, ':b;''', \"c;:d\", E'\\';:e', $x$;:f$x$, $$;$$ /* ;:g */;; SELECT '\\', :h";
        let first = "SELECT ?::text, ':b;''', \"c;:d\", E'\\';:e', $x$;:f$x$, $$;$$ /* ;:g */";
        assert_eq!(render_all(script, Postgres), [first, "SELECT '\\', ?"]);
        let script = "# :a;\nSET @v := 1--:a; SELECT `;:b`, '\\';:c', :d";
        assert_eq!(render_all(script, Mysql), ["SET @v := 1--?", "SELECT `;:b`, '\\';:c', ?"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_is_split_without_a_panic_and_a_literal_is_one_statement(
            text in "[-;:'\"`\\\\$#/*!eaé€ \n]{0,24}",
            dialect in prop::sample::select(vec![Postgres, Mysql]),
        ) {
            SqlStatementTemplate::parse_script(&text, dialect).iter().for_each(|each| drop(each.leading_words()));
            let sql = format!("SELECT {}", dialect.string_literal(&text));
            prop_assert_eq!(render_all(&format!("{sql};:a"), dialect), [sql, "?".into()]);
        }
    }
}
