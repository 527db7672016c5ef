"""Drives the API on the first argument's port with toxiproxy-python. The second is an echo server."""

import socket
import sys

from toxiproxy import Toxiproxy
from toxiproxy.exceptions import InvalidToxic, NotFound, ProxyExists


def echo(proxy):
    host, port = proxy.listen.split(":")
    try:
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(b"hello")
            return connection.makefile().read(5)
    except OSError as error:
        return type(error).__name__


def refusal(call, **arguments):
    try:
        call(**arguments)
    except (InvalidToxic, NotFound, ProxyExists) as error:
        return type(error).__name__


server = Toxiproxy()
server.update_api_consumer("127.0.0.1", int(sys.argv[1]))
assert server.running() and b"2." in server.version()
[proxy] = server.populate([{"name": "an echo", "upstream": sys.argv[2]}])
print("plain", echo(proxy))
with proxy.down():
    print("down", echo(proxy))
proxy.add_toxic(type="limit_data", attributes={"bytes": 2})
print("limited", echo(proxy), proxy.get_toxic("limit_data_downstream").attributes)
print(refusal(proxy.add_toxic, type="limit_data"), refusal(proxy.add_toxic, type="x"))
proxy.destroy_toxic("limit_data_downstream")
print(refusal(proxy.destroy_toxic, toxic_name="limit_data_downstream"))
proxy.add_toxic(type="reset_peer", stream="upstream")
print("reset", echo(proxy))
server.reset()
print("again", echo(server.get_proxy("an echo")), proxy.toxics())
server.destroy_all()
print(server.proxies())
