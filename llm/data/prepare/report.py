"""The counts in a data set's description, and the report that `prepare` and `merge` print from them."""

from collections.abc import Sequence
from typing import Any

from llm.data.dataset import DESCRIPTION_FILE
from llm.data.prepare.output import Output
from llm.data.prepare.records import CHANGES

# Counts of the whole input, which the training split's description holds.
_INPUT_COUNTS = ("tokens_in", "skipped_records", *CHANGES)
HELD_OUT_COPIES = "held_out_copies"  # the documents that `--append` left out, because the validation split has them


def build_report(output: Output) -> dict[str, Any]:
    """Summarize a finished data set or part."""
    descriptions = {
        name: output.store.read_json(f"{folder}/{DESCRIPTION_FILE}") for name, folder in output.folders.items()
    }
    count_keys = ("documents", "tokens", "rows")
    split_counts = {}
    for split_name, description in descriptions.items():
        if description:
            split_counts[split_name] = {key: description[key] for key in count_keys}

    train = descriptions["train"]
    report: dict[str, Any] = {"path": output.store.url}
    for key in count_keys:
        report[key] = sum(counts[key] for counts in split_counts.values())
    for key in _INPUT_COUNTS:
        report[key] = train.get(key, 0)
    if "appended" in train:
        report[HELD_OUT_COPIES] = train.get(HELD_OUT_COPIES, 0)
    if "chat" in train:
        report |= train["chat"]["counts"]
    for key in ("dtype", "seq_len", "kind"):
        report[key] = train[key]
    if train["kind"] == "examples":
        report["fill"] = report["tokens"] / (report["rows"] * report["seq_len"])
    report["tokenizer"] = dict(train["tokenizer"])
    if "chat_templates" in report["tokenizer"]:
        report["tokenizer"]["chat_templates"] = list(
            train["tokenizer"]["chat_templates"]
        )  # their names, not their source
    report["splits"] = split_counts
    return report


def add_up(descriptions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the first description, with the counts of the input summed over all of them."""
    total = dict(descriptions[0])
    for key in (*_INPUT_COUNTS, HELD_OUT_COPIES):
        if any(key in description for description in descriptions):
            total[key] = sum(description.get(key, 0) for description in descriptions)
    if "chat" in total:
        all_counts = [description["chat"]["counts"] for description in descriptions]
        chat_counts = {key: sum(counts[key] for counts in all_counts) for key in all_counts[0]}
        total["chat"] = total["chat"] | {"counts": chat_counts}
    return total


def describe_left_out(name: str, chat_counts: dict[str, int], seq_len: int) -> str:
    """Say how many conversations of an input were left out and why, or return "" if none was."""
    reasons = []
    if chat_counts.get("too_long"):
        reasons.append(f"{chat_counts['too_long']:,} longer than the sequence length of {seq_len:,} tokens")
    if chat_counts.get("no_assistant_turn"):
        reasons.append(f"{chat_counts['no_assistant_turn']:,} with no assistant turn to train on")
    return f"Conversations of {name} are left out: {', and '.join(reasons)}." if reasons else ""
