"""The one network. B rows, L tokens, d channels, V ids."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.attention import Attention
from llm.model.context import Cache, Context, LayerCache, token_positions
from llm.model.feed_forward import FeedForward
from llm.model.layers import Norm, Table, init_std
from llm.model.masks import build_mask, uses_flex
from llm.model.positions import rope_tables
from llm.seeds import derive_seed

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class OutputLayer(NamedTuple):
    """The map from hidden states to logits, handed to whoever wants to apply it in chunks."""

    weight: Tensor  # [V padded, d]
    vocab_size: int
    soft_cap: float | None

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits of the real ids only."""
        logits = F.linear(hidden, self.weight)[..., : self.vocab_size].float()
        return self.soft_cap * torch.tanh(logits / self.soft_cap) if self.soft_cap else logits


Readout = Callable[[OutputLayer, Tensor], Any]


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.mixer_norm = Norm(config, config.d_model)
        self.mixer = Attention(config, layer)
        self.ffn_norm = Norm(config, config.d_model)
        self.ffn = FeedForward(config, layer, config.ffn_size)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        x = x + F.dropout(self.mixer(self.mixer_norm(x), context, cache), self.dropout, self.training)
        return x + F.dropout(self.ffn(self.ffn_norm(x)), self.dropout, self.training)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, max_seq_len: int) -> None:
        super().__init__()
        if config.vocab_size is None:
            raise ValueError("the model's vocab_size is not set")
        self.config, self.max_seq_len, self.vocab_size = config, max_seq_len, config.vocab_size
        width, init = config.d_model, config.init
        embedding_std = init.embedding_std or init_std(config, width)
        output_std = 0.0 if init.output_std == "zero" else init.output_std or init_std(config, width)
        self.embedding = Table(self.vocab_size, width, embedding_std, config.pad_vocab_to)
        self.positions = Table(max_seq_len, width, embedding_std) if config.positions == "learned" else None
        self.embedding_norm = Norm(config, width) if config.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.norm = Norm(config, width)
        self.output = None if config.tie_embeddings else Table(self.vocab_size, width, output_std, config.pad_vocab_to)

    def forward(
        self,
        tokens: Tensor,
        readout: Readout = OutputLayer.logits,
        *,
        documents: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Any:
        """Run tokens [B, L] through the blocks and return what `readout` makes of the hidden states.

        The readout runs in here because a sharded output matrix is whole only during this call.
        Tokens with different numbers in `documents` [B, L] do not see each other.
        """
        config, start = self.config, 0 if cache is None else cache.length
        positions = token_positions(tokens, start, documents)
        flex = cache is None and uses_flex(config, tokens.device, self.training)
        context = Context(
            rope=rope_tables(positions, config.head_size, config.rope_theta) if config.positions == "rope" else None,
            mask=build_mask(config, tokens, start, documents, flex),
        )
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions(positions)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # as it already is where FSDP casts the weights
        x = F.dropout(self.embedding_norm(x), config.dropout, self.training)
        for layer, block in enumerate(self.blocks):
            x = block(x, context, None if cache is None else cache.layers[layer])
        table = self.embedding if self.output is None else self.output
        return readout(OutputLayer(table.weight, self.vocab_size, config.logit_soft_cap), self.norm(x))

    def initial_values(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter and buffer with its whole first value, which depends on the seed and its name alone."""
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            owner, _, leaf = name.rpartition(".")
            generator = torch.Generator().manual_seed(derive_seed(seed, "init", name))
            module: Any = self.get_submodule(owner)
            yield tensor, module.initial(leaf, tensor.shape, generator)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def flops_per_token(self) -> int:
        """Matrix products of a forward and backward pass over full rows. Recomputation does not count."""
        weights = sum(p.numel() for p in self.blocks.parameters() if p.ndim > 1) + self.embedding.weight.numel()
        mixers: list[Any] = [block.mixer for block in self.blocks]
        return 6 * weights + sum(mixer.mixing_flops(self.max_seq_len) for mixer in mixers)
