"""Sorting tokens by expert, and summing the experts' outputs for each token.

Shapes: T tokens, k choices each, E experts, d channels.

An assignment is one token's choice of one expert. `dispatch` (the permute) copies each token to its k assignments, and
`combine` (the unpermute) sums them again.

Both have a hand-written backward pass, which gathers as the forward pass does. Autograd would scatter-add instead. On
a GPU that uses atomics, which round after every term and in an order that varies.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sorting(NamedTuple):
    """The T·k assignments, sorted by expert. Padding and dropped assignments, whose choice is E, come last."""

    order: Tensor  # [T·k] the assignment at each sorted position
    positions: Tensor  # [T·k] the sorted position of each assignment
    ends: Tensor  # [E] int32, where each expert's assignments end
    top_k: int


def sort_by_expert(choices: Tensor, num_experts: int) -> Sorting:
    """Sort the assignments in `choices` [T, k] by expert, without waiting for the device."""
    device = choices.device
    sorted_choices, order = choices.flatten().int().sort(stable=True)  # in 32 bits, a radix sort takes half the passes
    positions = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=device))
    bounds = torch.arange(1, num_experts + 1, dtype=torch.int32, device=device)
    ends = torch.searchsorted(sorted_choices, bounds, out_int32=True)
    return Sorting(order, positions, ends, choices.shape[1])


def dispatch(x: Tensor, weights: Tensor, sorting: Sorting) -> tuple[Tensor, Tensor]:
    """From tokens [T, d] and routing weights [T, k] to each sorted assignment's token [T·k, d] and weight [T·k, 1]."""
    rows = _Dispatch.apply(x, sorting.order, sorting.positions, sorting.top_k)
    row_weights = _Dispatch.apply(weights.reshape(-1, 1), sorting.order, sorting.positions, 1)
    return rows, row_weights


def combine(outputs: Tensor, sorting: Sorting) -> Tensor:
    """Sum the sorted assignments' outputs [T·k, d] for each token: [T, d]."""
    return _Combine.apply(outputs, sorting.order, sorting.positions, sorting.top_k)


def _copy_to_assignments(x: Tensor, order: Tensor, top_k: int) -> Tensor:
    return x.index_select(0, order // top_k)


def _sum_by_token(rows: Tensor, positions: Tensor, top_k: int) -> Tensor:
    unsorted = rows.index_select(0, positions)
    if top_k == 1:
        return unsorted
    # The sum accumulates in float32 by itself. Naming the dtype keeps autocast from widening the result.
    return unsorted.view(positions.shape[0] // top_k, top_k, rows.shape[1]).sum(dim=1, dtype=rows.dtype)


class _Dispatch(torch.autograd.Function):
    """Copies each token to its assignments. Its gradient is `_Combine`'s forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, positions: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(positions)
        ctx.top_k = top_k
        return _copy_to_assignments(x, order, top_k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (positions,) = ctx.saved_tensors
        return _sum_by_token(gradient, positions, ctx.top_k), None, None, None


class _Combine(torch.autograd.Function):
    """Sums each token's assignments. Its gradient is `_Dispatch`'s forward pass."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, order: Tensor, positions: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.top_k = top_k
        return _sum_by_token(outputs, positions, top_k)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (order,) = ctx.saved_tensors
        return _copy_to_assignments(gradient, order, ctx.top_k), None, None, None
