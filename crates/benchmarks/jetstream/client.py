"""A client of the queue check for NATS JetStream. Each queue is a subject of one stream, with a durable consumer."""

import json
import os
import socket
import sys
import uuid

STREAM = "faultload"
# How long the client waits for a reply. It is under the workload's timeout, so that the client can say what it knows.
TIMEOUT_S = 0.4
REDELIVERY_NS = 2 * 10**9


class NotDone(Exception):
    """The request is known to have had no effect."""


class Connection:
    """A connection in the NATS protocol, on which one request at a time is under way."""

    def __init__(self, host: str) -> None:
        self.socket = socket.create_connection((host, 4222), TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")
        self.inbox = f"_INBOX.{uuid.uuid4().hex}"
        options = json.dumps({"verbose": False, "headers": True, "no_responders": True})
        self.socket.sendall(f"CONNECT {options}\r\nSUB {self.inbox} 1\r\n".encode())

    def publish(self, subject: str, body: str, reply: str = "") -> None:
        self.socket.sendall(f"PUB {subject} {reply} {len(body)}\r\n{body}\r\n".encode())

    def request(self, subject: str, body: str) -> tuple[str | None, str, str]:
        """Returns the reply's status if it has one, its body, and the subject on which it can be acknowledged."""
        self.publish(subject, body, self.inbox)
        while line := self.reader.readline():
            verb, *words = line.decode().split()
            if verb == "PING":
                self.socket.sendall(b"PONG\r\n")
            elif verb in ("MSG", "HMSG"):
                payload = self.reader.read(int(words[-1]) + 2)[:-2].decode()
                return (payload.split()[1], "", "") if verb == "HMSG" else (None, payload, words[2])
        raise ConnectionError("the server closed the connection")

    def call(self, subject: str, body: str) -> None:
        """Makes a request whose reply is JSON."""
        status, reply, _ = self.request(subject, body)
        if status == "503":
            raise NotDone("no responders")
        answer = json.loads(reply)
        if "error" in answer:
            raise RuntimeError(answer["error"]["description"])


def create(connection: Connection, queues: int) -> None:
    """Creates the stream and its consumers, unless they are there."""
    stream = {"name": STREAM, "subjects": ["queue.*"], "num_replicas": 3, "storage": "file"}
    connection.call(f"$JS.API.STREAM.CREATE.{STREAM}", json.dumps(stream))
    for key in range(queues):
        config = {"durable_name": f"q{key}", "filter_subject": f"queue.{key}", "ack_policy": "explicit"}
        consumer = {"stream_name": STREAM, "config": {**config, "ack_wait": REDELIVERY_NS}}
        connection.call(f"$JS.API.CONSUMER.DURABLE.CREATE.{STREAM}.q{key}", json.dumps(consumer))


def dequeue(connection: Connection, key: int) -> list[int]:
    """Takes one message. It is acknowledged only once it is in hand, so after an error the broker still has it."""
    try:
        status, body, receipt = connection.request(f"$JS.API.CONSUMER.MSG.NEXT.{STREAM}.q{key}", '{"no_wait": true}')
    except OSError as error:
        raise NotDone(error) from error
    if status in ("404", "408"):
        return []
    if status:
        raise NotDone(f"status {status}")
    connection.publish(receipt, "+ACK")
    return [int(body)]


def connect() -> Connection:
    try:
        return Connection(os.environ["TARGET_IP"])
    except OSError as error:
        raise NotDone(error) from error


def serve() -> None:
    connection: Connection | None = None
    reply: dict[str, object]
    for line in sys.stdin:
        request = json.loads(line)
        try:
            connection = connection or connect()
            if request["f"] == "enqueue":
                connection.call(f"queue.{request['key']}", str(request["value"]))
                reply = {"type": "ok"}
            else:
                reply = {"type": "ok", "value": dequeue(connection, request["key"])}
        except (NotDone, OSError, RuntimeError, ValueError) as error:
            # A reply that is still to come must not be taken for that of the next request.
            connection = None
            reply = {"type": "fail" if isinstance(error, NotDone) else "info", "error": str(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["create"]:
        create(Connection("nats"), int(sys.argv[2]))
    else:
        serve()
