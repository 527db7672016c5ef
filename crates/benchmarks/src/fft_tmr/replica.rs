//! A replica, which serves the operations and has no error checks.

use super::operations::{self, FftBenchmarkOperation};
use super::{MAX_MESSAGE_BYTES, PORT, decode_numbers, encode, split_message};
use crate::arguments::BenchmarkProgramResult;
use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;

// While one of these files exists, the replica flips a bit in each request or reply, as FIMA's wrappers do. The flip is
// made inside the process, where the network's checksum cannot catch it.
const CORRUPT_REQUESTS: &str = "corrupt-requests";
const CORRUPT_REPLIES: &str = "corrupt-replies";

fn handle_request(request: &[u8]) -> Option<Vec<u8>> {
    let (id, body) = split_message(request)?;
    let numbers = decode_numbers(body);
    let (&code, operands) = numbers.split_first()?;
    let operation = FftBenchmarkOperation::ALL.get(code as usize)?;
    guard::mark(operation.name());
    Some(encode(id, &operation.compute(operands.try_into().ok()?)))
}

pub fn serve() -> BenchmarkProgramResult {
    operations::fill_tables();
    let (socket, mut buffer) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT))?, [0; MAX_MESSAGE_BYTES]);
    let corrupt_if_enabled = |message: &mut [u8], switch| Path::new(switch).exists().then(|| guard::flip(message));
    println!("ready");
    loop {
        let (length, sender) = socket.recv_from(&mut buffer)?;
        corrupt_if_enabled(&mut buffer[..length], CORRUPT_REQUESTS);
        if let Some(mut reply) = handle_request(&buffer[..length]) {
            corrupt_if_enabled(&mut reply, CORRUPT_REPLIES);
            // A reply that cannot be sent counts as one more lost datagram.
            let _ = socket.send_to(&reply, sender);
        }
    }
}
