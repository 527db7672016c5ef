//! Tests of the interceptor and the codecs, without sockets.

mod actions;
mod http;
mod mysql;
mod properties;
mod pub_sub;
mod samples;

use super::{InterceptorContext, MessageInterceptor};
use crate::codecs::CodecOutputBuffers;
use crate::direction::ProxyStreamDirection;
use crate::protocol::ProxyProtocol;
use crate::rules::{MessageFaultRule, ProxyRuleHitCounts};
use crate::stats::ProxyTrafficStats;
use serde_json::Value;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// An interceptor with its rules and output, on a simulated clock.
struct InterceptorTestHarness {
    interceptor: MessageInterceptor,
    rules: Vec<Rc<MessageFaultRule>>,
    traffic: ProxyTrafficStats,
    output: CodecOutputBuffers,
    now: Instant,
}

impl InterceptorTestHarness {
    fn new(protocol: ProxyProtocol, rules: &[Value]) -> Self {
        let rule =
            |given: &Value| MessageFaultRule::new(serde_json::from_value(given.clone()).unwrap(), protocol, 1).unwrap();
        Self {
            interceptor: MessageInterceptor::new(protocol, Ipv4Addr::LOCALHOST.into()),
            rules: rules.iter().map(rule).collect(),
            traffic: ProxyTrafficStats::default(),
            output: CodecOutputBuffers::default(),
            now: Instant::now(),
        }
    }

    fn with_context(&mut self, step: impl FnOnce(&mut MessageInterceptor, &mut InterceptorContext)) {
        let Self { interceptor, rules, traffic, output, now } = self;
        step(interceptor, &mut InterceptorContext { now: *now, rules, traffic, output });
    }

    fn feed(&mut self, direction: ProxyStreamDirection, bytes: impl AsRef<[u8]>) {
        self.with_context(|interceptor, context| interceptor.feed(direction, bytes.as_ref(), context));
    }

    fn advance_millis(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.with_context(MessageInterceptor::advance);
    }

    fn end(&mut self) {
        for direction in ProxyStreamDirection::BOTH {
            self.with_context(|interceptor, context| interceptor.end(direction, context));
            self.advance_millis(60_000);
        }
    }

    fn take_output(&mut self, direction: ProxyStreamDirection) -> Vec<u8> {
        std::mem::take(&mut self.output[direction])
    }

    fn take_text(&mut self, direction: ProxyStreamDirection) -> String {
        String::from_utf8_lossy(&self.take_output(direction)).into()
    }

    /// Returns the first rule's counts as `[matched, hits, missed]`.
    fn counts(&self) -> [u64; 3] {
        let ProxyRuleHitCounts { matched, hits, missed } = self.rules[0].counts.get();
        [matched, hits, missed]
    }
}
