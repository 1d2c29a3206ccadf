"""Grouped matmuls: consecutive groups of rows, each multiplied by its own matrix.

They run on torch's `grouped_mm` kernel or as a loop of plain matmuls. Both are behind custom operators, for two
reasons. The compiler sees fixed shapes, whatever the group sizes are. And the kernel always gets its operands in the
one memory layout in which it accepts groups of any size; in the others it asserts that sizes are multiples of 8.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_GROUPS = 1023  # the GPU kernel sets up all groups from one thread block


@torch.library.custom_op("dalsegno::grouped_matmul", mutates_args=())
def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor, use_kernel: bool) -> Tensor:
    """Multiply rows [N, a] by their group's matrix in [E, a, b].

    `ends` [E] holds the index at which each group ends, and the last must be N. For the kernel it is int32 on the
    rows' device, and no group may be empty. For the loop it is on the host.
    """
    if use_kernel:
        return _kernel(rows.contiguous(), matrices, ends)
    out = rows.new_empty(rows.shape[0], matrices.shape[2])
    for matrix, group in zip(matrices, _slices(ends), strict=True):
        torch.mm(rows[group], matrix, out=out[group])
    return out


@torch.library.custom_op("dalsegno::grouped_weight_grad", mutates_args=())
def _weight_grad(left: Tensor, right: Tensor, ends: Tensor, use_kernel: bool) -> Tensor:
    """`left[group].T @ right[group]` for each group: from [N, a] and [N, b] to [E, a, b]."""
    if use_kernel:
        return _kernel(left.contiguous().T, right.contiguous(), ends)
    out = left.new_empty(ends.shape[0], left.shape[1], right.shape[1])
    for matrix, group in zip(out, _slices(ends), strict=True):
        torch.mm(left[group].T, right[group], out=matrix)
    return out


def _kernel(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(left, right, offs=ends)  # type: ignore[attr-defined, unused-ignore]


def _slices(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends.tolist()])]


@grouped_matmul.register_fake
def _matmul_shape(rows: Tensor, matrices: Tensor, ends: Tensor, use_kernel: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@_weight_grad.register_fake
def _weight_grad_shape(left: Tensor, right: Tensor, ends: Tensor, use_kernel: bool) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    rows, matrices, ends, ctx.use_kernel = inputs
    ctx.save_for_backward(rows, matrices, ends)


def _backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
    rows, matrices, ends = ctx.saved_tensors
    rows_grad = grouped_matmul(out_grad, matrices.mT, ends, ctx.use_kernel)
    # The gradient is computed in the parameter's own memory layout, which saves a transposing copy.
    if matrices.is_contiguous():
        matrices_grad = _weight_grad(rows, out_grad, ends, ctx.use_kernel)
    else:
        matrices_grad = _weight_grad(out_grad, rows, ends, ctx.use_kernel).mT
    return rows_grad, matrices_grad, None, None


grouped_matmul.register_autograd(_backward, setup_context=_save_inputs)
