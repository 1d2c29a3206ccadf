"""An objective of your own: cross-entropy with label smoothing (Szegedy et al., arXiv 1512.00567).

Train with it, from the repository's root: dalsegno train examples/objective.yaml
"""

import torch.nn.functional as F
from torch import Tensor

from dalsegno import Batch, CausalObjective


class LabelSmoothing(CausalObjective):
    """Moves a share of each target's probability, `smoothing`, to the whole vocabulary."""

    def __init__(self, smoothing: float = 0.1) -> None:
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, not {smoothing}")
        self.smoothing = smoothing

    def token_losses(self, logits: Tensor, batch: Batch) -> Tensor:
        targets = batch["targets"]
        losses = F.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), label_smoothing=self.smoothing, reduction="none"
        )
        return losses.view_as(targets)
