mod actions;
mod properties;
mod samples;

use super::{Conversation, Setting};
use crate::codecs::{Output, Protocol};
use crate::engine::Traffic;
use crate::rules::{Counts, Rule};
use crate::way::Way;
use serde_json::Value;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A conversation with a clock that moves only when it is told to.
struct Bench {
    conversation: Conversation,
    rules: Vec<Rc<Rule>>,
    traffic: Traffic,
    output: Output,
    now: Instant,
}

impl Bench {
    fn new(protocol: Protocol, rules: &[Value]) -> Self {
        let rule = |given: &Value| Rule::new(serde_json::from_value(given.clone()).unwrap(), protocol, 1).unwrap();
        let (conversation, rules) = (Conversation::new(protocol, Ipv4Addr::LOCALHOST.into()), rules.iter().map(rule));
        let (traffic, output) = Default::default();
        Self { conversation, rules: rules.collect(), traffic, output, now: Instant::now() }
    }

    fn step(&mut self, step: impl FnOnce(&mut Conversation, &mut Setting)) {
        let Self { conversation, rules, traffic, output, now } = self;
        step(conversation, &mut Setting { now: *now, rules, traffic, output });
    }

    fn feed(&mut self, way: Way, bytes: impl AsRef<[u8]>) {
        self.step(|conversation, setting| conversation.feed(way, bytes.as_ref(), setting));
    }

    fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.step(Conversation::advance);
    }

    fn end(&mut self) {
        for way in Way::BOTH {
            self.step(|conversation, setting| conversation.end(way, setting));
            self.wait(60_000);
        }
    }

    fn take(&mut self, way: Way) -> Vec<u8> {
        std::mem::take(&mut self.output[way])
    }

    fn text(&mut self, way: Way) -> String {
        String::from_utf8_lossy(&self.take(way)).into()
    }

    /// Of the first rule: matched, hits and missed.
    fn counts(&self) -> [u64; 3] {
        let Counts { matched, hits, missed } = self.rules[0].counts.get();
        [matched, hits, missed]
    }
}
