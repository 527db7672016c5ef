"""Joins two TAP interfaces, near and far, by a link whose one-way delay in seconds is the argument."""

import fcntl
import os
import queue
import struct
import sys
import threading
import time

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def tap(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name, TAP_WITHOUT_HEADER))
    return device


def take(source, frames):
    while True:
        frame = os.read(source, 65536)
        frames.put((time.monotonic() + float(sys.argv[1]), frame))


def give(sink, frames):
    while True:
        due, frame = frames.get()
        time.sleep(max(0, due - time.monotonic()))
        try:
            os.write(sink, frame)
        except OSError:
            pass  # The interface is down.


near, far = tap(b"near"), tap(b"far")
for source, sink in [(near, far), (far, near)]:
    frames = queue.Queue()
    threading.Thread(target=take, args=(source, frames)).start()
    threading.Thread(target=give, args=(sink, frames)).start()
