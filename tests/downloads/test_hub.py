"""Downloads from a stand-in for Hugging Face on loopback, by the real client and its Xet."""

import hashlib
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import hf_xet
import pytest

from tests.launching import PYTHON, run

pytestmark = pytest.mark.filterwarnings("ignore:hf_xet.upload_files")
WEIGHTS = random.Random(0).randbytes(200_000)
DAMAGED = WEIGHTS[::-1]
# The client reads its variables as it is imported, so each download has a process of its own.
DOWNLOAD = """
import shutil
from hvd_detect.cli.command import run_command
from hvd_detect.weights.downloads import from_hub
run_command(lambda: shutil.copy(from_hub("a/net", "model.safetensors", "a/net"), "received"))
"""


class Hub(ThreadingHTTPServer):
    """Publishes the checksum of WEIGHTS, and delivers whatever it was last given to store."""

    def __init__(self, folder, with_xet):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.folder = folder
        self.with_xet = with_xet
        self.requests = []
        (folder / "xet").mkdir()
        self.xet_store = f"local://{folder / 'xet'}"

    def store(self, content):
        self.content = content
        upload = self.folder / "upload"
        upload.write_bytes(content)
        (stored,) = hf_xet.upload_files([str(upload)], self.xet_store, None, None, None, None)
        self.xet_hash = stored.hash

    def download(self, status=0):
        variables = {
            "HF_ENDPOINT": self.address,
            "HF_HOME": self.folder / "home",
            "HF_HUB_CACHE": self.folder / "home" / "hub",
            "HF_HUB_DISABLE_XET": int(not self.with_xet),
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "HF_HUB_OFFLINE": 0,
            "no_proxy": "127.0.0.1",
        }
        settings = [f"{name}={value}" for name, value in variables.items()]
        return run(["env", *settings, PYTHON, "-c", DOWNLOAD], status, cwd=self.folder)

    def received(self):
        return (self.folder / "received").read_bytes()


class HubRequest(BaseHTTPRequestHandler):
    def do_HEAD(self):
        headers = {
            "X-Repo-Commit": "1" * 40,
            "X-Linked-ETag": f'"{hashlib.sha256(WEIGHTS).hexdigest()}"',
            "X-Xet-Hash": self.server.xet_hash,
            "X-Xet-Refresh-Route": f"{self.server.address}/xet-token",
        }
        self.send_headers(headers, len(self.server.content))

    def do_GET(self):
        headers = {}
        body = self.server.content
        if self.path == "/xet-token":
            store = self.server.xet_store
            expiry = round(time.time()) + 3600
            headers["X-Xet-Cas-Url"] = store
            headers["X-Xet-Access-Token"] = "none"
            headers["X-Xet-Token-Expiration"] = expiry
            body = json.dumps({"casUrl": store, "accessToken": "none", "exp": expiry}).encode()
        self.send_headers(headers, len(body))
        self.wfile.write(body)

    def send_headers(self, headers, length):
        self.server.requests.append(f"{self.command} {self.path.rpartition('/')[2]}")
        self.send_response(200)
        self.send_header("Content-Length", length)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(params=["xet", "http"])
def hub(request, tmp_path):
    with Hub(tmp_path, with_xet=request.param == "xet") as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once_and_then_needs_no_network(hub):
    hub.store(WEIGHTS)
    assert "100%" in hub.download()
    assert hub.received() == WEIGHTS
    assert ("GET xet-token" in hub.requests) == hub.with_xet
    assert ("GET model.safetensors" in hub.requests) != hub.with_xet

    hub.requests.clear()
    hub.download()
    assert hub.requests == []


def test_a_damaged_file_is_refused_and_does_not_outlast_its_cause(hub):
    hub.store(DAMAGED)
    assert "model.safetensors arrived with another checksum" in hub.download(status=2)

    hub.store(WEIGHTS)
    hub.download()
    assert hub.received() == WEIGHTS
