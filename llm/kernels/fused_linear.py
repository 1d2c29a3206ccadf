"""Several linear layers on one input, computed as one matmul: q, k and v, or gate and up.

The weights stay separate parameters and are concatenated when they are needed. The concatenation happens inside
custom operators, so that neither autograd nor the compiler keeps it until the backward pass. If they did, every
block would hold an unsharded copy of most of its weights.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


def fused_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each weight. There is a bias for every weight, or for none."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    y = _project(x.reshape(-1, x.shape[-1]), [weight.to(x.dtype) for weight in weights])
    if biases:
        y = y + torch.cat(list(biases)).to(y.dtype)
    y = y.view(*x.shape[:-1], y.shape[-1])
    return y.split([weight.shape[0] for weight in weights], dim=-1)


@torch.library.custom_op("dalsegno::fused_linear", mutates_args=())
def _project(x: Tensor, weights: list[Tensor]) -> Tensor:
    return x @ torch.cat(weights).T


@torch.library.custom_op("dalsegno::fused_linear_input_grad", mutates_args=())
def _input_grad(y_grad: Tensor, weights: list[Tensor]) -> Tensor:
    return y_grad @ torch.cat(weights)


@_project.register_fake
def _project_shape(x: Tensor, weights: list[Tensor]) -> Tensor:
    return x.new_empty(x.shape[0], sum(weight.shape[0] for weight in weights))


@_input_grad.register_fake
def _input_grad_shape(y_grad: Tensor, weights: list[Tensor]) -> Tensor:
    return y_grad.new_empty(y_grad.shape[0], weights[0].shape[1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    x, weights = inputs
    ctx.save_for_backward(x, *weights)


def _backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor, list[Tensor]]:
    x, *weights = ctx.saved_tensors
    weight_grads = (y_grad.T @ x).split([weight.shape[0] for weight in weights])
    return _input_grad(y_grad, weights), list(weight_grads)


_project.register_autograd(_backward, setup_context=_save_inputs)


@register_flop_formula([torch.ops.dalsegno.fused_linear, torch.ops.dalsegno.fused_linear_input_grad])
def _flops(input_shape: torch.Size, weight_shapes: list[torch.Size], **_: Any) -> int:
    return 2 * input_shape[0] * sum(math.prod(shape) for shape in weight_shapes)
