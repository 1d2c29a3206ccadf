"""Likelihoods of endings, task files, and the adapter for lm-evaluation-harness."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from llm.config.tasks import TaskConfig
from llm.errors import UserError
from llm.eval.items import Item, read_items
from llm.eval.likelihood import Request, score_continuations
from tests.model.nets import build, tokens
from tests.model.stock import save_ours

SPECTRAL = {"mixers": ["spectral", "attention"], "spectral": {"num_filters": 4}}
SWAG = {"activity_label": "Tea", "ctx_a": "[header] Boil. [title] Pour.", "ctx_b": "the CUP", "ctx": "Boil. the CUP"}
SWAG |= {"endings": [" fills [step] up.", "sings."], "label": "1"}


@torch.no_grad()
def by_hand(net, ids, count):
    """The loss of the last `count` ids, from one unbatched pass."""
    log_p = net(torch.tensor([ids[:-1]]))[0].log_softmax(dim=-1)
    return -sum(log_p[at, ids[at]].item() for at in range(-count, 0))


@pytest.mark.parametrize("settings", [{}, SPECTRAL, {"moe": {"num_experts": 4, "top_k": 2, "capacity_factor": 0.5}}])
def test_batches_change_no_score(settings):
    net, ids = build(**settings).eval(), tokens(1, 60)[0].tolist()
    plain = build(**settings | ({"moe": {"num_experts": 4, "top_k": 2}} if "moe" in settings else {})).eval()
    cuts = [(1, 2), (3, 11), (7, 9), (20, 25), (30, 34), (2, 32)]
    expected = [by_hand(plain, ids[:end], end - start) for start, end in cuts[:4]]
    expected += [by_hand(plain, ids[9:34], 4), by_hand(plain, ids[1:26], 24) + by_hand(plain, ids[7:32], 6)]
    requests = [Request(ids[:start], ids[start:end]) for start, end in cuts]
    for size in (1, 50, 1000):
        found = score_continuations(net, requests, size, sync_num_batches=lambda passes: passes + 1)
        assert [own.nll for own in found] == pytest.approx(expected, abs=1e-4)


def items_of(path, *rows, **settings):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_items(TaskConfig(path=str(path), **settings))


def test_hellaswag_in_both_conventions_from_a_file_and_by_name(tmp_path, monkeypatch):
    cleaned = [Item("Tea: Boil.. Pour. The cup", ("fills up.", "sings."), 1)]
    assert items_of(tmp_path / "a.jsonl", SWAG) == [Item("Boil. the CUP", (" fills [step] up.", "sings."), 1)]
    assert items_of(tmp_path / "a.jsonl", SWAG, SWAG, convention="harness", limit=1) == cleaned
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([SWAG]), tmp_path / "validation.parquet")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "validation.parquet")
    assert read_items(TaskConfig(path="hellaswag", convention="harness")) == cleaned


def test_a_task_saved_on_windows_as_one_array(tmp_path):
    rows = [{"Question": "naïve?", "Options": ["oui", "non"], "Answer": 1.0}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1, ensure_ascii=False), "utf-16", newline="\r\n")
    assert read_items(TaskConfig(path=str(tmp_path / "a.json"))) == [Item("naïve?", ("oui", "non"), 1)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gold": 2}, "from 0 to 1"),
        ({"gold": True}, "from 0 to 1"),
        ({"gold": ""}, "from 0 to 1"),
        ({"gold": "1"}, "text or its number"),
        ({"choices": ["1"]}, "two texts or more"),
        ({"choices": ["1", 2]}, "must be text"),
        ({"query": None}, "one field named context"),
        ({"context": "b"}, "both 'query' and 'context'"),
    ],
)
def test_a_bad_item_is_named_with_its_line(tmp_path, changes, message):
    good = {"query": "a", "choices": ["1", "2"], "gold": 0}
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        items_of(tmp_path / "a.jsonl", good, good | changes)


def test_the_harness_runs_each_kind_of_request_on_a_spectral_model(tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model
    from lm_eval.utils import get_rolling_token_windows

    from dalsegno.harness import HarnessModel

    def asked(kind, *arguments):
        return getattr(lm, kind)([Instance(kind, {}, own, 0) for own in arguments])

    net = save_ours(tmp_path, **SPECTRAL)
    lm = get_model("dalsegno").create_from_arg_string(f"path={tmp_path}", {"batch_size": "2", "device": "cpu"})
    assert isinstance(lm, HarnessModel)
    best = net(torch.tensor([list(b"the cat")]))[0, -1].argmax().item()
    assert [hit for _, hit in lm._loglikelihood_tokens([(0, list(b"the cat"), [i]) for i in (best, best - 1)])] == [
        1,
        0,
    ]
    found = [value for value, _ in asked("loglikelihood", ("the ", "cat"), ("", "cat"))]
    assert found == pytest.approx([-by_hand(net, list(b"the cat"), 4), -by_hand(net, [256, *b"cat"], 3)], abs=1e-4)

    text = "a text that is more than twice as long as the model's rows"
    windows = get_rolling_token_windows(list(text.encode()), 256, 24, 1)
    expected = -sum(by_hand(net, given + wanted[-1:], len(wanted)) for given, wanted in windows)
    assert asked("loglikelihood_rolling", (text,)) == pytest.approx([expected], abs=1e-3)

    whole = lm.model.generate("the", 20, temperature=0).removeprefix("the")
    stop = next(character for character in whole[3:] if character.isascii())
    written = asked("generate_until", *(("the", {"until": until, "max_gen_toks": 20}) for until in ([], [stop])))
    assert written == [whole, whole.partition(stop)[0]]
    with pytest.raises(UserError, match="num_beams"):
        asked("generate_until", ("the", {"num_beams": 4}))
