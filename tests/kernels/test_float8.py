"""Float8 linear layers, as a CPU emulates them."""

import pytest
import torch
from torch import nn

from llm.kernels.float8 import use_float8


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("compiled", [False, True])
def test_float32_weights_work_under_autocast(scaling, compiled):
    """DDP keeps the weights in float32. Small integers are exact in float8, so the results are too."""
    pytest.importorskip("torchao.float8")
    generator = torch.Generator().manual_seed(0)
    weight, x, y_grad = torch.randint(-2, 3, (3, 16, 16), generator=generator).float()
    layers = nn.ModuleDict({"ffn": nn.Linear(16, 16, bias=False)})
    layers["ffn"].weight = nn.Parameter(weight)
    use_float8(layers, scaling, torch.device("cpu"), tensor_degree=1)
    layer = torch.compile(layers["ffn"], backend="aot_eager", fullgraph=True) if compiled else layers["ffn"]

    inputs = x.bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(inputs)
    y.backward(y_grad.bfloat16())
    torch.testing.assert_close(y.float(), x @ weight.T)
    torch.testing.assert_close(inputs.grad.float(), y_grad @ weight)
    torch.testing.assert_close(layers["ffn"].weight.grad, y_grad.T @ x)
