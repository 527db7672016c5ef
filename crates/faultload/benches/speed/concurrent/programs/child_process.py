"""Sends a file through `sort` in a child process."""

import subprocess
import zlib
from pathlib import Path

child = subprocess.run(["sort", "-k2"], input=Path("input").read_bytes(), capture_output=True, check=True)
print(zlib.crc32(child.stdout))
