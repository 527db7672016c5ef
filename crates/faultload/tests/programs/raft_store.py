"""A replicated set on Raft, with planted bugs for a search to find. It is correct unless $BUG names one of these:

late-sync             It syncs its log only once a second.
lonely-leader         A leader that hears from no follower commits by itself.
torn-tail             It cannot start if the last record of its log is torn.
late-snapshot-sync    It syncs a snapshot only after renaming it.
recovery-in-place     Recovery rewrites the log in place, so a second crash must not come during it.
install-order         A follower that has fallen behind saves its new log before the leader's snapshot.
forgotten-truncation  A deposed leader's overwritten entries come back when it restarts.
repair-in-place       The repair after an interrupted install is not atomic. This takes three faults in order.

Clients speak Redis's protocol, and the nodes store-1 to store-3 exchange JSON in datagrams.
"""

import contextlib
import json
import os
import random
import select
import socket
import time
import zlib
from typing import Any

BUG = os.environ.get("BUG", "")
ME = os.environ["NODE"]
PEERS = {name: (socket.gethostbyname(name), 7000) for name in ("store-1", "store-2", "store-3") if name != ME}
HEARTBEAT_S = 0.08
ELECTION_TIMEOUT_S = 0.4
ENTRIES_PER_SNAPSHOT = 40

Message = dict[str, Any]


def say(text: str) -> None:
    print(text, flush=True)


def encode(record: Any) -> bytes:
    text = json.dumps(record).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def read_records(path: str) -> list[Any]:
    """Returns the records of a file, up to the first that a power loss has torn."""
    records = []
    with open(path, "rb") as file:
        for line in file:
            if not line.endswith(b"\n") or line[:9] != b"%08x " % zlib.crc32(line[9:-1]):
                if BUG == "torn-tail":
                    raise ValueError(f"{path} is corrupt")
                break
            records.append(json.loads(line[9:]))
    return records


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def replace_file(path: str, records: list[Any], is_in_place: bool = False) -> None:
    is_synced_late = BUG == "late-snapshot-sync" and path == "snapshot"
    draft = path if is_in_place else f"{path}.tmp"
    with open(draft, "wb") as file:
        file.write(b"".join(map(encode, records)))
    if not is_synced_late:
        sync_path(draft)
    os.rename(draft, path)
    sync_path(".")
    if is_synced_late:
        sync_path(path)


class Storage:
    """The state that survives a crash. Any error of the disk ends the process."""

    def __init__(self) -> None:
        self.term, self.vote = 0, ""
        # The snapshot holds the entries up to `base`, and each later entry is its term and its member.
        self.base, self.base_term = 0, 0
        self.snapshot: list[str] = []
        self.entries: list[list[Any]] = []
        self.synced_at = 0.0
        self.descriptor = -1
        if "log" in os.listdir():
            self.recover()
        # After a failed sync, what can be read need not be on the disk.
        self.save_snapshot()
        self.save_log(is_in_place=BUG == "recovery-in-place")

    def recover(self) -> None:
        say("recovering from the log")
        if "installing" in os.listdir():
            [attempts] = read_records("installing")
            say("repairing an interrupted install")
            replace_file("installing", [attempts + 1], is_in_place=BUG == "repair-in-place")
            os.remove("installing")
        [[snapshot_base, snapshot_term, self.snapshot]] = read_records("snapshot")
        [self.base, self.base_term], *records = read_records("log")
        if self.base > snapshot_base:
            raise ValueError("entries are missing between the snapshot and the log")
        for kind, *fields in records:
            if kind == "vote":
                self.term, self.vote = fields
            elif BUG != "forgotten-truncation" or fields[0] > self.last:
                self.entries[fields[0] - self.base - 1 :] = [fields[1:]]
            else:
                self.entries[fields[0] - self.base - 1][0] = fields[1]
        if snapshot_base > self.base:
            self.drop_entries_to(snapshot_base, snapshot_term)

    @property
    def last(self) -> int:
        return self.base + len(self.entries)

    def term_at(self, index: int) -> int:
        return int(self.entries[index - self.base - 1][0]) if index > self.base else self.base_term

    def members_to(self, index: int) -> list[str]:
        return self.snapshot + [member for _, member in self.entries[: index - self.base] if member]

    def drop_entries_to(self, index: int, term: int) -> None:
        has_entry = index <= self.last and self.term_at(index) == term
        self.entries = self.entries[index - self.base :] if has_entry else []
        self.base, self.base_term = index, term

    def save_snapshot(self) -> None:
        replace_file("snapshot", [[self.base, self.base_term, self.snapshot]])

    def save_log(self, is_in_place: bool = False) -> None:
        entries = [["entry", index, *entry] for index, entry in enumerate(self.entries, self.base + 1)]
        replace_file("log", [[self.base, self.base_term], ["vote", self.term, self.vote], *entries], is_in_place)
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = os.open("log", os.O_WRONLY | os.O_APPEND)

    def append(self, records: list[Any]) -> None:
        data = b"".join(map(encode, records))
        while data:
            data = data[os.write(self.descriptor, data) :]
        if BUG != "late-sync" or time.monotonic() > self.synced_at + 1:
            os.fdatasync(self.descriptor)
            self.synced_at = time.monotonic()

    def set_vote(self, term: int, vote: str) -> None:
        self.term, self.vote = term, vote
        self.append([["vote", term, vote]])

    def put_entries(self, first: int, entries: list[list[Any]]) -> None:
        self.entries[first - self.base - 1 :] = entries
        self.append([["entry", index, *entry] for index, entry in enumerate(entries, first)])

    def compact(self, index: int) -> None:
        say("compacting the log")
        self.snapshot = self.members_to(index)
        self.drop_entries_to(index, self.term_at(index))
        self.save_snapshot()
        self.save_log()

    def install(self, index: int, term: int, members: list[str]) -> None:
        say("installing a snapshot from the leader")
        replace_file("installing", [0])
        self.snapshot = members
        self.drop_entries_to(index, term)
        if BUG == "install-order":
            self.save_log()
        self.save_snapshot()
        self.save_log()
        os.remove("installing")


class Node:
    def __init__(self) -> None:
        self.disk = Storage()
        self.link = socket.socket(type=socket.SOCK_DGRAM)
        self.link.bind(("", 7000))
        self.is_leader = False
        self.votes: set[str] = set()
        self.commit = self.disk.base
        self.next: dict[str, int] = {}
        self.matched: dict[str, int] = {}
        self.heard_at = 0.0
        # The client that waits for each entry of this leader.
        self.waiting: dict[int, socket.socket] = {}
        self.deadline = 0.0
        self.postpone_election()

    def postpone_election(self) -> None:
        self.deadline = time.monotonic() + ELECTION_TIMEOUT_S * (1 + random.random())

    def send(self, peer: str, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            self.link.sendto(json.dumps({"kind": kind, "from": ME, "term": self.disk.term, **fields}).encode(), PEERS[peer])

    def on_deadline(self) -> None:
        disk = self.disk
        if self.is_leader:
            if BUG == "lonely-leader" and time.monotonic() > self.heard_at + ELECTION_TIMEOUT_S:
                self.advance_commit(disk.last)
            return self.replicate()
        disk.set_vote(disk.term + 1, ME)
        say(f"standing for election in term {disk.term}")
        self.votes = {ME}
        self.postpone_election()
        for peer in PEERS:
            self.send(peer, "ask", position=[disk.term_at(disk.last), disk.last])

    def replicate(self) -> None:
        disk = self.disk
        self.deadline = time.monotonic() + HEARTBEAT_S
        for peer, first in self.next.items():
            if first <= disk.base:
                self.send(peer, "install", index=disk.base, index_term=disk.base_term, members=disk.snapshot)
            else:
                entries = disk.entries[first - disk.base - 1 :][:50]
                self.send(peer, "append", first=first, previous=disk.term_at(first - 1), entries=entries, commit=self.commit)

    def advance_commit(self, index: int) -> None:
        self.commit = max(self.commit, index)
        for done in [waited for waited in self.waiting if waited <= self.commit]:
            reply(self.waiting.pop(done), b":1\r\n")
        # Some entries are kept, so that a follower which is only a little behind needs no snapshot.
        if self.commit - self.disk.base > ENTRIES_PER_SNAPSHOT + 10:
            self.disk.compact(self.commit - 10)

    def on_message(self, message: Message) -> None:
        disk, peer, kind = self.disk, message["from"], message["kind"]
        if message["term"] > disk.term:
            disk.set_vote(message["term"], "")
            self.votes = set()
            if self.is_leader:
                say("stepping down")
                self.is_leader, self.waiting = False, {}
                self.postpone_election()
        if message["term"] < disk.term:
            self.send(peer, "stale")
        elif kind == "ask" and disk.vote in ("", peer) and message["position"] >= [disk.term_at(disk.last), disk.last]:
            disk.set_vote(disk.term, peer)
            self.postpone_election()
            self.send(peer, "vote")
        elif kind == "vote" and self.votes and not self.is_leader:
            say(f"became leader in term {disk.term}")
            self.is_leader, self.heard_at = True, time.monotonic()
            self.next, self.matched = dict.fromkeys(PEERS, disk.last + 1), dict.fromkeys(PEERS, 0)
            self.propose("")
        elif kind in ("append", "install"):
            self.votes = set()
            self.follow(peer, message)
            self.postpone_election()
        elif kind == "has" and self.is_leader:
            self.heard_at = time.monotonic()
            self.matched[peer] = max(self.matched[peer], message["index"])
            self.next[peer] = self.matched[peer] + 1
            if self.matched[peer] > self.commit and disk.term_at(self.matched[peer]) == disk.term:
                self.advance_commit(self.matched[peer])
        elif kind == "lacks" and self.is_leader:
            self.next[peer] = min(self.next[peer], message["commit"] + 1)

    def follow(self, leader: str, message: Message) -> None:
        disk = self.disk
        if message["kind"] == "install":
            if message["index"] > self.commit:
                disk.install(message["index"], message["index_term"], message["members"])
                self.commit = message["index"]
            return self.send(leader, "has", index=self.commit)
        first, entries = message["first"], message["entries"]
        if first <= disk.base:
            return self.send(leader, "has", index=self.commit)
        if first - 1 > disk.last or disk.term_at(first - 1) != message["previous"]:
            return self.send(leader, "lacks", commit=self.commit)
        for index, (term, _) in enumerate(entries, first):
            if index > disk.last or disk.term_at(index) != term:
                if index <= disk.last:
                    say("overwriting entries of a deposed leader")
                disk.put_entries(index, entries[index - first :])
                break
        last = first + len(entries) - 1
        self.send(leader, "has", index=last)
        self.advance_commit(min(message["commit"], last))

    def propose(self, member: str) -> None:
        self.disk.put_entries(self.disk.last + 1, [[self.disk.term, member]])
        self.replicate()

    def on_command(self, client: socket.socket, words: list[str]) -> None:
        if words[0] == "SMEMBERS":
            members = self.disk.members_to(self.commit)
            reply(client, b"*%d\r\n" % len(members) + "".join(f"${len(one)}\r\n{one}\r\n" for one in members).encode())
        elif words[0] != "SADD":
            reply(client, b":0\r\n")
        elif self.is_leader:
            self.waiting[self.disk.last + 1] = client
            self.propose(words[2])
        else:
            reply(client, b"-READONLY this node is not the leader\r\n")


def reply(client: socket.socket, data: bytes) -> None:
    try:
        client.sendall(data)
    except OSError:
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


def serve() -> None:
    node = Node()
    listener = socket.create_server(("", 6379))
    unread: dict[socket.socket, bytes] = {}
    say("ready")
    while True:
        for ready in select.select([node.link, listener, *unread], [], [], max(0, node.deadline - time.monotonic()))[0]:
            if ready is node.link:
                node.on_message(json.loads(node.link.recv(65536)))
            elif ready is listener:
                unread[listener.accept()[0]] = b""
            else:
                data = b""
                with contextlib.suppress(OSError):
                    data = ready.recv(4096)
                lines = (unread.pop(ready) + data).split(b"\r\n")
                if not data:
                    ready.close()
                elif len(lines) > 1 and len(lines) > 1 + 2 * int(lines[0][1:]):
                    unread[ready] = b""
                    node.on_command(ready, [word.decode() for word in lines[2::2]])
                else:
                    unread[ready] = b"\r\n".join(lines)
        if time.monotonic() >= node.deadline:
            node.on_deadline()


serve()
