"""The spectral transform unit (Flash STU, arXiv 2409.10489). L tokens, d channels, K fixed filters.

The bank holds the K filters, and again with alternating signs (the minus branch). The full form gives each filter
of the bank a d x d matrix. The tensordot form has one such matrix, and mixes the bank into a filter for each channel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from llm.model.context import Context, LayerCache
from llm.model.initial import InitRequest
from llm.model.layers import Linear, init_std
from llm.model.mixers.convolution import convolve

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class Spectral(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, causal: bool) -> None:
        super().__init__()
        width, self.config, self.directions = config.d_model, config.spectral, 1 if causal else 2
        branches = 1 if self.config.use_hankel_l or self.config.form == "original" else 2
        filters = self.directions * branches * self.config.num_filters
        # There is no output projection, so the d x d matrices count as the ones that write to the residual stream.
        if self.config.form == "full":
            self.inputs, self.std = None, init_std(config, filters * width, residual_of=layer)
            self.mix = nn.Parameter(torch.empty(filters * width, width))
        else:
            self.inputs = Linear(width, width, bias=False, std=init_std(config, width, residual_of=layer))
            self.mix = nn.Parameter(torch.empty(filters, width))
            self.std = (2 / (self.config.num_filters + width)) ** 0.5

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.normal(self.std)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        assert context.filters is not None
        new = x.shape[1]
        if self.inputs is not None:
            x = self.inputs(x)
        if context.real is not None:
            x = x * context.real[..., None]
        if cache is not None:
            (x,) = cache.extend(x)
        bank = self._bank(context.filters[: x.shape[1]].T)
        if self.inputs is not None:
            with torch.autocast(x.device.type, enabled=False):
                taps = self.mix.float().unflatten(0, (self.directions, -1)).mT @ bank  # [directions, d, L]
            return _last(x, new, *taps)
        maps = self.mix.view(self.directions, len(bank), x.shape[2], -1)
        terms = []
        for taps, matrices in zip(bank, maps.unbind(1), strict=True):
            taps = taps.expand(x.shape[2], -1)
            terms.append(_last(x, new, taps) @ matrices[0])
            if self.directions == 2:
                terms.append(_last(x, new, torch.zeros_like(taps), taps) @ matrices[1])
        return sum(terms[1:], terms[0])

    def _bank(self, filters: Tensor) -> Tensor:
        if self.config.use_hankel_l:
            return filters
        minus = filters * (1 - 2 * (torch.arange(filters.shape[1], device=filters.device) % 2))
        # The original form mixes both branches alike, which cancels every odd lag.
        return filters + minus if self.config.form == "original" else torch.cat([filters, minus])

    def mixing_flops(self, length: int) -> int:
        """Only matrix products count, and the FFT is none."""
        return 0


def _last(x: Tensor, count: int, past: Tensor, future: Tensor | None = None) -> Tensor:
    """The convolution at the last `count` tokens. For one token, as in decoding, the plain sum is cheaper."""
    if count == 1 and future is None:
        return (x.float() * past.flip(1).T).sum(dim=1, keepdim=True).type_as(x)
    y = convolve(x, past, future)
    return y if count == x.shape[1] else y[:, -count:]
