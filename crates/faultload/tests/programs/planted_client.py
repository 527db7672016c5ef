"""A client of the `command` workload that is its own store, in one process. The bug in its name strikes once."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path


def strikes(bug):
    """Whether this bug is the planted one, and its moment has come."""
    if not os.environ["WORKLOAD"].startswith(bug) or state.get("struck") or state["requests"] < 30:
        return False
    state["struck"] = True
    return True


def transact(steps, lists):
    for step in steps:
        elements = lists.setdefault(str(step[1]), [])
        if step[0] == "r":
            step[2] = elements[:] + ([-1] if strikes("garbage-read") else [])
        elif not strikes("lost-append"):
            elements.append(step[2])
    return steps


def perform(request, data):
    key, value = str(request.get("key")), request.get("value")
    match request["f"]:
        case "txn":
            return transact(value, data)
        case "read":
            return data.get(key)
        case "write":
            data[key] = value
        case "cas":
            if data.get(key) != value[0] and not strikes("blind-cas"):
                return False
            data[key] = value[1]
        case "increment":
            data[key] = data.get(key, 0) + (0 if strikes("lost-increment") else value + strikes("double-increment"))
        case "open":
            data.update({str(account): value["balance"] for account in value["accounts"]})
        case "balances":
            return data
        case "transfer":
            if data[str(value["from"])] < value["amount"]:
                return False
            data[str(value["from"])] -= value["amount"]
            data[str(value["to"])] += 0 if strikes("half-transfer") else value["amount"]
        case "enqueue":
            data.setdefault(key, []).extend([] if strikes("lost-message") else [value] * (1 + strikes("double-message")))
        case "dequeue":
            queue = data.setdefault(key, [])
            if len(queue) > 2 and strikes("reordered-message"):
                queue.reverse()
            taken, data[key] = queue[: request["limit"]], queue[request["limit"] :]
            return taken
    return None


# The final phase starts a new process, so the state is kept in a file.
path = Path(os.environ["WORKLOAD"])
state = defaultdict(int, json.loads(path.read_text()) if path.exists() else {"data": {}})
for line in sys.stdin:
    state["requests"] += 1
    reply = json.dumps({"type": "ok", "value": perform(json.loads(line), state["data"])})
    path.write_text(json.dumps(state))
    print(reply, flush=True)
