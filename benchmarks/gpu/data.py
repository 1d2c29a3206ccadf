"""Made-up training data: uniformly random token ids, which need no tokenizer download."""

from pathlib import Path

import numpy as np

from dalsegno.config.run import RunConfig
from llm.data.mds import SplitWriter
from llm.stores.local import LocalStore


def write_data(folder: Path, config: RunConfig, steps: int) -> None:
    """Write MDS shards with enough sequences for `steps` steps."""
    assert config.model.vocab_size is not None
    count = steps * config.global_train_batch_size * config.max_seq_len
    store = LocalStore(folder.parent)
    writer = SplitWriter(store, folder.name, config.max_seq_len, np.dtype("int32"), 2**26)
    writer.add_tokens(np.random.default_rng(0).integers(config.model.vocab_size, size=count, dtype=np.int32))
    writer.finish()
    store.write_json(f"{folder.name}/index.json", {"version": 2, "shards": writer.shards})
