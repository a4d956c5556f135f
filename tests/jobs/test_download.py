"""Downloads from a server on loopback that answers as the hub does."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from filelock import FileLock

from anima_core.base.errors import AnimaError
from anima_core.jobs.download import Published, download_models

DATA = random.Random(0).randbytes(12 << 20)  # more than the one chunk that the hub's client holds back
FILE = Published("vae/tiny.safetensors", len(DATA), hashlib.sha256(DATA).hexdigest())


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/circlestone-labs/Anima/resolve/main/split_files/vae/tiny.safetensors":
            return self.answer(302, {"Location": f"{server.url}/blob"})
        if self.path != "/blob" or server.down:
            return self.answer(404, {})
        start = int(self.headers.get("Range", "=0-").split("=")[1].split("-")[0]) if server.ranges else 0
        server.starts.append(start)
        headers = {"Content-Range": f"bytes {start}-{len(DATA) - 1}/{len(DATA)}"} if start else {}
        self.answer(206 if start else 200, headers, len(DATA) - start)
        server.down = server.breaks_at is not None
        self.wfile.write(server.data[start : server.breaks_at])

    def answer(self, status, headers, length=0):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.data, server.starts, server.breaks_at, server.down, server.ranges = DATA, [], None, False, True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path, observer):
    return lambda: download_models(tmp_path, observer, [FILE], hub.url)[0]


def test_a_file_is_fetched_once(download, hub, tmp_path, observer):
    assert download() == download() == tmp_path / FILE.path
    assert download().read_bytes() == DATA and hub.starts == [0]
    assert "non-commercial" in observer.text


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_continues(download, hub, tmp_path, ranges):
    hub.breaks_at = 11 << 20
    with pytest.raises(AnimaError, match="again to continue"):
        download()
    assert not (tmp_path / FILE.path).exists()
    hub.breaks_at, hub.down, hub.ranges = None, False, ranges
    assert download().read_bytes() == DATA
    assert (hub.starts[-1] > 0) == ranges


def test_a_wrong_checksum_never_gets_the_files_name(download, hub, tmp_path):
    hub.data = DATA[::-1]
    with pytest.raises(AnimaError, match="wrong checksum"):
        download()
    assert not list(tmp_path.rglob("tiny*"))


def test_another_file_of_that_name_is_left_alone(download, tmp_path):
    download().write_bytes(b"mine")
    with pytest.raises(AnimaError, match="not the published file"):
        download()
    assert (tmp_path / FILE.path).read_bytes() == b"mine"


def test_two_processes_do_not_write_one_file(download, tmp_path):
    with FileLock(tmp_path / "vae/.tiny.safetensors.lock"), pytest.raises(AnimaError, match="Another process"):
        download()
