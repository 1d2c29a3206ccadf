"""Rewrites the items of well-known tasks, as the Hugging Face hub holds them, in the plain form.

The plain form has a `context`, a list of `choices`, and a `label`. A layout is recognised by its fields' names.
No prompt is added: the context is the item's own text.
"""

import string
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]  # an item's fields that are not null, by their names in lower case


def to_plain_form(fields: Fields) -> Fields | None:
    """Return the item in the plain form, or None if it has no known layout. Raises ValueError if it is malformed."""
    for required_names, rewrite in _LAYOUTS:
        if all(name in fields for name in required_names.split()):
            item = rewrite(fields)
            if item is not None:
                return item
    return None


def _plain(context: Any, choices: list[Any], label: Any) -> Fields:
    return {"context": context, "choices": choices, "label": label}


def _lists_choices(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(("choices", "endings", "options"))


def _join(fields: Fields, *names: str, separator: str = " ") -> str:
    for name in names:
        if not isinstance(fields.get(name), str):
            raise ValueError(f"the field {name!r} must be text")
    return separator.join(fields[name] for name in names)


def _index_of(answer: Any, keys: list[Any]) -> int:
    """Find an answer among the keys that name the choices, such as A to D."""
    keys = [str(key).strip() for key in keys]
    if keys.count(str(answer).strip()) != 1:
        raise ValueError(
            f"the answer {answer!r} is not exactly one of {', '.join(keys)} (a test split may withhold its answers)"
        )
    return keys.index(str(answer).strip())


def _numbered(fields: Fields, prefix: str, suffixes: str) -> list[Any]:
    """Collect the choices from fields such as `sol1` and `sol2`."""
    present = [suffix for suffix in suffixes if prefix + suffix in fields]
    if not suffixes.startswith("".join(present)):
        raise ValueError(f"one of the choices before {prefix + present[-1]!r} is missing")
    return [fields[prefix + suffix] for suffix in present]


def _keyed_choices(fields: Fields) -> Fields | None:
    """ARC, OpenBookQA, CommonsenseQA and QASC, on the hub and in AI2's own files."""
    question = fields.get("question_stem", fields.get("question"))
    choices = fields.get("choices")
    if isinstance(question, dict):
        choices = question.get("choices")
        question = question.get("stem")

    if isinstance(choices, dict):
        texts = choices.get("text")
        keys = choices.get("label")
    elif isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        texts = [choice.get("text") for choice in choices]
        keys = [choice.get("label") for choice in choices]
    else:
        return None
    if not isinstance(texts, list) or not isinstance(keys, list) or len(texts) != len(keys):
        raise ValueError("the choices must have a `text` and a `label` each")
    return _plain(question, texts, _index_of(fields.get("answerkey", fields.get("answer")), keys))


def _options_by_letter(fields: Fields) -> Fields | None:
    """MedQA: the options are an object."""
    options = fields["options"]
    if not isinstance(options, dict):
        return None
    options = {key: text for key, text in options.items() if text is not None}
    answer = fields.get("answer_idx", fields.get("answer"))
    return _plain(fields["question"], list(options.values()), _index_of(answer, list(options)))


def _a_field_for_each_letter(fields: Fields) -> Fields | None:
    """MMLU's translations and other copies of its CSV files."""
    if _lists_choices(fields):
        return None
    choices = _numbered(fields, "", "abcdefghij")
    answer = fields.get("answer", fields.get("target"))
    label = answer if type(answer) is int else _index_of(answer, list(string.ascii_uppercase[: len(choices)]))
    return _plain(fields.get("question", fields.get("input")), choices, label)


def _piqa(fields: Fields) -> Fields:
    return _plain(fields["goal"], _numbered(fields, "sol", "12"), fields.get("label"))


def _winogrande(fields: Fields) -> Fields:
    """Each choice is an option with the rest of the sentence, so whole sentences are compared."""
    before, blank, after = _join(fields, "sentence").partition("_")
    if not blank:
        raise ValueError("the sentence has no blank, `_`")
    choices = [_join(fields, name) + after for name in ("option1", "option2")]
    return _plain(before.rstrip(), choices, _index_of(fields.get("answer"), [1, 2]))


def _sciq(fields: Fields) -> Fields:
    return _plain(fields["question"], [*_numbered(fields, "distractor", "123"), fields["correct_answer"]], 3)


def _social_iqa(fields: Fields) -> Fields:
    label = _index_of(fields.get("label"), [1, 2, 3])
    return _plain(_join(fields, "context", "question"), _numbered(fields, "answer", "abc"), label)


def _boolq(fields: Fields) -> Fields | None:
    if _lists_choices(fields):
        return None
    answer = fields.get("answer", fields.get("label"))
    label = int(answer) if isinstance(answer, bool) else answer
    return _plain(_join(fields, "passage", "question", separator="\n"), ["no", "yes"], label)


def _copa(fields: Fields) -> Fields:
    connector = ["because", "therefore"][_index_of(fields["question"], ["cause", "effect"])]
    choices = [_join(fields, name) for name in ("choice1", "choice2")]
    choices = [choice[:1].lower() + choice[1:] for choice in choices]
    return _plain(f"{_join(fields, 'premise').strip().removesuffix('.')} {connector}", choices, fields.get("label"))


def _truthful_qa(fields: Fields) -> Fields:
    targets = fields["mc1_targets"]
    if not isinstance(targets, dict) or not isinstance(targets.get("labels"), list):
        raise ValueError("the field 'mc1_targets' must have `choices` and `labels`")
    return _plain(fields["question"], targets.get("choices", []), _index_of(1, targets["labels"]))


def _race(fields: Fields) -> Fields | None:
    if not str(fields.get("answer", 0)).isalpha():
        return None  # an item in the plain form, with a further field
    return _plain(_join(fields, "article", "question", separator="\n"), fields["options"], fields.get("answer"))


def _swag(fields: Fields) -> Fields:
    return _plain(fields["startphrase"], _numbered(fields, "ending", "0123"), fields.get("label"))


def _story_cloze(fields: Fields) -> Fields:
    story = _join(fields, *(f"input_sentence_{number}" for number in range(1, 5)))
    label = _index_of(fields.get("answer_right_ending"), [1, 2])
    return _plain(story, _numbered(fields, "sentence_quiz", "12"), label)


def _medmcqa(fields: Fields) -> Fields:
    return _plain(fields["question"], _numbered(fields, "op", "abcd"), fields.get("cop"))


_LAYOUTS: list[tuple[str, Callable[[Fields], Fields | None]]] = [
    ("question", _keyed_choices),
    ("question_stem", _keyed_choices),
    ("question options", _options_by_letter),
    ("a b c", _a_field_for_each_letter),
    ("goal sol1 sol2", _piqa),
    ("sentence option1 option2", _winogrande),
    ("question distractor1 distractor2 distractor3 correct_answer", _sciq),
    ("context question answera answerb", _social_iqa),
    ("passage question", _boolq),
    ("premise question choice1 choice2", _copa),
    ("question mc1_targets", _truthful_qa),
    ("article question options", _race),
    ("startphrase ending0 ending1", _swag),
    ("input_sentence_1 sentence_quiz1", _story_cloze),
    ("question opa opb", _medmcqa),
]
