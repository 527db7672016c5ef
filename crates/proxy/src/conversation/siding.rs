//! Where one message waits for the next to overtake it.

use super::Parcel;
use super::striker::{Plan, Striker};
use crate::codecs::{Exchange, LARGEST};
use crate::rules::Strike;
use crate::way::Way;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long a message waits for another, unless its rule says.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long a reply waits for the one to the request that it overtook.
const PATIENCE_WITH_SERVER: Duration = Duration::from_secs(30);

struct Waiting {
    exchange: Rc<Exchange>,
    /// `None` for a reply that is being put back in its place.
    strike: Option<Strike>,
    lane: u32,
    parcels: Vec<Parcel<'static>>,
    weight: usize,
    until: Instant,
    /// The message that is passing it.
    overtaker: Option<Rc<Exchange>>,
}

impl Waiting {
    /// A message cannot be put into the middle of another in its lane.
    fn is_blocked(&self) -> bool {
        self.overtaker.is_some() && self.lane == 0
    }
}

#[derive(Default)]
pub struct Siding(Option<Box<Waiting>>);

impl Siding {
    pub fn pass(&mut self, parcel: Parcel, now: Instant, striker: &mut Striker) {
        let (exchange, frame) = (parcel.frame.exchange.clone(), &parcel.frame);
        if exchange.as_ref().is_some_and(|it| it.is_batched) && striker.way == Way::In {
            // What waits would become a part of the batch.
            self.release(striker);
        }
        let is = |other: &Rc<Exchange>| exchange.as_ref().is_some_and(|own| Rc::ptr_eq(own, other));
        let yielding = exchange.as_ref().filter(|_| frame.is_first).and_then(|it| it.plans.take_yield(striker.way));
        let (waiting, own_strike) = match (&mut self.0, yielding, &exchange) {
            (Some(waiting), yielding, _) => (waiting, yielding.flatten()),
            (empty, Some(strike), Some(exchange)) => {
                let patience =
                    strike.as_ref().map_or(PATIENCE_WITH_SERVER, |it| it.rule.spec.delay.unwrap_or(PATIENCE));
                let (exchange, lane, until) = (exchange.clone(), frame.lane, now + patience);
                let waiting =
                    Waiting { exchange, strike, lane, parcels: Vec::new(), weight: 0, until, overtaker: None };
                (empty.insert(Box::new(waiting)), None)
            }
            _ => return striker.strike(parcel),
        };
        if is(&waiting.exchange) || (exchange.is_none() && frame.lane == waiting.lane && !waiting.is_blocked()) {
            waiting.weight += parcel.weight();
            waiting.parcels.push(parcel.kept());
            if waiting.weight > LARGEST {
                self.release(striker);
            }
            return;
        }
        let arrives = |it: &Rc<Exchange>| !it.is_ghost && (waiting.strike.is_none() || it.plans.arrives(striker.way));
        if frame.is_first && waiting.overtaker.is_none() {
            waiting.overtaker = exchange.clone().filter(arrives);
            if let Some(overtaker) = &waiting.overtaker {
                // Both have changed places.
                waiting.strike.iter_mut().chain(&mut { own_strike }).for_each(Strike::land);
                // Where replies are known by their order, the client must get them in the order of its requests.
                if striker.way == Way::In && waiting.lane == 0 && !waiting.exchange.is_one_way {
                    overtaker.plans.of(Way::Out).get_or_insert(Plan::Yield(None));
                }
            }
        }
        let has_passed = frame.is_last && waiting.overtaker.as_ref().is_some_and(is);
        striker.strike(parcel);
        if has_passed {
            self.release(striker);
        }
    }

    pub fn advance(&mut self, now: Instant, is_over: bool, striker: &mut Striker) {
        let Some(waiting) = &self.0 else { return };
        let is_lifted = waiting.strike.as_ref().is_some_and(|strike| strike.rule.is_lifted.get());
        if is_over || (!waiting.is_blocked() && (is_lifted || waiting.until <= now)) {
            self.release(striker);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.as_ref().filter(|waiting| !waiting.is_blocked()).map(|waiting| waiting.until)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn release(&mut self, striker: &mut Striker) {
        self.0.take().into_iter().flat_map(|waiting| waiting.parcels).for_each(|parcel| striker.strike(parcel));
    }
}
