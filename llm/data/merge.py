"""`dalsegno merge`: make one data set of the parts that several machines prepared. No shard is moved."""

import re
from typing import Any

from llm.data.dataset import Split, open_split, publish
from llm.data.prepare import report
from llm.errors import UserError
from llm.stores import open_store


def merge(location: str) -> dict[str, Any]:
    store = open_store(location)
    counts = {int(match[1]) for key in store.list("train") if (match := re.match(r"train/part-\d+-of-(\d+)/", key))}
    if len(counts) != 1:
        found = f"parts of {len(counts)} different divisions" if counts else "no parts"
        raise UserError(f"{location} holds {found}. Prepare into one folder with --part 1/n to n/n.")
    count = counts.pop()
    folders = [f"part-{number:05}-of-{count:05}" for number in range(1, count + 1)]
    parts = {name: {f: open_split(f"{store.url}/{name}/{f}") for f in folders} for name in ("val", "train")}
    if missing := [str(number) for number, part in enumerate(parts["train"].values(), 1) if part is None]:
        raise UserError(f"Of the {count} parts in {location}, these are not finished: {', '.join(missing)}.")
    done: dict[str, dict[str, Split]] = {name: {f: s for f, s in found.items() if s} for name, found in parts.items()}
    about = [part.description or {} for part in done["train"].values()]
    origins = [(a["job"]["whole"], a["job"]["settings"], a["tokenizer"]["fingerprint"], a["kind"]) for a in about]
    if odd := [number for number, origin in enumerate(origins, 1) if origin != origins[0]]:
        raise UserError(f"Parts 1 and {odd[0]} of {location} come from different inputs or settings.")
    tokenizer = done["train"][folders[0]].tokenizer()
    assert tokenizer is not None
    whole: dict[str, Any] = about[0] | {key: sum(a[key] for a in about) for key in ("tokens_in", "skipped_records")}
    whole["splits"] = [name for name in done if done[name]]
    for name in whole["splits"]:
        shards = [
            shard | {"raw_data": shard["raw_data"] | {"basename": f"{folder}/{shard['raw_data']['basename']}"}}
            for folder, part in done[name].items()
            for shard in part.shards
        ]
        sums = {
            key: sum((part.description or {})[key] for part in done[name].values()) for key in ("documents", "tokens")
        }
        publish(store, name, shards, whole | sums, tokenizer)
    return report(store, {"train": "train", "val": "val"})
