"""One layer of a network, ready to be timed forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llm.config.model import ModelConfig
from llm.model.transformer import Transformer
from llm.parallel.parallelize import init_weights


def one_block(length: int, gpu: bool, **settings: Any) -> Any:
    with torch.device("meta"):
        net = Transformer(ModelConfig(n_layers=1, vocab_size=64, **settings), length)
    init_weights(net.to_empty(device="cuda" if gpu else "cpu"), 0)
    return net


def there_and_back(
    layer: nn.Module, forward: Callable[[Tensor], Any], shape: tuple[int, ...], gpu: bool
) -> Callable[[], None]:
    """In float32 on a CPU; in bfloat16 and compiled on a GPU, as in training."""
    x, gradient = torch.randn(
        2, *shape, device="cuda" if gpu else "cpu", dtype=torch.bfloat16 if gpu else torch.float32
    )
    x, run = x.requires_grad_(), torch.compile(forward) if gpu else forward

    def work() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
            y = run(x)
        torch.autograd.grad(y[0] if isinstance(y, tuple) else y, [x, *layer.parameters()], gradient)

    return work
