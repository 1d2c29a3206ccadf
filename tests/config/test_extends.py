import logging

import pytest

from dalsegno.config.load import load_config
from llm.errors import UserError


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text)
    return folder / f"{name}.yaml"


def test_a_variant_is_its_base_with_its_own_keys_and_name(tmp_path):
    variant = write(tmp_path, wide="extends: tiny\nmodel: {d_model: 256, init: {std: 0.1}}")
    assert load_config(variant) == load_config("tiny", ["model.d_model=256", "model.init.std=0.1", "run_name=wide"])


def test_a_chain_of_files_is_followed_from_each_files_own_folder(tmp_path):
    (tmp_path / "bases").mkdir()
    write(tmp_path / "bases", first="extends: 1b\nseed: 1\nmax_seq_len: 32", second="extends: first.yaml\nseed: 2")
    config = load_config(write(tmp_path, third="extends: bases/second.yaml\nmax_seq_len: 64"), ["optimizer.lr=1"])
    assert (config.seed, config.optimizer.lr, config.model.n_layers) == (2, 1, 16)
    assert config.data.path.endswith("-64")  # the base's interpolation sees the variant's value


def test_lists_null_and_empty_sections_replace_what_is_inherited(tmp_path):
    text = "extends: tiny-stu\nmodel: {mixers: [window]}\neval_interval: null\noptimizer: {groups: {}}"
    config = load_config(write(tmp_path, variant=text))
    assert (config.model.mixers, config.eval_interval, config.optimizer.groups) == (("window",), None, {})


def test_another_name_keeps_the_shared_settings_and_says_which_it_drops(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "dalsegno"):
        optimizer = load_config(write(tmp_path, variant="extends: 1b\noptimizer: {name: adamw}")).optimizer
    assert (optimizer.name, optimizer.lr) == ("adamw", 4e-4)
    assert "optimizer.scale from the file does not apply to adamw" in caplog.text


def test_another_target_does_not_inherit_the_arguments(tmp_path):
    base = (
        "extends: tiny\ncallbacks: {custom: {a: {target: 'x.py:A', args: {n: 1}}, b: {target: 'x.py:B', args: {n: 1}}}}"
    )
    variant = "extends: base.yaml\ncallbacks: {custom: {a: {target: 'x.py:C'}, b: {args: {m: 2}}}}"
    custom = load_config(write(tmp_path, base=base, variant=variant)).callbacks.custom
    assert (custom["a"].args, custom["b"].args) == ({}, {"n": 1, "m": 2})


@pytest.mark.parametrize(
    ("base", "overrides", "warns"),
    [
        ("save_folder: out", [], True),
        ("run_name: base", [], True),
        ("run_name: base", ["run_name=other"], False),
        ("save_folder: out", ["run_name=other"], True),
        ("save_folder: out/${run_name}", [], False),
        ("seed: 1", [], False),
    ],
)
def test_a_variant_that_would_resume_its_bases_run_is_warned(tmp_path, caplog, base, overrides, warns):
    with caplog.at_level(logging.WARNING, "dalsegno"):
        load_config(write(tmp_path, base=f"extends: tiny\n{base}", variant="extends: base.yaml"), overrides)
    assert ("shares its base's run folder" in caplog.text) == warns


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: tinny", "tinny is neither a file nor a shipped recipe"),
        ("extends: [tiny, 1b]", "one recipe or file"),
        ("extends:\nseed: 1", "one recipe or file"),
        ("extends:\N{NO-BREAK SPACE}tiny\nseed: 1", "Line 1 has a no-break space"),
        ("extends: tiny\nrun_name: my run", "run_name: should have only letters, digits"),
        ("extends: other.yaml", r"in a circle: .*variant.yaml -> .*other.yaml -> .*variant.yaml"),
        ("extends: broken.yaml", "broken.yaml, line 2"),
        ("extends: tiny\nmodel: {n_layer: 2}", "did you mean n_layers"),
    ],
)
def test_a_wrong_base_is_refused(tmp_path, text, message):
    variant = write(tmp_path, other="extends: variant.yaml", broken="a:\n\tb: 1", variant=text)
    with pytest.raises(UserError, match=message):
        load_config(variant)
