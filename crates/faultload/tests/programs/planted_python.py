"""Bugs in error paths, each with a mended twin: planted_python.py NAME [mended].

A comment marks the line of each finding.
"""

# One of the bugs is a file that is never closed.
# ruff: noqa: SIM115

import os
import sys

TEXT = "one line of the report\n"
MENDED = len(sys.argv) > 2


def save(path: str, text: str) -> None:
    with open(path, "w") as out:  # bug: swallowed
        out.write(text)


def swallowed() -> None:
    if MENDED:
        save("draft", TEXT)
        os.replace("draft", "kept")
        return
    try:
        save("draft", TEXT)
        os.replace("draft", "kept")
    except OSError:
        pass


def never_closed() -> None:
    if MENDED:
        save("out", TEXT)
    else:
        open("out", "w").write(TEXT)  # bug: never_closed


def short_write() -> None:
    descriptor = os.open("out", os.O_WRONLY | os.O_CREAT)
    rest = TEXT.encode()
    while rest:
        count = os.write(descriptor, rest)  # bug: short_write
        rest = rest[count:] if MENDED else b""
    os.close(descriptor)


def load_entries() -> str:
    absent = FileNotFoundError if MENDED else OSError
    try:
        with open("kept") as old:  # bug: empty_on_error
            return old.read()
    except absent:
        return ""


def empty_on_error() -> None:
    save("draft", load_entries() + TEXT)
    os.replace("draft", "kept")


def walk_skips_errors() -> None:
    def fail(error: OSError) -> None:
        raise error

    walk = os.walk("tree", onerror=fail if MENDED else None)
    save("out", str(len(list(walk))))  # bug: walk_skips_errors


def error_as_absent() -> None:
    if MENDED:
        try:
            os.stat("kept")
        except FileNotFoundError:
            save("kept", "defaults\n")
    elif not os.path.exists("kept"):  # bug: error_as_absent
        save("kept", "defaults\n")


globals()[sys.argv[1]]()
