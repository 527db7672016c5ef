//! Correct traffic of each protocol, drawn from a seed.

use crate::codecs::Protocol;
use crate::way::Way::{self, In, Out};
use dice::Dice;
use loona_hpack::Encoder;

pub const EXCHANGES: u64 = 6;

/// What each side sends, in order.
pub type Turns = Vec<(Way, Vec<u8>)>;
type Sampler = fn(&mut Dice) -> Turns;

pub const SAMPLERS: [(Protocol, Sampler); 5] = [
    (Protocol::Http, http1),
    (Protocol::Http, http2),
    (Protocol::Redis, redis),
    (Protocol::Postgres, postgres),
    (Protocol::Giop, giop),
];

/// With the bytes that framing is made of.
fn data(dice: &mut Dice) -> Vec<u8> {
    (0..6 + dice.below(200)).map(|_| b"\r\n\0$*0aG\xff"[dice.below(9) as usize]).collect()
}

/// Some requests are sent before the earlier ones have been answered.
fn pipelined(dice: &mut Dice, mut turns: Turns, mut exchange: impl FnMut(&mut Dice, u32) -> [Vec<u8>; 2]) -> Turns {
    let mut owed = Vec::new();
    for number in 0..EXCHANGES as u32 {
        let [request, reply] = exchange(dice, number);
        turns.push((In, request));
        owed.extend(reply);
        if dice.below(2) == 0 || u64::from(number) + 1 == EXCHANGES {
            turns.push((Out, std::mem::take(&mut owed)));
        }
    }
    turns
}

fn http1(dice: &mut Dice) -> Turns {
    let with_body = |dice: &mut Dice, start: &str| {
        let body = data(dice);
        let (before, after) = match dice.below(2) {
            0 => (format!("content-length: {}\r\n\r\n", body.len()), ""),
            _ => {
                (format!("Transfer-Encoding: chunked\r\n\r\n{:x};x\r\n", body.len()), "\r\n1\r\na\r\n0\r\nT: 1\r\n\r\n")
            }
        };
        [start.as_bytes(), before.as_bytes(), &body, after.as_bytes()].concat()
    };
    pipelined(dice, Vec::new(), |dice, _| match dice.below(4) {
        0 => [b"HEAD / HTTP/1.1\r\n\r\n".into(), b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into()],
        1 => [with_body(dice, "PUT /a HTTP/1.1\r\n"), b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 204 Done\r\n\r\n".into()],
        2 => [with_body(dice, "POST /b?c HTTP/1.1\r\nHost: x\r\n"), with_body(dice, "HTTP/1.1 201 Made\r\n")],
        _ => [b"GET /d HTTP/1.1\r\nHost: x\r\n\r\n".into(), with_body(dice, "HTTP/1.1 200 OK\r\n")],
    })
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn http2(dice: &mut Dice) -> Turns {
    let settings = frame(4, 0, 0, &[]);
    let mut start = vec![(In, [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &*settings].concat()), (Out, settings)];
    start.rotate_left(dice.below(2) as usize);
    let [mut client, mut server] = [Encoder::new(), Encoder::new()];
    pipelined(dice, start, |dice, number| {
        let (stream, kind) = (2 * number + 1, (&b"content-type"[..], &b"application/grpc"[..]));
        let request = client.encode([(&b":method"[..], &b"POST"[..]), (b":path", b"/etcd.KV/Put"), kind]);
        let (first, second) = request.split_at(dice.below(request.len() as u64) as usize);
        let padded = [&[2][..], &data(dice), &[0, 0]].concat();
        let request = [frame(1, 0, stream, first), frame(9, 4, stream, second), frame(0, 9, stream, &padded)];
        let reply = [
            frame(8, 0, 0, &[0, 0, 1, 0]),
            frame(1, 4, stream, &server.encode([(&b":status"[..], &b"200"[..]), kind])),
            frame(0, 0, stream, &data(dice)),
            frame(6, 0, 0, &[0; 8]),
            frame(1, 5, stream, &server.encode([(&b"grpc-status"[..], &b"0"[..])])),
        ];
        [request.concat(), reply.concat()]
    })
}

fn redis(dice: &mut Dice) -> Turns {
    let string = |dice: &mut Dice| {
        let value = data(dice);
        [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat()
    };
    pipelined(dice, Vec::new(), |dice, _| match dice.below(4) {
        0 => [b"PING\r\n\r\n".into(), b"+PONG\r\n".into()],
        1 => [[&b"*3\r\n$3\r\nSET\r\n"[..], &string(dice), &string(dice)].concat(), b"-OOM full\r\n".into()],
        2 => [b"*1\r\n$4\r\nEXEC\r\n".into(), [&b"*4\r\n:-12\r\n$-1\r\n*0\r\n*1\r\n"[..], &string(dice)].concat()],
        _ => [b"HELLO 3\n".into(), [&b"|1\r\n+a\r\n#t\r\n%2\r\n,1.5\r\n_\r\n$0\r\n\r\n"[..], &string(dice)].concat()],
    })
}

pub fn pg(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(4 + body.len() as u32).to_be_bytes(), body].concat()
}

pub const PG_STARTUP: &[u8] = b"\0\0\0\x10\0\x03\0\0user\0a\0\0";

fn postgres(dice: &mut Dice) -> Turns {
    let ready = pg(b'Z', b"I");
    let start = vec![
        (In, b"\0\0\0\x08\x04\xd2\x16\x2f".into()),
        (Out, b"N".into()),
        (In, PG_STARTUP.into()),
        (Out, [pg(b'R', &[0; 4]), pg(b'S', b"a\0b\0"), ready.clone()].concat()),
        (In, [pg(b'P', b"s\0SELECT $1\0\0\0"), pg(b'S', b"")].concat()),
        (Out, [pg(b'1', b""), ready.clone()].concat()),
    ];
    pipelined(dice, start, |dice, _| {
        let value = data(dice);
        let values = [&[0, 1][..], &(value.len() as u32).to_be_bytes(), &value].concat();
        let rows = [pg(b'D', &values), pg(b'A', b"\0\0\0\0c\0\0"), pg(b'C', b"SELECT 1\0")].concat();
        let run = [pg(b'B', &[b"\0s\0\0\0", &*values, &[0, 0]].concat()), pg(b'E', &[0; 5])].concat();
        match dice.below(3) {
            0 => [pg(b'Q', b"SELECT 1;\0"), [rows, ready.clone()].concat()],
            1 => [[run, pg(b'S', b"")].concat(), [pg(b'2', b""), rows, ready.clone()].concat()],
            _ => [[run, pg(b'H', b"")].concat(), [pg(b'2', b""), rows].concat()],
        }
    })
}

fn giop(dice: &mut Dice) -> Turns {
    let (minor, is_little) = (dice.below(3) as u8, dice.below(2) == 1);
    let number = |value: u32| if is_little { value.to_le_bytes() } else { value.to_be_bytes() };
    let message = |kind: u8, more: bool, body: &[u8]| {
        let flags = u8::from(is_little) + 2 * u8::from(more);
        [&b"GIOP\x01"[..], &[minor, flags, kind], &number(body.len() as u32), body].concat()
    };
    pipelined(dice, Vec::new(), |dice, id| {
        let (id, none, named) = (number(id), [0; 4], [number(3), *b"key\0", number(4), *b"add\0"].concat());
        let (request, reply) = match minor {
            2 => ([&id[..], &[3, 0, 0, 0], &none, &named, &none, &none].concat(), [id, none, none].concat()),
            _ => ([&none[..], &id, &[1, 0, 0, 0], &named, &none].concat(), [none, id, none].concat()),
        };
        [(0, request), (1, reply)].map(|(kind, head)| {
            let more = minor > 0 && dice.below(2) == 0;
            let rest = [if minor == 2 { &id[..] } else { &[] }, &data(dice)].concat();
            let fragment = if more { message(7, false, &rest) } else { Vec::new() };
            [message(kind, more, &[head, data(dice)].concat()), fragment].concat()
        })
    })
}
