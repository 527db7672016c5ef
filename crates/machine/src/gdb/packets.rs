//! The framing of GDB's remote protocol: `$DATA#CHECKSUM`, with escapes and run-length encoding.

use anyhow::{Context, Result, ensure};

/// The number that is added to a repeat count to make it a printable character.
const RUN_LENGTH_OFFSET: u8 = 29;
/// The bits that are inverted in a byte that follows the escape character.
const ESCAPE_MASK: u8 = 0x20;

fn checksum(data: &[u8]) -> u8 {
    data.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
}

/// Frames a request as a packet. It does not escape anything, since no request of this client needs that.
pub fn frame(data: &str) -> String {
    format!("${data}#{:02x}", checksum(data.as_bytes()))
}

pub fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}

/// Removes the first complete packet, and the acknowledgements before it, from the received bytes. Returns its decoded
/// content, or `None` if no packet is complete yet.
pub fn take_packet(received: &mut Vec<u8>) -> Result<Option<String>> {
    let Some(start) = received.iter().position(|&byte| byte == b'$') else { return Ok(None) };
    let end = received[start..].iter().position(|&byte| byte == b'#').map(|length| start + length);
    let Some(end) = end.filter(|end| end + 3 <= received.len()) else { return Ok(None) };
    let packet: Vec<_> = received.drain(..end + 3).collect();
    let data = &packet[start + 1..end];
    let sent_checksum = from_hex(&String::from_utf8_lossy(&packet[end + 1..]));
    ensure!(sent_checksum == Some(vec![checksum(data)]), "a packet from the debug server has a wrong checksum");
    let mut plain = Vec::new();
    let mut bytes = data.iter().copied();
    while let Some(byte) = bytes.next() {
        let mut next = || bytes.next().context("a packet from the debug server is cut short");
        match byte {
            b'}' => plain.push(next()? ^ ESCAPE_MASK),
            b'*' => {
                let last = plain.last().copied().unwrap_or_default();
                plain.extend(std::iter::repeat_n(last, next()?.saturating_sub(RUN_LENGTH_OFFSET).into()));
            }
            _ => plain.push(byte),
        }
    }
    Ok(Some(String::from_utf8_lossy(&plain).into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn run_lengths_and_escapes_are_undone_and_a_wrong_sum_is_an_error() {
        assert_eq!(take_packet(&mut format!("+{}", frame("0* }\x03")).into()).unwrap().unwrap(), "0000#");
        assert!(take_packet(&mut b"$OK#00".into()).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn packets_come_out_whole_however_their_bytes_arrive(sent in prop::collection::vec("[a-zA-Z0-9:;+-]{0,20}", 0..5), size in 1usize..9) {
            let stream: String = sent.iter().map(|data| format!("+{}", frame(data))).collect();
            let (mut received, mut taken) = (Vec::new(), Vec::new());
            for piece in stream.as_bytes().chunks(size) {
                received.extend(piece);
                taken.extend(std::iter::from_fn(|| take_packet(&mut received).unwrap()));
            }
            prop_assert_eq!(taken, sent);
        }
    }
}
