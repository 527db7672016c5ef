//! FIMA's test applications: vector and matrix operations and an FFT, served by replicas behind a voter, which is
//! triple modular redundancy (TMR).
//!
//! A message is one datagram: the request's ID, followed by little-endian doubles. In a request, the first double
//! selects the operation.

pub mod client;
mod operations;
pub mod replica;
pub mod voter;

const PORT: u16 = 7300;
const MAX_MESSAGE_BYTES: usize = 1400;

fn encode(id: u64, numbers: &[f64]) -> Vec<u8> {
    id.to_le_bytes().into_iter().chain(numbers.iter().flat_map(|number| number.to_le_bytes())).collect()
}

fn split_message(message: &[u8]) -> Option<(u64, &[u8])> {
    message.split_first_chunk().map(|(id, body)| (u64::from_le_bytes(*id), body))
}

fn decode_numbers(body: &[u8]) -> Vec<f64> {
    body.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect()
}
