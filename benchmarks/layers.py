"""Build a single layer, and a function that runs it forward and backward so that it can be timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llm.config.model import ModelConfig
from llm.model.transformer import Transformer
from llm.parallel.parallelize import init_weights


def layer_dtype(gpu: bool) -> torch.dtype:
    """Return the dtype in which layers are timed, which is that of training."""
    return torch.bfloat16 if gpu else torch.float32


def build_one_block_model(seq_len: int, gpu: bool, **model_settings: Any) -> Any:
    """Return an initialized `Transformer` with one block, from which to take the layer."""
    with torch.device("meta"):
        net = Transformer(ModelConfig(n_layers=1, vocab_size=64, **model_settings), seq_len)
    net.to_empty(device="cuda" if gpu else "cpu")
    init_weights(net, seed=0)
    return net


def forward_backward_fn(
    layer: nn.Module, forward: Callable[[Tensor], Any], input_shape: tuple[int, ...], gpu: bool
) -> Callable[[], None]:
    """Return a function that calls `forward` on a random input and computes all gradients. On a GPU it is compiled."""
    x, output_grad = torch.randn(2, *input_shape, device="cuda" if gpu else "cpu", dtype=layer_dtype(gpu))
    x.requires_grad_()
    if gpu:
        forward = torch.compile(forward)

    def forward_backward() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
            output = forward(x)
        if isinstance(output, tuple):  # a mixture of experts also returns its routing
            output = output[0]
        torch.autograd.grad(output, [x, *layer.parameters()], output_grad)

    return forward_backward
