"""A feed-forward of your own: GEGLU. `feed_forward.yaml` trains it, and docs/extending.md explains it."""

import torch.nn.functional as F
from torch import Tensor, nn

import dalsegno


class GEGLU(dalsegno.FeedForward):
    """An MLP whose hidden units are gated by a GELU (Shazeer, arXiv 2002.05202)."""

    def __init__(self, config: dalsegno.ModelConfig, layer: int, expansion: int = 3) -> None:
        super().__init__(config, layer)
        width = config.d_model
        hidden_size = expansion * width
        self.gate = nn.Linear(width, hidden_size, bias=False)
        self.up = nn.Linear(width, hidden_size, bias=False)
        self.down = nn.Linear(hidden_size, width, bias=False)
        # These follow the config's `model.init`. Without them, the layers would keep torch's default initial values.
        nn.init.normal_(self.gate.weight, std=self.init_std(width))
        nn.init.normal_(self.up.weight, std=self.init_std(width))
        nn.init.normal_(self.down.weight, std=self.init_std(hidden_size, residual=True))

    def forward(self, x: Tensor, context: dalsegno.Context) -> Tensor:
        """From [batch, length, d_model] to the same shape, each token by itself."""
        return self.down(F.gelu(self.gate(x)) * self.up(x))
