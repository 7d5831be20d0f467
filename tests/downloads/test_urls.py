"""Downloads from a publisher on loopback, across a network that misbehaves."""

import hashlib
import io
import random
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from hvd_detect.system.cache import cache_folder
from hvd_detect.weights.downloads import UnavailableError, from_url


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    length: int | None = None  # as announced; without it, the body ends with the connection


def archive_of(content):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        member = tarfile.TarInfo("model/checkpoint")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


ARCHIVE = archive_of(random.Random(0).randbytes(100_000))
WHOLE = Reply(ARCHIVE, length=len(ARCHIVE))
BROKEN_OFF = Reply(ARCHIVE[:50_000], length=len(ARCHIVE))
SIGN_IN_PAGE = b"\n<!DOCTYPE html><html><body>Please sign in</body></html>"


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = self.server.replies.pop(0)
        if reply is None:
            return
        self.send_response(reply.status)
        if reply.length:
            self.send_header("Content-Length", reply.length)
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A server that gives its `replies` in turn. For a reply of None, it hangs up."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/model.tar.gz"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("body", "message"),
    [(SIGN_IN_PAGE, "a web page.*proxy"), (b"Access denied", "no tar archive.*proxy")],
    ids=["page", "text"],
)
def test_a_proxys_answer_is_named_and_not_kept(body, message, publisher):
    publisher.replies = [Reply(body), WHOLE]
    with pytest.raises(UnavailableError, match=message):
        from_url(publisher.url, "mine")
    assert list(cache_folder("weights").iterdir()) == []
    assert from_url(publisher.url, "mine").read_bytes() == ARCHIVE


def test_a_page_that_lies_in_the_cache_as_an_archive_is_replaced(publisher):
    (cache_folder("weights") / "model.tar.gz").write_bytes(SIGN_IN_PAGE)
    publisher.replies = [WHOLE]
    assert from_url(publisher.url, "mine").read_bytes() == ARCHIVE


@pytest.mark.parametrize(
    "failure",
    [BROKEN_OFF, Reply(ARCHIVE[:50_000]), Reply(ARCHIVE[:20]), None, Reply(b"", status=503)],
    ids=["broken off", "cut short in silence", "cut at its start", "hung up", "busy"],
)
def test_a_transfer_that_fails_is_tried_again(failure, publisher, capsys):
    publisher.replies = [failure, failure, WHOLE]
    assert from_url(publisher.url, "mine").read_bytes() == ARCHIVE
    assert capsys.readouterr().err.count("Trying again") == 2


def test_a_file_with_a_checksum_is_tried_again_too(publisher):
    publisher.replies = [BROKEN_OFF, WHOLE]
    url = publisher.url.replace(".tar.gz", ".pth")
    assert from_url(url, "mine", hashlib.sha256(ARCHIVE).hexdigest()[:8]).read_bytes() == ARCHIVE


@pytest.mark.parametrize(
    ("failure", "attempts"), [(BROKEN_OFF, 4), (Reply(b"", status=404), 1)], ids=["broken", "404"]
)
def test_a_lasting_failure_ends_with_the_command_to_run_elsewhere(failure, attempts, publisher):
    publisher.replies = [failure] * attempts + [WHOLE]
    with pytest.raises(UnavailableError, match=r"hvd_detect\.download mine"):
        from_url(publisher.url, "mine")
    assert publisher.replies == [WHOLE]
    assert list(cache_folder("weights").iterdir()) == []
