//! Fuzzes the readers of replies. A faulted server can send anything, and they must still end without a panic.

use crate::stream::BufferedTcpStream;
use crate::{ServerEndpoint, http, resp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::io::Write;
use std::net::{Shutdown, TcpListener};

/// Fragments of HTTP and RESP from which the replies are put together.
#[rustfmt::skip]
const PIECES: &[&[u8]] = &[
    b"HTTP/1.1 200 OK\r\n", b"HTTP/1.0 100 Continue\r\n", b"Content-Length: ", b"Transfer-Encoding: chunked\r\n\r\n",
    b"\r\n", b"\r\n\r\n", b"0", b"1", b"2\r\n", b"-1", b"4294967295", b"18446744073709551615", b"ffffffffffffffff",
    b"*", b"$", b"+", b"-", b":", "é".as_bytes(),
    b"\xff", b"\0",
];

fn replies() -> impl Strategy<Value = Vec<u8>> {
    let known = prop::sample::select(PIECES).prop_map(Vec::from);
    let piece = prop_oneof![9 => known, 1 => any::<u8>().prop_map(|byte| vec![byte])];
    let start = prop::sample::select(vec![&b""[..], PIECES[0], b"*2\r\n"]);
    (start, prop::collection::vec(piece, 0..12)).prop_map(|(start, rest)| [start, &rest.concat()].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_reader_makes_more_of_a_reply_than_there_is(reply in replies()) {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let answered = async || {
            let stream = BufferedTcpStream::connect(ServerEndpoint::plain(listener.local_addr()?)).await?;
            let (mut server, _) = listener.accept()?;
            server.write_all(&reply).and_then(|()| server.shutdown(Shutdown::Write)).map(|()| (stream, server))
        };
        let sizes = tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
            std::io::Result::Ok([
                http::round_trip(&mut answered().await?.0, b"GET ").await.map_or(0, |response| response.body.len()),
                resp::call(&mut answered().await?.0, &["PING"]).await.map_or(0, |reply| reply.map_or(0, |items| items.len())),
            ])
        })?;
        prop_assert!(sizes.iter().all(|&size| size <= reply.len()));
    }
}
