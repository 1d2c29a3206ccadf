"""A start-up check that a user's layer lets no token see what it must not. Such a leak would train without an error.

The layer runs on the CPU on one short random sequence, which is cut in two. When one part is replaced, the outputs of
the other part show whether they depend on it.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from llm.errors import UserError
from llm.model.context import token_positions
from llm.model.transformer import HeadSpec, Transformer

if TYPE_CHECKING:
    from llm.config.model import ModelConfig

log = logging.getLogger("dalsegno")

_LENGTH = 64
_CUT = 37  # a prime, so that it falls inside a chunk in a layer that works in chunks
_TOLERANCE = 1e-4  # of the largest output. An FFT spreads rounding errors of about 1e-6 over all positions.


class _Leaks(NamedTuple):
    """Whether the outputs on one side of the cut depend on the inputs on the other."""

    sees_later: bool = False
    sees_earlier: bool = False


def check_causality(config: ModelConfig, max_seq_len: int, head_spec: HeadSpec) -> None:
    """Refuse a user's mixer that sees later tokens or other documents, and a feed-forward that sees any other token.

    Torch's global generator is left as it was.
    """
    if not config.custom_layers or max_seq_len < 2:
        return
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            net = Transformer(config, min(max_seq_len, _LENGTH), head_spec).eval()
        for layer, mixer in enumerate(config.mixers):
            if not isinstance(mixer, str):
                _check_mixer(net, layer, f"model.mixers: {mixer.target}")
        for layer in range(config.n_layers):
            feed_forward = config.feed_forward_of(layer)
            if not isinstance(feed_forward, str):
                _check_feed_forward(net, layer, f"model.feed_forward: {feed_forward.target}")
                break


def _check_mixer(net: Transformer, layer: int, subject: str) -> None:
    path = f"blocks.{layer}.mixer"
    if net.head_spec.causal and _find_leaks(net, path, subject, two_documents=False).sees_later:
        raise UserError(
            f"{subject} is not causal: changing later tokens changed its output for earlier ones. The model would "
            "learn to read its targets. Mask the later tokens, or pad a convolution on the left only."
        )
    can_mask_documents = all(mixer_class.supports_document_masking for mixer_class in net.mixer_classes.values())
    if can_mask_documents and any(_find_leaks(net, path, subject, two_documents=True)):
        raise UserError(
            f"{subject} declares supports_document_masking, but changing one document changed its output for another. "
            "Keep apart the tokens whose `context.documents` differ, or remove the declaration."
        )


def _check_feed_forward(net: Transformer, layer: int, subject: str) -> None:
    if any(_find_leaks(net, f"blocks.{layer}.ffn", subject, two_documents=False)):
        raise UserError(
            f"{subject} must treat each token by itself, but changing some tokens changed its output for others. "
            "A layer through which tokens see one another belongs in model.mixers."
        )


def _find_leaks(net: Transformer, path: str, subject: str, two_documents: bool) -> _Leaks:
    """Test the sublayer at `path`. One that cannot run here, such as one with a GPU kernel, only gets a warning."""
    cut = min(_CUT, net.max_seq_len - 1)
    try:
        original, later_replaced, earlier_replaced = _outputs(net, path, cut, two_documents)
    except Exception as error:  # The user's code may raise anything.
        log.warning(
            f"{subject} was not checked for causality, since it fails on {net.max_seq_len} tokens on the CPU: "
            f"{type(error).__name__}: {error}"
        )
        return _Leaks()
    allowed = _TOLERANCE * original.abs().max()
    return _Leaks(
        sees_later=bool((later_replaced - original)[:, :cut].abs().max() > allowed),
        sees_earlier=bool((earlier_replaced - original)[:, cut:].abs().max() > allowed),
    )


def _outputs(net: Transformer, path: str, cut: int, two_documents: bool) -> list[Tensor]:
    """The sublayer's outputs for a random input, for that with another end, and for that with another start."""
    generator = torch.Generator().manual_seed(0)
    sublayer = _materialize(net, path, generator)
    for name in net.table_names:
        _materialize(net, name, generator)
    time = None
    if net.time is not None:
        _materialize(net, "time", generator)
        time = torch.tensor([0.5])

    is_later = torch.arange(net.max_seq_len)[None] >= cut
    tokens = torch.zeros(1, net.max_seq_len, dtype=torch.int64)
    documents = is_later.long() if two_documents else None
    context = net._context(tokens, token_positions(tokens, 0, documents), documents, None, time, None)

    x, other = torch.randn(2, 1, net.max_seq_len, net.config.d_model, generator=generator)
    outputs = []
    for inputs in (x, torch.where(is_later[..., None], other, x), torch.where(is_later[..., None], x, other)):
        torch.default_generator.manual_seed(0)  # in case the layer draws random numbers in eval mode too
        output = sublayer(inputs, context)
        if isinstance(output, tuple):  # a mixture of experts returns its routing too
            output = output[0]
        if output.shape != inputs.shape or not output.isfinite().all():
            raise ValueError("its output is not finite, or has another shape than its input")
        outputs.append(output)
    return outputs


def _materialize(net: Transformer, path: str, generator: torch.Generator) -> nn.Module:
    """Give a module its initial values on the CPU. Parameters get noise in place of zeros, which would hide a leak."""
    module = net.get_submodule(path).to_empty(device="cpu")
    for name, tensor in [*module.named_parameters(path), *module.named_buffers(path)]:
        whole = tuple(slice(0, size) for size in tensor.shape)
        tensor.copy_(net.initial_value(name, tensor.shape, whole, seed=0))
    for parameter in module.parameters():
        is_zero = parameter == 0
        parameter[is_zero] = 0.1 * torch.rand(int(is_zero.sum()), generator=generator)
    return module
