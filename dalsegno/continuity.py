"""Which settings may change between a checkpoint and the run that goes on from it."""

from typing import Any

from dalsegno.config import RunConfig
from dalsegno.setup import Setup
from llm.checkpoint.reader import Checkpoint
from llm.errors import UserError

# These leave the meaning of the weights as it is.
_FREE_IN_MODEL = (
    "model.dropout", "model.attention_dropout", "model.init.", "model.moe.backend", "model.moe.balance_weight",
    "model.moe.bias_step", "model.moe.z_loss", "model.moe.jitter", "model.moe.capacity_factor",
)  # fmt: skip
# These are what a new phase changes to lengthen the context.
_FREE_IN_A_NEW_PHASE = (*_FREE_IN_MODEL, "model.rope_theta", "model.alibi_scale", "model.window_size")
# These fix what the optimizer's state means, or which rows each step sees.
_FIXED = (
    "seed", "max_seq_len", "global_train_batch_size", "optimizer.name",
    "objective.name", "objective.heads", "objective.source", "objective.exponent", "objective.cond_dim",
    "data.shuffle", "data.num_canonical_nodes", "data.shuffle_block_size", "data.random_window",
    "data.document_masking", "data.target_mask_left", "data.target_mask_individual", "data.squash_mask_left",
)  # fmt: skip


def check_continuity(setup: Setup, checkpoint: Checkpoint, weights_only: bool = False) -> list[str]:
    """Refuse what cannot change, and return a description of each other change."""
    state, free = checkpoint.state, _FREE_IN_A_NEW_PHASE if weights_only else _FREE_IN_MODEL
    # Through the schema, so that a key added since the checkpoint was written counts as having had its default.
    before, now = _flatten(RunConfig.model_validate(state["config"]).model_dump()), _flatten(setup.config.model_dump())
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    changes = {key: f"{key}: {before.get(key)} -> {now.get(key)}" for key in changed}
    refused = [text for key, text in changes.items() if key.startswith("model.") and not key.startswith(free)]
    tokenizer, stored = setup.data.tokenizer, state["tokenizer"]
    if stored["fingerprint"] != tokenizer.fingerprint:
        refused.append(f"the tokenizer: {stored['name']} (fingerprint {stored['fingerprint'][:8]}) -> {tokenizer}")
    if not weights_only:
        fixed = (*_FIXED, "optimizer.betas") if setup.config.optimizer.name == "schedule_free" else _FIXED
        refused += [text for key, text in changes.items() if key in fixed]
        if state["data"] != setup.data.identity():
            refused.append(f"data.{'path' if setup.config.data.path else 'sources'}: other content, names or weights")
    if refused:
        heading = f"The checkpoint of step {checkpoint.id.step} in {checkpoint.store.url} does not fit this run:"
        phase = f"load_path={checkpoint.store.url} load_weights_only=true"
        anew = ", or start over with another run_name or save_folder. There, the same model and tokenizer can begin"
        cure = "Undo that." if weights_only else f"Undo that{anew} a new phase from these weights, with {phase}"
        raise UserError("\n  ".join([heading, *refused]) + f"\n{cure}")
    return [text for key, text in changes.items() if key.startswith("model.") or not weights_only]


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
