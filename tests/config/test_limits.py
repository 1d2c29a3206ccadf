"""A config that is past a limit is refused quickly, and the config's own parsers hold on any input."""

import contextlib
import json
import resource
from fractions import Fraction

import psutil
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from dalsegno.commands.batch_rows import _read_config
from dalsegno.config.errors import validate
from dalsegno.config.limits import check_yaml
from dalsegno.config.load import load_config
from dalsegno.report.runs import _read_settings
from llm.config.base import Bytes, parse_time
from llm.errors import RunError, UserError
from llm.stores import open_store
from tests.harness import Launch

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)
TINY = "extends: tiny\n"


def refuse_under_a_cap(read, cases):
    """In a forked process with 500 MB and 20 CPU seconds to spare, print the refusal of each case."""
    process = psutil.Process()
    for limit, cap in [
        (resource.RLIMIT_AS, process.memory_info().vms + 500 * 10**6),
        (resource.RLIMIT_CPU, int(sum(process.cpu_times()[:2])) + 20),
    ]:
        resource.setrlimit(limit, (cap, cap))
    for arguments in cases:
        try:
            read(*arguments)
            print("> accepted", flush=True)
        except RunError as error:
            print(">", " ".join(str(error).split()), flush=True)


def check_refusals(folder, read, cases):
    """`cases` pairs the arguments of `read` with some words of the refusal."""
    launch = Launch(folder, refuse_under_a_cap, (read, [arguments for arguments, _ in cases]))
    launch.expect()
    refusals = [line for line in launch.output.splitlines() if line.startswith("> ")]
    for refusal, (_, expected) in zip(refusals, cases, strict=True):
        assert expected in refusal and len(refusal) < 2000, (expected, refusal[:2000])


def tower(first, pattern, levels):
    """`variables`, each of which is `pattern` with the level below in place of `@`, and its own in place of `#`."""
    lines = [
        f"  v{level}: {pattern.replace('@', f'v{level - 1}').replace('#', f'v{level}')}" for level in range(1, levels)
    ]
    return "\n".join(["variables:", f"  v0: {first}", *lines]) + "\n"


ALIAS_BOMB = tower("&v0 [x]", "&# [" + "*@, " * 9 + "]", 12)
FLAT_ALIAS_BOMB = "[&a0 [x]," + "".join(f"&a{n + 1} [{f'*a{n},' * 9}]," for n in range(12)) + "]"


def test_a_config_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    texts = [
        ("#" * 2**22 + "\n", "larger than 4 MiB"),
        ("a: " + "[" * 10**5, "32 levels of nesting"),
        (tower("&v0 x", "&# [*@]", 40), "32 levels of nesting"),
        ("a: [" + "1," * 10**6 + "]", "100,000 keys and values"),
        (ALIAS_BOMB, "100,000 keys and values"),
        (tower("&v0 {a: 1}", "&# {<<: [*@, *@, *@]}", 15), "100,000 keys and values"),
        (f"a: &a {'x' * 60_000}\nb: [{'*a,' * 100}]", "4 MiB of text"),
        ("a: &a [*a]", "alias *a inside"),
        ("a: " + "x" * 10**5, "65,536 characters"),
        ("a: '" + "${" * 1000 + "'", "more than 64 interpolations"),
        ("a: '${oc.decode:" + "[" * 5000 + "}'", "cannot be read"),
        (tower("x" * 1000, "${.@}" * 9, 12), "65,536 characters"),
        (tower("''", "${oc.select:.@}" * 3, 15), "more than 256 further interpolations"),
        (tower("x", "${.@}", 40), "chain of more than 16 interpolations"),
        (tower("x" * 60_000, "['${..@}', '${..@}', '${..@}']", 15), "4 MiB of text"),
        ("variables: {a: {x: '${variables.b}'}, b: {y: '${variables.a}'}}", "32 levels of nesting"),
        (f"variables:\n  a: ${{oc.create:'{FLAT_ALIAS_BOMB}'}}", "100,000 keys and values"),
        ("seed: " + "9" * 10_000, "cannot be read"),
        ("seed: !!bool x", "cannot be read"),
        ("max_duration: 1e999999999tok", "needs one of these units"),
        ("data: {cache_limit: 1e999gb}", "is not a size"),
        ("model: {n_layers: 1000000000}", "less than or equal to 1024"),
        ("model: {moe: {num_experts: 1000000000, top_k: 1}}", "past the limit of 131,072"),
        ("max_seq_len: 1000000000000", "less than or equal to 67108864"),
    ]
    cases = []
    for number, (text, expected) in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(TINY + text)
        cases.append(([tmp_path / f"{number}.yaml"], expected))
    for number in range(40):
        (tmp_path / f"base{number}.yaml").write_text(f"extends: base{number + 1}.yaml")
    cases += [
        ([tmp_path / "base0.yaml"], "more than 32 `extends`"),
        (["tiny", [f"variables={FLAT_ALIAS_BOMB}"]], "100,000 keys and values"),
        (["tiny", ["a." * 5000 + "a=1"]], "32 levels of nesting"),
    ]
    check_refusals(tmp_path, load_config, cases)


def test_the_interpolations_of_all_values_are_counted_together(tmp_path, monkeypatch):
    monkeypatch.setattr("dalsegno.config.interpolation.MAX_INTERPOLATIONS", 100)
    (tmp_path / "run.yaml").write_text(TINY + "variables: [" + "'${max_seq_len}'," * 101 + "]")
    with pytest.raises(UserError, match="more than 100 interpolations"):
        load_config(tmp_path / "run.yaml")


def test_report_and_batch_have_the_same_limits_for_a_stored_config(tmp_path):
    (tmp_path / "config.yaml").write_text(ALIAS_BOMB)
    with pytest.raises(UserError, match="100,000 keys and values"):
        _read_settings(open_store(tmp_path))
    with pytest.raises(UserError, match="100,000 keys and values"):
        _read_config(open_store(tmp_path), attempt=1)


@pytest.mark.slow
def test_a_large_mixture_is_within_the_limits(tmp_path):
    lines = [f"    s{number}: {{path: data/{number}, weight: 1}}" for number in range(1700)]  # past OmegaConf's limit
    (tmp_path / "run.yaml").write_text("\n".join([TINY, "data:", "  path: null", "  sources:", *lines]))
    assert len(load_config(tmp_path / "run.yaml").data.sources) == 1700


def test_too_many_sources_or_stages_get_one_line_each():
    values = load_config("tiny").model_dump()
    values["data"] = {"sources": {f"s{number}": {"path": "a"} for number in range(4097)}}
    values["stages"] = [{"name": f"s{number}", "duration": "1ba"} for number in range(1025)]
    assert validate(values, {})[1] == {
        "stages": "has more than 1,024 entries, which is past the limit",
        "data.sources": "has more than 4,096 entries, which is past the limit",
    }


def count_nodes(value):
    if isinstance(value, dict):
        return 1 + sum(1 + count_nodes(item) for item in value.values())
    return 1 + sum(map(count_nodes, value)) if isinstance(value, list) else 1


PLAIN = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.text("ab =:#,'\"é", max_size=6)
TREES = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("xyz", min_size=1), inner, max_size=3),
    max_leaves=8,
)


@SEEDED
@given(TREES, st.integers(1, 4))
def test_aliases_count_as_what_they_stand_for(tree, copies):
    text = yaml.safe_dump([[tree] * copies] * copies)  # a repeated object is written as an alias
    count = count_nodes(yaml.safe_load(text))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dalsegno.config.limits.MAX_VALUES", count)
        check_yaml(text, "it")
        patch.setattr("dalsegno.config.limits.MAX_VALUES", count - 1)
        with pytest.raises(UserError, match="keys and values"):
            check_yaml(text, "it")


@settings(SEEDED, max_examples=30)
@given(TREES, TREES)
def test_the_last_override_of_a_key_sets_exactly_its_value(first, last):
    overrides = [f"algorithms.own.args.value={json.dumps(value, ensure_ascii=False)}" for value in (first, last)]
    config = load_config("tiny", ["algorithms.own.target=own.py:Own", *overrides])
    assert config.algorithms["own"].args == {"value": last}


KEYS = ["seed", "model", "model.mixers[0]", "model.mixers.9", "optimizer.name", "scheduler.t_warmup", "stages", "a..b["]
PIECES = ["{", "}", "[", "]", "${", "seed", "name", ": ", ",", "'", "!!int ", "&a ", "*a", "1", "e9", "ba", "???", "\\"]


@settings(SEEDED, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(KEYS), st.lists(st.sampled_from(PIECES), max_size=6)), max_size=2))
def test_any_override_gives_a_config_or_a_message(overrides):
    try:
        config = load_config("tiny", [f"{key}={''.join(pieces)}" for key, pieces in overrides])
    except UserError as error:
        assert "\n  " in str(error) or "override" in str(error) or "tiny.yaml" in str(error)
    else:
        assert type(config).model_validate(config.model_dump()) == config


@st.composite
def numbers(draw):
    """A number as a user might write it, and its value."""
    whole = draw(st.integers(0, 10**7))
    decimals = draw(st.text("0123456789", max_size=3))
    exponent = draw(st.none() | st.integers(0, 12))
    text = draw(st.sampled_from([f"{whole}", f"{whole:_}"])) + (f".{decimals}" if decimals else "")
    if exponent is not None:
        text += draw(st.sampled_from(["e", "E", "e+"])) + str(exponent)
    return text, (whole + Fraction(int(decimals or 0), 10 ** len(decimals))) * 10 ** (exponent or 0)


@SEEDED
@given(
    numbers(),
    st.sampled_from(["ba", "tok", "ep", "dur"]),
    st.lists(st.tuples(numbers(), st.sampled_from("smhd")), min_size=1, max_size=3),
)
def test_times_are_read_exactly(number, unit, wall_time):
    assert parse_time(number[0] + unit) == (number[1], unit)
    seconds = {"s": 1, "m": 60, "h": 60 * 60, "d": 24 * 60 * 60}
    text = "".join(written + unit for (written, _), unit in wall_time)
    assert parse_time(text) == (sum(value * seconds[unit] for (_, value), unit in wall_time), "s")


SIZE = TypeAdapter(Bytes)
SIZE_UNITS = {"": 1, "b": 1, "k": 10**3, "MB": 10**6, " gb": 10**9, "tb": 10**12, "KiB": 2**10, "gi": 2**30}


@SEEDED
@given(numbers().filter(lambda number: number[1] >= 2), st.sampled_from(list(SIZE_UNITS)))
def test_sizes_are_read_to_the_byte(number, unit):
    assert SIZE.validate_python(number[0] + unit) == pytest.approx(
        float(number[1] * SIZE_UNITS[unit]), rel=1e-15, abs=1
    )


@settings(SEEDED, max_examples=300)
@given(st.lists(st.sampled_from([*"0919_.eE+- smhdkgib", "ba", "tok", "999", "٣"]), max_size=8).map("".join))
def test_any_other_text_is_refused_as_a_time_or_a_size(text):
    with contextlib.suppress(ValueError):
        assert parse_time(text)[0] >= 0 and text[0].isdecimal()
    with contextlib.suppress(ValidationError):
        assert SIZE.validate_python(text) > 0 and text[0].isdecimal()
