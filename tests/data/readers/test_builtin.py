import gzip
import hashlib
import io
import socket
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.datasets import as_bytes, cifar_bytes, idx_bytes, label_names, noise

from torchcaps import TorchcapsError
from torchcaps.data import load_data
from torchcaps.data.sources.builtin import DOWNLOADS

IMAGES = noise(2)
CONTENT = dict(zip(DOWNLOADS["mnist"].files, map(idx_bytes, [IMAGES, [9, 0]] * 2), strict=True))
FILES = {name: gzip.compress(content, mtime=0) for name, content in CONTENT.items()}


def sums(files):
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, own_cache):
    """A local mirror; `publish` puts small files in the place of a named set."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"

        def publish(name, files):
            server.files |= {f"/{name}/{file}": content for file, content in files.items()}
            small = replace(DOWNLOADS[name], mirrors=(), files=sums(files), unpacked=sums(CONTENT))
            monkeypatch.setitem(DOWNLOADS, name, small)

        server.publish = publish
        monkeypatch.setenv("TORCHCAPS_MIRROR", server.url)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "labels"), [("mnist", ["9", "0"]), ("fashion-mnist", ["Ankle boot", "T-shirt/top"])]
)
def test_a_set_is_downloaded_once(server, name, labels, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    server.publish(name, FILES)
    for _ in range(2):
        data = load_data(name)
        assert label_names(data, "test") == labels
        assert (as_bytes(data.train)[:, 0] == IMAGES).all()
    assert len(server.requests) == 4
    printed = capsys.readouterr()
    assert "Downloading t10k-labels" in printed.err and "100%" in printed.err and not printed.out


def test_cifar10_is_unpacked(server):
    images, packed = noise(6, 3, 32, 32), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for n, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(cifar_bytes(images[n : n + 1], [n % 5])))
    server.publish("cifar10", {"cifar-10-binary.tar.gz": packed.getvalue()})
    for _ in range(2):
        data = load_data("cifar10")
        assert (as_bytes(data.train) == images[:5]).all()
        assert label_names(data, "test") == ["airplane"]
    assert len(server.requests) == 1


@pytest.mark.parametrize(("content", "cause"), [(b"other", "wrong checksum"), (None, "status 404")])
def test_a_bad_download_is_not_kept(server, own_cache, content, cause):
    server.publish("mnist", FILES)
    server.files["/mnist/train-images-idx3-ubyte.gz"] = content
    with pytest.raises(TorchcapsError, match=cause):
        load_data("mnist")
    assert list((own_cache / "mnist").iterdir()) == []


def test_the_next_mirror_is_tried_and_a_damaged_copy_replaced(server, own_cache, monkeypatch):
    server.publish("mnist", FILES)
    mirrors = (f"{server.url}/gone/", f"{server.url}/mnist/")
    monkeypatch.setitem(DOWNLOADS, "mnist", replace(DOWNLOADS["mnist"], mirrors=mirrors))
    monkeypatch.delenv("TORCHCAPS_MIRROR")
    load_data("mnist")
    path = own_cache / "mnist" / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(gzip.compress(idx_bytes([0, 9])))
    assert label_names(load_data("mnist"), "test") == ["9", "0"]


def test_offline_advice_can_be_followed(server, own_cache, monkeypatch):
    server.publish("mnist", FILES)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TORCHCAPS_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(TorchcapsError) as raised:
            load_data("mnist")
        assert all(name in str(raised.value) for name in [*FILES, str(own_cache / "mnist")])
        for name, content in CONTENT.items():  # gzipped anew, as in distributions' packages
            (own_cache / "mnist" / name).write_bytes(gzip.compress(content, mtime=5))
        assert label_names(load_data("mnist")) == ["9", "0"]
