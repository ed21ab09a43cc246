"""A real OpenSearch from conda-forge, on loopback, for `make test-servers`."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

PACKAGE = "opensearch=3.5.0"
NOBODY = 65534  # OpenSearch refuses to run as root
START_SECONDS = 180


class Server:
    def __init__(self, port):
        self.port = port

    def send(self, method, path, body=None):
        """The status and the bytes of the answer. A list is sent as lines of JSON."""
        if isinstance(body, list):
            body = "".join(f"{json.dumps(line)}\n" for line in body)
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, text, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def ask(self, method, path, body=None):
        status, answer = self.send(method, path, body)
        assert status < 300, answer
        return json.loads(answer)

    def index(self, name, documents):
        """Store documents by their ids, ready to be searched."""
        lines = [x for id, doc in documents.items() for x in ({"index": {"_id": id}}, doc)]
        assert not self.ask("POST", f"/{name}/_bulk?refresh=true", lines)["errors"]


def _installed(folder):
    """Install under `folder`, and return the server's home and its environment."""
    prefix = folder / "prefix"
    create = ["create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
    subprocess.run(["micromamba", *create, PACKAGE], check=True)
    home, work = prefix / "libexec" / "opensearch", folder / "work"
    (home / "plugins").mkdir(exist_ok=True)
    shutil.copytree(home / "config", work / "config")
    # The stock options log garbage collection into the installation, which is read-only.
    (work / "config" / "jvm.options").write_text(
        "\n".join(
            line
            for line in (home / "config" / "jvm.options").read_text().splitlines()
            if "logs/" not in line
        )
    )
    for name in ("logs", "data", "tmp"):
        (work / name).mkdir()
    return home, {
        "PATH": os.environ["PATH"],
        "OPENSEARCH_JAVA_HOME": str(prefix / "lib" / "jvm"),
        "OPENSEARCH_PATH_CONF": str(work / "config"),
        "OPENSEARCH_TMPDIR": str(work / "tmp"),
        "OPENSEARCH_JAVA_OPTS": "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1",
    }


def _ready(process, work):
    """The server, at the port that it chose itself, so that no other program is ever asked."""
    ports, deadline = work / "logs" / "http.ports", time.monotonic() + START_SECONDS
    while not ports.exists():
        if process.poll() is not None or time.monotonic() > deadline:
            pytest.fail(f"OpenSearch did not start:\n{(work / 'output').read_text()[-4000:]}")
        time.sleep(0.25)
    server = Server(int(ports.read_text().split()[0].rpartition(":")[2]))
    server.ask("GET", "/_cluster/health?wait_for_status=yellow&timeout=60s")
    return server


@pytest.fixture(scope="session")
def opensearch():
    with tempfile.TemporaryDirectory() as name:
        folder, work = Path(name), Path(name, "work")
        home, environment = _installed(folder)
        user = {}
        if os.geteuid() == 0:
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            for path in (folder, work, *work.rglob("*")):
                os.chown(path, NOBODY, NOBODY)
        settings = {
            "discovery.type": "single-node",
            "network.host": "127.0.0.1",
            "http.port": 0,
            "transport.port": 0,
            "node.portsfile": "true",
            "path.data": work / "data",
            "path.logs": work / "logs",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
        }
        command = [home / "bin" / "opensearch", *(f"-E{k}={v}" for k, v in settings.items())]
        with (work / "output").open("w") as output:
            process = subprocess.Popen(
                command, env=environment, cwd=work, stdout=output, stderr=output, **user
            )
        try:
            yield _ready(process, work)
        finally:
            process.kill()
            process.wait()
