//! As much of the client protocol of MariaDB and MySQL as plain statements need, for a user without a password.

use super::stream::{BufferedTcpStream, malformed_response};
use std::io;
use std::net::SocketAddr;

/// The rows, with NULL as an empty text, or an error after which the statement is known not to have happened.
pub type SqlQueryResult = Result<Vec<Vec<String>>, String>;

/// With a database, version 4.1, transactions, and a counted password.
const CAPABILITIES: u32 = 0x8 | 0x200 | 0x2000 | 0x8000 | 0x1;
const COM_QUERY: u8 = 3;
const UTF8: u8 = 33;
/// The server is shutting down, has killed the query or the connection, or failed in a commit.
const INDETERMINATE_ERRORS: [u16; 4] = [1053, 1317, 1927, 1180];

async fn send(stream: &mut BufferedTcpStream, sequence: u8, parts: &[&[u8]]) -> io::Result<()> {
    let body = parts.concat();
    stream.send(&[&(body.len() as u32 | u32::from(sequence) << 24).to_le_bytes()[..], &body].concat()).await
}

/// The outer error is one of the connection.
async fn receive(stream: &mut BufferedTcpStream) -> io::Result<Result<Vec<u8>, String>> {
    let &[low, middle, high, _] = stream.read_exact(4).await? else { return Err(malformed_response("MySQL's")) };
    match stream.read_exact(u32::from_le_bytes([low, middle, high, 0]) as usize).await? {
        [0xff, low, high, rest @ ..] => {
            let text = String::from_utf8_lossy(rest.strip_prefix(b"#").and_then(|rest| rest.get(5..)).unwrap_or(rest));
            if INDETERMINATE_ERRORS.contains(&u16::from_le_bytes([*low, *high])) {
                Err(io::Error::other(text))
            } else {
                Ok(Err(text.into()))
            }
        }
        packet => Ok(Ok(packet.into())),
    }
}

pub async fn connect(address: SocketAddr, user: &str, database: &str) -> io::Result<BufferedTcpStream> {
    let mut stream = BufferedTcpStream::connect(address).await?;
    receive(&mut stream).await?.map_err(io::Error::other)?;
    let start = [CAPABILITIES.to_le_bytes(), (1u32 << 24).to_le_bytes()].concat();
    send(&mut stream, 1, &[&start, &[UTF8], &[0; 23], user.as_bytes(), &[0, 0], database.as_bytes(), &[0]]).await?;
    match receive(&mut stream).await?.map_err(io::Error::other)?.first() {
        Some(0) => Ok(stream),
        _ => Err(io::Error::other(format!("the server wants a password from {user}"))),
    }
}

/// Each is preceded by its length, in one byte or in as many more as that says.
fn parse_row(mut row: &[u8]) -> Option<Vec<String>> {
    let mut cells = Vec::new();
    while let Some((&first, rest)) = row.split_first() {
        let (digits, rest) = rest.split_at_checked([0, 2, 3, 8][usize::from(first.clamp(251, 254) - 251)])?;
        let long = digits.iter().rev().fold(0, |length, &digit| length << 8 | usize::from(digit));
        let (cell, rest) = rest.split_at_checked(if first < 251 { first.into() } else { long })?;
        cells.push(String::from_utf8_lossy(cell).into());
        row = rest;
    }
    Some(cells)
}

pub async fn query(stream: &mut BufferedTcpStream, sql: &str) -> io::Result<SqlQueryResult> {
    send(stream, 0, &[&[COM_QUERY], sql.as_bytes()]).await?;
    // An end mark follows the columns, and another the rows.
    let (mut rows, mut marks, mut is_first) = (Vec::new(), 0, true);
    while marks < 2 {
        match receive(stream).await? {
            Err(error) => return Ok(Err(error)),
            Ok(packet) if std::mem::take(&mut is_first) && packet.first() == Some(&0) => break,
            Ok(packet) if packet.first() == Some(&0xfe) && packet.len() < 9 => marks += 1,
            Ok(packet) if marks == 1 => rows.push(parse_row(&packet).ok_or_else(|| malformed_response("MySQL's"))?),
            Ok(_) => {}
        }
    }
    Ok(Ok(rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_short_null_and_long_cells() {
        let row = [&[2, b'h', b'i', 251, 252, 44, 1][..], &[b'x'; 300]].concat();
        assert_eq!(parse_row(&row), Some(vec!["hi".into(), String::new(), "x".repeat(300)]));
        assert_eq!(parse_row(&row[..9]), None);
    }
}
