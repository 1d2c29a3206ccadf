"""`dalsegno merge`: make one data set of the parts that several machines prepared. No shard is moved."""

import re
from typing import Any

from llm.data.dataset import Split, commit_split, open_split
from llm.data.prepare.job import Part
from llm.data.prepare.pipeline import build_report
from llm.data.prepare.records import CHANGES
from llm.errors import UserError
from llm.stores import Store, open_store

_PART_FILE = re.compile(r"train/part-\d+-of-(\d+)/")


def merge(location: str) -> dict[str, Any]:
    """Write an index and a description that cover all the parts at `location`, and return the data set's report."""
    store = open_store(location)
    parts = _find_parts(store, location)
    val_splits = _open_finished_splits(store, "val", parts)
    train_splits = _open_finished_splits(store, "train", parts)
    unfinished = [str(part.number) for part in parts if part not in train_splits]
    if unfinished:
        raise UserError(f"Of the {len(parts)} parts in {location}, these are not finished: {', '.join(unfinished)}.")

    first_split = train_splits[parts[0]]
    for part, split in train_splits.items():
        if _provenance(split) != _provenance(first_split):
            raise UserError(f"Parts 1 and {part.number} of {location} come from different inputs or settings.")
    tokenizer = first_split.tokenizer()
    assert tokenizer is not None

    # Training comes last, because its index is what marks the data set as complete.
    splits_by_name = {"val": val_splits, "train": train_splits}
    description = dict(_description(first_split))
    description["tokens_in"] = _total(train_splits, "tokens_in")
    description["skipped_records"] = _total(train_splits, "skipped_records")
    for key in CHANGES:
        description[key] = sum(_description(split).get(key, 0) for split in train_splits.values())
    if "chat" in description:
        counts_by_part = [_description(split)["chat"]["counts"] for split in train_splits.values()]
        chat_counts = {key: sum(counts[key] for counts in counts_by_part) for key in counts_by_part[0]}
        description["chat"] = description["chat"] | {"counts": chat_counts}
    description["splits"] = [name for name, splits in splits_by_name.items() if splits]
    for split_name in description["splits"]:
        splits = splits_by_name[split_name]
        counts = {"documents": _total(splits, "documents"), "tokens": _total(splits, "tokens")}
        commit_split(store, split_name, _merged_shards(splits), description | counts, tokenizer)
    return build_report(store, {"train": "train", "val": "val"})


def _find_parts(store: Store, location: str) -> list[Part]:
    """List the parts that there should be, going by the N in the folder names `part-I-of-N`."""
    totals = set()
    for key in store.list("train"):
        match = _PART_FILE.match(key)
        if match:
            totals.add(int(match[1]))
    if len(totals) != 1:
        contents = f"parts of {len(totals)} different divisions" if totals else "no parts"
        raise UserError(f"{location} holds {contents}. Prepare into one folder with --part 1/n to n/n.")
    total = totals.pop()
    return [Part(number, total) for number in range(1, total + 1)]


def _open_finished_splits(store: Store, split_name: str, parts: list[Part]) -> dict[Part, Split]:
    splits = {}
    for part in parts:
        split = open_split(f"{store.url}/{split_name}/{part.folder_name}")
        if split is not None:
            splits[part] = split
    return splits


def _description(split: Split) -> dict[str, Any]:
    return split.description or {}


def _provenance(split: Split) -> dict[str, Any]:
    """Return what all the parts of one data set must agree on."""
    description = _description(split)
    return {
        "input": description["job"]["whole"],
        "settings": description["job"]["settings"],
        "tokenizer": description["tokenizer"]["fingerprint"],
        "kind": description["kind"],
        "chat template": description["chat"]["key"] if "chat" in description else "no conversations",
    }


def _total(splits: dict[Part, Split], key: str) -> int:
    return sum(_description(split)[key] for split in splits.values())


def _merged_shards(splits: dict[Part, Split]) -> list[dict[str, Any]]:
    """Concatenate the parts' index entries, with each part's folder put before its file names."""
    shards = []
    for part, split in splits.items():
        for shard in split.shards:
            raw = shard.raw._replace(basename=f"{part.folder_name}/{shard.raw.basename}")
            shards.append(shard._replace(raw=raw).entry())
    return shards
