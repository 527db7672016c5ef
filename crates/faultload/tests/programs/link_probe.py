"""Shows from inside a node what happens on its link to the host `echo`.

`link_probe.py serve` runs on that host. Any other argument names a probe, and the exit status is 0 if the probe's
symptom shows. A probe's times are only lower bounds, since a busy machine can only add to them.
"""

import contextlib
import socket
import ssl
import sys
import time
from typing import NoReturn

PORT = 7
SO_RCVBUFFORCE = 33
link = socket.socket(type=socket.SOCK_DGRAM)


def client_hello() -> bytes:
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname="node").do_handshake()
    return sent.read()


def serve() -> NoReturn:
    """Returns each datagram to its sender, or sends it an HTTP request or a TLS hello if it asks for one."""
    # The default buffer overflows when all nodes probe at once.
    link.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
    link.bind(("", PORT))
    print("serving", flush=True)
    connections = []
    calls = {b"slow-request": b"GET / HTTP/1.1\r\nHost: node\r\n\r\n", b"slow-hello": client_hello()}
    while True:
        data, sender = link.recvfrom(2000)
        if data in calls:
            # The sender may have given up by now.
            with contextlib.suppress(OSError):
                connections.append(socket.create_connection((sender[0], 80)))
                connections[-1].sendall(calls[data])
        else:
            link.sendto(data, sender)


def exchange(count: int, timeout: float) -> list[int]:
    """Sends numbered datagrams, and returns the numbers of as many answers, or of those that come in time."""
    link.settimeout(timeout)
    for number in range(count):
        link.sendto(b"%1000d" % number, ("echo", PORT))
    answers: list[int] = []
    try:
        while len(answers) < count:
            answers.append(int(link.recv(2000)))
    except TimeoutError:
        pass
    return answers


def shows(symptom: str) -> bool:
    start = time.monotonic()
    if symptom == "silent":
        return not exchange(3, timeout=1)
    if symptom in ("slow-request", "slow-hello"):
        with socket.create_server(("", 80)) as server:
            # A datagram can be lost, and the probe then fails so that it is tried again.
            server.settimeout(10)
            link.sendto(symptom.encode(), ("echo", PORT))
            server.accept()[0].recv(1)
        return time.monotonic() - start > 0.4
    answers = exchange(10, timeout=10)
    return {
        "slow": time.monotonic() - start > 0.4,
        "duplicated": len(set(answers)) < len(answers),
        "reordered": answers != sorted(answers),
    }[symptom]


if sys.argv[1] == "serve":
    serve()
sys.exit(0 if shows(sys.argv[1]) else 1)
