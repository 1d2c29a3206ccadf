"""A grouped matrix product made of plain ones, for a torch or a device that has no kernel for it.

It is a custom operator so that the compiler sees fixed shapes. `ends` [E], on the host, is where each group's rows end.
"""

import itertools
from typing import Any

import torch
from torch import Tensor


def _groups(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends.tolist()])]


@torch.library.custom_op("dalsegno::looped_mm", mutates_args=())
def looped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Rows [N, a] times their group's matrix in [E, a, b]. The last group must end at N."""
    out = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, group in zip(matrices, _groups(ends), strict=True):
        torch.mm(rows[group], matrix, out=out[group])
    return out


@torch.library.custom_op("dalsegno::looped_outer", mutates_args=())
def _looped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for matrix, group in zip(out, _groups(ends), strict=True):
        torch.mm(left[group].T, right[group], out=matrix)
    return out


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, matrices, ends = ctx.saved_tensors
    stored = matrices.is_contiguous()  # the gradient comes in the parameter's own order, which saves a copy
    outer = _looped_outer(rows, gradient, ends) if stored else _looped_outer(gradient, rows, ends).mT
    return looped_mm(gradient, matrices.mT, ends), outer, None


looped_mm.register_fake(lambda rows, matrices, ends: rows.new_empty(len(rows), matrices.shape[2]))
_looped_outer.register_fake(lambda left, right, ends: left.new_empty(len(ends), left.shape[1], right.shape[1]))
looped_mm.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
