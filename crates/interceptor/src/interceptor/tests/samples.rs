//! Generators of valid traffic for each protocol, driven by a seed.

use crate::direction::ProxyStreamDirection::{self, In, Out};
use crate::protocol::ProxyProtocol;
use loona_hpack::Encoder;
use rng::SeededRng;

pub const EXCHANGES: u64 = 6;

/// The bytes that the two sides of a connection send, in the order in which they are sent.
pub type TrafficTranscript = Vec<(ProxyStreamDirection, Vec<u8>)>;
type TrafficGenerator = fn(&mut SeededRng) -> TrafficTranscript;

pub const TRAFFIC_GENERATORS: [(ProxyProtocol, TrafficGenerator); 6] = [
    (ProxyProtocol::Http, http1),
    (ProxyProtocol::Http, http2),
    (ProxyProtocol::Redis, redis),
    (ProxyProtocol::Postgres, postgres),
    (ProxyProtocol::Mysql, mysql),
    (ProxyProtocol::Giop, giop),
];

/// Draws a payload from bytes that also occur in the protocols' framing, to tempt a codec into misreading it.
fn random_payload(rng: &mut SeededRng) -> Vec<u8> {
    (0..6 + rng.below(200)).map(|_| b"\r\n\0$*0aG\xff"[rng.below(9) as usize]).collect()
}

/// Appends exchanges to a transcript, with some requests sent before earlier ones have been answered.
fn pipelined(
    rng: &mut SeededRng,
    mut transcript: TrafficTranscript,
    mut exchange: impl FnMut(&mut SeededRng, u32) -> [Vec<u8>; 2],
) -> TrafficTranscript {
    let mut pending = Vec::new();
    for number in 0..EXCHANGES as u32 {
        let [request, reply] = exchange(rng, number);
        transcript.push((In, request));
        pending.extend(reply);
        if rng.below(2) == 0 || u64::from(number) + 1 == EXCHANGES {
            transcript.push((Out, std::mem::take(&mut pending)));
        }
    }
    transcript
}

fn http1(rng: &mut SeededRng) -> TrafficTranscript {
    let with_body = |rng: &mut SeededRng, start: &str| {
        let body = random_payload(rng);
        let (before, after) = match rng.below(2) {
            0 => (format!("content-length: {}\r\n\r\n", body.len()), ""),
            _ => {
                (format!("Transfer-Encoding: chunked\r\n\r\n{:x};x\r\n", body.len()), "\r\n1\r\na\r\n0\r\nT: 1\r\n\r\n")
            }
        };
        [start.as_bytes(), before.as_bytes(), &body, after.as_bytes()].concat()
    };
    pipelined(rng, Vec::new(), |rng, _| match rng.below(4) {
        0 => [b"HEAD / HTTP/1.1\r\n\r\n".into(), b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into()],
        1 => [with_body(rng, "PUT /a HTTP/1.1\r\n"), b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 204 Done\r\n\r\n".into()],
        2 => [with_body(rng, "POST /b?c HTTP/1.1\r\nHost: x\r\n"), with_body(rng, "HTTP/1.1 201 Made\r\n")],
        _ => [b"GET /d HTTP/1.1\r\nHost: x\r\n\r\n".into(), with_body(rng, "HTTP/1.1 200 OK\r\n")],
    })
}

pub fn http2_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn grpc_message(rng: &mut SeededRng) -> Vec<u8> {
    let payload = random_payload(rng);
    [&[0][..], &(payload.len() as u32).to_be_bytes(), &payload].concat()
}

fn http2(rng: &mut SeededRng) -> TrafficTranscript {
    let settings = http2_frame(4, 0, 0, &[]);
    let mut start = vec![(In, [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &*settings].concat()), (Out, settings)];
    start.rotate_left(rng.below(2) as usize);
    let [mut client, mut server] = [Encoder::new(), Encoder::new()];
    pipelined(rng, start, |rng, number| {
        let (stream, kind) = (2 * number + 1, (&b"content-type"[..], &b"application/grpc"[..]));
        let request = client.encode([(&b":method"[..], &b"POST"[..]), (b":path", b"/etcd.KV/Put"), kind]);
        let (first, second) = request.split_at(rng.below(request.len() as u64) as usize);
        let padded = [&[2][..], &grpc_message(rng), &[0, 0]].concat();
        let request =
            [http2_frame(1, 0, stream, first), http2_frame(9, 4, stream, second), http2_frame(0, 9, stream, &padded)];
        let reply = [
            http2_frame(8, 0, 0, &[0, 0, 1, 0]),
            http2_frame(1, 4, stream, &server.encode([(&b":status"[..], &b"200"[..]), kind])),
            http2_frame(0, 0, stream, &[grpc_message(rng), grpc_message(rng)].concat()),
            http2_frame(6, 0, 0, &[0; 8]),
            http2_frame(1, 5, stream, &server.encode([(&b"grpc-status"[..], &b"0"[..])])),
        ];
        [request.concat(), reply.concat()]
    })
}

fn redis(rng: &mut SeededRng) -> TrafficTranscript {
    let string = |rng: &mut SeededRng| {
        let value = random_payload(rng);
        [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat()
    };
    pipelined(rng, Vec::new(), |rng, _| match rng.below(5) {
        4 => [
            b"UNSUBSCRIBE a b\n".into(),
            [&b"*3\r\n$11\r\nunsubscribe\r\n"[..], &string(rng), b":0\r\n"].concat().repeat(2),
        ],
        0 => [b"PING\r\n\r\n".into(), b"+PONG\r\n".into()],
        1 => [[&b"*3\r\n$3\r\nSET\r\n"[..], &string(rng), &string(rng)].concat(), b"-OOM full\r\n".into()],
        2 => [b"*1\r\n$4\r\nEXEC\r\n".into(), [&b"*4\r\n:-12\r\n$-1\r\n*0\r\n*1\r\n"[..], &string(rng)].concat()],
        _ => [b"HELLO 3\n".into(), [&b"|1\r\n+a\r\n#t\r\n%2\r\n,1.5\r\n_\r\n$0\r\n\r\n"[..], &string(rng)].concat()],
    })
}

pub fn postgres_message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(4 + body.len() as u32).to_be_bytes(), body].concat()
}

pub const PG_STARTUP: &[u8] = b"\0\0\0\x10\0\x03\0\0user\0a\0\0";

fn postgres(rng: &mut SeededRng) -> TrafficTranscript {
    let ready = postgres_message(b'Z', b"I");
    let start = vec![
        (In, b"\0\0\0\x08\x04\xd2\x16\x2f".into()),
        (Out, b"N".into()),
        (In, PG_STARTUP.into()),
        (Out, [postgres_message(b'R', &[0; 4]), postgres_message(b'S', b"a\0b\0"), ready.clone()].concat()),
        (In, [postgres_message(b'P', b"s\0SELECT $1\0\0\0"), postgres_message(b'S', b"")].concat()),
        (Out, [postgres_message(b'1', b""), ready.clone()].concat()),
    ];
    pipelined(rng, start, |rng, _| {
        let value = random_payload(rng);
        let values = [&[0, 1][..], &(value.len() as u32).to_be_bytes(), &value].concat();
        let rows = [
            postgres_message(b'D', &values),
            postgres_message(b'A', b"\0\0\0\0c\0\0"),
            postgres_message(b'C', b"SELECT 1\0"),
        ]
        .concat();
        let run =
            [postgres_message(b'B', &[b"\0s\0\0\0", &*values, &[0, 0]].concat()), postgres_message(b'E', &[0; 5])]
                .concat();
        match rng.below(3) {
            0 => [postgres_message(b'Q', b"SELECT 1;\0"), [rows, ready.clone()].concat()],
            1 => [
                [run, postgres_message(b'S', b"")].concat(),
                [postgres_message(b'2', b""), rows, ready.clone()].concat(),
            ],
            _ => [[run, postgres_message(b'H', b"")].concat(), [postgres_message(b'2', b""), rows].concat()],
        }
    })
}

/// Encodes consecutive packets of MySQL, of which the first has this sequence number.
pub fn mysql_packets(first_number: u8, contents: &[&[u8]]) -> Vec<u8> {
    let packet = |(index, content): (usize, &&[u8])| {
        [&(content.len() as u32).to_le_bytes()[..3], &[first_number.wrapping_add(index as u8)], content].concat()
    };
    contents.iter().enumerate().flat_map(packet).collect()
}

pub const MYSQL_OK: &[u8] = b"\0\0\0\x02\0\0\0";

/// Returns the start of a connection on which both sides have these capabilities, with MariaDB's in the upper half.
pub fn mysql_login(capabilities: u64) -> TrafficTranscript {
    let all = (capabilities | 1 << 9).to_le_bytes();
    let greeting = [b"\x0a8.0\0", &[7; 13][..], &all[..2], &[0; 3], &all[2..4], &[0; 7], &all[4..]].concat();
    vec![
        (Out, mysql_packets(0, &[&greeting])),
        (In, mysql_packets(1, &[&[&all[..4], &[0; 24], &all[4..], b"user\0\0"].concat()])),
        (Out, mysql_packets(2, &[b"\xfeplugin\0"])),
        (In, mysql_packets(3, &[b"\x03proof"])),
        (Out, mysql_packets(4, &[b"\x01\x03", MYSQL_OK])),
    ]
}

fn mysql(rng: &mut SeededRng) -> TrafficTranscript {
    let [has_eof, has_attributes, caches_metadata] = [(); 3].map(|()| rng.below(2) == 0);
    let capabilities = u64::from(!has_eof) << 24 | u64::from(has_attributes) << 27 | u64::from(caches_metadata) << 36;
    let column: &[u8] = b"\x03def\0\0\0\x01a\0\x0c\x08\0\x09\0\0\0\xfd\0\0\0\0\0";
    let end = |status: u8| [&[0xfe, 0, 0, status, 0][..], if has_eof { &[] } else { &[0, 0] }].concat();
    let packets = |contents: Vec<Vec<u8>>| mysql_packets(1, &contents.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let defined = || [column.to_vec()].into_iter().chain(has_eof.then(|| end(2)));
    let result = |is_described: bool, row: Vec<u8>, status| {
        let count = [&[1][..], &[u8::from(is_described)][..usize::from(caches_metadata)]].concat();
        [count]
            .into_iter()
            .chain(defined().skip(usize::from(!is_described)))
            .chain([row, end(status)])
            .collect::<Vec<_>>()
    };
    let mut start = mysql_login(capabilities);
    start.push((In, mysql_packets(0, &[b"\x16SELECT ?"])));
    let prepared = b"\0\x05\0\0\0\x01\0\x01\0\0\0\0".to_vec();
    start.push((Out, packets([prepared].into_iter().chain(defined()).chain(defined()).collect())));
    pipelined(rng, start, |rng, _| {
        let value = random_payload(rng);
        let value = [&[value.len() as u8][..], &value].concat();
        let attribute = [b"\x01\x01\0\x01\xfd\0\x01a", &*value].concat();
        let query = [&b"\x03"[..], if has_attributes { &attribute } else { b"" }, b"CALL p"].concat();
        let declaration: &[u8] = if has_attributes { b"\x01\0\x01\xfd\0\0" } else { b"\0\x01\xfd\0" };
        let execution = [b"\x17\x05\0\0\0\0\x01\0\0\0", declaration, &value].concat();
        let (request, reply) = match rng.below(4) {
            0 => (query, vec![b"\xff\xff\xff\x01".into(), b"\xff\x7a\x04#42S02no".into()]),
            1 => (query, [result(true, value, 10), vec![MYSQL_OK.into()]].concat()),
            2 => (execution, vec![MYSQL_OK.into()]),
            _ => (execution, result(!caches_metadata, [b"\0\0", &*value].concat(), 2)),
        };
        [mysql_packets(0, &[&request]), packets(reply)]
    })
}

fn giop(rng: &mut SeededRng) -> TrafficTranscript {
    let (minor, is_little) = (rng.below(3) as u8, rng.below(2) == 1);
    let number = |value: u32| if is_little { value.to_le_bytes() } else { value.to_be_bytes() };
    let message = |kind: u8, more: bool, body: &[u8]| {
        let flags = u8::from(is_little) + 2 * u8::from(more);
        [&b"GIOP\x01"[..], &[minor, flags, kind], &number(body.len() as u32), body].concat()
    };
    pipelined(rng, Vec::new(), |rng, id| {
        let (id, none, named) = (number(id), [0; 4], [number(3), *b"key\0", number(4), *b"add\0"].concat());
        let (request, reply) = match minor {
            2 => ([&id[..], &[3, 0, 0, 0], &none, &named, &none, &none].concat(), [id, none, none].concat()),
            _ => ([&none[..], &id, &[1, 0, 0, 0], &named, &none].concat(), [none, id, none].concat()),
        };
        [(0, request), (1, reply)].map(|(kind, head)| {
            let more = minor > 0 && rng.below(2) == 0;
            let rest = [if minor == 2 { &id[..] } else { &[] }, &random_payload(rng)].concat();
            let fragment = if more { message(7, false, &rest) } else { Vec::new() };
            [message(kind, more, &[head, random_payload(rng)].concat()), fragment].concat()
        })
    })
}
