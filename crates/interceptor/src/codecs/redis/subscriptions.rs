//! The state of a Redis connection's subscriptions, which tells published messages from replies.
//!
//! In RESP2 both are arrays, and a reply such as that to `HGETALL` can look exactly like a published message. They can
//! be told apart only because a client that is subscribed to anything may not send such commands.

use super::resp::{first_words, is_one_of, parse_length, read_line};
use crate::codecs::codec::{FrameParseError, ensure_parsable};

/// What a subscription is to. Each kind has its own pair of commands.
#[derive(Clone, Copy, PartialEq)]
enum SubscriptionKind {
    Channel,
    Pattern,
    ShardChannel,
}

/// One of the six commands that subscribe and unsubscribe.
#[derive(Clone, Copy, PartialEq)]
pub struct SubscriptionCommand {
    kind: SubscriptionKind,
    is_ending: bool,
}

impl SubscriptionCommand {
    /// Recognises the name of such a command, with which its confirmations begin too.
    pub fn from_name(name: &[u8]) -> Option<Self> {
        let (prefix, _) = name.split_last_chunk::<9>().filter(|(_, end)| is_one_of(*end, "subscribe"))?;
        let (kind, is_ending) = match &*prefix.to_ascii_lowercase() {
            b"" => (SubscriptionKind::Channel, false),
            b"un" => (SubscriptionKind::Channel, true),
            b"p" => (SubscriptionKind::Pattern, false),
            b"pun" => (SubscriptionKind::Pattern, true),
            b"s" => (SubscriptionKind::ShardChannel, false),
            b"sun" => (SubscriptionKind::ShardChannel, true),
            _ => return None,
        };
        Some(Self { kind, is_ending })
    }
}

/// A command that subscribes or unsubscribes, and that the server has yet to confirm in full.
#[derive(Clone, Copy)]
pub struct PendingSubscription {
    pub command: SubscriptionCommand,
    /// The number of its arguments, each of which gets a confirmation.
    arguments: usize,
    pub confirmations: usize,
}

impl PendingSubscription {
    /// Reads the start of a command, and returns `None` if it is of another kind.
    pub fn for_command(bytes: &[u8]) -> Option<Self> {
        let (line, _) = read_line(bytes).ok()?;
        let (name, words) = match line {
            [b'*', count @ ..] => (first_words::<1>(bytes).ok()?[0], parse_length(count).ok()??),
            _ => {
                let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
                (words.next()?, 1 + words.count())
            }
        };
        Some(Self { command: SubscriptionCommand::from_name(name)?, arguments: words - 1, confirmations: 0 })
    }
}

/// The number of a connection's subscriptions of each kind, as the server has confirmed them.
#[derive(Default)]
pub struct SubscriptionCounts {
    channels: usize,
    patterns: usize,
    shard_channels: usize,
}

impl SubscriptionCounts {
    pub fn is_empty(&self) -> bool {
        self.channels + self.patterns + self.shard_channels == 0
    }

    /// Reads a whole confirmation, which has the command's name, a channel and a count. Returns its length.
    pub fn read_confirmation(&mut self, command: SubscriptionCommand, input: &[u8]) -> Result<usize, FrameParseError> {
        let mut at = read_line(input)?.1;
        let mut number = 0;
        for prefix in *b"$$:" {
            let (line, used) = read_line(input.get(at..).ok_or(FrameParseError::Incomplete)?)?;
            ensure_parsable(line.first() == Some(&prefix) || line == b"_")?;
            let length = if line == b"_" { None } else { parse_length(&line[1..])? };
            at += used + length.filter(|_| prefix == b'$').map_or(0, |length| length + 2);
            number = length.unwrap_or(0);
        }
        // The server counts channels and patterns together, and shard channels on their own.
        match command.kind {
            SubscriptionKind::Channel => self.channels = number.saturating_sub(self.patterns),
            SubscriptionKind::Pattern => self.patterns = number.saturating_sub(self.channels),
            SubscriptionKind::ShardChannel => self.shard_channels = number,
        }
        Ok(at)
    }

    /// Returns whether a command has had all its confirmations. Without arguments, it ends each subscription of its kind.
    pub fn is_confirmed(&self, pending: PendingSubscription) -> bool {
        match (pending.arguments, pending.command.kind) {
            (0, SubscriptionKind::Channel) => self.channels == 0,
            (0, SubscriptionKind::Pattern) => self.patterns == 0,
            (0, SubscriptionKind::ShardChannel) => self.shard_channels == 0,
            (arguments, _) => pending.confirmations >= arguments,
        }
    }
}
