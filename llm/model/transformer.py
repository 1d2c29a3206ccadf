"""The one network. B rows, L tokens, d channels, V ids."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.kernels.choice import Kernels, LossKernel
from llm.model.conditioning import Modulation, TimeEmbedding, modulate
from llm.model.context import Cache, Context, LayerCache, token_positions
from llm.model.feed_forwards.dense import FeedForward
from llm.model.feed_forwards.moe import MixtureOfExperts
from llm.model.feed_forwards.router import Routing
from llm.model.initial import InitRequest
from llm.model.layers import Bias, Embedding, Norm, init_std, matrix_flops
from llm.model.mixers.attention import Attention
from llm.model.mixers.filters import Filters
from llm.model.mixers.masks import Mask, MaskSpec, build_mask
from llm.model.mixers.spectral import Spectral
from llm.model.positions import rope_tables
from llm.seeds import derive_seed

if TYPE_CHECKING:
    from llm.config.model import ModelConfig


class VocabShard(Protocol):
    """The holders of equal, consecutive parts of the vocabulary."""

    rank: int

    def stack(self, x: Tensor) -> Tensor: ...


class OutputLayer(NamedTuple):
    """The map from hidden states to logits, handed to whoever wants to apply it in chunks."""

    weight: Tensor  # [V padded, d]
    vocab_size: int
    soft_cap: float | None
    vocab_shard: VocabShard | None = None  # if set, `weight` is one part
    loss_kernel: LossKernel = "eager"

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits of the real ids only."""
        logits = F.linear(hidden, self.weight)
        if self.vocab_shard is not None:
            logits = self.vocab_shard.stack(logits).movedim(0, -2).flatten(-2)
        logits = logits[..., : self.vocab_size].float()
        return self.soft_cap * torch.tanh(logits / self.soft_cap) if self.soft_cap else logits


Readout = Callable[[OutputLayer, Tensor], Any]


class HeadSpec(NamedTuple):
    """What an objective needs of the network."""

    heads: int = 1  # the last so many blocks stand side by side, each on the output of those before them
    cond_dim: int | None = None  # if set, the network takes a time, and looks both ways
    extra_ids: int = 0  # after the vocabulary's own


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, head_spec: HeadSpec) -> None:
        super().__init__()
        mixer = Spectral if config.mixer(layer) == "spectral" else Attention
        self.dropout = config.dropout
        self.modulation = Modulation(head_spec.cond_dim, config.d_model, 6) if head_spec.cond_dim else None
        self.mixer_norm = Norm(config, config.d_model)
        self.mixer = mixer(config, layer, causal=head_spec.cond_dim is None)
        self.ffn_norm = Norm(config, config.d_model)
        self.ffn: MixtureOfExperts | FeedForward = (
            MixtureOfExperts(config, config.moe, layer)
            if config.moe and config.moe.is_in(layer)
            else FeedForward(config, layer, config.ffn_size, config.activation)
        )

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> tuple[Tensor, Routing | None]:
        by_time = (None,) * 6 if self.modulation is None else self.modulation(context.time)
        mixed = self.mixer(modulate(self.mixer_norm(x), *by_time[0:2]), context, cache)
        x = self._add(x, mixed, gate=by_time[2])
        fed, routing = self.ffn(modulate(self.ffn_norm(x), *by_time[3:5]), context)
        return self._add(x, fed, gate=by_time[5]), routing

    def _add(self, x: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
        update = F.dropout(update, self.dropout, self.training)
        return x + (update if gate is None else gate * update)

    def flops_per_token(self, length: int) -> int:
        weights = matrix_flops(self.mixer) + matrix_flops(self.ffn) - 6 * self.ffn.idle_parameters()
        return weights + self.mixer.mixing_flops(length)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, max_seq_len: int, head_spec: HeadSpec = HeadSpec()) -> None:  # noqa: B008 (immutable)
        super().__init__()
        if config.vocab_size is None:
            raise ValueError("the model's vocab_size is not set")
        self.config, self.max_seq_len, self.head_spec = config, max_seq_len, head_spec
        self.vocab_size = ids = config.vocab_size + head_spec.extra_ids
        width, init = config.d_model, config.init
        embedding_std = init.embedding_std or init_std(config, width)
        output_std = 0.0 if init.output_std == "zero" else init.output_std or init_std(config, width)
        self.embedding = Embedding(ids, width, embedding_std, config.pad_vocab_to)
        self.positions = Embedding(max_seq_len, width, embedding_std) if config.positions == "learned" else None
        self.embedding_norm = Norm(config, width) if config.embedding_norm else nn.Identity()
        self.filters = Filters(config.spectral, max_seq_len) if "spectral" in config.mixers else None
        self.time = TimeEmbedding(head_spec.cond_dim) if head_spec.cond_dim else None
        self.blocks = nn.ModuleList(Block(config, layer, head_spec) for layer in range(config.n_layers))
        self.norm = Norm(config, width)
        self.modulation = Modulation(head_spec.cond_dim, width, 2) if head_spec.cond_dim else None
        self.output = None if config.tie_embeddings else Embedding(ids, width, output_std, config.pad_vocab_to)
        self.output_bias = Bias(len(self.embedding.weight)) if config.output_bias else None
        self.compute_device: torch.device | None = None  # where that is not where the weights rest
        self.kernels = Kernels()

    @property
    def device(self) -> torch.device:
        return self.compute_device or self.embedding.weight.device

    def forward(
        self,
        tokens: Tensor,
        readout: Readout = OutputLayer.logits,
        *,
        documents: Tensor | None = None,
        max_documents: int | None = None,
        lengths: Tensor | None = None,
        time: Tensor | None = None,
        cache: Cache | None = None,
        all_heads: bool = False,
        with_routing: bool = False,
    ) -> Any:
        """Run tokens [B, L] through the blocks and return what `readout` makes of the hidden states.

        The readout runs in here because a sharded output matrix is whole only during this call. It gets the first
        head's states [B, L, d], or with `all_heads` [heads, B, L, d]. Tokens with different numbers in `documents`
        [B, L] do not see each other; `max_documents`, an upper bound on their number in a sequence, lets flash
        attention take them. Tokens beyond `lengths` [B] are padding. With `with_routing`, the result comes paired with
        {layer: Routing}.
        """
        positions = token_positions(tokens, 0 if cache is None else cache.length, documents)
        context = self._context(tokens, positions, documents, lengths, time, cache, max_documents)
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions(positions)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # as it already is where FSDP casts the weights
        x = F.dropout(self.embedding_norm(x), self.config.dropout if time is None else 0.0, self.training)

        trunk, heads, routing = len(self.blocks) - self.head_spec.heads, [], {}
        for layer in range(len(self.blocks) if all_heads else trunk + 1):
            y, routed = self.blocks[layer](x, context, None if cache is None else cache.layers[layer])
            if routed is not None:
                routing[layer] = routed
            if layer < trunk:
                x = y
            else:
                heads.append(y)

        x = self.norm(torch.stack(heads) if all_heads else heads[0])
        if self.modulation is not None:
            x = modulate(x, *self.modulation(context.time))
        weight: Tensor = (self.embedding if self.output is None else self.output).weight
        if self.output_bias is not None:
            # The bias rides along as a column that meets a constant 1; seven of zeros keep the rows aligned.
            x, weight = (
                F.pad(x, (0, 8), value=1.0),
                torch.cat([weight, F.pad(self.output_bias.bias[:, None], (0, 7))], 1),
            )
        result = readout(OutputLayer(weight, self.vocab_size, self.config.logit_soft_cap, None, self.kernels.loss), x)
        return (result, routing) if with_routing else result

    def _context(
        self,
        tokens: Tensor,
        positions: Tensor,
        documents: Tensor | None,
        lengths: Tensor | None,
        time: Tensor | None,
        cache: Cache | None,
        max_documents: int | None = None,
    ) -> Context:
        config, causal, start = self.config, self.time is None, 0 if cache is None else cache.length
        real = None if lengths is None else torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        masks: dict[str, Mask] = {}
        for kind, window in (("attention", None), ("window", config.window_size)):
            if kind in config.mixers:
                spec = MaskSpec(causal, window, documents, None if causal else real, max_documents)
                kernel = self.kernels.attention.get(kind) if cache is None else "dense"
                masks[kind] = build_mask(config, tokens, start, spec, kernel, self.training)
        return Context(
            masks=masks,
            rope=rope_tables(positions, config.head_size, config.rope_theta) if config.positions == "rope" else None,
            filters=None if self.filters is None else self.filters.values,
            real=real,
            time=None if self.time is None else self.time(time),
            decoding=cache is not None,
            length=tokens.shape[1],
        )

    def initial_value(self, name: str, shape: torch.Size, window: tuple[slice, ...], seed: int) -> Tensor:
        """A window of a parameter's or buffer's initial value, which depends on the seed and its name alone."""
        owner, _, leaf = name.rpartition(".")
        module: Any = self.get_submodule(owner)
        return module.initial(leaf, InitRequest(derive_seed(seed, "init", name), shape, window))

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def active_parameter_count(self) -> int:
        """Without the experts that a token is not sent to."""
        blocks: list[Any] = list(self.blocks)
        return self.parameter_count() - sum(block.ffn.idle_parameters() for block in blocks)

    def flops_per_token(self) -> int:
        """Matrix products of a forward and backward pass over full rows. Recomputation does not count."""
        blocks: list[Any] = list(self.blocks)
        output = 6 * self.head_spec.heads * self.embedding.weight.numel()
        return output + sum(block.flops_per_token(self.max_seq_len) for block in blocks)
