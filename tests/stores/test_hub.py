"""The Hugging Face hub's rate limits and outages, against a server on loopback."""

import contextlib
import email.utils
import hashlib
import http.server
import io
import json
import threading
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from huggingface_hub import HfApi, HfFileSystem, constants, file_download, hf_hub_url
from huggingface_hub.utils import _http

from benchmarks.gate import Answer, Gate
from llm.data.hub import hub_file, open_hub_file
from llm.data.tokenizer_files import download_tokenizer
from llm.errors import Unavailable, UserError
from llm.stores import ranges, store_timeout
from tests.harness import prepare

COMMIT = "2" * 40


def parquet(texts):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), buffer)
    return buffer.getvalue()


TEXTS = [f"Document number {number}." for number in range(50)]
FILES = {
    "a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode(),
    "a.parquet": parquet(TEXTS),
    "tokenizer.json": tokenizers.Tokenizer(tokenizers.models.BPE()).to_str().encode(),
    "tokenizer_config.json": b'{"eos_token": "x"}',
}


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `FILES` as every repository."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if "/resolve/" in path and name in FILES:
            start, _, end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            body = FILES[name][int(start) : int(end) + 1 if end else None]
            self.answer(200, body, {"ETag": hashlib.sha1(FILES[name]).hexdigest()})
        elif path.endswith("/tree/main"):
            entries = [{"type": "file", "path": file, "size": len(data), "oid": COMMIT} for file, data in FILES.items()]
            self.answer(200, json.dumps(entries).encode())
        elif "/resolve/" in path or "/tree/" in path:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self.answer(200, json.dumps({"id": "lab/set", "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A gate before the `Hub`, to which this process's client of the hub is pointed."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with contextlib.closing(Gate(server.server_port)) as gate:
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, gate.endpoint)
            for module in (constants, file_download):  # earlier releases keep a copy in the second
                monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
            monkeypatch.setattr(constants, "ENDPOINT", gate.endpoint)
            monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            monkeypatch.setenv("HF_TOKEN", "dummy")
            # The client's own retries take no time.
            monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
            HfFileSystem.clear_instance_cache()
            for address in (hf_hub_url("lab/model", "file"), HfApi().endpoint, HfFileSystem().endpoint):
                assert address.startswith(gate.endpoint)
            yield gate
            HfFileSystem.clear_instance_cache()
        server.shutdown()


def recover_at_the_first_pause(hub, clock):
    clock.on_pause = lambda: setattr(hub, "fault", None)


@pytest.mark.parametrize(
    ("fault", "least", "most"),
    [
        (Answer(429, headers=(("Retry-After", "40"),)), 40, 41),
        (Answer(429, headers=(("RateLimit", '"resolvers";r=0;t=55'),)), 55, 56),
        (Answer(503, headers=(("Retry-After", email.utils.formatdate(2**33, usegmt=True)),)), 600, 600),
        (Answer(429, headers=(("Retry-After", "soon"),)), 0, 1),
        ("down", 0, 1),
    ],
    ids=["seconds", "rate limit", "date", "nonsense", "down"],
)
def test_only_the_failed_range_is_repeated_after_the_pause_asked_for(hub, clock, monkeypatch, fault, least, most):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 100)
    with store_timeout(600), open_hub_file("datasets/lab/set/a.jsonl") as file:
        start = file.read(100)
        hub.fault = fault
        recover_at_the_first_pause(hub, clock)
        hub.requests.clear()
        assert start + file.read(100) == FILES["a.jsonl"][:200]
    assert len(hub.requests) == 2 and len(clock.pauses) == 1 and least <= clock.pauses[0] <= most


@pytest.mark.parametrize(
    ("name", "only", "fault"),
    [("a.jsonl", "/resolve/", 429), ("a.parquet", "/resolve/", 500), ("a.jsonl", "/api/", 429)],
)
def test_prepare_waits_for_the_hub_and_never_blames_the_file(hub, clock, tmp_path, name, only, fault):
    hub.fault, hub.only = fault, only
    with store_timeout(60):
        with pytest.raises(Unavailable, match=r"Hugging Face .* Gave up after 60 s"):
            prepare([f"hf://datasets/lab/set/{name}"], tmp_path / "out", val_fraction=0)
        recover_at_the_first_pause(hub, clock)
        report = prepare([f"hf://datasets/lab/set/{name}"], tmp_path / "out", val_fraction=0)
    assert report["splits"]["train"]["documents"] == len(TEXTS)


@pytest.mark.parametrize("fault", [429, 503, "down"])
def test_a_file_of_a_model_is_waited_for(hub, clock, fault):
    hub.fault = fault
    with pytest.raises(Unavailable):
        hub_file("lab/model", "a.jsonl")
    recover_at_the_first_pause(hub, clock)
    with store_timeout(60):
        assert hub_file("lab/model", "a.jsonl").read_bytes() == FILES["a.jsonl"]


def test_a_refusal_and_a_missing_file_are_not_waited_for(hub, clock):
    with store_timeout(60):
        with pytest.raises(FileNotFoundError):
            hub_file("lab/model", "absent")
        hub.fault = 401
        with pytest.raises(UserError, match="HF_TOKEN"):
            hub_file("lab/model", "a.jsonl")
    assert not clock.pauses


def test_a_rate_limit_never_passes_for_a_tokenizer_without_settings_and_a_cached_one_needs_no_hub(hub, clock):
    hub.fault, hub.only = 429, "tokenizer_config.json"
    with pytest.raises(Unavailable):
        download_tokenizer("lab/model")
    hub.fault = None
    folder = download_tokenizer("lab/model")
    assert (folder / "tokenizer_config.json").exists()
    hub.fault, hub.only = "down", ""
    with store_timeout(60):
        assert download_tokenizer("lab/model") == folder
    assert not clock.pauses
