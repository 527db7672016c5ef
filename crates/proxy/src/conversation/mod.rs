//! One connection's messages, and what rules do to them.
//!
//! A frame is read and judged here. It may then wait in the [`lanes`], be overtaken in the [`siding`], and is at last
//! handed to the [`striker`], which writes it.

mod lanes;
mod siding;
mod striker;
#[cfg(test)]
mod tests;

pub use striker::Plans;

use crate::codecs::{Codec, Frame, LARGEST, Output, Protocol, Stop};
use crate::engine::Traffic;
use crate::rules::{Action, Rule};
use crate::way::{Way, Ways};
use lanes::Lanes;
use siding::Siding;
use std::borrow::Cow;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};
use striker::{Plan, Striker};

/// First bytes that are the start of a message, and stay so for this long, belong to some other protocol.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a conversation borrows from its proxy.
pub struct Setting<'a> {
    pub now: Instant,
    pub rules: &'a [Rc<Rule>],
    pub traffic: &'a mut Traffic,
    pub output: &'a mut Output,
}

/// A frame on its way.
struct Parcel<'a> {
    frame: Frame,
    bytes: Cow<'a, [u8]>,
    /// The codec does not know it.
    is_raw: bool,
}

impl Parcel<'_> {
    fn kept(self) -> Parcel<'static> {
        Parcel { frame: self.frame, bytes: self.bytes.into_owned().into(), is_raw: self.is_raw }
    }

    /// The memory that keeping it takes.
    fn weight(&self) -> usize {
        self.bytes.len() + self.frame.restated.as_ref().map_or(0, Vec::len) + 256
    }
}

#[derive(Default)]
struct Side {
    /// The start of a frame.
    unread: Vec<u8>,
    has_parsed: bool,
    is_unparsed: bool,
    give_up_at: Option<Instant>,
    has_ended: bool,
    lanes: Lanes,
    siding: Siding,
}

pub struct Conversation {
    protocol: Protocol,
    peer: IpAddr,
    codec: Option<Box<dyn Codec>>,
    sides: Ways<Side>,
    /// A rule wants the connection closed.
    pub must_close: bool,
}

impl Conversation {
    pub fn new(protocol: Protocol, peer: IpAddr) -> Self {
        Self { protocol, peer: peer.to_canonical(), codec: None, sides: Ways::default(), must_close: false }
    }

    pub fn feed(&mut self, way: Way, bytes: &[u8], setting: &mut Setting) {
        let mut unread = std::mem::take(&mut self.sides[way].unread);
        if unread.is_empty() {
            unread = bytes[self.read_frames(way, bytes, setting)..].into();
        } else {
            unread.extend(bytes);
            let used = self.read_frames(way, &unread, setting);
            unread = if used == 0 { unread } else { unread[used..].into() };
        }
        let side = &mut self.sides[way];
        side.give_up_at = (!side.has_parsed && !unread.is_empty()).then(|| setting.now + PATIENCE);
        side.unread = unread;
    }

    /// No more will come this way.
    pub fn end(&mut self, way: Way, setting: &mut Setting) {
        self.sides[way].has_ended = true;
        self.give_up(way, setting);
        self.advance(setting);
    }

    /// Sends on whatever has waited long enough.
    pub fn advance(&mut self, setting: &mut Setting) {
        for way in Way::BOTH {
            if self.sides[way].give_up_at.take_if(|time| *time <= setting.now).is_some() {
                self.give_up(way, setting);
            }
            for parcel in self.sides[way].lanes.take_due(setting.now) {
                self.deliver(way, parcel, setting);
            }
            let side = &mut self.sides[way];
            let is_over = side.has_ended && side.lanes.weight() == 0;
            let mut striker = Striker::new(way, &mut self.codec, setting.output, &mut self.must_close);
            side.siding.advance(setting.now, is_over, &mut striker);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.sides
            .0
            .iter()
            .flat_map(|side| [side.give_up_at, side.lanes.next_due(), side.siding.next_due()])
            .flatten()
            .min()
    }

    /// The bytes that are being delayed.
    pub fn backlog(&self, way: Way) -> usize {
        self.sides[way].lanes.weight()
    }

    pub fn is_drained(&self, way: Way) -> bool {
        self.backlog(way) == 0 && self.sides[way].siding.is_empty()
    }

    fn give_up(&mut self, way: Way, setting: &mut Setting) {
        let unread = std::mem::take(&mut self.sides[way].unread);
        if !unread.is_empty() {
            self.pass_raw(way, &unread, setting);
        }
    }

    /// Gives the number of bytes that it has used.
    fn read_frames(&mut self, way: Way, input: &[u8], setting: &mut Setting) -> usize {
        let mut rest = input;
        while !rest.is_empty() {
            match self.read_frame(way, rest) {
                Ok(frame) => {
                    let bytes;
                    (bytes, rest) = rest.split_at(frame.length);
                    self.sides[way].has_parsed = true;
                    self.admit(way, Parcel { frame, bytes: bytes.into(), is_raw: false }, setting);
                }
                Err(Stop::Short) if rest.len() <= LARGEST + 64 => break,
                Err(_) => self.pass_raw(way, std::mem::take(&mut rest), setting),
            }
        }
        input.len() - rest.len()
    }

    fn read_frame(&mut self, way: Way, input: &[u8]) -> Result<Frame, Stop> {
        if self.sides[way].is_unparsed {
            return Err(Stop::Unparsed);
        } else if self.codec.is_none() {
            self.codec = self.protocol.codec(way, input);
        }
        self.codec.as_mut().ok_or(Stop::Short)?.read(way, input)
    }

    fn pass_raw(&mut self, way: Way, bytes: &[u8], setting: &mut Setting) {
        setting.traffic.unparsed_connections += u64::from(self.sides.0.iter().all(|side| !side.is_unparsed));
        setting.traffic.unparsed_bytes += bytes.len() as u64;
        self.sides[way].is_unparsed = true;
        self.admit(way, Parcel { frame: Frame::housekeeping(bytes.len()), bytes: bytes.into(), is_raw: true }, setting);
    }

    fn admit(&mut self, way: Way, parcel: Parcel, setting: &mut Setting) {
        let wait = self.judge(way, &parcel.frame, setting);
        if let Some(parcel) = self.sides[way].lanes.enter(parcel, wait) {
            self.deliver(way, parcel, setting);
        }
    }

    /// Plans the fate of a message at its first frame. Gives the rule that delays it, and until when.
    fn judge(&mut self, way: Way, frame: &Frame, setting: &mut Setting) -> Option<(Instant, Rc<Rule>)> {
        let exchange = frame.exchange.as_ref().filter(|exchange| frame.is_first && !exchange.is_ghost)?;
        let mut plan = exchange.plans.of(way);
        // The answer to a stand-in is not the server's reply to anything.
        if plan.as_ref().is_some_and(Plan::is_for_stand_in) {
            return None;
        }
        setting.traffic.messages += 1;
        // Every rule counts every message, so that one rule's Nth does not depend on the others.
        let strikes = setting.rules.iter().filter_map(|rule| rule.consider(way, self.peer, &exchange.subject));
        let strike = strikes.reduce(|first, _| first).filter(|_| plan.is_none())?;
        let rule = strike.rule.clone();
        let is_impossible = match rule.spec.action {
            Action::Error | Action::LoseReply => exchange.is_one_way,
            Action::Duplicate | Action::Bogus | Action::Reorder => exchange.is_batched && way == Way::In,
            _ => false,
        };
        if is_impossible {
            return None;
        }
        self.codec.as_mut()?.disturb();
        *plan = Plan::of(strike);
        let delay = rule.spec.delay.filter(|_| rule.spec.action != Action::Reorder)?;
        Some((setting.now + delay, rule))
    }

    fn deliver(&mut self, way: Way, parcel: Parcel, setting: &mut Setting) {
        let mut striker = Striker::new(way, &mut self.codec, setting.output, &mut self.must_close);
        self.sides[way].siding.pass(parcel, setting.now, &mut striker);
    }
}
