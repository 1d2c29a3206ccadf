"""`LanguageModel`, the one ComposerModel that every run trains."""

from typing import Any

import torch
from composer import ComposerModel
from torch import Tensor

from llm.batch import Batch
from llm.model.transformer import Transformer
from llm.objectives.base import LossOutput, Objective


class LanguageModel(ComposerModel):
    """A network with its objective. The objective computes the loss in `forward`, and `loss` only rescales it."""

    def __init__(self, net: Transformer, objective: Objective, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net
        self.objective = objective
        self.dtype = dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        """The run's mixed-precision context. Composer's precision context does nothing on a CPU."""
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, batch: Batch) -> LossOutput:
        with self.autocast(batch["input_ids"].device):
            return self.objective(self.net, batch)

    def loss(self, outputs: LossOutput, batch: Batch) -> dict[str, Tensor]:
        """The loss to minimize, as `total`, and its terms for the log.

        Composer weights each microbatch by its share of the sequences, and gradients are averaged over the ranks.
        The objective has already divided each term by its global count, so this undoes both.
        """
        start, end = batch["span"]
        # Composer's weights count the empty sequences too.
        global_batch_size = batch.get("padded_global_size", end - start)
        scale = global_batch_size / len(batch["input_ids"])
        losses = {"total": outputs.loss * scale}
        for name, term in outputs.terms.items():
            losses[name] = term.detach() * scale
        return losses

    def eval_forward(self, batch: Batch, outputs: Any = None) -> LossOutput:
        return self(batch)
