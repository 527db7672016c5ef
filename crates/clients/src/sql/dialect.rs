//! The differences between the SQL of PostgreSQL and that of MariaDB and MySQL.

/// A family of SQL servers, with one protocol and one syntax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SqlDialect {
    Postgres,
    Mysql,
}

/// An isolation level, as a client asks for it. What it guarantees depends on the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SqlIsolationLevel {
    ReadUncommitted,
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl SqlIsolationLevel {
    const ALL: [Self; 4] = [Self::ReadUncommitted, Self::ReadCommitted, Self::RepeatableRead, Self::Serializable];

    /// The level as it is written in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReadUncommitted => "read uncommitted",
            Self::ReadCommitted => "read committed",
            Self::RepeatableRead => "repeatable read",
            Self::Serializable => "serializable",
        }
    }

    /// Reads a level in any case, with a space, a hyphen or an underscore between its words.
    pub fn parse(text: &str) -> Option<Self> {
        let name = text.trim().to_lowercase().replace(['-', '_'], " ");
        Self::ALL.into_iter().find(|level| level.name() == name)
    }
}

/// Whether a text is a decimal number that SQL reads back as it is written.
fn is_plain_number(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    is_digits(whole) && is_digits(fraction) && (whole == "0" || !whole.starts_with('0'))
}

impl SqlDialect {
    pub fn default_port(self) -> u16 {
        match self {
            Self::Postgres => 5432,
            Self::Mysql => 3306,
        }
    }

    /// The login of a new server's administrator, except for the parts that are given.
    pub fn login(self, user: &Option<String>, database: &Option<String>, password: &Option<String>) -> super::SqlLogin {
        let (default_user, default_database) = match self {
            Self::Postgres => ("postgres", "postgres"),
            Self::Mysql => ("root", "test"),
        };
        super::SqlLogin {
            user: user.as_deref().unwrap_or(default_user).into(),
            database: database.as_deref().unwrap_or(default_database).into(),
            password: password.clone(),
        }
    }

    /// Writes text as a string literal that means the same whether or not the server takes a backslash for an escape.
    pub fn string_literal(self, text: &str) -> String {
        let quoted = text.replace('\'', "''");
        match self {
            _ if !text.contains('\\') => format!("'{quoted}'"),
            // The space keeps the prefix apart from a keyword before it.
            Self::Postgres => format!(" E'{}'", quoted.replace('\\', "\\\\")),
            Self::Mysql => {
                format!(" _utf8mb4 X'{}'", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
            }
        }
    }

    /// Writes a cell of a numeric column as a literal. A value such as `NaN` becomes a string.
    pub fn numeric_literal(self, cell: Option<&str>) -> String {
        match cell {
            None => "NULL".into(),
            Some(text) if !is_plain_number(text) => self.string_literal(text),
            // After a minus, the sign would start a comment.
            Some(number) if number.starts_with('-') => format!("({number})"),
            Some(number) => number.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use SqlDialect::{Mysql, Postgres};

    #[test]
    fn text_stays_text_and_numbers_stay_numbers() {
        let literals = ["7", "-7.50", "007", "1e3", "", "o'clock; --"].map(|text| Postgres.numeric_literal(Some(text)));
        assert_eq!(literals, ["7", "(-7.50)", "'007'", "'1e3'", "''", "'o''clock; --'"]);
        assert_eq!(Postgres.numeric_literal(Some("\\'")), " E'\\\\'''");
        assert_eq!(Mysql.numeric_literal(Some("\\'")), " _utf8mb4 X'5c27'");
        assert_eq!(Mysql.numeric_literal(None), "NULL");
    }
}
