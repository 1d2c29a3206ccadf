"""Predict the next token, or with several heads the next few (Gloeckle et al., arXiv 2404.19737)."""

import functools

import torch
import torch.nn.functional as F

from llm.model.transformer import HeadSpec, Transformer
from llm.objectives.base import Batch, LossOutput, outcome, total
from llm.objectives.fused_loss import IGNORE_INDEX, fused_loss


class NextToken:
    """Head i predicts token t + 1 + i. The loss is the sum of the heads' means; validation takes the first alone."""

    def __init__(self, heads: int = 1, z_loss: float = 0.0) -> None:
        self.head_spec = HeadSpec(heads)
        self.z_loss = z_loss

    def prepare(self, batch: Batch) -> Batch:
        heads = 1 if "validation" in batch else self.head_spec.heads
        length = batch["labels"].shape[1]
        ahead = F.pad(batch["labels"], (0, heads), value=IGNORE_INDEX)[:, 1:].unfold(1, length, 1)  # [B, heads, L]
        if heads > 1 and (documents := batch.get("documents")) is not None:
            # A head may look as far as the first token of the next document, as the first head does.
            same_document = F.pad(documents, (0, heads - 1)).unfold(1, length, 1) == documents[:, None]
            ahead = ahead.where(same_document, IGNORE_INDEX)
        counts = dict(zip(_count_names(heads), (ahead != IGNORE_INDEX).sum(dim=(0, 2)).tolist(), strict=True))
        targets = {"targets": ahead[:, 0].contiguous(), "ahead": ahead.contiguous()}
        return batch | targets | {"counts": batch["counts"] | counts}

    def __call__(self, net: Transformer, batch: Batch) -> LossOutput:
        targets = batch["ahead"].transpose(0, 1)
        counts = [total(batch, name) for name in _count_names(len(targets))]
        # Relative to the first head's count, so that all heads can share one buffer for the output's gradient.
        weights = torch.stack([torch.full_like(targets[0], counts[0] / count, dtype=torch.float32) for count in counts])
        readout = functools.partial(fused_loss, targets=targets, weights=weights, z_loss=self.z_loss)
        scores, routing = net(
            batch["input_ids"],
            readout,
            documents=batch.get("documents"),
            max_documents=batch.get("max_documents"),
            lengths=batch["lengths"],
            all_heads=len(targets) > 1,
            with_routing=True,
        )

        sums = scores.nll.view(len(targets), -1).sum(dim=1)
        terms = {f"head_{head}" if len(counts) > 1 else "language": sums[head] / n for head, n in enumerate(counts)}
        if self.z_loss:
            terms["z"] = (scores.z * weights.flatten()).sum() / counts[0]
        return outcome(net, batch, scores.total / counts[0], terms, sums[0], routing)


def _count_names(heads: int) -> list[str]:
    return ["targets", *(f"targets/{head}" for head in range(1, heads))]
