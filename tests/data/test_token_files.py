"""Token files of other trainers give their documents' ids, and nothing else; padding is not trained on."""

import functools
import io
import json
import pickle
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

from llm.config.data import DataConfig, PrepareConfig
from llm.data.prepare.sources import find_sources
from llm.errors import UserError
from llm.stores import open_store
from tests.data import token_writers as writers
from tests.data.stored import shard_bytes, stored_ids, stored_rows
from tests.data.token_writers import flat, save
from tests.harness import prepare

EOS = 256
BODIES = [[1 + (7 * number + 3 * place) % 120 for place in range(3 + number)] for number in range(12)]
DOCUMENTS = [[*body, EOS] for body in BODIES]
IDS = [token for document in DOCUMENTS for token in document]
WITH_INDEX = {
    **{dtype: functools.partial(writers.megatron, dtype=dtype) for dtype in ("int16", "uint16", "int32", "int64")},
    "float32": functools.partial(writers.megatron, dtype="float32"),
    "float64": functools.partial(writers.megatron, dtype="float64"),
    "GPT-NeoX's code for float32": functools.partial(writers.megatron, dtype="float32", code=6),
    "sentences": functools.partial(writers.megatron, sentence_length=2),
    "ungrouped sequences": functools.partial(writers.megatron, starts=[0]),
    "lazy": writers.megatron_lazy,
    "olmo": writers.olmo,
    "olmo 32": functools.partial(writers.olmo, dtype="uint32"),
    "datatrove": writers.datatrove,
    "datatrove 32": functools.partial(writers.datatrove, dtype="uint32"),
    "datatrove 32, no metadata": functools.partial(writers.datatrove, dtype="uint32", metadata=False),
    "litdata": writers.litdata,
    "litdata, default loader": functools.partial(writers.litdata, tokens_loader=False),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The shards of the documents, with each in the split that its hash gives."""
    folder = tmp_path_factory.mktemp("expected")
    save(folder, {"a.jsonl": "".join(json.dumps({"text": bytes(body).decode()}) + "\n" for body in BODIES)})
    assert len(prepare([folder / "a.jsonl"], folder / "out", val_fraction=0.4)["splits"]) == 2
    return shard_bytes(folder / "out")


@pytest.mark.parametrize("has_eos", [True, False])
@pytest.mark.parametrize("layout", WITH_INDEX)
def test_an_index_gives_the_type_and_the_documents(tmp_path, expected, layout, has_eos):
    folder = save(tmp_path / "in", WITH_INDEX[layout](DOCUMENTS if has_eos else BODIES))
    report = prepare([folder], tmp_path / "out", val_fraction=0.4)
    assert shard_bytes(tmp_path / "out") == expected
    assert report["special_tokens_added"] == (0 if has_eos else len(BODIES))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_megatron_ids_of_one_byte(tmp_path, dtype):
    prepare([save(tmp_path / "in", writers.megatron(BODIES, dtype))], tmp_path / "out")
    assert stored_ids(tmp_path / "out/train") == IDS


@pytest.mark.parametrize("names", ["a_text_document", "*.bin", "*.idx", "*", "a_text_document.idx a_text_document.bin"])
def test_any_name_of_a_megatron_data_set_will_do(tmp_path, names):
    save(tmp_path / "in", writers.megatron(DOCUMENTS, "int32", sentence_length=2))
    prepare([tmp_path / "in" / name for name in names.split()], tmp_path / "out")
    assert stored_ids(tmp_path / "out/train") == IDS


@pytest.mark.parametrize("name", ["", "/a_text_document", "/a_text_document.bin"])
def test_an_index_is_found_in_an_object_store(tmp_path, url, name):
    for key, content in writers.megatron(BODIES, "int32").items():
        open_store(url).write(f"in/{key}", content)
    prepare([f"{url}/in{name}"], tmp_path / "out")
    assert stored_ids(tmp_path / "out/train") == IDS


def test_an_edited_index_gives_new_shards(tmp_path):
    for documents in ([[1, 2, 3]], [[1], [2, 3]]):
        prepare([save(tmp_path / "in", writers.megatron(documents))], tmp_path / "out")
    assert stored_ids(tmp_path / "out/train") == [1, EOS, 2, 3, EOS]


def test_special_tokens_follow_the_options_and_packed_sequences_get_none(tmp_path):
    def ids(documents, **settings):
        folder = save(tmp_path / "in", writers.megatron(documents))
        prepare([folder], tmp_path / "out", overwrite=True, tokenizer=writers.words(tmp_path, 10), **settings)
        return stored_ids(tmp_path / "out/train")

    assert ids([[1, 2], [3]], eos=False) == [1, 2, 3]
    assert ids([[1, 2], [8, 3, 9]], bos=True) == [8, 1, 2, 9, 8, 3, 9]
    assert ids([[9, 1, 2], [9, 3]]) == [9, 1, 2, 9, 3]
    assert ids([[1, 9, 2], [3, 4, 5], [6, 7, 9], [1]]) == [1, 9, 2, 3, 4, 5, 6, 7, 9, 1]


@pytest.mark.parametrize(
    ("documents", "filling"),
    [([[1, 2, 9], [3, 9]], [9] * 5), ([[8, 1, 2], [8, 3]], [8] * 5), ([[1, 2, 9], [3, 3]], [])],
)
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_a_packed_litgpt_chunk_loses_its_header_and_its_filling(tmp_path, documents, filling, dtype):
    folder = save(tmp_path / "in", writers.litgpt_packed(documents, filling, dtype))
    report = prepare([folder], tmp_path / "out", tokenizer=writers.words(tmp_path, 10))
    assert stored_ids(tmp_path / "out/train") == documents[0] + documents[1]
    assert (report["documents"], report["padding_removed"]) == (2, len(filling))


def test_training_takes_compressed_litdata_folders_for_raw_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DALSEGNO_CACHE", str(tmp_path / "cache"))
    for split, documents in {"train": DOCUMENTS, "val": [[5, EOS]]}.items():
        chunk, index = writers.litdata(documents).values()
        files = {"chunk-0-0.zstd.bin": zstd.compress(chunk), "index.json": index.replace(b".bin", b".zstd.bin")}
        save(tmp_path / "in" / split, files)
    sources = find_sources(DataConfig(path=str(tmp_path / "in"), prepare=PrepareConfig(tokenizer="bytes")), 16)
    assert stored_ids(sources.train["main"].store.url) == IDS
    assert stored_ids(sources.validation["main"].store.url) == [5, EOS]


@pytest.fixture(scope="module")
def large_tokenizer(tmp_path_factory):
    return writers.words(tmp_path_factory.mktemp("tokenizer"), 66_000)


def test_headerless_ids_of_a_large_vocabulary(tmp_path, large_tokenizer):
    ids = [0x8B1F, 8, 65_537, 40_000, 7, 65_999]
    save(tmp_path, {"wide.npy": flat([ids], "uint32"), "narrow.bin": flat([[40_000, 7, 9, 11]], "uint16")})
    prepare([tmp_path / "wide.npy"], tmp_path / "wide", tokenizer=large_tokenizer)
    assert stored_ids(tmp_path / "wide/train") == ids
    with pytest.raises(UserError, match=r"16-bit token ids.*--token-dtype"):
        prepare([tmp_path / "narrow.bin"], tmp_path / "narrow", tokenizer=large_tokenizer)


def test_the_type_can_be_given(tmp_path):
    save(tmp_path, {"a.bin": bytes(range(1, 200))})
    with pytest.raises(UserError, match="--token-dtype"):
        prepare([tmp_path / "a.bin"], tmp_path / "out")
    prepare([tmp_path / "a.bin"], tmp_path / "out", token_dtype="uint8")
    assert stored_ids(tmp_path / "out/train") == list(range(1, 200))


def cut(files, name, size):
    return files | {name: files[name][:size]}


MEGATRON = writers.megatron(DOCUMENTS)
LITDATA = writers.litdata(DOCUMENTS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (cut(MEGATRON, "a_text_document.bin", -2), "lists more tokens than"),
        (MEGATRON | {"a_text_document.bin": flat([IDS, [1]], "uint16")}, "lists fewer tokens than"),
        (cut(MEGATRON, "a_text_document.idx", -8), "its header promises"),
        (MEGATRON | {"a_text_document.idx": b"0\n12\n"}, "no index of Megatron's"),
        ({"a.bin": MEGATRON["a_text_document.idx"]}, "is a Megatron index"),
        (writers.megatron([[1.5]], "float32"), "not whole numbers"),
        (cut(writers.olmo(DOCUMENTS, "uint32"), "part-0-00000.npy", 2 * len(IDS)), "does not fit the"),
        (cut(writers.olmo(DOCUMENTS), "part-0-00000.csv.gz", -9), "csv.gz is damaged or cut short"),
        (writers.datatrove(DOCUMENTS) | {"00000_shuffled.ds.loss": b"\1\0"}, "out of the loss"),
        (writers.olmo(DOCUMENTS) | {"labels_mask_part_0000.npy": b"\1\0"}, "seems to be a mask"),
        ({"chunk-0-0.bin": LITDATA["chunk-0-0.bin"]}, "Put the index.json"),
        (writers.litdata(DOCUMENTS, data_format="pickle"), "nothing is unpickled"),
        (LITDATA | {"index.json": LITDATA["index.json"].replace(b"}],", b'}, {"filename": "b"}],')}, "is missing"),
        ({"a.bin": struct.pack("<2i", 20240522, 1).ljust(2000, b"\0")}, "llm.c's that holds no training tokens"),
        ({"a.bin": pickle.dumps(IDS)}, "is a pickle"),
        ({"a.npy": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS"),
        ({"a.bin": "plain words " * 10}, "--format text"),
        ({"a.bin": flat([IDS], "uint32")[:-2]}, "every other token id is 0"),
        ({"a.bin": flat([IDS, [70_000]], "uint32")}, "the token id 70000 is not among the 257"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_whole_token_file_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare([save(tmp_path / "in", files)], tmp_path / "out")
    assert not (tmp_path / "out/train/index.json").exists()


def padded(documents, pad_id, side, length=20):
    for document in documents:
        padding = length - len(document)
        left = padding if side == "left" else 0
        right = padding - left
        mask = [0] * left + [1] * len(document) + [0] * right
        yield {"input_ids": [pad_id] * left + document + [pad_id] * right, "attention_mask": mask}


def save_rows(path, rows):
    rows = list(rows)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".npy":
        buffer = io.BytesIO()
        np.save(buffer, [row["input_ids"] for row in rows])
        path.write_bytes(buffer.getvalue())
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [path]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("name", "pad_id"), [("a.jsonl", 0), ("a.parquet", EOS)])
def test_an_attention_mask_removes_the_padding(tmp_path, name, pad_id, side):
    rows = [row | {"labels": 1} for row in padded(DOCUMENTS, pad_id, side)]  # a class, as in GLUE
    report = prepare(save_rows(tmp_path / name, rows), tmp_path / "out")
    assert stored_ids(tmp_path / "out/train") == IDS
    assert report["padding_removed"] == 20 * len(DOCUMENTS) - len(IDS)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.npy"])
def test_padding_with_no_mask_is_recognised_or_asked_for(tmp_path, name, side):
    def ids(pad_id, /, **settings):
        rows = [{"input_ids": row["input_ids"]} for row in padded(DOCUMENTS, pad_id, side)]
        prepare(save_rows(tmp_path / name, rows), tmp_path / "out", overwrite=True, **settings)
        return stored_ids(tmp_path / "out/train")

    assert ids(EOS) == ids(0, pad_id=0) == IDS
    assert len(ids(0, pad_id=-1)) == 20 * len(DOCUMENTS)
    with pytest.raises(UserError, match="give --pad-id 0"):
        ids(0)


@pytest.mark.parametrize(
    "masks",
    [{"labels": [0, 0, -100, 6, 7, 0]}, {"completion_mask": [0, 0, 0, 1, 1, 1]}, {"loss_mask": [0, 0, 0, 1, 1, 0]}],
)
def test_labels_and_loss_masks_follow_the_attention_mask(tmp_path, masks):
    row = {"text": "abc", "tokens": [0, 0, 5, 6, 7, 0], "attention_mask": [False, False, True, True, True, False]}
    prepare(save_rows(tmp_path / "a.jsonl", [row | masks]), tmp_path / "out", text_field="tokens")
    assert stored_rows(tmp_path / "out/train") == [[5, 6, 7]]
    assert stored_rows(tmp_path / "out/train", "labels") == [[-100, 6, 7]]


@pytest.mark.parametrize("mask", [[1], None, [1, "1"]])
def test_a_mask_that_does_not_fit_is_named(tmp_path, mask):
    rows = [{"input_ids": [1, 2], "attention_mask": [1, 1]}, {"input_ids": [1, 2], "attention_mask": mask}]
    with pytest.raises(UserError, match="line 2: the field 'attention_mask' must"):
        prepare(save_rows(tmp_path / "a.jsonl", rows), tmp_path / "out")
