"""The models that the benchmark trains, at full and at toy size, and their made-up data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llm.errors import UserError

_TOY = (
    "max_seq_len=64",
    "global_train_batch_size=4",
    "device_train_microbatch_size=2",
    "model.d_model=64",
    "model.n_layers=2",
    "model.n_heads=4",
    "model.ffn_hidden_size=256",
    "model.vocab_size=512",
)
_TOY_GQA = ("model.n_kv_heads=2",)

# Sections that the peers' models mirror only as the cases set them, and keys that the benchmark sets itself.
_FIXED = {"model", "objective", "data", "precision", "device", "max_duration", "save_folder"}
_FREE = {"model.n_layers", "model.moe.backend"}


@dataclass(frozen=True)
class Case:
    """A recipe, with the overrides that fit it to one 80 GB GPU and those that shrink it for a CPU."""

    recipe: str
    full: tuple[str, ...]
    toy: tuple[str, ...] = ()
    both: tuple[str, ...] = ()

    def arguments(self, toy: bool, data: Path) -> list[str]:
        """The arguments of `train.py`."""
        sizes = (*_TOY, *self.toy) if toy else self.full
        data_section = json.dumps({"path": str(data), "tokenizer": "bytes"})
        return [self.recipe, f"data={data_section}", "eval_interval=null", *self.both, *sizes]


# Each batch is one GPU's share of the recipe's batch on eight. Depth is cut only where the weights, gradients and
# AdamW's state would not fit.
CASES = {
    "foundry-1b": Case(str(Path(__file__).with_name("foundry-1b.yaml")), full=("global_train_batch_size=64",)),
    "1b": Case("1b", full=("global_train_batch_size=64",), toy=_TOY_GQA),
    "moe-1b": Case(
        "moe-1b",
        full=("global_train_batch_size=64", "model.n_layers=6"),
        toy=(*_TOY_GQA, "model.moe.num_experts=8", "model.moe.top_k=2", "model.moe.hidden_size=32"),
    ),
    "stu-2.7b": Case(
        "stu-2.7b", full=("global_train_batch_size=8", "model.n_layers=18"), toy=("model.window_size=16",)
    ),
    "float8": Case("1b", full=("global_train_batch_size=64",), toy=_TOY_GQA, both=("float8=tensorwise",)),
}
# Small enough for a checkpoint to take seconds, with the real width, sequence length and kernels.
RESUME = Case("1b", full=("global_train_batch_size=16", "model.n_layers=2", "model.vocab_size=8192"), toy=_TOY_GQA)


def check_overrides(overrides: Sequence[str]) -> None:
    """Refuse an override after which the trainers would no longer do the same work."""
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key.split(".")[0] in _FIXED and key not in _FREE:
            raise UserError(f"--set {override}: the benchmark fixes {key}, so that all trainers do the same work.")
