"""The one ComposerModel: a network and an objective."""

from typing import Any

import torch
from composer import ComposerModel
from torch import Tensor

from llm.model.transformer import Transformer
from llm.objectives.base import Batch, LossOutput, Objective


class LanguageModel(ComposerModel):
    def __init__(self, net: Transformer, objective: Objective, dtype: torch.dtype, global_rows: int) -> None:
        super().__init__()
        self.net, self.objective, self.dtype, self.global_rows = net, objective, dtype, global_rows

    def autocast(self, device: torch.device) -> torch.autocast:
        """Composer's own precision context does nothing on a CPU."""
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, batch: Batch) -> LossOutput:
        with self.autocast(batch["input_ids"].device):
            return self.objective(self.net, batch)

    def loss(self, outputs: LossOutput, batch: Batch) -> dict[str, Tensor]:
        # Composer weights a microbatch by its rows and averages over ranks. The objective has already
        # divided each term by its own global count, so that weighting is undone here.
        undo = self.global_rows / len(batch["input_ids"])
        return {"total": outputs.loss * undo} | {name: term.detach() * undo for name, term in outputs.terms.items()}

    def eval_forward(self, batch: Batch, outputs: Any = None) -> LossOutput:
        return self(batch)


def split_batch(batch: Batch, rows: int) -> list[Batch]:
    return [
        {key: value[start : start + rows] if isinstance(value, Tensor) else value for key, value in batch.items()}
        | {"last_part": start + rows >= len(batch["input_ids"])}
        for start in range(0, len(batch["input_ids"]), rows)
    ]
