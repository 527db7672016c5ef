//! Validation, which refuses any rule that could not do what it says.

use super::spec::{MessageFaultAction, MessageRuleSpec};
use crate::direction::ProxyStreamDirection;
use crate::peers::PeerFilter;
use crate::protocol::ProxyProtocol;
use anyhow::{Context, Result, bail, ensure};
use regex::bytes::{Regex, RegexBuilder};
use std::ops::Range;
use std::time::Duration;

const MAX_DELAY: Duration = Duration::from_secs(30 * 86_400);
/// The longest `text` of a rule. An injected reply has to fit into one HTTP/2 frame, even after escaping.
const MAX_TEXT_BYTES: usize = 4096;

impl MessageRuleSpec {
    /// Checks that the rule is well formed, and that its action is possible with this protocol.
    pub fn validate(&self, protocol: ProxyProtocol) -> Result<()> {
        self.compile_patterns(protocol)?;
        PeerFilter::parse(&self.peers)?;
        self.validate_selection()?;
        self.validate_action(protocol)
    }

    fn validate_selection(&self) -> Result<()> {
        ensure!(self.nth != Some(0) && self.first != Some(0), "nth and first count from 1");
        ensure!(self.nth.and(self.first).is_none(), "give nth or first, not both");
        ensure!(
            self.share.is_none_or(|share| (0.0..=1.0).contains(&share)),
            "a share is from 0 to 1, or up to \"100%\""
        );
        Ok(())
    }

    fn validate_action(&self, protocol: ProxyProtocol) -> Result<()> {
        use MessageFaultAction::*;
        let action = self.action;
        let name = action.name();
        ensure!(action != Delay || self.delay.is_some(), "a delay needs its length, such as delay \"100ms\"");
        ensure!(self.delay.is_none_or(|delay| delay <= MAX_DELAY), "the delay is longer than 30 days");
        ensure!(self.code.is_none() || action == Error, "code is for error, not for {name}");
        ensure!(self.text.is_none() || matches!(action, Error | Bogus), "text is for error and bogus, not for {name}");
        ensure!(!self.close || matches!(action, Drop | LoseReply), "close is for drop and lose-reply, not for {name}");
        ensure!(
            action != LoseReply || self.direction == ProxyStreamDirection::In,
            "lose-reply picks requests; leave direction out, or use drop on the way out"
        );
        if protocol == ProxyProtocol::Datagram {
            ensure!(!matches!(action, Error | LoseReply), "datagrams have no {name}; use drop, in either direction");
            ensure!(!self.close, "datagrams have no connection to close");
        } else if let Some(text) = &self.text {
            ensure!(!text.trim().is_empty() && !text.contains(char::is_control), "text must be one line, not empty");
        }
        let text = self.text.as_deref();
        ensure!(text.is_none_or(|text| text.len() <= MAX_TEXT_BYTES), "text is longer than {MAX_TEXT_BYTES} bytes");
        if protocol == ProxyProtocol::Http && (action, self.direction) == (Bogus, ProxyStreamDirection::In) {
            let is_path = |text: &str| text.starts_with('/') && !text.contains(' ');
            ensure!(text.is_none_or(is_path), "the text of a bogus request is its path, such as \"/nothing\"");
        }
        if let Some(code) = &self.code {
            protocol.validate_error_code(code)?;
        }
        Ok(())
    }

    /// Compiles each wildcard pattern to a regular expression, and pairs it with the indices of the fields that it
    /// matches. A statement has two: one with the comments around it, and one without.
    pub(super) fn compile_patterns(&self, protocol: ProxyProtocol) -> Result<Vec<(Range<usize>, Regex)>> {
        let compile = |(field, pattern): (&String, &String)| {
            let Some(index) = protocol.match_field_names().iter().position(|known| known == field) else {
                bail!(
                    "{} has no {field} to match; it has {}",
                    protocol.name(),
                    protocol.match_field_names().join(" and ")
                );
            };
            let pattern = if field == "statement" { pattern.trim().trim_end_matches(';') } else { pattern };
            let literal = |part: &str| part.bytes().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
            let body = pattern.split('*').map(literal).collect::<Vec<_>>().join(".*");
            let query = if field == "path" && !pattern.contains('?') { r"(\?.*)?" } else { "" };
            let regex = RegexBuilder::new(&format!("^{body}{query}$"))
                .unicode(false)
                .dot_matches_new_line(true)
                .case_insensitive(["method", "command", "statement"].contains(&&**field))
                .build();
            let fields = if field == "statement" { 0..2 } else { index..index + 1 };
            Ok((fields, regex.ok().with_context(|| format!("the pattern for {field} is too long"))?))
        };
        self.matching.iter().map(compile).collect()
    }
}
