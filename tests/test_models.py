"""A built-in model's download. Every address is replaced by that of a server which the test starts."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import caffe_compat
from caffe_compat import models
from caffe_compat.media.images import read_image, read_map
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import read_message

STORED = Path(__file__).parent / "converters/stored"
CONTENT = (STORED / "weights.caffemodel").read_bytes()
HED = models.PROTOTXT / "hed/deploy.prototxt"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = {"/good": self.server.content, "/other": b"<html>", "/short": self.server.content[:99]}.get(self.path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", len(self.server.content if self.path == "/short" else body or b""))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`server.offer(paths)` makes "hed" a built-in model that downloads from those paths of this server."""
    monkeypatch.setenv("CAFFE_COMPAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(models, "PROTOTXT", tmp_path / "prototxt")

    def offer(*paths, text=None, content=CONTENT):
        server.content = content
        urls = " ".join(f'url: "http://127.0.0.1:{server.server_port}{path}"' for path in paths)
        block = f'download {{ file: "w.caffemodel" sha256: "{hashlib.sha256(content).hexdigest()}" {urls} }}'
        text = text or "model_info { download {} }" + (STORED / "net.prototxt").read_text(encoding="utf-8")
        (path := tmp_path / "prototxt/hed/deploy.prototxt").parent.mkdir(parents=True)
        path.write_text(re.sub(r"download \{[^}]*\}", block, text), encoding="utf-8")
        assert all("127.0.0.1" in url for url in read_message(path, pb.NetParameter).model_info.download.url)
        return path

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.offer, server.target = [], offer, tmp_path / "cache/weights/w.caffemodel"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_downloads_once(server):
    server.offer("/good", "/other")
    for _ in range(2):
        assert caffe_compat.load("hed").params[-1].tensor.tolist() == [2, 2.125]
    assert server.asked == ["/good"] and server.target.read_bytes() == CONTENT


def test_mirrors_are_tried_in_order_and_a_damaged_copy_is_replaced(server):
    server.offer("/missing", "/other", "/short", "/good")
    server.target.parent.mkdir(parents=True)
    server.target.write_bytes(CONTENT[:-1])
    caffe_compat.load("hed")
    assert server.asked == ["/missing", "/other", "/short", "/good"] and server.target.read_bytes() == CONTENT


def test_a_wrong_checksum_leaves_no_file(server, cli, tmp_path):
    server.offer("/other")
    result = cli("export", "--model", "hed", "-o", tmp_path / "a.pt")
    assert result.status == 1 and "wrong checksum" in result.err
    assert not list(server.target.parent.iterdir())


def test_offline_it_says_what_to_get_and_where_to_put_it(server, cli, tmp_path):
    server.offer("/good")
    server.RequestHandlerClass = lambda *connection: None  # hangs up at once
    result = cli("export", "--model", "hed", "-o", tmp_path / "a.pt")
    assert result.status == 1 and "Traceback" not in result.err
    assert all(word in result.err.splitlines()[-1] for word in ("/good", str(server.target), "--weights"))
    server.target.write_bytes(CONTENT)
    assert not cli("export", "--model", "hed", "-o", tmp_path / "a.pt").status


def test_nothing_else_connects(server, cli, tmp_path):
    copy = server.offer("/good")
    caffe_compat.load(copy)  # someone's prototxt, with a download block
    caffe_compat.load("hed", STORED / "weights.pt")
    for command in (["check"], ["draw", "-o", tmp_path / "a.dot"], ["export", "-o", tmp_path / "a.prototxt"]):
        assert not cli(*command, "--model", "hed").status
    assert not cli("export", "--model", "hed", "--random-weights", "-o", tmp_path / "a.pt").status
    assert not server.asked


@pytest.mark.slow
def test_hed_detects_with_what_it_downloaded(server, shared):
    weights = (shared / "hed/hed_standin.caffemodel").read_bytes()
    server.offer("/good", text=HED.read_text(encoding="utf-8"), content=weights)
    found = caffe_compat.Detector("hed")(shared / "hed/expected/small.png")
    np.testing.assert_allclose(found, np.load(shared / "hed/expected/small.npz")["sigmoid-fuse"].squeeze(), atol=1e-4)


@pytest.mark.slow
def test_the_original_weights_give_their_published_map(shared):
    """Optional: it needs hed_pretrained_bsds.caffemodel in hed/original, and never downloads it."""
    if not (weights := shared / "hed/original/hed_pretrained_bsds.caffemodel").exists():
        pytest.skip(f"needs {weights}")
    published = read_message(HED, pb.NetParameter).model_info.download.sha256
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == published
    found = caffe_compat.Detector("hed", weights)(read_image(shared / "hed/original/sample.png"))
    # The published map has 8 bits. A shift of one pixel would give many times this error.
    assert np.abs(found - read_map(shared / "hed/original/official_caffe.png")).mean() < 2 / 255
