"""Stands in for a scheduler and a kubelet: runs each pod's command in its image with Docker, and serves its log.

The first pod with index 1 is evicted before it starts. The first pod of a search is killed once it measures how often a failure comes.
"""

import datetime
import http.server
import json
import re
import ssl
import subprocess
import threading
import time
import urllib.parse
import urllib.request

PODS = "/api/v1/namespaces/default/pods"
INDEX = "batch.kubernetes.io/job-completion-index"
logs = {}
has_killed = threading.Event()


def ask(method, path, body=None):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": "Bearer test", "Content-Type": kind}
    request = urllib.request.Request("https://127.0.0.1:6443" + path, body and json.dumps(body).encode(), headers)
    request.method = method
    return json.load(urllib.request.urlopen(request, context=ssl.create_default_context(cafile="cert.pem")))


def run(pod, is_evicted):
    name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]

    def report(**status):
        ask("PATCH", f"{PODS}/{name}/status", {"status": status})

    ask("POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": "node"}})
    if is_evicted:
        return report(phase="Failed", reason="Evicted", message="the node was low on memory")
    # The one variable is the index, which the Job's controller has added.
    variables = {variable["name"]: pod["metadata"]["annotations"][INDEX] for variable in container["env"]}

    def expand(found):
        return variables.get(found[1], found[0]) if found[1] else "$"

    words = [re.sub(r"\$\$|\$\((\w+)\)", expand, word) for word in container["command"]]
    security = container["securityContext"]
    docker = ["docker", "run", "--rm", "--network=none", "--pull=never", f"--entrypoint={words[0]}"]
    docker += [f"--name={name}"]
    docker += [f"--env={variable}={value}" for variable, value in variables.items()]
    docker += [f"--cap-add={capability}" for capability in security["capabilities"]["add"]]
    for profile in ["seccomp", "appArmor"]:
        docker += [f"--security-opt={profile.lower()}={security[profile + 'Profile']['type'].lower()}"]
    report(phase="Running")
    child = subprocess.Popen([*docker, container["image"], *words[1:]], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for line in child.stdout:
        logs[name].append((datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), line))
        if b'"Measure"' in line and not has_killed.is_set():
            has_killed.set()
            # The pod's later lines are lost with it, so it does not matter how far it gets before the kill arrives.
            subprocess.run(["docker", "kill", name], check=False)
            child.communicate()
            return report(phase="Failed")
    return report(phase="Failed" if child.wait() else "Succeeded")


class Logs(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        (since,) = urllib.parse.parse_qs(url.query).get("sinceTime", [""])
        lines = [stamp.encode() + b" " + line for stamp, line in logs[url.path.split("/")[3]] if stamp >= since[:19]]
        self.send_response(200)
        self.send_header("Content-Length", sum(map(len, lines)))
        self.end_headers()
        self.wfile.writelines(lines)


server = http.server.ThreadingHTTPServer(("127.0.0.1", 10250), Logs)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
server.socket = tls.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever).start()
address = {"type": "InternalIP", "address": "127.0.0.1"}
ask("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": {"addresses": [address]}})
has_evicted = False
while True:
    for new in ask("GET", PODS)["items"]:
        if new["metadata"]["name"] not in logs:
            logs[new["metadata"]["name"]] = []
            evicts = not has_evicted and new["metadata"]["annotations"][INDEX] == "1"
            has_evicted |= evicts
            threading.Thread(target=run, args=(new, evicts)).start()
    time.sleep(0.2)
