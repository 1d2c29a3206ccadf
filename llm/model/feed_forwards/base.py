"""The interface of every feed-forward layer, built in or the user's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from llm.model.context import Context
from llm.model.sublayer import Sublayer

if TYPE_CHECKING:
    from llm.model.feed_forwards.router import Routing


class FeedForward(Sublayer):
    """The sublayer that transforms each token by itself. A subclass must define `forward`, and may leave the rest.

    Since no token sees another, it needs no mask and no decoding cache.
    """

    def forward(self, x: Tensor, context: Context) -> Tensor | tuple[Tensor, Routing]:
        """From normalised hidden states [batch, length, d_model] to the update of the residual stream.

        A mixture of experts returns its router's statistics as well.
        """
        raise NotImplementedError
