//! The protocols that the proxy can parse, and what a rule can match and inject in each.

use crate::status_codes::{is_corba_system_exception, parse_grpc_status, parse_http_status, parse_mysql_error};
use anyhow::{Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// An application protocol that the proxy can parse into messages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    /// HTTP/1.1, or HTTP/2 including gRPC. The first bytes of each connection tell which.
    #[serde(alias = "http2", alias = "grpc")]
    Http,
    Redis,
    #[serde(alias = "postgresql")]
    Postgres,
    #[serde(alias = "mariadb")]
    Mysql,
    Giop,
    #[serde(rename = "udp")]
    Datagram,
}

impl ProxyProtocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Redis => "redis",
            Self::Postgres => "postgres",
            Self::Mysql => "mysql",
            Self::Giop => "giop",
            Self::Datagram => "udp",
        }
    }

    /// Returns the names of the request fields that a rule can match, in the order in which codecs supply their values.
    pub fn match_field_names(self) -> &'static [&'static str] {
        match self {
            Self::Http => &["method", "path"],
            Self::Redis => &["command", "key"],
            Self::Postgres | Self::Mysql => &["statement"],
            Self::Giop => &["operation"],
            Self::Datagram => &["payload"],
        }
    }

    /// Returns the code for an error in place of a reply, if the usual one would falsely promise a rollback.
    pub(crate) fn unknown_outcome_code(self) -> Option<&'static str> {
        match self {
            // These are `statement_completion_unknown` and `ER_UNKNOWN_ERROR`.
            Self::Postgres => Some("40003"),
            Self::Mysql => Some("1105"),
            _ => None,
        }
    }

    /// Checks that a rule's `code` is an error code of this protocol.
    pub(crate) fn validate_error_code(self, code: &str) -> Result<()> {
        let is_word = !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let (is_right, wanted) = match self {
            Self::Http => (
                parse_http_status(code).or(parse_grpc_status(code)).is_some(),
                "an HTTP status from 200 to 599, or a gRPC one such as UNAVAILABLE",
            ),
            Self::Postgres => (is_word && code.len() == 5, "an SQLSTATE of five characters, such as 40001"),
            Self::Mysql => (parse_mysql_error(code).is_some(), "the number of a server's error, such as 1213 or 1205"),
            Self::Giop => {
                (is_corba_system_exception(code), "a CORBA system exception, such as TRANSIENT or COMM_FAILURE")
            }
            Self::Redis | Self::Datagram => (is_word, "one word, such as LOADING"),
        };
        ensure!(is_right, "the code {code} is not {wanted}");
        Ok(())
    }
}

/// The values in a request that rules match against, such as an HTTP method and path.
pub type RuleMatchFields = [Bytes; 2];

pub fn new_match_fields(first: &[u8], second: &[u8]) -> RuleMatchFields {
    [first, second].map(Bytes::copy_from_slice)
}
