"""Downloads from a server on loopback that answers as the hub does."""

import hashlib
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from filelock import FileLock
from safetensors.torch import save

from anima_core.base.errors import AnimaError, Cancelled
from anima_core.jobs.captioners import model_folder
from anima_core.jobs.download import Published, download_embedder, download_models

from ..helpers import Recorder

DATA = random.Random(0).randbytes(250_000)
CHUNK, PATH = 100_000, "split_files/vae/tiny.safetensors"
FILE = Published("vae/tiny.safetensors", len(DATA), hashlib.sha256(DATA).hexdigest())


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path.startswith(f"/api/models/{server.repository}"):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            listing = [{"type": "file", "path": server.file, "size": len(DATA), "oid": "0"}]
            is_listing = "/tree/" in self.path or "/paths-info/" in self.path
            return self.answer(200, {}, json.dumps(listing if is_listing else {"id": "Anima"}).encode())
        if self.path == f"/{server.repository}/resolve/main/{server.file}":
            return self.answer(302, {"Location": f"{server.url}/blob"})
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if start >= server.breaks_at:
            return self.answer(404, {})
        server.starts.append(start)
        self.answer(*((206, {}, server.data[start : last + 1]) if server.ranges else (200, {}, server.data)))

    do_POST = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("anima_core.jobs.hub._CHUNK_BYTES", CHUNK)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.data, server.starts, server.breaks_at, server.ranges = DATA, [], len(DATA), True
        server.repository, server.file = "circlestone-labs/Anima", PATH
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path, observer):
    return lambda: download_models(tmp_path, observer, [FILE], hub.url)[0]


def test_a_file_is_fetched_once(download, hub, tmp_path, observer):
    assert download() == download() == tmp_path / FILE.path
    assert download().read_bytes() == DATA and hub.starts == [0, CHUNK, 2 * CHUNK]
    assert "non-commercial" in observer.text


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_continues(download, hub, tmp_path, ranges):
    hub.breaks_at = CHUNK
    with pytest.raises(AnimaError, match="again to continue"):
        download()
    assert not (tmp_path / FILE.path).exists()
    hub.breaks_at, hub.ranges = len(DATA), ranges
    assert download().read_bytes() == DATA
    assert hub.starts == [0, CHUNK, 2 * CHUNK][: 2 + ranges]


def test_a_cancelled_download_keeps_what_it_has(download, hub, tmp_path):
    with pytest.raises(Cancelled):
        download_models(tmp_path, Recorder(stop_at=("Downloading", CHUNK)), [FILE], hub.url)
    assert hub.starts == [0]
    assert download().read_bytes() == DATA and hub.starts == [0, CHUNK, 2 * CHUNK]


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


@pytest.mark.parametrize(("size", "starts"), [(0, [0, CHUNK, 2 * CHUNK]), (170_000, [0, 170_000])])
def test_another_programs_stopped_download_is_completed(download, hub, tmp_path, size, starts):
    (tmp_path / "vae").mkdir()
    (tmp_path / FILE.path).write_bytes(DATA[:size])
    assert download().read_bytes() == DATA and hub.starts == starts


def test_two_processes_do_not_write_one_file(download, tmp_path):
    with FileLock(tmp_path / "vae/.tiny.safetensors.lock"), pytest.raises(AnimaError, match="Another process"):
        download()


def test_the_image_encoder_is_fetched_once_and_a_failure_says_what_to_do(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: None)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names: tmp_path)
    hub.repository, hub.file, hub.breaks_at = "facebook/dinov2-small", "model.safetensors", 0
    files = [FILE._replace(path=hub.file)]
    with pytest.raises(AnimaError, match=r"no copy.*name that as evaluation_encoder"):
        download_embedder(Recorder(), files, hub.url)
    hub.breaks_at = len(DATA)
    with pytest.raises(Cancelled):
        download_embedder(Recorder(stop_at=("Downloading", CHUNK)), files, hub.url)
    assert download_embedder(Recorder(), files, hub.url) == download_embedder(Recorder(), files, hub.url) == tmp_path
    assert (tmp_path / hub.file).read_bytes() == DATA and hub.starts == [0, CHUNK, 2 * CHUNK]


SHARDS = {f"model-0000{n}-of-00002.safetensors": save({str(n): torch.ones(n)}) for n in (1, 2)}
CAPTIONER = SHARDS | {
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("12", SHARDS, strict=True))}).encode(),
    **dict.fromkeys(("config.json", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"), b"{}"),
    "chat_template.jinja": b"template",
}


@pytest.mark.parametrize("in_hub_cache", [True, False])
@pytest.mark.parametrize("lacking", [None, *(name for name in CAPTIONER if name != "config.json")])
def test_a_captioner_that_another_program_left_unfinished_is_completed(tmp_path, monkeypatch, lacking, in_hub_cache):
    theirs, ours, fetched = tmp_path / "captioner", tmp_path / "ours", []
    theirs.mkdir()
    for name, data in CAPTIONER.items():
        if name != lacking:
            (theirs / name).write_bytes(data)
        elif name in SHARDS and not in_hub_cache:
            (theirs / name).write_bytes(data[:-1])
    before = sorted(theirs.iterdir())

    def fetch(file, source, part, *rest):
        fetched.append(file.path)
        part.write_bytes(CAPTIONER[file.path])

    sums = {name: hashlib.sha256(data).hexdigest() for name, data in SHARDS.items()}
    listed = [Published(name, len(data), sums.get(name, "")) for name, data in CAPTIONER.items()]
    cached = str(theirs / "config.json") if in_hub_cache else None
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: cached)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names: ours)
    monkeypatch.setattr("anima_core.jobs.hub._fetch", fetch)
    for listing in (listed, None):  # the second time needs no hub
        monkeypatch.setattr("anima_core.jobs.hub._listed", lambda *names, listing=listing: listing)
        folder = model_folder("some/captioner", Recorder(), [] if in_hub_cache else [theirs.parent])
        assert folder == (ours if lacking else theirs)
    assert {name: (folder / name).read_bytes() for name in CAPTIONER} == CAPTIONER
    assert set(fetched) & set(SHARDS) == {lacking} & set(SHARDS) and sorted(theirs.iterdir()) == before
