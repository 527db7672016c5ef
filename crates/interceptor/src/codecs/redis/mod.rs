//! The codec for Redis's RESP2 and RESP3. Values of any size are forwarded in pieces as they arrive.

mod resp;
mod subscriptions;

use super::codec::{
    CodecOutputBuffers, DEFAULT_ERROR_TEXT, FrameParseError, InjectedErrorReply, MAX_PENDING_REQUESTS, ProtocolCodec,
    ensure_parsable,
};
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::message::{ProtocolFrame, RequestReplyExchange};
use crate::protocol::new_match_fields;
use resp::*;
use std::collections::VecDeque;
use std::rc::Rc;
use subscriptions::{PendingSubscription, SubscriptionCommand, SubscriptionCounts};

/// The unknown command that replaces a request which is to fail. The server rejects it, which aborts an open
/// transaction as a real error would.
const FAILING_PLACEHOLDER: &str = "FAULTLOAD";

// The values of an exchange's `codec_flags`.
const SUBSCRIBES: u32 = 1;
/// Marks a command, such as `MONITOR`, after which replies can no longer be paired with commands.
const ENDS_PAIRING: u32 = 2;
const IS_HELLO: u32 = 3;
const IS_RESET: u32 = 4;

/// A command that the server has yet to answer.
struct PendingRedisCommand {
    exchange: Rc<RequestReplyExchange>,
    subscription: Option<PendingSubscription>,
}

/// The codec for Redis, which pairs replies with commands by their order.
#[derive(Default)]
pub struct RedisCodec {
    partial_messages: PerDirection<Option<RespParseState>>,
    pending: VecDeque<PendingRedisCommand>,
    subscriptions: SubscriptionCounts,
    /// Whether the connection speaks RESP3, in which published messages have a type of their own.
    is_resp3: bool,
    /// Whether a command with [`ENDS_PAIRING`] has been sent.
    is_unpaired: bool,
    is_in_transaction: bool,
}

/// Returns whether a client considers its transaction over after any reply to this command.
fn ends_transaction(name: &[u8]) -> bool {
    is_one_of(name, "exec discard")
}

fn codec_flags_for(name: &[u8], first_argument: &[u8], is_batched: bool) -> u32 {
    if SubscriptionCommand::from_name(name).is_some() {
        // In the reply to `EXEC`, several confirmations are announced as one element.
        if is_batched { ENDS_PAIRING } else { SUBSCRIBES }
    } else if is_one_of(name, "monitor sync psync") || (is_one_of(name, "client") && is_one_of(first_argument, "reply"))
    {
        ENDS_PAIRING
    } else if name.eq_ignore_ascii_case(b"hello") {
        IS_HELLO
    } else if name.eq_ignore_ascii_case(b"reset") {
        IS_RESET
    } else {
        0
    }
}

impl RedisCodec {
    fn exchange_for_command(&mut self, [name, key]: [&[u8]; 2]) -> Rc<RequestReplyExchange> {
        let is_batched = self.is_in_transaction || name.eq_ignore_ascii_case(b"multi");
        let codec_flags = codec_flags_for(name, key, is_batched);
        self.is_in_transaction = is_batched && !ends_transaction(name) && codec_flags != IS_RESET;
        let match_fields = new_match_fields(name, key);
        Rc::new(RequestReplyExchange { match_fields, codec_flags, is_batched, ..Default::default() })
    }

    /// Reads an inline command, which is a plain line of words such as one types into telnet.
    fn read_inline(&mut self, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        ensure_parsable(input.iter().take_while(|&&byte| byte != b'\n').all(|&byte| byte >= b'\t'))?;
        ensure_parsable(input[0].is_ascii_alphabetic() || input[0].is_ascii_whitespace())?;
        let (text, length) = read_line(input)?;
        let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let Some(name) = words.next() else { return Ok(ProtocolFrame::control(length)) };
        let frame =
            ProtocolFrame::whole_message(length, self.exchange_for_command([name, words.next().unwrap_or_default()]));
        let last = text.iter().rposition(u8::is_ascii_whitespace).map_or(text.len(), |space| space + 1);
        Ok(ProtocolFrame { payload: last..text.len(), ..frame })
    }

    /// Reads the confirmation of a subscription, if that is what starts at `input`. All confirmations of one command
    /// together are its reply.
    fn read_confirmation(&mut self, input: &[u8]) -> Result<Option<ProtocolFrame>, FrameParseError> {
        let awaited = self.pending.front().and_then(|pending| pending.subscription);
        if !(self.is_push(input) || (input[0] == b'*' && awaited.is_some())) {
            return Ok(None);
        }
        let [name] = first_words(input)?;
        let Some(command) = SubscriptionCommand::from_name(name) else { return Ok(None) };
        let mut frame = ProtocolFrame::control(self.subscriptions.read_confirmation(command, input)?);
        self.is_resp3 = input[0] == b'>';
        // The server also ends subscriptions unasked, when their slot moves to another node of a cluster.
        if let Some(PendingRedisCommand { exchange, subscription: Some(awaited) }) = self.pending.front_mut()
            && awaited.command == command
        {
            awaited.confirmations += 1;
            frame.exchange = Some(exchange.clone());
            frame.is_first = awaited.confirmations == 1;
            frame.is_last = self.subscriptions.is_confirmed(*awaited);
            self.pending.pop_front_if(|_| frame.is_last);
        }
        Ok(Some(frame))
    }

    /// Returns whether the value at `input` may be one that the server sends unasked.
    fn is_push(&self, input: &[u8]) -> bool {
        input[0] == b'>' || (input[0] == b'*' && !self.is_resp3 && !self.subscriptions.is_empty())
    }

    /// Finds the exchange of the reply that starts at `input`. A published message is an exchange of its own, with its
    /// channel as the key, by whichever kind of subscription it arrives.
    fn begin_reply(&mut self, input: &[u8]) -> Result<RespParseState, FrameParseError> {
        RespParseState::new(None, false).read_token(input)?;
        if self.is_push(input) {
            let pushed = |name, key| Some(RequestReplyExchange::new(new_match_fields(name, key), 0));
            match first_words(input)? {
                [b"message" | b"smessage", channel] => {
                    return Ok(RespParseState::new(pushed(b"message", channel), true));
                }
                [b"pmessage", _] => {
                    return Ok(RespParseState::new(pushed(b"message", first_words::<3>(input)?[2]), true));
                }
                [name, key] if input[0] == b'>' => return Ok(RespParseState::new(pushed(name, key), false)),
                _ => {}
            }
        }
        ensure_parsable(self.pending.front().is_none_or(|pending| pending.exchange.codec_flags != ENDS_PAIRING))?;
        let exchange = self.pending.pop_front().map(|pending| pending.exchange);
        match (exchange.as_ref().map(|exchange| exchange.codec_flags), input[0]) {
            (Some(IS_HELLO), kind @ (b'*' | b'%')) => self.is_resp3 = kind == b'%',
            (Some(IS_RESET), b'+') => (self.subscriptions, self.is_resp3) = Default::default(),
            _ => {}
        }
        Ok(RespParseState::new(exchange, false))
    }

    /// Notes that the command which starts with `bytes` has been sent to the server.
    fn expect_reply(&mut self, exchange: Rc<RequestReplyExchange>, bytes: &[u8]) {
        self.is_unpaired |= exchange.codec_flags == ENDS_PAIRING;
        let subscription = (exchange.codec_flags == SUBSCRIBES).then(|| PendingSubscription::for_command(bytes));
        self.pending.push_back(PendingRedisCommand { exchange, subscription: subscription.flatten() });
    }
}

impl ProtocolCodec for RedisCodec {
    fn read(&mut self, direction: ProxyStreamDirection, input: &[u8]) -> Result<ProtocolFrame, FrameParseError> {
        let is_first = self.partial_messages[direction].is_none();
        let mut progress = match self.partial_messages[direction].clone() {
            Some(progress) => progress,
            None if direction == ProxyStreamDirection::In => {
                ensure_parsable(!self.is_unpaired && self.pending.len() < MAX_PENDING_REQUESTS)?;
                if input[0] != b'*' {
                    return self.read_inline(input);
                }
                let is_empty = parse_length(&read_line(input)?.0[1..])?.unwrap_or(0) == 0;
                let exchange = Some(self.exchange_for_command(first_words(input)?)).filter(|_| !is_empty);
                RespParseState::new(exchange, true)
            }
            None => match self.read_confirmation(input)? {
                Some(frame) => return Ok(frame),
                None => self.begin_reply(input)?,
            },
        };
        let frame = ProtocolFrame { is_first, exchange: progress.exchange.clone(), ..progress.advance(input)? };
        self.partial_messages[direction] = Some(progress).filter(|_| !frame.is_last);
        Ok(frame)
    }

    fn write(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        bytes: &[u8],
        output: &mut CodecOutputBuffers,
    ) {
        output[direction].extend(bytes);
        if let Some(exchange) =
            frame.exchange.as_ref().filter(|_| direction == ProxyStreamDirection::In && frame.is_first)
        {
            self.expect_reply(exchange.clone(), bytes);
        }
    }

    fn inject_error(
        &mut self,
        direction: ProxyStreamDirection,
        frame: &ProtocolFrame,
        _: &[u8],
        failure: InjectedErrorReply,
        output: &mut CodecOutputBuffers,
    ) {
        let Some(exchange) = frame.exchange.as_ref().filter(|_| frame.is_first) else { return };
        if direction == ProxyStreamDirection::Out {
            return output[direction]
                .extend(format!("-{} {}\r\n", failure.code.unwrap_or("ERR"), failure.text()).bytes());
        }
        let replacement = if ends_transaction(&exchange.match_fields[0]) { "DISCARD" } else { FAILING_PLACEHOLDER };
        output[direction].extend(encode_command(replacement));
        self.pending.push_back(PendingRedisCommand { exchange: exchange.clone(), subscription: None });
    }

    fn inject_bogus(
        &mut self,
        direction: ProxyStreamDirection,
        _: &ProtocolFrame,
        _: &[u8],
        text: Option<&str>,
        output: &mut CodecOutputBuffers,
    ) {
        if direction == ProxyStreamDirection::Out {
            return output[direction].extend(format!("+{}\r\n", text.unwrap_or(DEFAULT_ERROR_TEXT)).bytes());
        }
        let command = encode_command(text.unwrap_or("ECHO faultload"));
        let [name, first_argument] = first_words(&command).unwrap_or_default();
        let codec_flags = codec_flags_for(name, first_argument, false);
        self.expect_reply(
            Rc::new(RequestReplyExchange { is_synthetic: true, codec_flags, ..Default::default() }),
            &command,
        );
        output[direction].extend(command);
    }
}
