"""Which settings may change between stored weights and the run that goes on from them."""

from dalsegno.config import RunConfig
from dalsegno.setup import Setup
from llm.checkpoint.description import TRAINING_ONLY, differences, flatten
from llm.checkpoint.reader import Checkpoint
from llm.checkpoint.stored import StoredModel
from llm.credentials import redact
from llm.errors import UserError

_FREE_IN_MODEL = tuple(f"model.{key}" for key in TRAINING_ONLY)
# These are what a new phase changes to lengthen the context.
_FREE_IN_A_NEW_PHASE = ("rope_theta", "alibi_scale", "window_size")
# These fix what the optimizer's state means, or which rows each step sees.
_FIXED = (
    "seed", "max_seq_len", "global_train_batch_size", "optimizer.name",
    "objective.name", "objective.heads", "objective.source", "objective.exponent", "objective.cond_dim",
    "data.shuffle", "data.num_canonical_nodes", "data.shuffle_block_size", "data.random_window",
    "data.document_masking", "data.target_mask_left", "data.target_mask_individual", "data.squash_mask_left",
)  # fmt: skip


def check_continuity(setup: Setup, checkpoint: Checkpoint) -> list[str]:
    """Refuse what cannot change when a run goes on, and return a description of each other change."""
    state = checkpoint.state
    # Through the schema, so that a key added since the checkpoint was written counts as having had its default.
    before, now = (
        flatten(RunConfig.model_validate(state["config"]).model_dump()),
        flatten(redact(setup.config.model_dump())),
    )
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    changes = {key: f"{key}: {before.get(key)} -> {now.get(key)}" for key in changed}
    refused = [text for key, text in changes.items() if key.startswith("model.") and not key.startswith(_FREE_IN_MODEL)]
    tokenizer, stored = setup.data.tokenizer, state["tokenizer"]
    if stored["fingerprint"] != tokenizer.fingerprint:
        refused.append(f"the tokenizer: {stored['name']} (fingerprint {stored['fingerprint'][:8]}) -> {tokenizer}")
    fixed = (*_FIXED, "optimizer.betas") if setup.config.optimizer.name == "schedule_free" else _FIXED
    refused += [text for key, text in changes.items() if key in fixed]
    if state["data"] != setup.data.identity():
        refused.append(f"data.{'path' if setup.config.data.path else 'sources'}: other content, names or weights")
    if refused:
        heading = f"The checkpoint of step {checkpoint.id.step} in {checkpoint.store.url} does not fit this run:"
        cure = (
            "Undo that, or start over with another run_name or save_folder. There, the same model and tokenizer can "
            f"begin a new phase from these weights, with load_path={checkpoint.store.url} load_weights_only=true"
        )
        raise UserError("\n  ".join([heading, *refused]) + f"\n{cure}")
    return list(changes.values())


def check_new_phase(setup: Setup, stored: StoredModel) -> list[str]:
    """The same for a run that takes only the weights."""
    config, described = setup.config, stored.description
    changes: list[str] = []
    refused: list[str] = []
    for key, (before, now) in differences(described.model, config.model).items():
        pooled, to_rope = key == "n_kv_heads" and before % now == 0, (before, now) == ("learned", "rope")
        allowed = key in _FREE_IN_A_NEW_PHASE or pooled or to_rope
        (changes if allowed else refused).append(f"model.{key}: {before} -> {now}")
    if (heads := getattr(described.objective, "heads", 1)) != setup.objective.role.heads:
        changes.append(f"objective.heads: {heads} -> {setup.objective.role.heads}")
    cure = "Undo that. With model={} the architecture is that of load_path." if refused else "Undo that."
    if config.model.positions == "learned" and config.max_seq_len > described.max_seq_len:
        refused.append(f"max_seq_len: {described.max_seq_len} -> {config.max_seq_len}, beyond the learned positions")
    if (tokenizer := stored.tokenizer()).fingerprint != setup.data.tokenizer.fingerprint:
        refused.append(f"the tokenizer: {tokenizer} -> {setup.data.tokenizer}")
    if refused:
        raise UserError("\n  ".join([f"The weights of {stored.name} do not fit this run:", *refused]) + f"\n{cure}")
    return changes
