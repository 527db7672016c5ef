"""Calls etcd over one gRPC channel. An argument is put:KEY:SIZE, get:KEY or watch:KEY; calls joined by + overlap."""

import os
import sys

import grpc


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    return varint(number << 3 | 2) + varint(len(value)) + value


def fields(message):
    rest, found = iter(message), {}

    def number():
        byte = next(rest)
        return byte if byte < 128 else byte & 127 | number() << 7

    for tag in rest:
        value = number()
        found[tag >> 3] = bytes(next(rest) for _ in range(value)) if tag & 7 == 2 else value
    return found


def begin(verb, key, size=0):
    """Gives a function that waits for the result."""
    key = field(1, key.encode())
    if verb == "watch":
        replies = channel.stream_stream("/etcdserverpb.Watch/Watch")(iter([field(1, key)]), timeout=60)
        return lambda: next(replies) and "watching"
    if verb == "get":
        call = channel.unary_unary("/etcdserverpb.KV/Range").future(key, timeout=60)
        return lambda: f"version {fields(fields(call.result()).get(2, b'')).get(4, 0)}"
    # A call that is to get no answer need not wait long for it.
    timeout = 3 if verb == "unanswered-put" else 60
    call = channel.unary_unary("/etcdserverpb.KV/Put").future(key + field(2, b"v" * int(size)), timeout=timeout)
    return lambda: call.result() and "ok"


if authority := os.environ.get("AUTHORITY"):
    with open(authority, "rb") as file:
        channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials(file.read()))
else:
    channel = grpc.insecure_channel(sys.argv[1])
grpc.channel_ready_future(channel).result()
for argument in sys.argv[2:]:
    for result in [begin(*call.split(":")) for call in argument.split("+")]:
        try:
            print(result())
        except grpc.RpcError as error:
            print(f"{error.code().name}: {error.details()}")
