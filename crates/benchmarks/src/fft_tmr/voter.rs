//! The voter, which passes each request to every replica, and answers as soon as a majority of them agree bit for bit.

use super::{MAX_MESSAGE_BYTES, PORT, split_message};
use crate::arguments::BenchmarkProgramResult;
use guard::Handling;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};

/// The most requests that can await their votes. Beyond it, the oldest is given up.
const MAX_PENDING_REQUESTS: usize = 1024;

/// A client's request for which the voter is collecting the replicas' answers.
struct PendingMajorityVote {
    client: SocketAddr,
    client_request_id: u64,
    votes: Vec<Option<Vec<u8>>>,
}

impl PendingMajorityVote {
    /// Records a replica's answer, and returns whether it is the one that completes a majority. Only a replica's first
    /// answer counts.
    fn record_vote(&mut self, replica: usize, body: &[u8]) -> bool {
        let is_first = self.votes[replica].is_none();
        self.votes[replica].get_or_insert_with(|| body.into());
        is_first && self.votes.iter().flatten().filter(|vote| *vote == body).count() == self.votes.len() / 2 + 1
    }
}

pub fn serve(count: usize) -> BenchmarkProgramResult {
    guard::set_handling(Handling::FlushAndGoOn);
    let find = |number| {
        let found = (format!("replica-{number}"), PORT).to_socket_addrs().ok().and_then(|mut all| all.next());
        found.ok_or(format!("there is no node replica-{number}"))
    };
    let replicas = (1..=count).map(find).collect::<Result<Vec<_>, _>>()?;
    let (socket, mut buffer) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT))?, [0; MAX_MESSAGE_BYTES]);
    // A message that cannot be sent counts as one more lost datagram.
    let send = |id: u64, body: &[u8], to| drop(socket.send_to(&[&id.to_le_bytes(), body].concat(), to));
    let (mut pending, mut last_id) = (BTreeMap::new(), 0);
    println!("ready");
    loop {
        let (length, sender) = socket.recv_from(&mut buffer)?;
        let Some((id, body)) = split_message(&buffer[..length]) else { continue };
        let Some(replica) = replicas.iter().position(|replica| replica.ip() == sender.ip()) else {
            last_id += 1;
            pending.insert(
                last_id,
                PendingMajorityVote { client: sender, client_request_id: id, votes: vec![None; count] },
            );
            replicas.iter().for_each(|&replica| send(last_id, body, replica));
            if pending.len() > MAX_PENDING_REQUESTS {
                pending.pop_first();
            }
            continue;
        };
        let Some(ballot) = pending.get_mut(&id) else { continue };
        if ballot.record_vote(replica, body) {
            send(ballot.client_request_id, body, ballot.client);
        }
        if ballot.votes.iter().all(Option::is_some) {
            if let [first, second, third] = &ballot.votes[..] {
                // The client already has its answer, if there was a majority. This call only reports which replica
                // disagreed.
                let _ = guard::vote("a result", [first, second, third]);
            }
            pending.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_replica_cannot_make_a_majority_and_a_majority_is_told_once() {
        let mut ballot =
            PendingMajorityVote { client: (Ipv4Addr::LOCALHOST, 1).into(), client_request_id: 0, votes: vec![None; 3] };
        let votes = [(0, b"x"), (0, b"x"), (0, b"y"), (1, b"y"), (2, b"y"), (2, b"y")];
        assert_eq!(
            votes.map(|(replica, body)| ballot.record_vote(replica, body)),
            [false, false, false, false, true, false]
        );
    }
}
