"""Predict each token from those before it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch.nn.functional as F

from llm.model.transformer import Transformer
from llm.objectives.base import Batch, Outcome, total
from llm.objectives.fused_loss import IGNORE, fused_loss

if TYPE_CHECKING:
    from llm.config.objective import NextTokenConfig


class NextToken:
    def __init__(self, config: NextTokenConfig, compile: bool = False) -> None:
        self.z_loss, self.compile = config.z_loss, compile

    def prepare(self, batch: Batch) -> Batch:
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
        return batch | {"targets": targets, "counts": batch["counts"] | {"targets": int((targets != IGNORE).sum())}}

    def __call__(self, net: Transformer, batch: Batch) -> Outcome:
        readout = functools.partial(fused_loss, targets=batch["targets"], z_loss=self.z_loss, compile=self.compile)
        scores = net(batch["input_ids"], readout, documents=batch.get("documents"))
        count, nll = total(batch, "targets"), scores.nll.sum()
        terms = {"language": nll / count, "z": scores.z.sum() / count} if self.z_loss else {}
        return Outcome(scores.total / count, terms, nll)
