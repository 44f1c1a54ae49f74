"""`ddcompile explore` as a process: what it prints, how it ends, and whom its server answers."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
from explorers import COMMAND, MODELS, ROOT, started

from ddcompile.explorer.server import MOST_BYTES

SPRINKLER = MODELS / "sprinkler.ddm"
OPEN = json.dumps({"ask": "open"})


class Client:
    """Of the server that a process of these tests has started."""

    def __init__(self, process):
        self.process = process
        self.address = urlsplit(process.stdout.readline().strip())
        self.target = f"/?{self.address.query}"

    def send(self, body=None, target=None, method=None, **headers):
        connection = http.client.HTTPConnection(self.address.hostname, self.address.port)
        connection.request(method or ("POST" if body else "GET"), target or self.target, body, headers)
        return connection

    def ask(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response


@pytest.fixture(scope="module")
def client():
    with started(*COMMAND, SPRINKLER, "Wet=yes", "--no-browser") as process:
        yield Client(process)


def test_it_listens_on_loopback_alone_at_the_address_that_it_prints(client):
    listening = [
        c.laddr for c in psutil.Process(client.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", client.address.port)]
    assert client.address.hostname == "127.0.0.1" and len(client.address.query) > 40
    (finding,) = json.loads(client.ask(OPEN).text)["beliefs"]["findings"]
    assert finding["label"] == "Wet=yes"


@pytest.mark.parametrize("body", [None, OPEN])
def test_it_needs_the_token_its_own_host_and_its_own_origin(client, body):
    port, target = client.address.port, client.target
    for host in (f"127.0.0.1:{port}", f"localhost:{port}"):
        assert client.ask(body, Host=host, Origin=f"http://{host}").status == 200
    refused = [
        *({"target": wrong} for wrong in ("/", "/?token=", target[:-1], target + "x", "/?token=%C3%A9%FF")),
        *(
            {"Host": wrong}
            for wrong in (f"example.test:{port}", "127.0.0.1", f"127.0.0.1:{port}.example.test")
        ),
        *({"Origin": wrong} for wrong in ("null", "http://example.test", f"http://127.0.0.1:{port + 1}")),
    ]
    for change in refused:
        response = client.ask(body, **change)
        assert response.status == 403 and "Sprinkler" not in response.text, change


@pytest.mark.parametrize("path", ["/explorer.js", "/models/sprinkler.ddm", "/../pyproject.toml", "/%2e%2e/"])
def test_it_serves_no_files(client, path):
    assert client.ask(target=f"{path}?{client.address.query}").status == 404


def test_its_page_may_load_nothing_and_holds_nothing_of_the_model(client):
    response = client.ask()
    policy = response.getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert "Sprinkler" not in response.text


def test_a_bad_request_is_refused_and_the_server_goes_on(client):
    assert client.ask(" " * (MOST_BYTES + 1)).status == 413
    assert client.ask("{").status == client.ask("[" * 100_000).status == client.ask(b"\xff").status == 400
    assert client.ask(OPEN, method="PUT").status == 405
    assert "error" in json.loads(client.ask(json.dumps({"ask": "load", "path": "pyproject.toml"})).text)
    assert "layout" in json.loads(client.ask(OPEN).text)


def test_a_port_in_use_gives_one_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = subprocess.run([*COMMAND, SPRINKLER, "--port", port], cwd=ROOT, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and not done.stdout and port in line and "--port" in line


ENDLESS_DETAILS = """
import threading, webbrowser
from ddcompile import Posterior, cli

def endless(*arguments):
    print("stuck", flush=True)
    threading.Event().wait()

Posterior.most_informative = endless
webbrowser.open = lambda address: print(address, flush=True)
cli.main()
"""


def test_an_endless_detail_holds_up_neither_a_click_nor_ctrl_c(client):
    with started(sys.executable, "-c", ENDLESS_DETAILS, "explore", SPRINKLER) as process:
        own = Client(process)
        assert process.stdout.readline().strip() == own.address.geturl()  # The browser is sent there.
        assert own.address.query != client.address.query
        details = {"ask": "details", "findings": [], "name": "Rain", "group": "reasons"}
        with contextlib.closing(own.send(json.dumps(details))):
            assert process.stdout.readline() == "stuck\n"
            assert "cards" in json.loads(
                own.ask(json.dumps({"ask": "beliefs", "findings": [["Wet", 1]]})).text
            )
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=60)
    assert process.returncode == 130 and not output
    assert errors.splitlines()[-1].endswith("Ctrl-C stops it.")
