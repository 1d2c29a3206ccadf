"""Several examples in a row: how full the rows are, and that the model learns from them as if each stood alone."""

import json
import random
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dalsegno.models.exporting import export
from llm.config.data import DataConfig
from llm.data import mds
from llm.data.dataset import open_dataset
from llm.data.prepare import best_fit, encoder
from llm.data.prepare.records import LabeledExample
from llm.data.stream.collator import Collator
from llm.data.stream.shards import ShardReader
from llm.objectives.next_token import NextToken
from tests.data.chats import CHATML, chat_tokenizer, dialogue, stored_examples, write_chats, write_records
from tests.data.stored import shard_bytes, stored_rows
from tests.harness import assert_identical, prepare
from tests.hooks import stop_after
from tests.model import nets


def numbered_example(number, length):
    return LabeledExample(np.full(length, number, np.uint32), np.full(length, -number, np.int32))


def pack(lengths, seq_len, resume_at=None):
    """The rows that a pool makes of examples with these lengths, as lists of the examples' numbers."""
    pool = best_fit.ExamplePool(seq_len)
    rows = []
    for number, length in enumerate(lengths):
        if number == resume_at:
            state = pool.state_dict()
            pool = best_fit.ExamplePool(seq_len)
            pool.load_state_dict(state, np.dtype("uint32"))
        rows += pool.add(numbered_example(number, length))
    rows += pool.drain()
    assert all((example.labels == -example.token_ids.astype(int)).all() for row in rows for example in row)
    return [[int(example.token_ids[0]) for example in row] for row in rows]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.integers(1, 20), max_size=60), st.integers(1, 5), st.integers(1, 40), st.integers(0, 60))
def test_every_example_is_in_one_row_that_holds_it_wherever_the_pool_is_resumed(lengths, pool_rows, limit, resume_at):
    with mock.patch.multiple(best_fit, POOL_TOKENS=0, MIN_POOL_ROWS=pool_rows, MAX_POOL_EXAMPLES=limit):
        rows = pack(lengths, 20)
        assert pack(lengths, 20, resume_at) == rows
        pool = best_fit.ExamplePool(20)
        waiting = []
        for number, length in enumerate(lengths):
            waiting.append(number)
            for row in pool.add(numbered_example(number, length)):
                assert row[0].token_ids[0] == waiting[0]  # the oldest never waits for ever
                waiting = [each for each in waiting if all(each != example.token_ids[0] for example in row)]
                room = 20 - sum(len(example.token_ids) for example in row)
                assert all(lengths[each] > room for each in waiting)
            assert len(waiting) <= limit and sum(lengths[each] for each in waiting) <= 20 * pool_rows
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[number] for number in row) <= 20 for row in rows)


@pytest.mark.parametrize(("median", "sigma", "seq_len"), [(400, 0.9, 2048), (1100, 0.45, 4096), (150, 0.7, 1024)])
def test_packing_fills_97_percent_of_the_positions(median, sigma, seq_len):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 20_000).astype(int) + 1
    lengths = lengths[lengths <= seq_len]
    assert lengths.sum() > 1.5 * best_fit.POOL_TOKENS
    assert lengths.sum() / (len(pack(lengths, seq_len)) * seq_len) > 0.97


def test_two_examples_that_fill_a_gap_are_preferred_to_a_longer_one_that_does_not():
    assert pack([10, 7, 6, 4], seq_len=20) == [[0, 2, 3], [1]]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """A file of conversations that quote the end-of-text token, and the options to prepare it with."""
    folder = tmp_path_factory.mktemp("chats")
    rng = random.Random(0)
    conversations = []
    for number in range(120):
        answer = "a" * rng.randrange(12) + "<|endoftext|>" + "b" * rng.randrange(12)
        conversations.append(dialogue(str(number), answer, *["more", "c"] * (number % 7 == 0)))
    return write_chats(folder / "in.jsonl", conversations), {"tokenizer": chat_tokenizer(folder / "tokenizer")}


def test_the_packed_shards_are_the_same_for_any_workers_and_after_an_interruption(chats, tmp_path, monkeypatch):
    path, options = chats
    options = options | {"seq_len": 128, "val_fraction": 0.2, "shard_size": 2500}
    monkeypatch.setattr(encoder, "CHUNK_SIZE", 500)  # many batches
    monkeypatch.setattr(best_fit, "POOL_TOKENS", 0)
    monkeypatch.setattr(best_fit, "MIN_POOL_ROWS", 4)
    prepare([path], tmp_path / "unpacked", **options)
    report = prepare([path], tmp_path / "packed", pack=True, workers=1, **options)
    assert report["tokens"] == report["tokens_in"] and report["fill"] == report["tokens"] / (128 * report["rows"])
    for split in ("train", "val"):
        assert sorted(stored_examples(tmp_path / "packed" / split)) == sorted(
            stored_examples(tmp_path / "unpacked" / split)
        )

    flush = mds.SplitWriter._flush_shard

    def fail_at_the_sixth(writer):
        if len(writer.shards) == 5:
            raise KeyboardInterrupt
        flush(writer)

    with mock.patch.object(mds.SplitWriter, "_flush_shard", fail_at_the_sixth), pytest.raises(KeyboardInterrupt):
        prepare([path], tmp_path / "resumed", pack=True, workers=3, **options)
    with mock.patch.object(
        encoder.RecordEncoder, "encode", autospec=True, side_effect=encoder.RecordEncoder.encode
    ) as encode:
        resumed = prepare([path], tmp_path / "resumed", pack=True, workers=4, **options)
    assert 0 < encode.call_count < 100
    assert resumed | {"path": ""} == report | {"path": ""}
    assert shard_bytes(tmp_path / "resumed") == shard_bytes(tmp_path / "packed")


def test_prompts_and_responses_can_be_packed(tmp_path):
    path = write_records(tmp_path / "in.jsonl", [{"prompt": "a", "response": "b"}, {"prompt": "cd", "response": "e"}])
    prepare([path], tmp_path / "out", 8, pack=True)
    assert stored_rows(tmp_path / "out/train") == [[99, 100, 101, 256, 97, 98, 256]]
    assert stored_rows(tmp_path / "out/train", "labels") == [[-100, -100, 101, 256, -100, 98, 256]]
    assert stored_rows(tmp_path / "out/train", "example_starts") == [[0, 4]]


def loss_and_gradients(folder, objective, net, document_masking):
    split = open_dataset(str(folder)).train
    reader = ShardReader([split], None, 1)
    collate = Collator(DataConfig(path="-", document_masking=document_masking), 128, 260, eos_id=256, bos_id=None)
    rows = range(split.rows)
    batch = objective.prepare(collate([reader.row(split, row) for row in rows], rows, ["-"] * split.rows))
    net.zero_grad()
    loss = objective(net, batch | {"totals": batch["counts"]}).loss
    loss.backward()
    return loss.detach(), {name: parameter.grad.clone() for name, parameter in net.named_parameters()}


@pytest.mark.parametrize(
    ("heads", "document_masking", "model"),
    [
        (1, False, {}),
        (1, True, {"positions": "learned"}),
        (3, False, {"mixers": ["window", "attention"], "window_size": 40, "n_layers": 4}),
    ],
)
def test_packed_and_unpacked_examples_give_the_same_loss_and_gradients(chats, tmp_path, heads, document_masking, model):
    path, options = chats
    few = write_records(tmp_path / "few.jsonl", map(json.loads, path.read_text().splitlines()[:9]))
    assert prepare([few], tmp_path / "unpacked", 128, **options)["rows"] == 9
    assert prepare([few], tmp_path / "packed", 128, pack=True, **options)["rows"] <= 4
    objective = NextToken(heads)
    net = nets.build(128, head_spec=objective.head_spec, vocab_size=260, **model)
    packed = loss_and_gradients(tmp_path / "packed", objective, net, document_masking)
    unpacked = loss_and_gradients(tmp_path / "unpacked", objective, net, document_masking=False)
    torch.testing.assert_close(packed, unpacked, atol=1e-5, rtol=0)


def mixture(chats, corpus):
    sources = {"web": {"path": str(corpus), "weight": 1}, "chat": {"path": str(chats[0]), "weight": 1}}
    prepare_settings = chats[1] | {"pack": True, "val_fraction": 0.1}
    data = {"path": None, "sources": sources, "prepare": prepare_settings}
    return [*(f"data.{key}={json.dumps(value)}" for key, value in data.items()), "max_seq_len=96"]


@pytest.mark.slow
def test_raw_chat_and_text_train_together_and_the_export_has_the_template(new_run, chats, corpus, tmp_path):
    from transformers import AutoTokenizer

    unbroken = new_run(*mixture(chats, corpus)).train()
    assert unbroken.metrics("tokens/chat")[6] > 0 and unbroken.metrics("tokens/web")[6] > 0
    resumed = new_run(*mixture(chats, corpus)).train(hooks=stop_after(3), code=75).train()
    assert_identical(resumed, unbroken)
    export(unbroken.location, str(tmp_path / "export"))
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == CHATML


def test_a_mixer_that_would_see_across_examples_is_refused(new_run, chats, corpus):
    run = new_run(*mixture(chats, corpus), "model.mixers=[spectral]", "model.spectral.num_filters=4").train(code=2)
    assert "The source chat has several examples in a row: the mixer spectral" in run.output
    assert "without --pack" in run.output and not run.folder.exists()
