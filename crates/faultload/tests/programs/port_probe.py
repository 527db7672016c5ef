"""Shows from inside a node what happens on two ports of the host `b-1`, over TCP and over UDP.

`port_probe.py serve` runs on that host. Without an argument, it prints one line with the four results, again and again.
"""

import socket
import socketserver
import sys
import threading

PORTS = (7001, 7002)


class StreamEcho(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        self.request.send(self.request.recv(1))


class DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        self.request[1].sendto(b"x", self.client_address)


def probe(kind: socket.SocketKind, port: int) -> str:
    with socket.socket(type=kind) as link:
        link.settimeout(0.3)
        try:
            link.connect(("b-1", port))
            # A datagram of this size is sent in fragments.
            link.send(bytes(4000 if kind == socket.SOCK_DGRAM else 1))
            link.recv(1)
        except TimeoutError:
            return "silent"
        except ConnectionError:
            return "refused"
    return "ok"


if sys.argv[1:] == ["serve"]:
    for port in PORTS:
        threading.Thread(target=socketserver.ThreadingTCPServer(("", port), StreamEcho).serve_forever).start()
        threading.Thread(target=socketserver.UDPServer(("", port), DatagramEcho).serve_forever).start()
    print("serving", flush=True)
    threading.Event().wait()
while True:
    print(*(probe(kind, port) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM) for port in PORTS), flush=True)
    threading.Event().wait(0.05)
