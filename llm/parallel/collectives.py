"""The ranks that share their rows under tensor parallelism, and how activations pass among them.

Between layers each holds a stretch of the sequence, padded to an equal length. A gradient that reaches a gathered
tensor or a replicated parameter is this rank's part of a sum.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed._functional_collectives import wait_tensor
from torch.distributed.device_mesh import DeviceMesh

_OPS: Any = torch.ops._c10d_functional  # the collectives that the compiler can trace


class TensorParallelGroup:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.size, self.rank, self.group = mesh.size(), mesh.get_local_rank(), mesh.get_group().group_name

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        return _Stack.apply(x, self.size, self.group)

    def gather_sequence(self, x: Tensor, length: int) -> Tensor:
        """From this rank's stretch [..., S, d] to the whole sequence [..., L, d]."""
        return self.stack(x).movedim(0, -3).flatten(-3, -2)[..., :length, :]

    def reduce_scatter_sequence(self, x: Tensor) -> Tensor:
        """From each rank's term [B, L, d] to this rank's stretch of their sum."""
        return _Unstack.apply(self._stretches(x, 0), self.size, self.group)

    def local_chunk(self, x: Tensor, fill: float = 0) -> Tensor:
        """This rank's stretch of a tensor [B, L, k] that all ranks have."""
        return self._stretches(x, fill)[self.rank]

    def _stretches(self, x: Tensor, fill: float) -> Tensor:
        if padding := -x.shape[1] % self.size:
            x = F.pad(x, (0, 0, 0, padding), value=fill)
        return x.unflatten(1, (self.size, -1)).transpose(0, 1)


def _all_gather(x: Tensor, size: int, group: str) -> Tensor:
    return wait_tensor(_OPS.all_gather_into_tensor(x.contiguous(), size, group)).unflatten(0, (size, -1))


def _reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    return wait_tensor(_OPS.reduce_scatter_tensor(x.contiguous().flatten(0, 1), "sum", size, group))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, group: str) -> Tensor:
        ctx.size, ctx.group = size, group
        return _all_gather(x, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduce_scatter(gradient, ctx.size, ctx.group), None, None


class _Unstack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, group: str) -> Tensor:
        ctx.size, ctx.group = size, group
        return _reduce_scatter(x, size, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_gather(gradient, ctx.size, ctx.group), None, None


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None
