"""The interface of every token mixer, built in or the user's own."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from torch import Tensor, nn

from llm.model.context import Context, LayerCache
from llm.model.sublayer import Sublayer

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class Mixer(Sublayer):
    """The sublayer through which tokens see one another. A subclass must define `forward`, and may leave the rest.

    If `causal`, a token's output must not depend on later tokens. A run that needs something which the class does not
    declare is refused at start-up.
    """

    # Whether tokens with different numbers in `context.documents` do not see each other.
    supports_document_masking: ClassVar[bool] = False
    # Whether it can be built with `causal=False`. It must then ignore the padding that `context.token_mask` marks.
    supports_bidirectional: ClassVar[bool] = False
    # Whether `context.masks` should hold a mask under this mixer's name, for an attention kernel chosen at start-up.
    needs_attention_mask: ClassVar[bool] = False

    def __init__(self, config: ModelConfig, layer: int, causal: bool) -> None:
        super().__init__(config, layer)
        self.causal = causal

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """From normalised hidden states [batch, length, d_model] to the update of the residual stream."""
        raise NotImplementedError

    def decode(self, x: Tensor, context: Context, cache: LayerCache) -> Tensor:
        """Like `forward`, for new tokens that follow those in the cache. It calls `cache.extend` exactly once.

        This default is right for any causal mixer, but slow: it caches the inputs and runs `forward` on all of them.
        """
        assert context.whole_sequence is not None
        (all_inputs,) = cache.extend(x)
        return self.forward(all_inputs, context.whole_sequence())[:, -x.shape[1] :]

    @classmethod
    def attention_window(cls, config: ModelConfig) -> int | None:
        """How many earlier keys the attention mask lets a query see, or None for all of them."""
        return None

    @classmethod
    def shared_tables(cls, config: ModelConfig, max_seq_len: int) -> dict[str, nn.Module]:
        """Modules that all layers of this kind share, by name. They are stored once, with the weights.

        Each is called without arguments in every forward pass, and `context.tables` holds the result under its name.
        """
        return {}
