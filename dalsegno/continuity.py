"""Which settings may change between a checkpoint and the run that goes on from it."""

from typing import Any

from dalsegno.config import RunConfig
from dalsegno.setup import Setup
from llm.checkpoint.reader import Checkpoint
from llm.errors import UserError

# These leave the meaning of the weights as it is.
_FREE_IN_MODEL = ("model.dropout", "model.attention_dropout", "model.init.")
# These fix what the optimizer's state means, or which rows each step sees.
_FIXED = (
    "seed", "max_seq_len", "global_train_batch_size", "objective.name", "optimizer.name",
    "data.shuffle", "data.num_canonical_nodes", "data.shuffle_block_size", "data.random_window",
    "data.document_masking", "data.target_mask_left", "data.target_mask_individual", "data.squash_mask_left",
)  # fmt: skip


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def check_continuity(setup: Setup, checkpoint: Checkpoint, weights_only: bool = False) -> list[str]:
    """Refuse what cannot change, and return a description of each other change."""
    state = checkpoint.state
    # Through the schema, so that a key added since the checkpoint was written counts as having had its default.
    before = flatten(RunConfig.model_validate(state["config"]).model_dump(mode="json"))
    now = flatten(setup.config.model_dump(mode="json"))
    changes = {
        key: f"{key}: {before.get(key)} -> {now.get(key)}" for key in before | now if before.get(key) != now.get(key)
    }
    architecture = [
        text for key, text in changes.items() if key.startswith("model.") and not key.startswith(_FREE_IN_MODEL)
    ]
    tokenizer, stored = setup.data.tokenizer, state["tokenizer"]
    if stored["fingerprint"] != tokenizer.fingerprint:
        architecture.append(
            f"the data's tokenizer: {stored['name']} (fingerprint {stored['fingerprint'][:8]}) -> {tokenizer}"
        )
    stream = [] if weights_only else [text for key, text in changes.items() if key in _FIXED]
    if not weights_only and state["data"] != setup.data.identity():
        stream.append(f"data.{'path' if setup.config.data.path else 'sources'}: other content, names or weights")
    if architecture or stream:
        cure = "Undo that, or choose another save_folder to start over."
        cure += " With the same model and tokenizer, a new save_folder can start a new phase from these weights:"
        cure += f" load_path={checkpoint.store.url} load_weights_only=true"
        heading = f"The checkpoint of step {checkpoint.id.step} in {checkpoint.store.url} does not fit this run:"
        raise UserError("\n  ".join([heading, *architecture, *stream]) + f"\n{cure}")
    return [] if weights_only else list(changes.values())
