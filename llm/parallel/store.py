"""The key-value store through which the ranks of a job first meet."""

import os
import time
import uuid
from typing import Any

import torch.distributed as dist

from llm.parallel.ranks import NO_TIMEOUT

_CALLERS_KEY = "dalsegno/callers"


def connect_to_store() -> tuple[dist.Store, int]:
    """The store that the launcher's environment variables describe, with no key of earlier ranks; and this rank."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=NO_TIMEOUT))
    prefix = "default_pg"
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        prefix = agree_on_prefix(store, rank, world_size)
    return dist.PrefixStore(prefix, store), rank


def agree_on_prefix(store: Any, rank: int, world_size: int) -> str:
    """A prefix for keys that these ranks share, and no ranks before them had.

    torchrun's store outlives a restart, with the old ranks' addresses in it. Its count of restarts differs between
    nodes, so it cannot serve. Instead, each rank calls under a random name, and rank 0 answers every call.
    """
    own_name = uuid.uuid4().hex
    if rank != 0:
        store.append(_CALLERS_KEY, f"{own_name} ")
        prefix = store.get(own_name).decode()
        store.add(prefix, 1)
        return prefix

    store.append(_CALLERS_KEY, " ")
    answered: set[str] = set()
    while store.add(own_name, 0) < world_size - 1:
        # The ranks that died are among the callers. They never read their answers, so they are not counted.
        for name in set(store.get(_CALLERS_KEY).decode().split()) - answered:
            store.set(name, own_name)
            answered.add(name)
        time.sleep(0.02)
    return own_name
