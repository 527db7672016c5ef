//! A client of RESP, the protocol of Redis.

use crate::stream::{BufferedTcpStream, malformed_response};
use std::io;

/// The strings and numbers of a Redis reply, with nested arrays flattened and null as `None`, or the text of an error.
pub type RedisReply = Result<Vec<Option<String>>, String>;

/// Whether an error is one with which Redis refuses a command before running it. A plain `ERR` promises nothing, as
/// proxies also use it for a timeout or a lost connection.
pub fn is_refusal(error: &str) -> bool {
    #[rustfmt::skip]
    const CODES: &[&str] = &[
        "ASK", "BUSY", "CLUSTERDOWN", "CROSSSLOT", "DENIED", "LOADING", "MASTERDOWN", "MISCONF", "MOVED", "NOAUTH",
        "NOPERM", "NOREPLICAS", "OOM", "READONLY", "TRYAGAIN", "WRONGPASS", "WRONGTYPE",
    ];
    const MESSAGES: &[&str] = &["ERR unknown command", "ERR max number of clients"];
    error.split(' ').next().is_some_and(|code| CODES.contains(&code))
        || MESSAGES.iter().any(|message| error.starts_with(message))
}

/// Sends one command and reads its reply.
pub async fn call(stream: &mut BufferedTcpStream, words: &[&str]) -> io::Result<RedisReply> {
    let encoded: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    stream.send(format!("*{}\r\n{encoded}", words.len()).as_bytes()).await?;
    let mut items = Vec::new();
    let mut remaining = 1usize;
    while remaining > 0 {
        let line = String::from_utf8_lossy(stream.read_line().await?).into_owned();
        let (marker, rest) = line.split_at_checked(1).ok_or_else(|| malformed_response("RESP"))?;
        remaining -= 1;
        match (marker, rest.parse::<u32>().map(|number| number as usize)) {
            ("-", _) => return Ok(Err(rest.into())),
            ("+" | ":", _) => items.push(Some(rest.into())),
            ("$" | "*", _) if rest == "-1" => items.push(None),
            ("$", Ok(length)) => {
                let with_line_end = stream.read_exact(length + 2).await?;
                items.push(Some(String::from_utf8_lossy(&with_line_end[..length]).into()));
            }
            ("*", Ok(count)) => remaining += count,
            _ => return Err(malformed_response("RESP")),
        }
    }
    Ok(Ok(items))
}
