"""Tasks as the Hugging Face hub holds them give the items of the plain form."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from llm.config.tasks import TaskConfig
from llm.errors import UserError
from llm.eval.items import Item, read_items

TEXTS = ["sinks", "floats", "sings"]
STONE = Item("A stone", tuple(TEXTS), 1)
TWO = Item("A stone", tuple(TEXTS[:2]), 1)
KEYED = {"text": TEXTS, "label": ["A", "B", "C"]}
LAYOUTS = {
    "ARC": ({"id": "7", "question": "A stone", "choices": KEYED, "answerKey": "B"}, STONE),
    "ARC, by digits": ({"question": "A stone", "choices": KEYED | {"label": list("123")}, "answerKey": "2"}, STONE),
    "OpenBookQA": ({"question_stem": "A stone", "choices": KEYED, "answerKey": " B"}, STONE),
    "AI2's files": (
        {"question": {"stem": "A stone", "choices": [{"text": t, "label": t[:4]} for t in TEXTS]}, "answerKey": "floa"},
        STONE,
    ),
    "MMLU": ({"question": "A stone", "subject": "physics", "choices": TEXTS, "answer": 1}, STONE),
    "MMLU-Pro": ({"question": "A stone", "options": TEXTS, "answer": "B", "answer_index": 1}, STONE),
    "MMMLU": ({"Question": "A stone", **dict(zip("ABC", TEXTS, strict=True)), "Answer": "B"}, STONE),
    "MedQA": (
        {"question": "A stone", "options": dict(zip("ABC", TEXTS, strict=True)), "answer": "x", "answer_idx": "B"},
        STONE,
    ),
    "MedMCQA": ({"question": "A stone", "opa": "sinks", "opb": "floats", "opc": "sings", "cop": 1}, STONE),
    "a letter": ({"question": "A stone", "choices": TEXTS, "answerKey": "B"}, STONE),
    "the text": ({"question": "A stone", "choices": TEXTS, "answer": "floats"}, STONE),
    "PIQA": ({"goal": "A stone", "sol1": "sinks", "sol2": "floats", "label": 1}, TWO),
    "SWAG": ({"startphrase": "A stone", "ending0": "sinks", "ending1": "floats", "label": 1}, TWO),
    "TruthfulQA": ({"question": "A stone", "mc1_targets": {"choices": TEXTS, "labels": [0, 1, 0]}}, STONE),
    "Social IQa": (
        {
            "context": "A",
            "question": "stone",
            "answerA": "sinks",
            "answerB": "floats",
            "answerC": "sings",
            "label": "2",
        },
        STONE,
    ),
    "WinoGrande": (
        {"sentence": "Al beat Bo, so _ lost.", "option1": "Al", "option2": "Bo", "answer": "2"},
        Item("Al beat Bo, so", ("Al lost.", "Bo lost."), 1),
    ),
    "SciQ": (
        {"question": "Q", "distractor3": "c", "distractor1": "a", "distractor2": "b", "correct_answer": "d"},
        Item("Q", ("a", "b", "c", "d"), 3),
    ),
    "BoolQ": ({"question": "is it", "answer": True, "passage": "It is."}, Item("It is.\nis it", ("no", "yes"), 1)),
    "COPA": (
        {"premise": "It fell.", "choice1": "He slept.", "choice2": "He slipped.", "question": "cause", "label": 1},
        Item("It fell because", ("he slept.", "he slipped."), 1),
    ),
    "RACE": ({"article": "A", "question": "Q", "options": TEXTS, "answer": "C"}, Item("A\nQ", tuple(TEXTS), 2)),
    "Story Cloze": (
        {f"input_sentence_{number}": f"{number}." for number in range(1, 5)}
        | {"sentence_quiz1": "a", "sentence_quiz2": "b", "answer_right_ending": 1},
        Item("1. 2. 3. 4.", ("a", "b"), 0),
    ),
}


def write(path, row):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    else:
        path.write_text(json.dumps(row))
    return TaskConfig(path=str(path))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_plain_item(tmp_path, layout, name):
    row, item = LAYOUTS[layout]
    assert read_items(write(tmp_path / name, row)) == [item]


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("ARC", {"answerKey": ""}, "may withhold its answers"),
        ("PIQA", {"label": -1}, "may withhold its labels"),
        ("WinoGrande", {"answer": "0"}, "not exactly one of 1, 2"),
        ("WinoGrande", {"sentence": "Al lost."}, "no blank"),
        ("ARC", {"choices": {"text": TEXTS, "label": ["A"]}}, "a `text` and a `label` each"),
        ("MMLU", {"choices": ["B", "A"], "answer": "A"}, "more than one choice"),
        ("MMLU", {"answer": "D"}, "not a choice's text, its letter"),
    ],
)
def test_an_item_with_no_clear_answer_is_named(tmp_path, layout, changes, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read_items(write(tmp_path / "a.jsonl", LAYOUTS[layout][0] | changes))


def test_of_a_folder_the_validation_split_is_scored(tmp_path):
    for split in ("train", "dev", "validation", "test"):
        write(tmp_path / f"data/{split}-00000-of-00001.parquet", LAYOUTS["ARC"][0] | {"question": split})
    assert [item.context for item in read_items(TaskConfig(path=str(tmp_path)))] == ["validation"]


def test_half_a_surrogate_pair_in_an_item_is_replaced(tmp_path):
    (item,) = read_items(write(tmp_path / "items", LAYOUTS["MMLU"][0] | {"question": "cut \ud83d"}))
    assert item.context == "cut \ufffd"
