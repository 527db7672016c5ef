"""A small durable store with one planted bug, which $BUG names.

It speaks enough of Redis's protocol for the `redis` workload, and serves a page over HTTP. If $PEERS names other
nodes, it copies each member of its set to them before it acknowledges it. Every bug is driven by a count of requests
or by a file, and never by the time.
"""

import json
import os
import socket
import socketserver
import threading
import time

BUG = os.environ["BUG"]
PEERS = [peer for peer in os.environ.get("PEERS", "").split() if peer != os.environ["NODE"]]
HAS_RESTARTED = os.path.exists("journal")
REFUSAL = b"-READONLY You can't write against a read only replica.\r\n"
OK = b"+OK\r\n"

lock = threading.Lock()
members, registers, overwritten, counts = [], {}, {}, {}


def is_every(period, event):
    counts[event] = counts.get(event, 0) + 1
    return counts[event] % period == 0


def has_bug_since_fault(name):
    return BUG == name and os.path.exists("faulted")


def apply(key, value):
    if key is None:
        members.append(value)
    else:
        overwritten[key] = registers.get(key)
        registers[key] = value


def commit(key, value):
    with open("journal", "a") as journal:
        journal.write(json.dumps([key, value]) + "\n")
    apply(key, value)


def bulk(text):
    return b"$-1\r\n" if text is None else b"$%d\r\n%s\r\n" % (len(text), text.encode())


def write(key, value):
    is_hit = is_every(3, "write")
    if BUG == "refuses-everything" or (BUG == "read-only-after-restart" and HAS_RESTARTED):
        return REFUSAL
    if not (BUG == "loses" and is_hit):
        commit(key, value)
    if BUG == "duplicates" and is_hit:
        commit(key, value)
    return REFUSAL if BUG == "applies-failed-writes" and is_hit else OK


def read(key):
    wrong = {"stale": overwritten.get(key), "garbage": "#!?", "invents": "999999"}
    return bulk(wrong[BUG] if BUG in wrong and is_every(3, "read") else registers.get(key))


def read_set():
    if has_bug_since_fault("unreadable"):
        return b"-ERR the index is damaged\r\n"
    shown = members + {"invents": ["999999"], "garbage": ["#!?"]}.get(BUG, [])
    # This is no bug: the members only take a few reads to show.
    if BUG == "lags" and not is_every(4, "read set"):
        shown = shown[:3]
    return b"*%d\r\n" % len(shown) + b"".join(map(bulk, shown))


def answer(command, *arguments):
    with lock:
        if command == "SET":
            return write(*arguments)
        if command == "GET":
            return read(*arguments)
        if command == "SMEMBERS":
            return read_set()
        if command == "COPY":
            commit(None, *arguments)
        if command != "SADD":
            return OK
        reply = write(None, arguments[1])
        is_copied = not (BUG == "skips-replication" and is_every(3, "copy"))
    for peer in PEERS if is_copied else []:
        with socket.create_connection((peer, 6379)) as connection:
            connection.sendall(b"*2\r\n" + bulk("COPY") + bulk(arguments[1]))
            connection.recv(16)
    return reply


class RedisHandler(socketserver.StreamRequestHandler):
    def handle(self):
        while header := self.rfile.readline():
            if BUG == "deaf-after-restart" and HAS_RESTARTED:
                return
            lines = [self.rfile.readline().decode().strip() for _ in range(2 * int(header[1:]))]
            self.wfile.write(answer(*lines[1::2]))


class HttpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        while request := self.rfile.readline():
            while self.rfile.readline().strip():
                pass
            price = 0 if has_bug_since_fault("wrong-price") else 42
            if BUG == "dearer-after-restart" and HAS_RESTARTED:
                price += 1
            body = b"" if has_bug_since_fault("empty-page") else json.dumps({"price": price, "at": time.time()}).encode()
            status = 500 if has_bug_since_fault("one-page-down") and b"/cart" in request else 200
            self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128


if HAS_RESTARTED and BUG != "restarts-empty":
    with open("journal") as journal:
        for line in journal:
            apply(*json.loads(line))
open("journal", "a").close()
threading.Thread(target=Server(("", 8080), HttpHandler).serve_forever, daemon=True).start()
Server(("", 6379), RedisHandler).serve_forever()
