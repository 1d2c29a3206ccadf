"""Input within the limits of docs/data.md is read. Beyond one it is refused, under a cap on memory and CPU time."""

import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import torch
from backports import zstd

from llm.data.prepare.limits import MAX_BLANK_LINES, MAX_COLUMNS, MAX_CSV_HEADER_SIZE
from tests.data import token_writers as writers
from tests.data.stored import stored_documents
from tests.harness import ROOT, prepare

# Prepares each folder with 1 GiB of memory beyond the imports, and prints the refusals.
UNDER_A_CAP = """
import json, resource, sys
import psutil, pyarrow.parquet
from llm.config.data import PrepareConfig
from llm.data.prepare.job import PrepareJob
from llm.data.prepare.pipeline import prepare
from llm.errors import UserError

pyarrow.set_cpu_count(1)
memory = psutil.Process().memory_info().data + 2**30
resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
messages = []
for folder in sys.argv[1:]:
    config = PrepareConfig(tokenizer="bytes", max_record_size="32mib", skip_bad_records=folder.endswith("skipping"))
    try:
        prepare(PrepareJob([folder], 16, config), f"{folder}.out", workers=1)
        messages.append("prepared")
    except UserError as error:
        messages.append(str(error))
print(json.dumps(messages))
"""


def endless(start, unit=b"x"):
    """A small zstd file that unpacks to `start`, and then to 16 GiB of `unit`."""
    return zstd.compress(start) + zstd.compress(unit * (2**24 // len(unit))) * 2**10


def pt_with_pickle(edit):
    buffer = io.BytesIO()
    torch.save(torch.tensor([1]), buffer)
    edited = io.BytesIO()
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, edit(source.read(name)) if name.endswith(".pkl") else source.read(name))
    return edited.getvalue()


def parquet_of_one_huge_value():
    """The value is stored once, and 256 rows of it would take 10 GiB."""
    column = pyarrow.DictionaryArray.from_arrays([0] * 256, ["x" * 40 * 2**20])
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), buffer, compression="zstd", store_schema=False)
    return buffer.getvalue()


def beyond_the_limits():
    """Return the files of each case, and what its refusal says."""
    too_long = "over the limit of 33,554,432 bytes"
    index = writers.megatron([[1, 2]])
    huge = 2**31 - 1
    doubling_tuple = b"K\0" + (pickle.DUP + pickle.TUPLE2) * 60
    return {
        "line": ({"a.jsonl.zst": endless(b'{"text": "')}, too_long),
        "array item": ({"a.json.zst": endless(b'["')}, too_long),
        "cell": ({"a.csv.zst": endless(b'text\n"', b"x" * 1023 + b"\n")}, too_long),
        "text": ({"a.txt.zst": endless(b"", b"x\n")}, too_long),
        "parquet value": ({"a.parquet": parquet_of_one_huge_value()}, too_long),
        "ratio, skipping": ({"a.jsonl.zst": endless(b"")}, "unpacks to over 1,000 times its size"),
        "window": ({"a.jsonl.zst": b"\x28\xb5\x2f\xfd\x00\xb0\x09\0\0\n"}, "over the limit of 2 GiB"),
        "blank lines": ({"a.jsonl.zst": endless(b"", b"\n")}, f"{MAX_BLANK_LINES:,} blank lines"),
        "nesting in a line": ({"a.jsonl": '{"a": ' + "[" * 10**6 + "}"}, "nested too deeply"),
        "nesting in an array": ({"a.json": "[" * 10**6}, "nested too deeply"),
        "digits": ({"a.json": "[" + "1" * 10**5 + "]"}, "4,300 digits"),
        "header": ({"a.csv.zst": endless(b"text")}, f"{MAX_CSV_HEADER_SIZE:,} characters"),
        "columns": ({"a.csv": "text" + "," * MAX_COLUMNS}, f"{MAX_COLUMNS:,} columns"),
        "cells": ({"a.csv.zst": zstd.compress(b"text\n" + b"ab," * 10**7)}, f"{MAX_COLUMNS:,} columns"),
        "npy header": ({"a.npy": b"\x93NUMPY\2\0" + struct.pack("<I", huge)}, "over the limit of 10,000 bytes"),
        "idx counts": (index | {"a_text_document.idx": struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, huge, 1)}, "promises"),
        "indexed document": (
            writers.datatrove([[1, 2]]) | {"00000_shuffled.ds.index": struct.pack("<Q", huge)},
            too_long,
        ),
        "pickle size": ({"a.pt": b"\x80\x04" + pickle.BINBYTES + struct.pack("<I", huge)}, "Only a plain tensor"),
        "pickle memo": ({"a.pt": b"\x80\x02N" + pickle.LONG_BINPUT + struct.pack("<I", huge) + b"."}, "plain tensor"),
        "pickle hashing": ({"a.pt": pt_with_pickle(lambda _: b"\x80\x02}" + doubling_tuple + b"Ns.")}, "plain tensor"),
        "expanded tensor": (
            {
                "a.pt": pt_with_pickle(
                    lambda data: data.replace(b"K\1\x85", b"J\xff\xff\xff\x7f\x85", 1).replace(b"K\1\x85", b"K\0\x85")
                )
            },
            "plain tensor",
        ),
        "card": ({"a.txt": "a", "README.md": " " * (2**24 + 1)}, "over the limit of 16,777,216 bytes"),
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_input_beyond_a_limit_is_refused_under_a_cap(tmp_path):
    cases = beyond_the_limits()
    folders = [writers.save(tmp_path / name, files) for name, (files, _) in cases.items()]
    process = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *folders], capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    for folder, (_, expected), message in zip(folders, cases.values(), json.loads(process.stdout), strict=True):
        assert expected in message and str(folder) in message


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 499 + "]" * 499 + "}", "a"),
        ("a.jsonl", "\n" * MAX_BLANK_LINES + '{"text": "a"}', "a"),
        ("a.csv", "text" + "," * (MAX_COLUMNS - 1) + "\na" + "," * (MAX_COLUMNS - 1), "a"),
        ("a.csv", 'text\n"a\n' + "," * MAX_COLUMNS + '"', "a\n" + "," * MAX_COLUMNS),
    ],
    ids=["nesting", "blank lines", "columns", "delimiters in quotes"],
)
def test_input_at_a_limit_is_read(tmp_path, name, content, text):
    prepare([writers.save(tmp_path / "in", {name: content})], tmp_path / "out", seq_len=4096)
    assert stored_documents(tmp_path / "out/train") == [text]
