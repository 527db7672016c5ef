//! Does to each frame what was planned for its message.

use super::Parcel;
use crate::codecs::{Codec, Exchange, Failure, Frame, Output};
use crate::rules::{Action, Rule, Strike};
use crate::way::{Way, Ways};
use std::cell::{RefCell, RefMut};
use std::rc::Rc;

pub enum Plan {
    Drop(Strike),
    Fail(Strike),
    /// The reply to a failed request's stand-in.
    Answer(Rc<Rule>),
    LoseReply(Strike),
    Invent(Strike),
    /// With the number of bytes of payload that come before the one to change, once that is drawn.
    Corrupt(Strike, Option<usize>),
    Repeat(Strike, Recording),
    /// It lets the next message go first.
    Yield(Option<Strike>),
}

#[derive(Default)]
pub struct Recording {
    ghost: Option<Rc<Exchange>>,
    parcels: Vec<Parcel<'static>>,
    weight: usize,
}

impl Plan {
    /// A delay needs none, and lands at once.
    pub fn of(mut strike: Strike) -> Option<Self> {
        Some(match strike.rule.spec.action {
            Action::Drop => Self::Drop(strike),
            Action::Error => Self::Fail(strike),
            Action::LoseReply => Self::LoseReply(strike),
            Action::Bogus => Self::Invent(strike),
            Action::Corrupt => Self::Corrupt(strike, None),
            Action::Duplicate => Self::Repeat(strike, Recording::default()),
            Action::Reorder => Self::Yield(Some(strike)),
            Action::Delay => {
                strike.land();
                return None;
            }
        })
    }

    pub fn is_for_stand_in(&self) -> bool {
        matches!(self, Self::Answer(_))
    }
}

/// What is to become of a request and of its reply.
#[derive(Default)]
pub struct Plans(Ways<RefCell<Option<Plan>>>);

impl Plans {
    pub fn of(&self, way: Way) -> RefMut<'_, Option<Plan>> {
        self.0[way].borrow_mut()
    }

    pub fn take_yield(&self, way: Way) -> Option<Option<Strike>> {
        match self.of(way).take_if(|plan| matches!(plan, Plan::Yield(_))) {
            Some(Plan::Yield(strike)) => Some(strike),
            _ => None,
        }
    }

    /// Of a copy, once it is known that the server reads it.
    pub fn confirm(&self) {
        if let Some(Plan::Drop(mut strike)) = self.of(Way::Out).take() {
            strike.land();
        }
    }

    /// Whether the other side is to get the message.
    pub fn arrives(&self, way: Way) -> bool {
        !matches!((way, &*self.of(way)), (_, Some(Plan::Drop(_))) | (Way::In, Some(Plan::Fail(_))))
    }
}

pub struct Striker<'a> {
    pub way: Way,
    codec: &'a mut Option<Box<dyn Codec>>,
    output: &'a mut Output,
    must_close: &'a mut bool,
}

fn failure(rule: &Rule) -> Failure<'_> {
    let spec = &rule.spec;
    Failure { code: spec.code.as_deref(), text: spec.text.as_deref(), has_server_acted: spec.direction == Way::Out }
}

impl<'a> Striker<'a> {
    pub fn new(
        way: Way,
        codec: &'a mut Option<Box<dyn Codec>>,
        output: &'a mut Output,
        must_close: &'a mut bool,
    ) -> Self {
        Self { way, codec, output, must_close }
    }

    pub(super) fn strike(&mut self, parcel: Parcel) {
        if !*self.must_close {
            self.follow_plan(parcel);
            *self.must_close |= self.codec.as_ref().is_some_and(|codec| codec.has_hung_up());
        }
    }

    fn follow_plan(&mut self, Parcel { frame, mut bytes, is_raw }: Parcel) {
        let (way, output) = (self.way, &mut *self.output);
        let Some(codec) = self.codec.as_mut().filter(|_| !is_raw) else { return output[way].extend(&*bytes) };
        let Some(exchange) = &frame.exchange else { return codec.write(way, &frame, &bytes, output) };
        if exchange.is_ghost {
            return codec.discard(way, &frame, &bytes, output);
        }
        let mut plan = exchange.plans.of(way);
        match &mut *plan {
            Some(Plan::Drop(strike)) => {
                strike.land();
                // A stream may have no last frame. A reply that is to be lost waits for it, so that the server has acted.
                let spec = &strike.rule.spec;
                *self.must_close = spec.close && (frame.is_last || spec.action == Action::Drop);
                return codec.discard(way, &frame, &bytes, output);
            }
            Some(Plan::Fail(strike)) => {
                strike.land();
                if way == Way::In {
                    *exchange.plans.of(Way::Out) = Some(Plan::Answer(strike.rule.clone()));
                }
                return codec.fail(way, &frame, &bytes, failure(&strike.rule), output);
            }
            Some(Plan::Answer(rule)) => return codec.fail(way, &frame, &bytes, failure(rule), output),
            Some(Plan::Corrupt(strike, before)) if !strike.has_landed() && !frame.payload.is_empty() => {
                let before = before.get_or_insert_with(|| strike.rule.place_below(frame.payload.len()));
                // The lowest bit, so that text stays text and digits stay digits.
                match bytes.to_mut()[frame.payload.start..].get_mut(*before) {
                    Some(byte) => {
                        *byte ^= 1;
                        strike.land();
                    }
                    None => *before -= frame.length - frame.payload.start,
                }
            }
            _ => {}
        }
        match plan.take() {
            Some(Plan::LoseReply(strike)) => *exchange.plans.of(Way::Out) = Some(Plan::Drop(strike)),
            Some(Plan::Invent(mut strike)) => {
                codec.invent(way, &frame, &bytes, strike.rule.spec.text.as_deref(), output);
                strike.land();
            }
            other => *plan = other,
        }
        codec.write(way, &frame, &bytes, output);
        if let Some(Plan::Repeat(strike, recording)) = &mut *plan {
            let ghost = recording.ghost.get_or_insert_with(|| exchange.ghost()).clone();
            recording.weight += bytes.len() + size_of::<Parcel>();
            recording
                .parcels
                .push(Parcel { frame: Frame { exchange: Some(ghost.clone()), ..frame.clone() }, bytes, is_raw }.kept());
            if recording.weight > codec.largest_copy(exchange) {
                *plan = None;
            } else if frame.is_last {
                recording.parcels.drain(..).for_each(|parcel| codec.write(way, &parcel.frame, &parcel.bytes, output));
                if way == Way::Out || !codec.may_leave_requests_unread() {
                    strike.land();
                } else if let Some(Plan::Repeat(strike, _)) = plan.take() {
                    // The codec confirms it, or else it is a miss.
                    *ghost.plans.of(Way::Out) = Some(Plan::Drop(strike));
                }
            }
        }
        // The other way may keep the exchange for long, and a miss is to be counted now.
        plan.take_if(|_| frame.is_last);
    }
}
