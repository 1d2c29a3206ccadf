"""A token mixer of your own: a short gated convolution. `mixer.yaml` trains it, and docs/extending.md explains it."""

import torch.nn.functional as F
from torch import Tensor, nn

import dalsegno


class GatedConvolution(dalsegno.Mixer):
    """Each channel is a learned mix of itself over the last `kernel_size` tokens, times a gate."""

    def __init__(self, config: dalsegno.ModelConfig, layer: int, causal: bool, kernel_size: int = 4) -> None:
        super().__init__(config, layer, causal)
        width = config.d_model
        self.kernel_size = kernel_size
        self.value = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, width, bias=False)
        self.convolution = nn.Conv1d(width, width, kernel_size, groups=width)
        self.out = nn.Linear(width, width, bias=False)
        # This one follows the config's `model.init`. The others keep torch's default initial values.
        nn.init.normal_(self.out.weight, std=self.init_std(width, residual=True))

    def forward(self, x: Tensor, context: dalsegno.Context) -> Tensor:
        """From [batch, length, d_model] to the same shape."""
        return self._mix(self.value(x), self.gate(x))

    def decode(self, x: Tensor, context: dalsegno.Context, cache: dalsegno.LayerCache) -> Tensor:
        """Optional. Without it, generation runs `forward` on the whole text for every new token."""
        (values,) = cache.extend(self.value(x))
        within_reach = x.shape[1] + self.kernel_size - 1
        return self._mix(values[:, -within_reach:], self.gate(x))

    def _mix(self, values: Tensor, gate: Tensor) -> Tensor:
        """The output for the tokens of `gate`. `values` may start earlier."""
        padded = F.pad(values.mT, (self.kernel_size - 1, 0))  # on the left only, so that no token sees a later one
        convolved = self.convolution(padded).mT[:, -gate.shape[1] :]
        return self.out(convolved * F.silu(gate))
