"""Hashes texts in a pool of three threads."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor


def digest(task: int) -> str:
    return hashlib.sha256(str(sum(range(task % 8 * 20000))).encode() * 100000).hexdigest()[:8]


with ThreadPoolExecutor(3) as pool:
    print(list(pool.map(digest, range(int(sys.argv[1])))))
