"""Each document of a folder is read once, and what the folder holds out stays held out."""

import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from llm.config.data import DataConfig, PrepareConfig
from llm.data.prepare.sources import find_sources
from llm.errors import UserError
from tests.data import token_writers as writers
from tests.data.stored import stored_documents, stored_ids
from tests.data.token_writers import flat, save
from tests.harness import prepare


def texts(label):
    return [f"{label}: document {number}" for number in range(3)]


def content(name, label):
    """A file of the documents that `label` stands for, in the format of `name`."""
    if name.endswith(".gz"):
        return gzip.compress(content(name.removesuffix(".gz"), label))
    if name.endswith(".parquet"):
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"text": texts(label)}), buffer)
        return buffer.getvalue()
    if name.endswith((".json", ".jsonl")):
        return "".join(json.dumps({"text": text}) + "\n" for text in texts(label)).encode()
    if name.endswith(".bin"):
        return flat([[*text.encode(), 256] for text in texts(label)], "uint16")
    return "\n".join(["text"] * name.endswith(".csv") + texts(label)).encode()


def make(tmp_path, labels_by_name):
    return save(tmp_path / "in", {name: content(name, label) for name, label in labels_by_name.items()})


def labels_in(split):
    """The labels of a split's documents, in order, after checking that each label's documents are there once."""
    documents = stored_documents(split) if (split / "index.json").exists() else []
    labels = [document.partition(":")[0] for document in documents[::3]]
    assert documents == [text for label in labels for text in texts(label)]
    return labels


def read(tmp_path, *inputs, **options):
    prepare(inputs, tmp_path / "out", overwrite=True, text_unit="line", **options)
    return labels_in(tmp_path / "out/train"), labels_in(tmp_path / "out/val")


@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00001.parquet data/validation-00000-of-00001.parquet data/test-00000-of-00001.parquet",
        "data/train_sft-00000-of-00002-ab12.parquet data/val_sft-0.parquet data/test_sft-00000-of-00001.parquet",
        "default/train/0000.parquet default/validation/0000.parquet default/test/0000.parquet",
        "en/c4-train.00000-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz en/c4-test.0.json.gz",
        "train/00.jsonl val.jsonl test.jsonl",
        "train/chunk1/example_train_0.jsonl validation/chunk1/example_holdout_0.jsonl test/1/example_holdout_0.jsonl",
        "train/test_cases.jsonl dev/a.jsonl testing/a.jsonl",
        "wiki.train.txt wiki.valid.txt wiki.test.txt",
        "Training1.csv Dev1.csv Evaluation1.csv",
        "train.jsonl eval.jsonl test.jsonl",
        "corpus.jsonl corpus_val.jsonl corpus_test.jsonl",
        "train.bin val.bin test.bin",
        "web_train_000001.bin web_val_000000.bin web_test_000000.bin",
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*.*"])
def test_splits_in_their_usual_namings(tmp_path, names, pattern, caplog):
    folder = make(tmp_path, dict(zip(names.split(), ["train", "validation", "test"], strict=True)))
    with caplog.at_level("INFO", "dalsegno"):
        assert read(tmp_path, folder / pattern) == (["train"], ["validation"])
    for description, name in zip(["For training", "For validation", "trains on all)"], names.split(), strict=True):
        assert f"{description} (1): {folder / name}" in caplog.text


SPLITS = {"train.jsonl": "train", "validation.jsonl": "validation", "test.jsonl": "test"}


def test_options_and_names_override_the_splits(tmp_path, monkeypatch):
    folder = make(tmp_path, SPLITS | {"train-2.jsonl": "more"})
    monkeypatch.chdir(folder)
    assert read(tmp_path, folder, splits=False) == (["test", "more", "train", "validation"], [])
    assert read(tmp_path, folder, val=["../in/train-2.jsonl"]) == (["train"], ["more"])
    assert read(tmp_path, ".", val=[folder / "test.jsonl"]) == (["more", "train"], ["test"])
    assert read(tmp_path, folder, val=[folder]) == (["more", "train"], ["validation"])
    assert read(tmp_path, "train.jsonl", "test.jsonl") == (["train", "test"], [])
    assert read(tmp_path, "val*") == (["validation"], [])
    with pytest.raises(UserError, match="nothing is left to train on"):
        read(tmp_path, "train.jsonl", val=["train.jsonl"])
    with pytest.raises(UserError, match="among the inputs twice"):
        read(tmp_path, folder, "train.jsonl")


def test_a_file_of_all_splits_together_is_not_trained_on(tmp_path, caplog):
    assert read(tmp_path, make(tmp_path, SPLITS | {"all.jsonl": "all"})) == (["train"], ["validation"])
    assert "In no split, so skipped" in caplog.text


def test_titles_are_not_splits(tmp_path):
    titles = ["a night train", "emma", "the driving test", "ulysses", "walden"]
    assert read(tmp_path, make(tmp_path, {f"{title}.txt": title for title in titles})) == (titles, [])


def test_metadata_is_not_data(tmp_path):
    names = "README.md dataset_infos.json metadata.json tokenizer.json gpt2-merges.txt meta.pkl md5sums.txt"
    names += " .cache/a.json __MACOSX/a.txt a_train_indexmap_9ns_doc_idx.npy"
    folder = save(make(tmp_path, {"a.jsonl": "a"}), dict.fromkeys(names.split(), "{}"))
    assert read(tmp_path, folder) == read(tmp_path, folder / "*") == (["a"], [])


def test_what_datasets_saves_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {label: datasets.Dataset.from_dict({"text": texts(label)}) for label in SPLITS.values()}
    splits["train"].save_to_disk(tmp_path / "in/train", num_shards=3)  # an earlier save, whose files stay
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "in")
    datasets.load_from_disk(tmp_path / "in/train").map(lambda row: {"text": row["text"].upper()})
    assert len(list((tmp_path / "in/train").glob("*.arrow"))) == 5
    assert read(tmp_path, tmp_path / "in") == (["train"], ["validation"])
    assert read(tmp_path, tmp_path / "in/test") == (["test"], [])
    (tmp_path / "in/train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match="which is missing"):
        read(tmp_path, tmp_path / "in")


CARD = """---
configs:
- config_name: small
  data_files:
  - split: train
    path: small/a*
  - {split: validation, path: [small/b.jsonl]}
- config_name: large
  data_dir: large
license: mit
---
# About
"""


def test_a_card_gives_the_configs_and_their_splits(tmp_path):
    folder = make(tmp_path, {"small/a.jsonl": "a", "small/b.jsonl": "b", "large/train.jsonl": "c"})
    save(folder, {"README.md": CARD})
    with pytest.raises(UserError, match=r"several configs.*--subset.*small, large"):
        read(tmp_path, folder)
    with pytest.raises(UserError, match="no config 'tiny'"):
        read(tmp_path, folder, subset="tiny")
    assert read(tmp_path, folder, subset="small") == (["a"], ["b"])
    save(folder, {"README.md": CARD.replace("  data_dir", "  default: true\n  data_dir").replace("\n", "\r\n")})
    assert read(tmp_path, folder) == (["c"], [])


def test_configs_with_no_card_are_read_together_unless_they_overlap(tmp_path):
    folder = make(tmp_path, {"de/train.jsonl": "de", "en/train.jsonl": "en", "en/validation.jsonl": "held"})
    assert read(tmp_path, folder) == (["de", "en"], ["held"])
    make(tmp_path, {"all/train.jsonl": "de"})
    with pytest.raises(UserError, match=r"the same documents twice.*--subset"):
        read(tmp_path, folder)
    assert read(tmp_path, folder, subset="en") == (["en"], ["held"])


def test_one_file_in_several_formats_is_read_once(tmp_path):
    names = ["a.parquet", "a.jsonl", "a.jsonl.gz", "csv/a.csv", "a.txt"]
    folder = make(tmp_path, dict.fromkeys(names, "a") | {"b.jsonl": "b", "b.csv": "other"})
    assert read(tmp_path, folder) == (["a", "other", "b"], [])
    assert read(tmp_path, folder, val=[folder / "a.jsonl"]) == (["other", "b"], ["a"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"corpus.jsonl": "a", "0000.parquet": "a"}, "the same documents twice"),
        ({"validation.jsonl": "a", "test.jsonl": "b"}, "none for training.*--no-splits"),
        (dict.fromkeys(["a.txt", "b.txt", "c.txt", "train/d.txt", "test/e.txt"], "a"), "most are not.*--no-splits"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, make(tmp_path, files))


def test_text_beside_its_tokens_needs_a_choice(tmp_path):
    folder = save(make(tmp_path, {"input.txt": "all", "train.bin": "a", "val.bin": "b"}), {"prepare.py": "pass"})
    with pytest.raises(UserError, match=r"--format bin for .*train.bin, or --format text for .*input.txt"):
        read(tmp_path, folder)
    assert read(tmp_path, folder, format="bin") == (["a"], ["b"])
    assert read(tmp_path, folder, format="text") == (["all"], [])


@pytest.mark.parametrize("name", ["ids/a.jsonl", "a_tokenized.jsonl"])
def test_text_beside_records_of_token_ids_needs_a_choice(tmp_path, name):
    with pytest.raises(UserError, match="both text and token ids"):
        read(tmp_path, save(make(tmp_path, {"a.jsonl": "a"}), {name: '{"input_ids": [1, 2]}'}))


def test_short_documents_do_not_make_two_files_copies(tmp_path):
    prepare([save(tmp_path / "in", {"a.csv": "text\nx", "a.jsonl": '{"text": "y"}'})], tmp_path / "out")
    assert stored_documents(tmp_path / "out/train") == ["x", "y"]


def test_megatron_splits_keep_their_indexes(tmp_path):
    for split, documents in {"train": [[1, 2], [3]], "valid": [[4]], "test": [[5]]}.items():
        save(tmp_path / "in", {f"{split}_{name}": data for name, data in writers.megatron(documents, "int32").items()})
    prepare([tmp_path / "in"], tmp_path / "out")
    assert (stored_ids(tmp_path / "out/train"), stored_ids(tmp_path / "out/val")) == ([1, 2, 256, 3, 256], [4, 256])


def test_a_raw_validation_set_is_the_held_out_split_of_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DALSEGNO_CACHE", str(tmp_path / "cache"))
    folder = str(make(tmp_path, {"train.jsonl": "train", "test.jsonl": "test"}))
    config = DataConfig(
        path=folder, validation={"held": folder}, prepare=PrepareConfig(tokenizer="bytes", val_fraction=0)
    )
    sources = find_sources(config, 16)
    assert stored_documents(sources.train["main"].store.url) == texts("train")
    assert stored_documents(sources.validation["held"].store.url) == texts("test")
