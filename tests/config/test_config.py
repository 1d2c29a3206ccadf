import subprocess
import sys

import pytest
import yaml

from dalsegno.config.load import load_config, recipes
from dalsegno.config.reference import render_reference
from dalsegno.config.run import RunConfig
from dalsegno.config.schema import key_paths
from llm.errors import UserError
from tests.harness import ROOT


def mistakes(*overrides, source="tiny"):
    with pytest.raises(UserError) as caught:
        load_config(source, overrides)
    return dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:])


def test_all_mistakes_are_listed_at_once_with_suggestions():
    found = mistakes(
        "model.n_layer=2",
        "model.n_heads=5",
        "optimizer.weight_decy=0.1",
        "data.prepare.tokeniser=bytes",
        "scheduler.name=cosin",
        "parallelism.strategy=FSDP",
        "lr=0.1",
        "max_duration=100",
        "seed=${nowhere}",
        "max_seq_len",
    )
    expected = {
        "model.n_layer": "did you mean n_layers?",
        "model.n_heads": "5 does not divide d_model (128)",
        "optimizer.weight_decy": "did you mean weight_decay?",
        "data.prepare.tokeniser": "did you mean tokenizer?",
        "scheduler.name": "did you mean cosine?",
        "parallelism.strategy": "did you mean fsdp?",
        "lr": "did you mean optimizer.lr?",
        "max_duration": "100ba",
        "seed": "nowhere",
        "max_seq_len": "key=value",
    }
    assert found.keys() == expected.keys()
    assert all(expected[key] in found[key] for key in expected), found


@pytest.mark.parametrize(
    "override",
    ["model.n_layers=true", "optimizer.lr=.nan", "model.dropout=1", "save_interval=0ba", "eval_interval=5m", "model=3",
     "scheduler.t_warmup=5000ba", "data.cache_limit=lots", "save_num_checkpoints_to_keep=0", "model.init.std=-1",
     "parallelism.shard_degree=2", "save_folder=false"],
)  # fmt: skip
def test_a_wrong_value_is_named_by_its_path(override):
    assert list(mistakes(override)) == [override.partition("=")[0]]


@pytest.mark.parametrize(
    ("recipe", "override", "key"),
    [
        ("tiny-stu", "data.document_masking=true", "data.document_masking"),
        ("tiny-flow", "model.init.residual=zero", "model.init.residual"),
        ("tiny-mtp", "objective.heads=9", "objective.heads"),
        ("tiny-moe", "model.moe.top_k=9", "model.moe.top_k"),
        ("tiny-moe", "model.moe.layers=[4]", "model.moe.layers"),
        ("tiny-stu", "model.mixers=[spectrl]", "model.mixers.0"),
        ("1b", "parallelism.expert_degree=2", "parallelism.expert_degree"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(recipe, override, key):
    assert list(mistakes(override, source=recipe)) == [key]


def test_a_typo_inside_a_named_source():
    assert "weight" in mistakes("data={sources: {web: {path: a, wieght: 1}}}")["data.sources.web.wieght"]


def test_interpolation_follows_overrides():
    config = load_config("1b", ["variables.rows=32", "global_train_batch_size=${variables.rows}", "max_seq_len=64"])
    assert (config.global_train_batch_size, config.data.path[-3:], config.save_folder) == (32, "-64", "runs/1b")


def test_another_kind_sets_aside_only_the_files_settings():
    assert load_config("tiny", ["scheduler.name=constant"]).scheduler.name == "constant"
    assert list(mistakes("scheduler.t_decay=5ba", "scheduler.name=constant")) == ["scheduler.t_decay"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "tiny.YAML").write_text(recipes()["tiny"].read_text(), encoding, newline="\r\n")
    assert load_config(tmp_path / "tiny.YAML") == load_config("tiny")


@pytest.mark.parametrize(
    ("text", "message"), [("seed: 1\nseed: 2", "line 2.*duplicate"), ("a:\n\tb: 1", "line 2"), ("", "key: value")]
)
def test_broken_yaml(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "a.yaml")


@pytest.mark.parametrize("recipe", recipes())
def test_a_resolved_config_reads_back_the_same(recipe, tmp_path):
    config = load_config(recipe)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert load_config(tmp_path / "config.yaml") == RunConfig.model_validate(config.model_dump()) == config


@pytest.mark.parametrize("entry", [["train.py"], ["-m", "dalsegno", "train"]])
def test_a_mistake_is_reported_before_torch_is_imported(entry):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *entry, "tiny", "sed=1"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 2 and "did you mean seed?" in done.stderr
    assert " torch" not in done.stderr and "Traceback" not in done.stderr


def test_the_reference_is_up_to_date_and_names_every_key():
    page = (ROOT / "docs/config-reference.md").read_text()
    assert page == render_reference(), "run `make docs`"
    keys = {path.rpartition(".")[2] for path in key_paths()}
    assert [key for key in sorted(keys) if f"| `{key}` |" not in page] == []


def test_a_key_of_another_optimizer_says_whose_it_is():
    with pytest.raises(UserError, match=r"optimizer\.momentum: .* goes with optimizer\.name: muon or sgd"):
        load_config("tiny", ["optimizer={name: adamw, momentum: 0.9}"])
