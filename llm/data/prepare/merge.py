"""`dalsegno merge`: make one data set of the parts that several machines prepared. No shard is moved."""

import itertools
import re
from typing import Any

from llm.data.dataset import DESCRIPTION_FILE, Split, open_split
from llm.data.index import read_index
from llm.data.prepare.job import Part
from llm.data.prepare.output import NewSplit, Output
from llm.data.prepare.report import add_up, build_report
from llm.errors import UserError
from llm.stores import Store, open_store

_PART_FILE = re.compile(r"train/part-\d+-of-(\d+)/")


def merge(location: str) -> dict[str, Any]:
    """Write an index and a description that cover all the parts at `location`, and return the data set's report."""
    store = open_store(location)
    output = Output(store)
    output.finish_replacing()
    parts = _find_parts(store, location)
    for part in parts:
        Output(store, part.split_folders()).finish_replacing()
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

    splits_by_name = {"val": val_splits, "train": train_splits}
    description = add_up([_description(split) for split in train_splits.values()])
    description["splits"] = [name for name, splits in splits_by_name.items() if splits]
    merged = {}
    for split_name in description["splits"]:
        splits = splits_by_name[split_name]
        counts = {"documents": _total(splits, "documents"), "tokens": _total(splits, "tokens")}
        merged[split_name] = NewSplit(_merged_shards(splits), description | counts)
    if not _has_grown_from(store, merged["train"]):
        output.publish(merged, tokenizer, _merged_inputs(store, parts))
    return build_report(output)


def _has_grown_from(store: Store, merged: NewSplit) -> bool:
    """Whether these very parts were merged before, and then had files appended, which merging again would drop."""
    if "appended" not in (store.read_json(f"train/{DESCRIPTION_FILE}") or {}):
        return False
    shards = read_index(open_store(f"{store.url}/train")) or ()
    return [shard.entry() for shard in itertools.islice(shards, len(merged.shards))] == merged.shards


def _merged_inputs(store: Store, parts: list[Part]) -> dict[str, str] | None:
    inputs: dict[str, str] = {}
    for part in parts:
        part_inputs = Output(store, part.split_folders()).read_inputs()
        if part_inputs is None:
            return None
        inputs |= part_inputs
    return inputs


def _find_parts(store: Store, location: str) -> list[Part]:
    """List the parts that there should be, going by the N in the folder names `part-I-of-N`."""
    totals = set()
    for key in store.list("train"):
        match = _PART_FILE.match(key)
        if match:
            totals.add(int(match[1]))
    if len(totals) == 2:  # the parts of a merged set stay until the new ones take its place
        for shard in itertools.islice(read_index(open_store(f"{store.url}/train")) or (), 1):
            match = _PART_FILE.match(f"train/{shard.raw.basename}")
            totals.discard(int(match[1]) if match else 0)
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
