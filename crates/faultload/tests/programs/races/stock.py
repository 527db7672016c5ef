"""Threads add to a stock. They take a lock only if an argument mends the program."""

import contextlib
import sys
import threading

stock = {"apples": 0}
lock = threading.Lock() if len(sys.argv) > 1 else contextlib.nullcontext()


def with_delivery(count):
    return count + 1


def receive():
    for _ in range(20):
        with lock:
            stock["apples"] = with_delivery(stock["apples"])  # RACE


threads = [threading.Thread(target=receive) for _ in range(2)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(stock)
