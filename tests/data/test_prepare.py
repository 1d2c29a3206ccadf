import json
import os
import random
import signal
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import MDSWriter

from dalsegno.commands.inspection import inspect
from llm.config.data import PrepareConfig
from llm.data import mds
from llm.data.dataset import open_dataset
from llm.data.prepare import encoder
from llm.data.prepare.encoder import RecordEncoder
from llm.data.prepare.merge import merge
from llm.data.tokenizer import load_tokenizer, train_tokenizer
from llm.errors import Unavailable, UserError
from llm.stores import open_store
from tests.data.stored import shard_bytes, stored_documents, stored_ids, stored_rows
from tests.harness import Launch, from_hub, prepare, shared

GPT2 = "openai-community/gpt2"


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Many batches of work, and many shards of 50 kB."""
    rng = random.Random(0)
    texts = [f"{index} " + "word " * rng.randrange(400) for index in range(900)]
    return write(tmp_path_factory.mktemp("large") / "in.jsonl", texts), {"shard_size": 50_000, "val_fraction": 0.2}


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text(max_size=90), min_size=1, max_size=12), st.integers(2, 300), st.integers(1, 900))
def test_packing_drops_nothing(tmp_path_factory, texts, length, shard_size):
    folder = tmp_path_factory.mktemp("packing")
    report = prepare([write(folder / "in.jsonl", texts)], folder / "out", length, shard_size=shard_size)
    *full, last = stored_rows(folder / "out/train")
    assert all(len(row) == length for row in full) and 0 < len(last) <= length
    assert stored_documents(folder / "out/train") == texts
    assert report["tokens"] == report["tokens_in"] == sum(len(text.encode()) + 1 for text in texts)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(0, 70), max_size=12), st.integers(2, 40), st.integers(260, 500), st.integers(0, 12))
def test_shards_do_not_depend_on_how_the_tokens_arrive_or_where_the_writer_resumes(
    sizes, length, shard_size, resume_at
):
    token_ids = np.arange(sum(sizes), dtype=np.uint16)

    def shards_of(pieces, resume_at=None):
        files = {}
        store = mock.Mock(upload=lambda key, path: files.update({key: path.read_bytes()}))
        writer = mds.SplitWriter(store, "train", length, token_ids.dtype, shard_size)
        for number, piece in enumerate(pieces):
            if number == resume_at:
                state = json.loads(json.dumps(writer.state_dict()))
                pending_rows = writer.pending_rows()
                writer.close()
                writer = mds.SplitWriter(store, "train", length, token_ids.dtype, shard_size)
                writer.load_state_dict(state, pending_rows)
            writer.add_tokens(piece)
        writer.finish()
        writer.close()
        assert writer.num_tokens == len(token_ids)
        return writer.shards, files

    assert shards_of(np.split(token_ids, np.cumsum(sizes, dtype=int)), resume_at) == shards_of([token_ids])


@pytest.mark.parametrize("length", [9, 256, 70_000])
def test_the_bytes_are_those_of_streamings_own_writer(tmp_path, length):
    prepare([write(tmp_path / "in.jsonl", ["ab" * 40_000])], tmp_path / "ours", length)
    with MDSWriter(
        columns={"tokens": "ndarray:uint16"}, out=str(tmp_path / "theirs"), hashes=["xxh3_128"], size_limit=2**25
    ) as out:
        for row in stored_rows(tmp_path / "ours/train"):
            out.write({"tokens": np.array(row, np.uint16)})
    for name in ("shard.00000.mds", "index.json"):
        assert (tmp_path / "ours/train" / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()


@pytest.mark.parametrize(("name", "count"), [("valid", 258_277), ("test", 295_505)])
def test_wikitext_token_counts(tmp_path, name, count):
    corpus, _ = shared(f"wikitext2-{name}.jsonl"), from_hub(lambda: load_tokenizer(GPT2))
    report = prepare([corpus], tmp_path / "out", 1024, tokenizer=GPT2, val_fraction=None)
    assert (report["documents"], report["tokens"], report["dtype"]) == (60, count + 60, "uint16")
    assert report["splits"]["val"]["documents"] > 0


def test_any_number_of_workers_writes_the_same_bytes(large, tmp_path):
    for workers in (1, 5):
        prepare([large[0]], tmp_path / str(workers), workers=workers, **large[1])
    assert shard_bytes(tmp_path / "1") == shard_bytes(tmp_path / "5")
    train, val = (set(stored_documents(tmp_path / "1" / split)) for split in ("train", "val"))
    assert not train & val and 0.15 < len(val) / 900 < 0.25


def prepare_until_killed(inputs, out, options):
    flush, flushes = mds.SplitWriter._flush_shard, iter(range(30, -1, -1))
    mds.SplitWriter._flush_shard = lambda self: flush(self) if next(flushes) else os.kill(os.getpid(), signal.SIGKILL)
    prepare(inputs, out, **options)


def test_a_killed_preparation_is_no_data_set_and_goes_on_where_it_was(large, tmp_path):
    Launch(tmp_path, prepare_until_killed, ([large[0]], tmp_path / "out", large[1])).expect(-9)
    with pytest.raises(UserError, match="unfinished"):
        open_dataset(str(tmp_path / "out"))
    first = (tmp_path / "out/train/shard.00000.mds").stat().st_mtime_ns
    resumed, whole = (prepare([large[0]], tmp_path / name, **large[1]) for name in ("out", "whole"))
    assert resumed | {"path": ""} == whole | {"path": ""}
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "whole")
    assert (tmp_path / "out/train/shard.00000.mds").stat().st_mtime_ns == first


def test_a_failed_last_upload_leaves_no_index_and_a_rerun_completes(corpus, url, gate, tmp_path, monkeypatch):
    monkeypatch.setenv("DALSEGNO_STORE_TIMEOUT", "0.1s")
    prepare([corpus], tmp_path / "local", shard_size=2000)
    expected = shard_bytes(tmp_path / "local")
    gate.fault, gate.only = 503, max(expected)
    with pytest.raises(Unavailable):
        prepare([corpus], url, shard_size=2000)
    assert not any(key.endswith("index.json") for key in open_store(url).list())
    gate.fault = None
    prepare([corpus], url, shard_size=2000)
    assert {key: open_store(url).read(key) for key in expected} == expected
    assert inspect(url)["ok"]


@pytest.mark.parametrize("files", [1, 4])
def test_parts_merge_into_the_whole(documents, tmp_path, files):
    inputs = [write(tmp_path / f"{index}.jsonl", documents[index::files]) for index in range(files)]
    for part in (1, 3):
        prepare(inputs, tmp_path / "parts", part=(part, 3), val_fraction=0.3)
    with pytest.raises(UserError, match="not finished: 2"):
        merge(str(tmp_path / "parts"))
    prepare(inputs, tmp_path / "parts", part=(2, 3), val_fraction=0.3, eos=False)
    with pytest.raises(UserError, match="different inputs or settings"):
        merge(str(tmp_path / "parts"))
    prepare(inputs, tmp_path / "parts", part=(2, 3), val_fraction=0.3, overwrite=True)
    merged, whole = merge(str(tmp_path / "parts")), prepare(inputs, tmp_path / "whole", val_fraction=0.3)
    assert merged["tokens"] == merged["tokens_in"] == whole["tokens"]
    for split in ("train", "val"):
        assert sorted(stored_documents(tmp_path / "parts" / split)) == sorted(
            stored_documents(tmp_path / "whole" / split)
        )
    assert inspect(str(tmp_path / "parts"))["ok"]


def test_edited_input_gives_new_shards_and_other_input_needs_overwrite(tmp_path):
    path = write(tmp_path / "in.jsonl", ["first"] * 30)
    prepare([path], tmp_path / "out", shard_size=400)
    times = path.stat()
    write(path, ["other"] * 30)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    prepare([path], tmp_path / "out", shard_size=400)
    assert stored_documents(tmp_path / "out/train") == ["other"] * 30
    with pytest.raises(UserError, match="--overwrite"):
        prepare([write(tmp_path / "short.jsonl", ["x"])], tmp_path / "out")
    with pytest.raises(UserError, match="--overwrite"):
        prepare([tmp_path / "short.jsonl"], tmp_path / "out", part=(1, 2))
    prepare([tmp_path / "short.jsonl"], tmp_path / "out", overwrite=True)
    assert len(shard_bytes(tmp_path / "out")) == 1 and stored_documents(tmp_path / "out/train") == ["x"]
    (tmp_path / "out/train/notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt is not part of a data set"):
        prepare([path], tmp_path / "out", overwrite=True)


def test_few_documents_still_give_both_splits_and_one_is_said_to_be_too_few(tmp_path):
    for fraction in (1e-9, 0.999999):
        report = prepare([write(tmp_path / "in.jsonl", ["a", "b"])], tmp_path / str(fraction), val_fraction=fraction)
        assert [split["documents"] for split in report["splits"].values()] == [1, 1]
    with pytest.raises(UserError, match="single document"):
        prepare([write(tmp_path / "one.jsonl", ["a"])], tmp_path / "one", val_fraction=0.1)


@pytest.mark.parametrize(("fraction", "passes"), [(1e-9, 1), (0.999999, 2)])
def test_a_single_document_is_encoded_again_only_if_it_fell_to_validation(tmp_path, fraction, passes):
    with (
        mock.patch("llm.data.prepare.pipeline.DEFAULT_VAL_FRACTION", fraction),
        mock.patch.object(RecordEncoder, "encode", autospec=True, side_effect=RecordEncoder.encode) as encode,
    ):
        report = prepare([write(tmp_path / "one.jsonl", ["abc"])], tmp_path / "one", val_fraction=None)
    assert list(report["splits"]) == ["train"] and report["tokens"] == 4 and encode.call_count == passes


def word_tokenizer(folder, template, extra_words=0):
    words = ["<s>", "</s>", "a", "b", "<", "/", "s", ">", "</", *map(str, range(extra_words))]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.add_special_tokens(["<s>", "</s>"])
    model.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    model.enable_truncation(3)
    folder.mkdir()
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": {"content": "</s>"}}')
    return str(folder)


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(("bos", "eos"), [(False, True), (True, True), (True, False)])
def test_each_document_gets_exactly_the_special_tokens_asked_for(tmp_path, template, bos, eos):
    name = word_tokenizer(tmp_path / "tokenizer", template)
    prepare([write(tmp_path / "in.jsonl", ["a </s> b"] * 2)], tmp_path / "out", tokenizer=name, bos=bos, eos=eos)
    assert stored_ids(tmp_path / "out/train") == ([0] * bos + [2, 8, 6, 7, 3] + [1] * eos) * 2


def test_a_large_vocabulary_is_stored_in_32_bits(tmp_path):
    name = word_tokenizer(tmp_path / "tokenizer", "$A", extra_words=70_000)
    assert prepare([write(tmp_path / "in.jsonl", ["69999"])], tmp_path / "out", tokenizer=name)["dtype"] == "uint32"
    assert stored_ids(tmp_path / "out/train") == [70_008, 1]


def test_a_learned_tokenizer_round_trips_and_can_be_reused(corpus, documents, tmp_path):
    report = prepare([corpus], tmp_path / "a", tokenizer="train:280")
    tokenizer = load_tokenizer(str(tmp_path / "a"))
    assert report["tokenizer"]["vocab_size"] == 280
    ids = stored_ids(tmp_path / "a/train")
    assert tokenizer.decode(ids) == "".join(f"{text}<|endoftext|>" for text in documents)
    assert tokenizer.byte_lengths()[ids].sum() == len("".join(documents).encode()) > 2 * len(ids)
    prepare([corpus], tmp_path / "b", tokenizer="train:280")
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b")


def test_a_tiktoken_encoding_keeps_its_ids(documents, monkeypatch, capfd):
    tiktoken = pytest.importorskip("tiktoken")
    from tiktoken_ext.openai_public import r50k_pat_str

    tokens = [bytes([byte]) for byte in range(256)] + [b"th", b"at", b"the", b" the", b" c", b" cat", b"  ", b"\n\n"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding(
        "x1k_base", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 270}
    )
    monkeypatch.setattr(tiktoken, "list_encoding_names", lambda: ["x1k_base"])
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    tokenizer, text = load_tokenizer("x1k_base"), "  \n\n  ".join(documents) + "<|endoftext|>"
    assert (tokenizer.copy().encode(text), tokenizer.eos_id) == (encoding.encode_ordinary(text), 270)
    assert not capfd.readouterr().out


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("joint", [" ", "\n  ", ""])
def test_a_long_document_is_cut_only_where_no_token_changes(documents, monkeypatch, prefix, joint):
    tokenizer = train_tokenizer("train:300", documents)
    if prefix:  # as SentencePiece models do
        tokenizer.backend.normalizer = tokenizers.normalizers.Prepend("_")
    monkeypatch.setattr(encoder, "CHUNK_SIZE", 300)
    text = " ".join(documents * 3).replace(" ", joint)
    assert RecordEncoder(tokenizer, PrepareConfig(eos=False), 16).encode(text).tolist() == tokenizer.encode(text)


def test_a_huge_document_takes_memory_in_proportion_to_its_text(tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("some words\n" * 400_000)
    sizes, ids = [], RecordEncoder._tokenize
    monkeypatch.setattr(RecordEncoder, "_tokenize", lambda self, text: sizes.append(len(text)) or ids(self, text))
    tracemalloc.start()
    prepare([tmp_path / "in.txt"], tmp_path / "out", 2048)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(sizes) < 2 * encoder.CHUNK_SIZE and sum(sizes) < 1.01 * 4_400_000
    assert peak < 10 * 4_400_000


def test_prompts_are_not_scored_and_ready_labels_are_kept(tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "ab", "response": "c"}')
    (tmp_path / "ready.jsonl").write_text('{"input_ids": [5, 6, 7, 1, 1], "labels": [-100, 9, 7, -100, -100]}')
    for name, ids, labels in (("pairs", [97, 98, 99, 256], [-100, -100, 99, 256]), ("ready", [5, 6, 7], [-100, 9, 7])):
        prepare([tmp_path / f"{name}.jsonl"], tmp_path / name)
        assert stored_rows(tmp_path / name / "train") == [ids]
        assert stored_rows(tmp_path / name / "train", "labels") == [labels]
    with pytest.raises(UserError, match="cannot share a data set"):
        prepare([tmp_path / "pairs.jsonl", write(tmp_path / "text.jsonl", ["a"])], tmp_path / "both")
