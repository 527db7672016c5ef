//! `param`: one parameter of a system call has a bit flipped, or a value that is invalid for its type.

use super::interference::Effect;
use super::signatures::Type;
use super::{CallFault, CallModel, Seen};
use crate::models::{Blow, Label, Shot};

pub struct Param;

/// Nothing is ever mapped there.
const UNMAPPED: u64 = 0x10;

fn invalid_values(kind: Type, index: usize) -> Vec<(Effect, &'static str)> {
    let values: &[(u64, &str)] = match kind {
        Type::Descriptor => &[(u64::MAX, "-1"), (1000, "a closed descriptor"), (i32::MAX as u64, "INT_MAX")],
        Type::Path | Type::Pointer => &[(0, "NULL"), (UNMAPPED, "an unmapped address"), (u64::MAX, "a kernel address")],
        Type::Size => &[(0, "0"), (u64::MAX, "-1"), (i64::MAX as u64, "LONG_MAX"), (i64::MIN as u64, "LONG_MIN")],
        Type::Int => &[(0, "0"), (u64::MAX, "-1"), (i32::MAX as u64, "INT_MAX"), (i32::MIN as u64, "INT_MIN")],
    };
    let texts = [
        (Effect::Text(index, 0), "an empty path"),
        (Effect::Text(index, 2 * libc::PATH_MAX as usize), "too long a path"),
    ];
    let numbers = values.iter().map(|&(value, name)| (Effect::Set(index, value), name));
    numbers.chain(texts.into_iter().filter(|_| kind == Type::Path)).collect()
}

impl CallModel for Param {
    fn faults(&self, call: &Seen) -> Vec<Shot> {
        let mut shots = Vec::new();
        for (index, name, kind) in call.request.signature.parameters() {
            let width = if matches!(kind, Type::Descriptor | Type::Int) { 32 } else { 64 };
            let mut add = |effect, kind: &str, how: String| {
                let label = Label {
                    fault: format!("{} {name} {how}", call.title()),
                    kind: Some(kind.into()),
                    ..Label::default()
                };
                shots.push(Shot { label, blow: Blow::SystemCall(CallFault::new(call, effect, false)) });
            };
            (0..width).for_each(|bit| add(Effect::Flip(index, bit), "bit flip", format!("bit {bit}")));
            let is_new = |value: u64| (value ^ call.request.arguments[index]) << (64 - width) != 0;
            for (effect, value) in invalid_values(kind, index) {
                if !matches!(effect, Effect::Set(_, value) if !is_new(value)) {
                    add(effect, "invalid value", format!("is {value}"));
                }
            }
        }
        shots
    }
}
