"""One node of libtorrent's DHT, behind the part of OpenDHT's HTTP gateway that the dht workload uses."""

import base64
import json
import os
import select
import socket
import time

import libtorrent

address = os.environ["NODE_IP"]
seed = socket.gethostbyname("seed-1")
session = libtorrent.session({
    "listen_interfaces": address + ":4222", "dht_bootstrap_nodes": "", "alert_mask": libtorrent.alert_category.dht,
    "enable_lsd": False, "enable_upnp": False, "enable_natpmp": False,
    # All the nodes are on one private network, so libtorrent's limits on similar addresses are turned off.
    "dht_restrict_routing_ips": False, "dht_restrict_search_ips": False, "dht_block_ratelimit": 1000,
})
# libtorrent writes to this pipe when it has alerts, which ends the wait in select.
alert_reader, alert_writer = os.pipe2(os.O_NONBLOCK)
session.set_alert_fd(alert_writer)
server = socket.create_server(("", 8080))
next_report = 0.0
routes = 0
# The clients that await the result of a put or a get, by key.
waiting: dict[str, list[socket.socket]] = {}


def start_request(client: socket.socket) -> None:
    """Reads one HTTP request, and starts the put or the get that it asks for."""
    head, _, body = client.recv(4096).decode().partition("\r\n\r\n")
    if head.startswith("POST"):
        key = str(session.dht_put_immutable_item(base64.b64decode(json.loads(body)["data"])))
    elif head.startswith("GET"):
        key = head.split()[1][1:]
        session.dht_get_immutable_item(libtorrent.sha1_hash(bytes.fromhex(key)))
    else:
        return
    waiting.setdefault(key, []).append(client)


def answer(key: str, status: int, body: str) -> None:
    """Sends an HTTP response to every client that is waiting for this key."""
    for client in waiting.pop(key, []):
        client.send(f"HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


while True:
    if time.monotonic() > next_report:
        next_report = time.monotonic() + 5
        session.post_session_stats()
        if routes < 3:
            session.add_dht_node((seed, 4222))
    ready = select.select([server.fileno(), alert_reader], [], [], 1)[0]
    try:
        if server.fileno() in ready:
            start_request(server.accept()[0])
        if alert_reader in ready:
            os.read(alert_reader, 4096)
        for alert in session.pop_alerts():
            if isinstance(alert, libtorrent.dht_put_alert):
                answer(str(alert.target), 200 if alert.num_success else 503, "")
            elif isinstance(alert, libtorrent.dht_immutable_item_alert):
                try:
                    found = json.dumps({"data": base64.b64encode(alert.item["value"]).decode()})
                except RuntimeError:
                    found = ""
                answer(str(alert.target), 200, found)
            elif isinstance(alert, libtorrent.session_stats_alert):
                routes = alert.values["dht.dht_nodes"]
                print(f"routes {routes}\nstored {alert.values['dht.dht_immutable_data']}", flush=True)
    except OSError as error:
        print(error, flush=True)
