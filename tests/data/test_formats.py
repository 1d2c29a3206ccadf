"""The same documents give the same shards, however they were saved; what is wrong is named."""

import csv
import gzip
import http.server
import io
import json
import struct
import threading

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from backports import zstd

from llm.config.data import PrepareConfig
from llm.data.prepare.inputs import find_inputs
from llm.data.prepare.readers import read_records
from llm.errors import UserError
from llm.stores import open_store
from llm.text import decode_text
from tests.data.stored import shard_bytes, stored_documents, stored_ids
from tests.harness import command, prepare

TEXTS = ['He said "hi", twice;\nthen left.', "naïve 東京 🙂", "", " padded\t", "a\u2028b", "last"] * 3
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
IDS = np.array([token for text in TEXTS for token in (*text.encode(), 256)])


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def as_csv(**options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows([["id", "text"], *enumerate(TEXTS)])
    return buffer.getvalue()


def as_stream(buffer):
    with pyarrow.ipc.new_stream(buffer, pyarrow.Table.from_pylist(ROWS).schema) as writer:
        writer.write(pyarrow.Table.from_pylist(ROWS))


def with_long_window(buffer):
    """As `zstd --long=31` writes from a pipe: the frame asks for 2 GiB. Its one block is not compressed."""
    data = JSONL.encode()
    buffer.write(b"\x28\xb5\x2f\xfd\x00\xa8" + (len(data) << 3 | 1).to_bytes(3, "little") + data)


def llmc(magic, version, dtype, count=None):
    return struct.pack("<3i", magic, version, count or len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()


PARQUET = written(lambda buffer: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer, row_group_size=4))
FILES = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-be"),
    "CRLF.JSONL": ("\n" + JSONL).replace("\n", "\r\n \r\n").encode(),
    "unended.ndjson": JSONL.rstrip().encode(),
    "capital.jsonl": JSONL.replace('"text"', '"Text"').encode(),
    "content.jsonl": JSONL.replace('"text"', '"content"').encode(),
    "changing-types.jsonl": JSONL.replace('"id": 1,', '"id": {"a": [null]},')
    .replace('"id": 2,', '"id": "x",')
    .encode(),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "pretty.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.json.ZST": b"".join(pyarrow.compress(half, "zstd", asbytes=True) for half in JSONL.encode().partition(b"last")),
    "long-window.jsonl.zst": written(with_long_window),
    "a.parquet.zst": zstd.compress(PARQUET),
    "a.csv": as_csv().encode(),
    "excel.csv": ("sep=;\r\n" + as_csv(delimiter=";") + ";\r\n\r\n").encode("utf-8-sig"),
    "spaced.csv": (
        "id, text\n" + "".join(f'{i}, "{t.replace(chr(34), 2 * chr(34))}"\n' for i, t in enumerate(TEXTS))
    ).encode(),
    "a.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "a.parquet": PARQUET,
    "a.parquet.gz": gzip.compress(PARQUET),
    "file.arrow": written(lambda buffer: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), buffer)),
    "stream.arrow": written(as_stream),
    "nanogpt.bin": IDS.astype("<u2").tobytes(),
    "bare-32.bin": IDS.astype("<u4").tobytes(),
    "bare-64.bin.gz": gzip.compress(IDS.astype("<i8").tobytes()),
    "bare-16.npy": IDS.astype("<u2").tobytes(),
    "bare-32.npy": IDS.astype("<u4").tobytes(),
    "llmc.bin": llmc(20240520, 1, "<u2"),
    "llmc-wide.bin": llmc(20240801, 7, "<u4"),
    "a.npy": written(lambda buffer: np.save(buffer, IDS.astype("uint16"))),
    "a.pt": written(lambda buffer: torch.save(torch.tensor(IDS, dtype=torch.int32), buffer)),
}


def prepared(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content)
    prepare([tmp_path / name], tmp_path / f"{name}.out", **settings)
    return tmp_path / f"{name}.out"


@pytest.fixture
def clean(tmp_path):
    out = prepared(tmp_path, "clean.jsonl", JSONL.encode(), val_fraction=0.4)
    assert sorted(stored_documents(out / "train") + stored_documents(out / "val")) == sorted(TEXTS)
    return shard_bytes(out)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_shards(tmp_path, clean, name):
    assert shard_bytes(prepared(tmp_path, name, FILES[name], val_fraction=0.4)) == clean


def test_folders_and_globs_of_text_files(tmp_path, clean, caplog):
    (tmp_path / "in/deep").mkdir(parents=True)
    for index, text in enumerate(TEXTS):
        encoding, suffix = [("utf-8-sig", "txt"), ("utf-16", "TXT"), ("utf-8", "txt")][index % 3]
        (tmp_path / f"in/deep/{index:02}.{suffix}").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    for name in ("README.md", ".hidden.txt", "photo.png"):
        (tmp_path / "in" / name).write_text("not data")
    for number, location in enumerate([tmp_path / "in", tmp_path / "in/**/??.*"]):
        with caplog.at_level("INFO", "dalsegno"):
            prepare([location], tmp_path / f"out{number}", val_fraction=0.4)
        assert shard_bytes(tmp_path / f"out{number}") == clean
    assert "skipped (3)" in caplog.text


@pytest.mark.parametrize(("unit", "expected"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"])])
def test_text_units(tmp_path, unit, expected):
    assert stored_documents(prepared(tmp_path, "a.txt", b"\na\nb\n \n\nc\n", text_unit=unit) / "train") == expected


def test_a_declared_encoding(tmp_path):
    assert stored_documents(prepared(tmp_path, "a.txt", "café".encode("cp1252"), encoding="cp1252") / "train") == [
        "café"
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrides_a_declared_encoding(tmp_path, encoding):
    out = prepared(tmp_path, "a.txt", "café".encode(encoding), encoding="cp1252")
    assert stored_documents(out / "train") == ["café"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["“Hello”", "一 is one\n", "Élan\n", "🙂 fine\n", "A 東京の空は青い。\n"])
def test_utf16_with_no_mark_is_read_whatever_its_first_character(tmp_path, text, encoding):
    assert stored_documents(prepared(tmp_path, "a.txt", text.encode(encoding)) / "train") == [text]
    assert decode_text(text.encode(encoding), "a.yaml") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一\n", "一一\n", "一开始就很好。\n", "Привет, мир\n"])
def test_utf16_with_no_mark_and_little_ascii_must_be_declared(tmp_path, text, encoding):
    content = text.encode(encoding)
    with pytest.raises(UserError, match="if it is UTF-16, give --encoding"):
        prepared(tmp_path, "a.txt", content)
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        decode_text(content, "a.yaml")
    assert stored_documents(prepared(tmp_path, "a.txt", content, encoding=encoding) / "train") == [text]


@pytest.mark.parametrize(
    ("name", "content", "text", "count"),
    [
        ("a.jsonl", rb'{"text": "a\ud83d b\udc80 \ud83d\ude42 \ufffd"}', "a\ufffd b\ufffd 🙂 \ufffd", 2),
        ("a.json", rb'["\ude42\ud83d"]', "\ufffd\ufffd", 2),
        ("a.txt", "cut \ud83d here".encode("utf-16", "surrogatepass"), "cut \ufffd here", 1),
        ("a.csv", "text\ncut \ud83d".encode("utf-8", "surrogatepass"), "cut \ufffd", 1),
        ("java.txt", b"\xed\xa0\xbd\xed\xb9\x82", "🙂", 0),
        ("pair.jsonl", rb'{"prompt": "\ud83d", "response": "b\ud83d"}', "\ufffdb\ufffd", 2),
    ],
)
def test_half_a_surrogate_pair_is_replaced_and_counted(tmp_path, name, content, text, count):
    (tmp_path / name).write_bytes(content)
    assert prepare([tmp_path / name], tmp_path / "out")["replaced_characters"] == count
    assert stored_documents(tmp_path / "out/train") == [text]


@pytest.mark.parametrize("pattern", ["in/a.parquet", "in", "*/*.parquet", "**/a.*"])
def test_from_an_object_store(tmp_path, clean, url, pattern):
    open_store(url).write("in/a.parquet", PARQUET)
    prepare([f"{url}/{pattern}"], tmp_path / "out", val_fraction=0.4)
    assert shard_bytes(tmp_path / "out") == clean


class Hub(http.server.BaseHTTPRequestHandler):
    """The few requests of the Hugging Face hub that reading a data set takes."""

    def do_GET(self):
        files = {"README.md": b"about", "data/a.parquet": PARQUET}
        path = self.path.partition("?")[0].replace("%2F", "/")
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
        if "/resolve/" in path:
            start, _, end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            body = files[path.partition("/resolve/main/")[2]][int(start) : int(end) + 1 if end else None]
        elif "/tree/" in path:
            entries.append({"type": "directory", "path": "data", "oid": "1" * 40})
            folder = path.partition("/tree/main")[2].strip("/")
            deep = "recursive=true" in self.path.lower()
            inside = [e for e in entries if e["path"].startswith(f"{folder}/".lstrip("/"))]
            body = json.dumps([e for e in inside if deep or e["path"].rpartition("/")[0] == folder]).encode()
        else:
            body = json.dumps({"id": "lab/set", "sha": "2" * 40}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize("path", ["", "/data", "/data/*.parquet", "/data/a.parquet"])
def test_from_the_hub(tmp_path, clean, monkeypatch, path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        options = ["--tokenizer", "bytes", "--seq-len", 16, "--val-fraction", 0.4]
        command("prepare", f"hf://datasets/lab/set{path}", "--out", tmp_path / "out", *options)
        server.shutdown()
    assert shard_bytes(tmp_path / "out") == clean


GOOD = b'{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'\n{"text": "cut\n' + GOOD, r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", GOOD + b'{"text": null}\n', r"line 2: the field 'text' is null"),
        ("a.jsonl", b'{"id": "1"}\n' + GOOD, r"line 1: the field 'text' is missing"),
        ("a.jsonl", GOOD + b'{"text": 5}\n', r"line 2: the field 'text' holds int"),
        ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n', r"line 2: .* not valid UTF-8 .*--encoding"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}\n', r"'question', 'answer'; choose one with --text-field"),
        ("a.jsonl", b"\n", r"no document"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', r"line 1: there are 2 token ids and 1 labels"),
        ("a.jsonl", b'{"input_ids": [1, 300], "labels": [1, 2]}', r"line 1: the token id 300"),
        ("a.jsonl", b'{"prompt": "a", "response": "' + b"b" * 20 + b'"}', r"line 1: .* 22 tokens, and a row holds 16"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', r"line 3: the array breaks off"),
        ("a.json", b'[{"text": "a"},\n{"text": null}]', r"line 2 \(item 2\)"),
        ("a.json", b'[{"text": "a"},', r"line 1: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(GOOD * 99)[:-9], r"damaged or cut short"),
        ("a.jsonl.zst", pyarrow.compress(GOOD * 99, "zstd", asbytes=True)[:-4], r"damaged or cut short"),
        ("a.csv", b'id,text\n1,"two\nlines"\n2,a,b\n', r"line 4: 3 cells, but the header \(line 1\) has 2"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', r"line 2: not valid CSV"),
        ("a.csv", b"first document\nsecond document\n", r"has no text field"),
        ("a.txt", b"fine\ncaf\xe9", r"line 2: .* not valid UTF-8"),
        ("a.parquet", PARQUET[:-20], r"not a readable Parquet file"),
        ("a.bin", b"\1\0\2", r"odd number of bytes"),
        ("a.bin", llmc(20240520, 1, "<u2", count=9999), r"promises 9,999 tokens"),
        ("a.bin", b"\1\0\0\2", r"the token id 512 is not among the 257"),
        ("a.npy", written(lambda buffer: np.save(buffer, np.array([{}]))), r"Pickled objects are never read"),
        ("a.pt", written(lambda buffer: torch.save({"a": torch.ones(2)}, buffer)), r"one tensor of integers"),
        ("a.dat", b"text", r"--format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_no_data_set(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, name, content)
    assert not list(tmp_path.rglob("index.json"))


def test_skipped_records_are_counted(tmp_path):
    long = b'{"text": "' + b"x" * 500 + b'"}\n'
    (tmp_path / "a.jsonl").write_bytes(b"{broken\n" + GOOD + long + b'{"text": null}\n' + GOOD)
    report = prepare([tmp_path / "a.jsonl"], tmp_path / "out", skip_bad_records=True, max_record_size=100)
    assert (report["documents"], report["skipped_records"]) == (2, 3)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'["'), ("a.csv", b"text\n"), ("a.txt", b"")]
)
def test_a_record_over_the_limit_is_refused_without_reading_it(tmp_path, name, start):
    with (tmp_path / name).open("wb") as file:
        file.write(start + b"x" * 3_000_000)
        file.truncate(2**40)  # sparse; reading it all would outlast the test's time-out
    records = read_records(find_inputs([str(tmp_path / name)], None)[0][0], PrepareConfig(max_record_size=1000), None)
    with pytest.raises(UserError, match="over the limit of 1,000 bytes"):
        raise UserError(next(records)[1].reason)


def test_a_token_file_named_val_is_the_validation_set(tmp_path):
    for name, ids in (("train.bin", [1, 2, 256]), ("val.bin", [3, 256])):
        np.array(ids, "<u2").tofile(tmp_path / name)
    prepare([tmp_path / "*.bin"], tmp_path / "out", val_fraction=None)
    assert (stored_ids(tmp_path / "out/train"), stored_ids(tmp_path / "out/val")) == ([1, 2, 256], [3, 256])
