//! The workload's client. It computes each expected answer itself, on a host into which no faults are injected.

use super::operations::{FftBenchmarkOperation, OPERANDS};
use super::{MAX_MESSAGE_BYTES, PORT, decode_numbers, encode, split_message};
use crate::arguments::BenchmarkProgramResult;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
/// The largest error that a correct result may have. It is far above rounding, for operands between -1 and 1.
const TOLERANCE: f64 = 1e-9;

fn request_for(id: u64) -> (FftBenchmarkOperation, [f64; OPERANDS]) {
    let operands = std::array::from_fn(|index| ((id as usize % 1000 + 1) as f64 * (index * index + 1) as f64).sin());
    (FftBenchmarkOperation::ALL[id as usize % FftBenchmarkOperation::ALL.len()], operands)
}

fn is_correct(answer: &[f64], expected: &[f64]) -> bool {
    answer.len() == expected.len()
        && answer.iter().zip(expected).all(|(found, right)| (found - right).abs() <= TOLERANCE)
}

fn request_and_verify(socket: &UdpSocket, id: u64) -> io::Result<bool> {
    let ((operation, operands), mut buffer) = (request_for(id), [0; MAX_MESSAGE_BYTES]);
    socket.send(&encode(id, &[&[f64::from(operation as u8)], &operands[..]].concat()))?;
    loop {
        let length = socket.recv(&mut buffer)?;
        // A reply with another ID is a late answer to an earlier request.
        if let Some((_, body)) = split_message(&buffer[..length]).filter(|(answered, _)| *answered == id) {
            return Ok(is_correct(&decode_numbers(body), &operation.expected(&operands)));
        }
    }
}

/// Makes one request for each line on stdin, and prints its outcome as a JSON line for the `command` workload.
pub fn serve() -> BenchmarkProgramResult {
    let voter = std::env::var("TARGET_IP").map_err(|_| "TARGET_IP is not set; this is the command of a workload")?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect((voter, PORT)).and_then(|()| socket.set_read_timeout(Some(REPLY_TIMEOUT)))?;
    // The content of a line does not matter.
    for (id, line) in (0..).zip(io::stdin().lines()) {
        match line.and_then(|_| request_and_verify(&socket, id)) {
            Ok(true) => println!(r#"{{"type": "ok"}}"#),
            Ok(false) => println!(r#"{{"type": "wrong", "error": "a wrong result of {}"}}"#, request_for(id).0.name()),
            Err(_) => println!(r#"{{"type": "info", "error": "no answer"}}"#),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_gives_what_its_definition_does_and_nothing_else_passes() {
        super::super::operations::fill_tables();
        for (operation, operands) in (0..50).map(request_for) {
            let (answer, expected) = (operation.compute(&operands), operation.expected(&operands));
            assert!(is_correct(&answer, &expected), "{operation:?}");
            for first in [&[][..], &[f64::NAN], &[answer[0] + 1e-6]] {
                assert!(!is_correct(&[first, &answer[1..]].concat(), &expected));
            }
        }
    }
}
