import collections
import json
import shutil

import numpy as np
import pytest
from streaming import MDSWriter

from dalsegno.commands.inspection import inspect
from llm.config.data import DataConfig
from llm.data.stream.collator import Collator
from llm.data.stream.sample import Sample
from llm.errors import UserError
from llm.stores import open_store
from tests.data.stored import shard_bytes, stored_rows
from tests.harness import ADAM, Launch, assert_identical, prepare
from tests.hooks import RecordRows, stop_after

S, P = 90, 91


def collate(rows, **settings):
    rows = [Sample(np.array(row, np.uint16), None) for row in rows]
    return Collator(DataConfig(path="-", **settings), 6, 100, 0, None)(rows, [0] * len(rows), ["here"] * len(rows))


def test_open_lms_target_masks():
    masks = {"target_mask_left": S, "target_mask_individual": P}
    batch = collate([[7, 8, S, 5, 6, P], [1, P, 2]], **masks)
    assert batch["labels"][:, 1:].tolist() == [[-100, -100, 5, 6, -100], [-100, 2, -100, -100, -100]]
    batch = collate([[7, 8, S, 5, 6, P], [S, 1, 2, 3, 4, 5]], **masks, squash_mask_left=True)
    assert batch["input_ids"][:, :-1].tolist() == [[7, 8, 5, 6, P], [1, 2, 3, 4, 5]]
    assert batch["labels"][:, 1:].tolist() == [[-100, 5, 6, -100, -100], [2, 3, 4, 5, -100]]
    assert batch["counts"] == {"tokens": 9}


def test_a_document_ends_with_its_end_of_text_token():
    assert collate([[5, 0, 6, 7, 0, 8]], document_masking=True)["documents"].tolist() == [[0, 0, 1, 1, 1, 2]]


def test_document_masking_changes_what_is_learned(new_run, reference):
    masked = new_run("data.document_masking=true").train().metrics("loss/train/total")
    assert masked[1] != reference().metrics("loss/train/total")[1] and masked[6] < masked[1]


def test_ids_are_checked_against_the_embedding():
    with pytest.raises(UserError, match="here holds the token id 100, and the model has 100"):
        collate([[1, 100]])


def seen(new_run, tmp_path, *settings):
    rows = RecordRows(tmp_path)
    new_run(*settings).train(hooks=[rows])
    return [[ids for _, ids in batch] for _, batch in sorted(rows.by_step().items())]


def test_longer_rows_are_split_with_nothing_lost_at_any_length(new_run, dataset, tmp_path):
    batches = seen(new_run, tmp_path, "max_seq_len=8", "data.shuffle=false")
    stored = [token for row in stored_rows(dataset / "train") for token in row]
    assert np.ravel(batches).tolist() == stored[: 6 * 12 * 8]
    batches = seen(new_run, tmp_path, "max_seq_len=5", "data.shuffle=false")
    assert np.ravel(batches).tolist() == stored[: 6 * 12 * 5]


def test_one_seeded_window_serves_a_batch(new_run, tmp_path):
    (tmp_path / "in.txt").write_text("abcdefghijklmnopqrst" * 100)
    prepare([tmp_path / "in.txt"], tmp_path / "data", 20, eos=False)
    batches = seen(new_run, tmp_path, f"data={{path: {tmp_path / 'data'}, random_window: true}}", "max_duration=30ba")
    assert all(row == list(range(batch[0][0], batch[0][0] + 16)) for batch in batches for row in batch)
    assert {batch[0][0] - ord("a") for batch in batches} == {0, 1, 2, 3, 4}


def test_too_little_or_mismatched_data_is_refused(new_run, corpus, dataset, tmp_path):
    assert "too few for one batch" in new_run("global_train_batch_size=500").train(code=2).output
    prepare([corpus], tmp_path / "bpe", tokenizer="train:270")
    output = new_run(f"data.validation={{other: {tmp_path / 'bpe'}}}").train(code=2).output
    assert "bytes (257 ids" in output and "train:270 (270 ids" in output
    assert "too small" in new_run("model.vocab_size=200").train(code=2).output


def test_raw_files_are_prepared_once_by_content_and_settings(new_run, reference, corpus, tmp_path):
    shutil.copy(corpus, raw := tmp_path / "raw.jsonl")
    data = f"data={{path: {raw}, prepare: {{tokenizer: bytes, val_fraction: 0.25, shard_size: 1000}}}}"
    first = new_run(data).train(ranks=2)
    assert first.output.count("Preparing") <= 1 and len(list(tmp_path.glob("cache/data/*/train"))) == 1
    assert_identical(second := new_run(data).train(), reference())
    assert "Preparing" not in second.output
    raw.write_text(raw.read_text().replace("cat", "cow"))
    assert "Preparing" in new_run(data).train().output


def open_with_streaming(folder, out):
    from streaming import StreamingDataset

    out.write_text(
        json.dumps([sample["tokens"].tolist() for sample in StreamingDataset(local=str(folder), batch_size=1)])
    )


def test_a_plain_streaming_dataset_reads_our_shards(dataset, tmp_path):
    Launch(tmp_path, open_with_streaming, (dataset / "train", tmp_path / "rows")).expect()
    assert json.loads((tmp_path / "rows").read_text()) == stored_rows(dataset / "train")


@pytest.mark.parametrize(("encoding", "compression"), [("ndarray:int32", "zstd"), ("bytes", None)])
def test_llm_foundrys_shards_train_as_they_are(new_run, tmp_path, encoding, compression):
    rows = np.random.default_rng(0).integers(257, size=(72, 16))
    with MDSWriter(columns={"tokens": encoding}, out=str(tmp_path / "data/train"), compression=compression) as out:
        for row in rows:
            out.write({"tokens": row.tobytes() if encoding == "bytes" else row.astype("int32")})
    before, data = open_store(tmp_path / "data").list(), f"data.path={tmp_path / 'data'}"
    assert "data.tokenizer=" in new_run(data).train(code=2).output
    assert np.array_equal(
        np.reshape(seen(new_run, tmp_path, data, "data.tokenizer=bytes", "data.shuffle=false"), (72, 16)), rows
    )
    assert open_store(tmp_path / "data").list() == before
    assert inspect(str(tmp_path / "data"))["splits"]["train"]["first_rows"][0] == " ".join(map(str, rows[0]))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("content", "fault"), [(None, "is missing"), (bytes(64), "does not match its checksum")], ids=["missing", "corrupt"]
)
def test_a_bad_shard_is_named_and_stops_every_rank(new_run, dataset, tmp_path, url, remote, content, fault):
    store, key = open_store(url if remote else tmp_path / "data"), "train/shard.00001.mds"
    for name in open_store(dataset).list():
        store.upload(name, dataset / name)
    store.write(key, store.read(key)[:-64] + content) if content else store.delete([key])
    launch = new_run(f"data.path={store.url}", "data.num_workers=2").start(ranks=2)
    assert set(launch.codes(timeout=120)) in ({1}, {1, 69}) and "Traceback" not in launch.output
    assert f"{key} {fault}" in launch.output
    assert fault in inspect(store.url)["splits"]["train"]["faults"][0]


def test_a_shard_damaged_in_the_cache_is_fetched_again(new_run, reference, dataset, tmp_path, url):
    for name in open_store(dataset).list():
        open_store(url).upload(name, dataset / name)
    run = new_run(f"data.path={url}").train(hooks=stop_after(2), code=75)
    cached = list(tmp_path.glob("cache/shards/*/*.mds"))
    assert cached
    for shard in cached:
        shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
    assert_identical(run.train(), reference())


@pytest.fixture
def mixed(tmp_path, url):
    """Full rows of text in a store, and rows that are half padding on local disk: 480 rows, 40 steps an epoch."""
    (tmp_path / "web.txt").write_text("".join(f"web row {index:07}\n" for index in range(300)))
    (tmp_path / "chat.jsonl").write_text(
        "".join(f'{{"prompt": "Q{index:03}", "response": "yes"}}\n' for index in range(180))
    )
    prepare([tmp_path / "web.txt"], url, eos=False, shard_size=1000)
    prepare([tmp_path / "chat.jsonl"], tmp_path / "chat", shard_size=1000)
    sources = f"{{web: {{path: '{url}', weight: 70}}, chat: {{path: {tmp_path / 'chat'}, weight: 30}}}}"
    cache = "cache_limit: 5kb, num_canonical_nodes: 2, shuffle_block_size: 16, prefetch: 2"
    validation = f"{{a: '{url}', b: {tmp_path / 'chat'}}}"
    data = f"data={{sources: {sources}, validation: {validation}, {cache}}}"
    return (*ADAM, data, "max_duration=2ep", "eval_interval=1ep", "eval_subset_num_batches=2", "save_interval=null")


def test_a_mixture_holds_its_token_shares_through_a_small_cache_and_resumes_bitwise(new_run, mixed, tmp_path):
    before, rows = shard_bytes(tmp_path / "chat"), RecordRows(tmp_path)
    whole = new_run(*mixed).train(ranks=2, hooks=[rows])
    assert whole.metrics("tokens/web")[40] / whole.metrics("tokens")[40] == pytest.approx(0.7, abs=0.01)
    assert 0 < sum(shard.stat().st_size for shard in tmp_path.glob("cache/shards/*/*.mds")) <= 5000
    assert shard_bytes(tmp_path / "chat") == before
    draws = [tuple(ids) for step in range(1, 81) for _, ids in rows.by_step()[step] if ids[0] == ord("Q")]
    assert set(collections.Counter(draws[:360]).values()) == {2}  # the second pass is whole too
    last = whole.metrics()[-1]
    assert (last["scored_tokens/eval/a"], last["scored_tokens/eval/b"]) == (24 * 15, 24 * 4)
    assert last["loss/eval"] == pytest.approx((15 * last["loss/eval/a"] + 4 * last["loss/eval/b"]) / 19)

    run = new_run(*mixed)
    for step in (39, 40, 41):
        run.train(ranks=2, hooks=stop_after(step), code=75)
    assert_identical(run.train(ranks=2), whole)
    assert run.metrics("tokens/chat") == whole.metrics("tokens/chat")


def test_a_longer_length_joins_text_and_whole_examples_and_a_stage_too_short_for_them_is_refused(
    new_run, dataset, mixed, tmp_path
):
    batches = seen(new_run, tmp_path, "max_seq_len=40", "data.shuffle=false", "global_train_batch_size=2")
    stored = [token for row in stored_rows(dataset / "train") for token in row]
    assert np.ravel(batches).tolist() == stored[: 6 * 2 * 40]

    chat = f"data.path={tmp_path / 'chat'}"
    joined = new_run(chat, "data.shuffle=false", "max_seq_len=32", "global_train_batch_size=6").train()
    apart = new_run(chat, "data.shuffle=false").train()
    assert joined.metrics("loss/train/total") == pytest.approx(apart.metrics("loss/train/total"), abs=1e-5)
    output = new_run(chat, "stages=[{name: a, duration: 2ba}, {name: b, max_seq_len: 8}]").train(code=2).output
    assert "max_seq_len is 8 in the stage b. They hold examples, which are never cut" in output
